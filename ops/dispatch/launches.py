"""The kernel launches of one attention call. Importing this imports Triton."""

import functools
import math

import torch

from prefixattn.kernels.attention import merge
from prefixattn.kernels.attention import triton as triton_kernel
from prefixattn.kernels.attention.addressing import Buffers, Cache, Rows
from prefixattn.kernels.attention.arithmetic import Options
from prefixattn.kernels.attention.records import ITEM_ROWS, KernelShape, Tiling
from prefixattn.kernels.launch import Launcher

from .. import backends
from ..planning.device import call_launcher, schedule_call
from ..planning.geometry import Geometry, Schedule
from . import kernel_args
from .call import Call
from .tilings import compile_as, triton_tilings

LARGE_CAP = 100
FEW_MERGES = 64  # below this the merge is bound by latency, and fetches states ahead


def _triton_launcher(shape: KernelShape, tiling: Tiling, blocks: int, narrow: bool, arch: str | None) -> Launcher:
    options = {"num_warps": tiling.warps, "num_stages": tiling.stages, "maxnreg": tiling.registers, "arch": arch}
    return Launcher(triton_kernel.attend, shape, tiling, blocks, narrow, **options)


class Kernels:
    """The launchers of one compilation of everything that a call may need."""

    def __init__(self, backend: str, shape: KernelShape, tilings: tuple[Tiling, Tiling], arch: str | None) -> None:
        wide, narrow = tilings
        self.narrow = _triton_launcher(shape, narrow, blocks=1, narrow=True, arch=arch)
        if backend == "hopper":
            from prefixattn.kernels.attention import hopper

            self.wide, self.wide_programs = Launcher(hopper.attend, shape, num_warps=4, maxnreg=168), shape.head_group
        else:
            blocks = ITEM_ROWS // wide.rows
            self.wide = _triton_launcher(shape, wide, blocks, narrow=False, arch=arch)
            self.wide_programs = shape.head_group * blocks  # for one record
        heads = math.gcd(shape.kv_heads * shape.group, 4)
        self.head_blocks = shape.kv_heads * shape.group // heads
        self.merge_few, self.merge_many = (Launcher(merge.merge_partials, shape, heads, stages) for stages in (8, 1))
        self.schedule = call_launcher(shape)


@functools.lru_cache(maxsize=256)
def _kernels(
    backend: str, shape: KernelShape, tilings: tuple[Tiling, Tiling], arch: str | None, specialization: object
) -> Kernels:
    return Kernels(backend, shape, tilings, arch)


class Launches:
    """Runs calls that have the same sizes, strides and settings as the one that it was made from."""

    def __init__(self, call: Call, backend: str, geometry: Geometry) -> None:
        q, k_cache, table, shape = call.q, call.k_cache, call.block_table, geometry.shape
        self.geometry, self.device, self.hopper = geometry, q.device, backend == "hopper"
        self.tokens, pool = q.shape[0], 1 if call.packed else k_cache.shape[0]
        table_stride = 0 if table is None else table.stride(0)
        self.sizes = table_stride, len(call.seqused_k), min(call.slots, 2**31 - 1), pool, self.tokens
        self.q_strides, self.out_strides = q.stride()[:2], call.out.stride()[:2]
        self.k_strides, self.v_strides = kernel_args.byte_strides(k_cache), kernel_args.byte_strides(call.v_cache)
        scale, softcap = call.logit_factors
        large_cap = softcap if (call.softcap or 0) > LARGE_CAP else None
        self.options = Options(scale, softcap, large_cap, geometry.window, *[None] * 6)
        self.has_tensor_options = call.sinks is not None or call.alibi_slopes is not None or k_cache.dtype != q.dtype
        tensors = q, k_cache, call.v_cache, call.out, call.lse, call.first_slot is None
        strides = self.q_strides, self.out_strides, self.k_strides, self.v_strides
        key = kernel_args.specialization((tensors, strides, self._options(call)))
        capability = backends.capability(q.device)
        tilings = triton_tilings(shape, q.itemsize, k_cache.itemsize, capability)
        self.kernels = _kernels(backend, shape, tilings, compile_as(capability), key)
        self.totals_size = 0  # per queue
        if self.hopper:
            self._prepare_hopper(pool, k_cache.shape[1])

    def _prepare_hopper(self, pool: int, page_size: int) -> None:
        """It takes each cache as a TMA descriptor of [pages, heads, slots, dim]."""
        from triton.experimental.gluon.language import NVMMASharedLayout

        from prefixattn.kernels.attention.hopper import SHARED_TOTALS_DIM, STRIP
        from prefixattn.kernels.gluon_compat import CheckedDescriptor

        shape = self.geometry.shape
        sizes, layout = [pool, shape.kv_heads, page_size, shape.dim], NVMMASharedLayout(128, 16, rank=4)
        box = [1, 1, math.gcd(shape.page or shape.tile, shape.tile), STRIP.value]
        self.k_view, self.v_view = (
            (sizes, [(page or 16) // 2, head // 2, slot // 2, 1], box, layout)
            for page, slot, head in (self.k_strides, self.v_strides)
        )
        self.descriptor = CheckedDescriptor
        self.totals_size = shape.head_group * ITEM_ROWS * shape.dim * (shape.dim > SHARED_TOTALS_DIM.value)

    def _options(self, call: Call) -> Options:
        if not self.has_tensor_options:
            return self.options
        k_scale = kernel_args.scale(call.k_scale, call.k_scales, call.k_cache.dtype)
        v_scale = kernel_args.scale(call.v_scale, call.v_scales, call.v_cache.dtype)
        return Options(*self.options[:4], call.sinks, call.alibi_slopes, *k_scale, *v_scale)

    def run(self, stream: int, call: Call, planned: Schedule | None) -> None:
        kernels, options, tokens = self.kernels, self._options(call), self.tokens
        records, passes, merges, partial_count = planned or schedule_call(
            stream, call, self.geometry, self.hopper, kernels.schedule
        )
        partials = call.q.new_empty(partial_count * self.geometry.shape.partial_size, dtype=torch.float32)
        totals = None
        if self.totals_size:
            totals = partials.new_empty(max([each.hopper.grid for each in passes], default=0) * self.totals_size)
        buffers = Buffers(
            Rows(call.q, *self.q_strides),
            Rows(call.out, *self.out_strides),
            call.lse,
            partials,
            totals,
            records.entries,
            records.queued if self.hopper else records.ranked,
            records.ranges,
        )
        pages = call.block_table, call.first_slot, *self.sizes
        for each_pass in passes:
            wide, narrow = (each_pass.hopper, each_pass.decodes) if self.hopper else (each_pass.wide, each_pass.narrow)
            if wide.grid or not kernels.wide.used:
                caches = self._descriptors(call) if self.hopper else self._caches(call)
                kernels.wide(
                    wide.grid * kernels.wide_programs, 1, stream, buffers, options, *caches, *pages, wide.ranges_at
                )
            if narrow.grid or not kernels.narrow.used:
                programs = narrow.grid * self.geometry.shape.head_group
                kernels.narrow(programs, 1, stream, buffers, options, *self._caches(call), *pages, narrow.ranges_at)
        few = merges * (merges < FEW_MERGES)
        kernels.merge_few(few, kernels.head_blocks, stream, buffers, options, records.merges, tokens)
        kernels.merge_many(merges - few, kernels.head_blocks, stream, buffers, options, records.merges, tokens)

    def _caches(self, call: Call) -> tuple[Cache, Cache]:
        return Cache(call.k_cache, *self.k_strides), Cache(call.v_cache, *self.v_strides)

    def _descriptors(self, call: Call) -> tuple:
        return self.descriptor(call.k_cache, *self.k_view), self.descriptor(call.v_cache, *self.v_view)
