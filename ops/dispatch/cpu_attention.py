"""The launches of one attention call on the "cpu" back end. Importing this imports Numba."""

import struct

import torch

from prefixattn.kernels.cpu import attention
from prefixattn.kernels.cpu.attention_args import Settings, Tensors, Work
from prefixattn.kernels.cpu.primitives.dtypes import DTYPES
from prefixattn.kernels.cpu.primitives.target import HAS_PAIRS
from prefixattn.kernels.cpu.runtime.kernel import ALL_THREADS, byte_strides
from prefixattn.kernels.cpu.runtime.recording import submit, workspace

from ..planning.geometry import Geometry, Schedule
from .call import Call

THREAD_WORK = 1 << 19  # products of two elements that are worth a second thread


def _settings(call: Call, geometry: Geometry) -> Settings:
    shape, (scale, softcap) = geometry.shape, call.logit_factors
    q_strides, out_strides = byte_strides(call.q, 2), byte_strides(call.out, 2)
    k_strides, v_strides = byte_strides(call.k_cache, 3), byte_strides(call.v_cache, 3)
    return Settings(
        tokens=len(call.q),
        kv_heads=shape.kv_heads,
        group=shape.group,
        dim=shape.dim,
        tile=shape.tile,
        page_size=call.k_cache.shape[1],
        dtype=DTYPES[call.q.dtype],
        cache_dtype=DTYPES[call.k_cache.dtype],
        paired=HAS_PAIRS and call.q.dtype == torch.bfloat16,
        q_token_stride=q_strides[0],
        q_head_stride=q_strides[1],
        out_token_stride=out_strides[0],
        out_head_stride=out_strides[1],
        k_page_stride=k_strides[0],
        k_slot_stride=k_strides[1],
        k_head_stride=k_strides[2],
        v_page_stride=v_strides[0],
        v_slot_stride=v_strides[1],
        v_head_stride=v_strides[2],
        table_stride=byte_strides(call.block_table, 1)[0],
        k_scales_stride=byte_strides(call.k_scales, 1)[0],
        v_scales_stride=byte_strides(call.v_scales, 1)[0],
        k_scale=call.k_scale or 1.0,
        v_scale=call.v_scale or 1.0,
        scale=scale,
        softcap=softcap or 0.0,
        causal=call.causal,
        window=geometry.reach,
        partial_bytes=4 * shape.partial_size,
    )


class CpuLaunches:
    """Runs calls with the sizes, strides and settings of the one that it is made from, on one plan's records."""

    def __init__(self, call: Call, geometry: Geometry, schedule: Schedule) -> None:
        settings = _settings(call, geometry)
        self._records, self._partial_bytes = schedule.records, schedule.partials * settings.partial_bytes
        work = Work(
            entries=self._records.entries.data_ptr(),
            items=self._records.ranked.data_ptr(),
            ranges=self._records.ranges.data_ptr(),
            merges=self._records.merges.data_ptr(),
            head_group=geometry.shape.head_group,
            threads=torch.get_num_threads(),
        )
        threads = ALL_THREADS if call.q.numel() * call.slots > THREAD_WORK else 1
        # All but the tensors' addresses, which end each launch.
        self._starts = [
            attention.attend.launch_start(
                threads, *settings, *work._replace(ranges=work.ranges + 4 * each.wide.ranges_at)
            )
            for each in schedule.passes
        ]
        if schedule.partials:
            self._starts.append(attention.merge_partials.launch_start(threads, *settings, *work))

    def __call__(self, call: Call) -> None:
        partials = workspace(self._partial_bytes) if self._partial_bytes else None
        tensors = (
            *(call.q, call.k_cache, call.v_cache, call.out, call.lse, call.sinks, call.alibi_slopes),
            *(call.k_scales, call.v_scales, call.block_table, call.first_slot, partials),
        )
        addresses = _pack_addresses(*[0 if tensor is None else tensor.data_ptr() for tensor in tensors])
        submit(addresses.join(self._starts) + addresses, tensors, self._records)


_pack_addresses = struct.Struct("q" * len(Tensors._fields)).pack
