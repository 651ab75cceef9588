"""Scatters fresh keys or values into their slots."""

from typing import NamedTuple

from torch import Tensor

from .primitives.dtypes import DTYPES, FP8, read, size_of, write
from .primitives.memory import Record, copy_bytes, load_float, load_int32, load_int64
from .primitives.vectors import LANES, inline
from .rowwise import TASK_ELEMENTS
from .runtime.kernel import ALL_THREADS, Kernel, address_of, byte_strides


class Write(NamedTuple):
    tokens: int
    heads: int
    dim: int
    dtype: int
    token_stride: int
    head_stride: int
    pool: int
    page_size: int
    cache_dtype: int
    page_stride: int
    slot_stride: int
    cache_head_stride: int
    mapping_stride: int
    mapping_itemsize: int
    scales_stride: int
    scale: float
    rows: int
    cache: int
    scales: int  # or 0, for `scale`
    slot_mapping: int


@inline
def _count_heads(args: Record) -> int:
    return args.heads


@inline
def _write_head(args: Record, head: int, scratch: int) -> None:
    """A task takes all tokens in order, so of two with one slot the later wins."""
    scale = load_float(args.scales + head * args.scales_stride) if args.scales else args.scale
    for token in range(args.tokens):
        mapped = args.slot_mapping + token * args.mapping_stride
        slot = load_int64(mapped) if args.mapping_itemsize == 8 else load_int32(mapped)
        if not 0 <= slot < args.pool * args.page_size:
            continue
        page, offset = divmod(slot, args.page_size)
        source = args.rows + token * args.token_stride + head * args.head_stride
        to = args.cache + page * args.page_stride + offset * args.slot_stride + head * args.cache_head_stride
        if args.cache_dtype == FP8:
            for start in range(0, args.dim, LANES):
                write(to, start, args.dim, FP8, read(source, start, args.dim, args.dtype) / scale)
        else:
            copy_bytes(to, source, args.dim * size_of(args.dtype))


_WRITE = Kernel(_count_heads, _write_head, Write)


class Writer:
    """For K or for V, in calls with the sizes and strides of the one that it is made from."""

    def __init__(self, rows: Tensor, cache: Tensor, scales: Tensor | None, scale: float | None, slots: Tensor) -> None:
        self._fixed: tuple = (
            ALL_THREADS if rows.numel() > TASK_ELEMENTS else 1,
            *(*rows.shape, DTYPES[rows.dtype], *byte_strides(rows, 2)),
            *(*cache.shape[:2], DTYPES[cache.dtype], *byte_strides(cache, 3)),
            *(*byte_strides(slots, 1), slots.itemsize, *byte_strides(scales, 1), scale or 1.0),
        )

    def launch(self, rows: Tensor, cache: Tensor, scales: Tensor | None, slots: Tensor) -> bytes:
        return _WRITE.launch(*self._fixed, rows.data_ptr(), cache.data_ptr(), address_of(scales), slots.data_ptr())
