"""The kernel launches of one attention call. Importing this imports Triton."""

import functools
import math
from typing import Any

import torch
from torch import Tensor

from prefixattn.kernels import merge, portable, schedule
from prefixattn.kernels.arithmetic import Options
from prefixattn.kernels.launch import Launcher
from prefixattn.kernels.records import ITEM_ROWS, MAX_CONTEXT, Shape
from prefixattn.kernels.work import Buffers, Cache, Rows
from prefixattn.ops import backends, kernel_args
from prefixattn.ops.call import Call
from prefixattn.ops.checks import describe
from prefixattn.ops.geometry import Geometry, Launch, Records, Schedule, Wave, record_sizes
from prefixattn.ops.tilings import Tiling, plain_tilings

FEW_MERGES = 64  # below this the merge is bound by latency, and fetches states ahead
LONG_QUEUE = 64  # tiles; starting a program of the Hopper kernel costs about one


class Kernels:
    """The launchers of one compilation of everything that a call may need."""

    def __init__(self, backend: str, shape: Shape, tilings: tuple[Tiling, Tiling]) -> None:
        # For each kernel: which of a wave's launches it takes, its programs per record, and its launcher.
        if backend == "hopper":
            from prefixattn.kernels import hopper

            self.attend = [("hopper", shape.gang, Launcher(hopper.attend, shape, num_warps=4, maxnreg=168))]
        else:
            self.attend = []
            for narrow, (rows, warps, stages) in zip((False, True), tilings):
                blocks = 1 if narrow else ITEM_ROWS // rows
                launcher = Launcher(
                    portable.attend, shape, rows, blocks, narrow, num_warps=warps, num_stages=stages, maxnreg=255
                )
                self.attend.append(("narrow" if narrow else "wide", shape.gang * blocks, launcher))
        heads = math.gcd(shape.kv_heads * shape.group, 4)
        self.head_blocks = shape.kv_heads * shape.group // heads
        self.merge_few, self.merge_many = (Launcher(merge.merge_partials, shape, heads, stages) for stages in (8, 1))
        self.schedule = Launcher(schedule.schedule, shape)


@functools.lru_cache(maxsize=256)
def _kernels(backend: str, shape: Shape, tilings: tuple[Tiling, Tiling], specialization: tuple) -> Kernels:
    return Kernels(backend, shape, tilings)


class Launches:
    """Runs calls that have the same sizes, strides and settings as the one that it was made from."""

    def __init__(self, call: Call, backend: str, geometry: Geometry) -> None:
        q, k_cache, table, shape = call.q, call.k_cache, call.block_table, geometry.shape
        self.geometry, self.device, self.hopper = geometry, q.device, backend == "hopper"
        self.tokens, self.requests, pool = q.shape[0], call.seqused_k.shape[0], k_cache.shape[0]
        self.slots = min(k_cache.shape[1] * (1 if table is None else table.shape[1]), 2**31 - 1)
        self.sizes = 0 if table is None else table.stride(0), self.requests, self.slots, pool, self.tokens
        self.q_strides, self.out_strides = q.stride()[:2], call.out.stride()[:2]
        self.cache_strides = [kernel_args.byte_strides(cache) for cache in (k_cache, call.v_cache)]
        softcap = call.softcap and call.softcap * math.log2(math.e)
        scale = call.scale / call.softcap if call.softcap else call.scale * math.log2(math.e)
        self.options = Options(scale, softcap, geometry.window, *[None] * 6)
        self.has_tensor_options = call.sinks is not None or call.alibi_slopes is not None or k_cache.dtype != q.dtype
        self.totals_size = 0  # per gang
        if self.hopper:
            self._prepare_hopper(k_cache)
        # Everything that Triton specializes on: what `describe` says of each tensor, but for its sizes.
        tensors = (
            q,
            k_cache,
            call.v_cache,
            call.out,
            call.lse,
            call.sinks,
            call.alibi_slopes,
            call.k_scales,
            call.v_scales,
        )
        described = tuple(about and (len(about[0]), *about[1:]) for about in map(describe, tensors))
        specialization = described, tuple(self.cache_strides), geometry.window, not softcap, call.first_slot is None
        tilings = plain_tilings(shape, q.itemsize, k_cache.itemsize, backends.capability(q.device))
        self.kernels = _kernels(backend, shape, tilings, specialization)

    def _prepare_hopper(self, cache: Tensor) -> None:
        from triton.experimental.gluon import language as gl

        from prefixattn.kernels.gluon_compat import CheckedDescriptor
        from prefixattn.kernels.hopper import SHARED_TOTALS_DIM

        shape, (pool, page_size, kv_heads, dim) = self.geometry.shape, cache.shape
        self.totals_size = shape.gang * ITEM_ROWS * dim * (dim > SHARED_TOTALS_DIM.value)
        box = [1, 1, math.gcd(shape.page or shape.tile, shape.tile), 64]
        self.descriptor, layout = CheckedDescriptor, gl.NVMMASharedLayout(128, 16, rank=4)
        self.tma_views = [
            ([pool, kv_heads, page_size, dim], [page // 2, head // 2, slot // 2, 1], box, layout)
            for page, slot, head in self.cache_strides
        ]

    def run(self, stream: int, call: Call, planned: Schedule | None) -> None:
        kernels, options, tokens = self.kernels, self.options, self.tokens
        records, waves, merges, slots = planned or self._schedule_on_device(stream, call)
        partials = torch.empty(slots * self.geometry.shape.slot_size, dtype=torch.float32, device=self.device)
        totals = partials.new_empty(waves[0].hopper.grid * self.totals_size) if self.totals_size else None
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
        if self.has_tensor_options:
            k_scale = kernel_args.scale(call.k_scale, call.k_scales, call.k_cache.dtype)
            v_scale = kernel_args.scale(call.v_scale, call.v_scales, call.v_cache.dtype)
            options = Options(*options[:3], call.sinks, call.alibi_slopes, *k_scale, *v_scale)
        kind: Any
        kind, (k_view, v_view) = (self.descriptor, self.tma_views) if self.hopper else (Cache, self.cache_strides)
        k, v = kind(call.k_cache, *k_view), kind(call.v_cache, *v_view)
        arguments = buffers, options, k, v, call.block_table, call.first_slot, *self.sizes
        for wave in waves:
            for name, programs, launcher in kernels.attend:
                grid, ranges_at = getattr(wave, name)
                launcher(grid * programs, 1, stream, *arguments, ranges_at)
        few = merges * (merges < FEW_MERGES)
        kernels.merge_few(few, kernels.head_blocks, stream, buffers, options, records.merges, tokens)
        kernels.merge_many(merges - few, kernels.head_blocks, stream, buffers, options, records.merges, tokens)

    def _schedule_on_device(self, stream: int, call: Call) -> Schedule:
        """Sizes alone bound the buffers. The hints choose grids and the room for splitting, so a wrong one is only slow."""
        geometry, tokens, requests = self.geometry, self.tokens, self.requests
        keys = call.max_seqlen_k or (self.slots if call.first_slot is None or not geometry.window else MAX_CONTEXT)
        chains, slots = geometry.most_chains(tokens, requests), geometry.most_slots(tokens, keys)
        tails = min(slots, 64 * geometry.gangs)
        gangs = 1  # the plain kernel's programs all take from one list
        if self.hopper:
            # Long work goes to several programs per SM, so that the hardware evens out what the dealing did not.
            likely = min(chains, requests * -(-(call.max_seqlen_q or tokens) // geometry.chain_tokens))
            tiles = likely * geometry.copies * min(keys, geometry.reach) // geometry.shape.tile
            gangs = geometry.gangs * min(max(tiles // (geometry.gangs * LONG_QUEUE), 1), 8)
        sizes = record_sizes(gangs + 1, tokens, tokens, (chains + tails) * geometry.copies, 0)
        work = torch.empty(sum(sizes), dtype=torch.int32, device=self.device)
        ranges, entries, merges, items, _ = work.split_with_sizes(sizes)
        batch = call.cu_seqlens_q, call.seqused_k, requests, tokens, geometry.reach
        room = geometry.workers, gangs, slots, tails
        self.kernels.schedule(
            requests + 1, min(-(-tokens // (512 * requests)), 64), stream, entries, merges, items, ranges, *batch, *room
        )
        wave = Wave(*(Launch(grid, 0) for grid in (gangs, *geometry.plain_grids(tokens, requests))))
        return Schedule(
            Records(ranges, entries, merges, items, items),
            (wave,),
            min(tokens, slots // 2, 4 * geometry.workers),
            slots,
        )
