"""The kernel launches of one attention call. Importing this imports Triton."""

import functools
import math
from typing import Any

import torch

from prefixattn.kernels.attention import merge, planning
from prefixattn.kernels.attention import triton as triton_kernel
from prefixattn.kernels.attention.addressing import Buffers, Cache, Rows
from prefixattn.kernels.attention.arithmetic import Options
from prefixattn.kernels.attention.records import ITEM_ROWS, KernelShape
from prefixattn.kernels.launch import Launcher

from .. import backends
from ..planning.device import plan_on_device
from ..planning.geometry import Geometry, Schedule
from . import kernel_args
from .call import Call
from .tilings import Tiling, triton_tilings

LARGE_CAP = 100
FEW_MERGES = 64  # below this the merge is bound by latency, and fetches states ahead


class Kernels:
    """The launchers of one compilation of everything that a call may need."""

    def __init__(self, backend: str, shape: KernelShape, tilings: tuple[Tiling, Tiling]) -> None:
        # For each kernel: which of a pass's launches it takes, its programs per record, and its launcher.
        if backend == "hopper":
            from prefixattn.kernels.attention import hopper

            self.attend = [("hopper", shape.head_group, Launcher(hopper.attend, shape, num_warps=4, maxnreg=168))]
        else:
            self.attend = []
            for narrow, (rows, warps, stages, registers) in zip((False, True), tilings):
                blocks = 1 if narrow else ITEM_ROWS // rows
                launcher = Launcher(
                    triton_kernel.attend,
                    shape,
                    rows,
                    blocks,
                    narrow,
                    num_warps=warps,
                    num_stages=stages,
                    maxnreg=registers,
                )
                self.attend.append(("narrow" if narrow else "wide", shape.head_group * blocks, launcher))
        heads = math.gcd(shape.kv_heads * shape.group, 4)
        self.head_blocks = shape.kv_heads * shape.group // heads
        self.merge_few, self.merge_many = (Launcher(merge.merge_partials, shape, heads, stages) for stages in (8, 1))
        self.schedule = Launcher(planning.schedule, shape)


@functools.lru_cache(maxsize=256)
def _kernels(backend: str, shape: KernelShape, tilings: tuple[Tiling, Tiling], specialization: object) -> Kernels:
    return Kernels(backend, shape, tilings)


class Launches:
    """Runs calls that have the same sizes, strides and settings as the one that it was made from."""

    def __init__(self, call: Call, backend: str, geometry: Geometry) -> None:
        q, k_cache, table, shape = call.q, call.k_cache, call.block_table, geometry.shape
        self.geometry, self.device, self.hopper = geometry, q.device, backend == "hopper"
        self.tokens, pool = q.shape[0], 1 if call.packed else k_cache.shape[0]
        table_stride = 0 if table is None else table.stride(0)
        self.sizes = table_stride, len(call.seqused_k), min(call.slots, 2**31 - 1), pool, self.tokens
        self.q_strides, self.out_strides = q.stride()[:2], call.out.stride()[:2]
        self.views: tuple = tuple(kernel_args.byte_strides(cache) for cache in (k_cache, call.v_cache))
        scale, softcap = call.logit_factors
        large_cap = softcap if (call.softcap or 0) > LARGE_CAP else None
        self.options = Options(scale, softcap, large_cap, geometry.window, *[None] * 6)
        self.has_tensor_options = call.sinks is not None or call.alibi_slopes is not None or k_cache.dtype != q.dtype
        tensors = q, k_cache, call.v_cache, call.out, call.lse, call.first_slot is None
        key = kernel_args.specialization((tensors, self.q_strides, self.out_strides, self.views, self._options(call)))
        tilings = triton_tilings(shape, q.itemsize, k_cache.itemsize, backends.capability(q.device))
        self.kernels = _kernels(backend, shape, tilings, key)
        self.cache_type: Any = Cache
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
        self.views = tuple(
            (sizes, [(page or 16) // 2, head // 2, slot // 2, 1], box, layout) for page, slot, head in self.views
        )
        self.cache_type = CheckedDescriptor
        self.totals_size = shape.head_group * ITEM_ROWS * shape.dim * (shape.dim > SHARED_TOTALS_DIM.value)

    def _options(self, call: Call) -> Options:
        if not self.has_tensor_options:
            return self.options
        k_scale = kernel_args.scale(call.k_scale, call.k_scales, call.k_cache.dtype)
        v_scale = kernel_args.scale(call.v_scale, call.v_scales, call.v_cache.dtype)
        return Options(*self.options[:4], call.sinks, call.alibi_slopes, *k_scale, *v_scale)

    def __call__(self, call: Call, planned: Schedule | None) -> None:
        kernel_args.on_device(self.device, self.run, call, planned)

    def run(self, stream: int, call: Call, planned: Schedule | None) -> None:
        kernels, options, tokens = self.kernels, self._options(call), self.tokens
        records, passes, merges, partial_count = planned or plan_on_device(
            stream, call, self.geometry, self.hopper, kernels.schedule
        )
        partials = torch.empty(
            partial_count * self.geometry.shape.partial_size, dtype=torch.float32, device=self.device
        )
        totals = partials.new_empty(passes[0].hopper.grid * self.totals_size) if self.totals_size else None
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
        k, v = self.cache_type(call.k_cache, *self.views[0]), self.cache_type(call.v_cache, *self.views[1])
        arguments = buffers, options, k, v, call.block_table, call.first_slot, *self.sizes
        for each_pass in passes:
            for name, programs, launcher in kernels.attend:
                grid, ranges_at = getattr(each_pass, name)
                launcher(grid * programs, 1, stream, *arguments, ranges_at)
        few = merges * (merges < FEW_MERGES)
        kernels.merge_few(few, kernels.head_blocks, stream, buffers, options, records.merges, tokens)
        kernels.merge_many(merges - few, kernels.head_blocks, stream, buffers, options, records.merges, tokens)
