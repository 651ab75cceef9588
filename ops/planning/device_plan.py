"""A plan that kernels make. The host knows the batch's shapes and none of its values, so nothing here waits."""

from typing import Any

import torch
from torch import Tensor

from ..backends import is_capturing
from ..checks import limits
from ..checks.assertions import assert_on_device
from ..dispatch.library import define_op
from .buffers import int32s
from .geometry import Geometry, Maxima, Schedule
from .plan import Plan, Sizes

UNSOUND = (
    "a batch planned on the device is not valid: cu_seqlens_q must rise from 0 and end within q and max_tokens, "
    "seqused_k must cover the fresh tokens and fit the slots, and block_table must hold pages of k_cache. "
    "planner='host' tells which"
)


class DevicePlan(Plan):
    """Without maxima, only a call tells how many tokens there are. So the first call with a batch finishes its plan."""

    planner = "device"

    def __init__(self, geometry: Geometry, page_size: int, device: torch.device, maxima: Maxima | None) -> None:
        from .device import DevicePlanner

        super().__init__(geometry, page_size, device, maxima)
        self.shares = geometry.shape.page is not None
        self._planner = DevicePlanner(geometry, device)
        self._schedule: Schedule | None = None
        self._checked: set[tuple] = set()  # the calls whose sizes this batch has been compared with
        if maxima:
            self._allocate_batch(maxima.requests, 0)
            self._planner.allocate_records(maxima.tokens)

    @property
    def schedule(self) -> Schedule:
        return self._schedule or self._finish(min(max(int(self.cu_seqlens_q[-1]), 0), limits.MAX_TOKENS))

    def _allocate_batch(self, requests: int, columns: int) -> None:
        self.cu_seqlens_q = int32s(self.device, requests + 1, zeroed=False)
        self.seqused_k = int32s(self.device, requests, zeroed=False)
        self.block_table = int32s(self.device, requests, columns, zeroed=False) if self.shares else None
        self._planner.allocate_tree(requests)

    def _replan(self, starts: Tensor, keys: Tensor, table: Tensor | None, padded_to: int | None) -> None:
        columns = 0 if table is None else table.shape[1]
        must_grow = self.maxima and self.block_table is not None and columns > self.block_table.shape[1]
        if is_capturing(self.device):
            if must_grow or not self.maxima or keys.device != self.device:
                needs = f"max_tokens and max_requests, tensors on {self.device}, and no wider a table than before"
                raise ValueError(f"a CUDA graph can capture plan.update only with {needs}")
            self.captured.add(Sizes(padded_to or 0, len(keys), 0, 0))
        if not self.maxima:
            self._allocate_batch(len(keys), columns)
        elif must_grow:
            self.block_table = int32s(self.device, self.maxima.requests, columns)
        starts, keys = (each.to(self.device, non_blocking=True).contiguous() for each in (starts, keys))
        _plan(
            self.handle, starts, keys, table if table is None else table.to(self.device, non_blocking=True), padded_to
        )

    def run_kernels(self, starts: Tensor, keys: Tensor, table: Tensor | None, padded_to: int | None) -> None:
        self._schedule = None
        self._checked.clear()
        self._planner.read(starts, keys, table, (self.cu_seqlens_q, self.seqused_k, self.block_table))
        # With a window, a call's first_slot may yet say that old keys were dropped.
        knows_slots = self.geometry.window is None
        slots = self.page_size * (1 if table is None else table.shape[1]) if knows_slots else limits.MAX_CONTEXT
        self._assert_fits(limits.MAX_TOKENS if padded_to is None else padded_to, slots, 2**31 if knows_slots else 2**32)
        if padded_to is not None:
            self._schedule = self._planner.schedule(padded_to)

    def _finish(self, tokens: int) -> Schedule:
        if is_capturing(self.device):
            raise ValueError("a plan in a CUDA graph needs max_tokens, or one call with its batch before the capture")
        self._planner.allocate_records(tokens)
        self._schedule, self._padded_to = self._planner.schedule(tokens), tokens
        return self._schedule

    def _check_sizes(self, call: Sizes, shifted: bool) -> None:
        most_requests = self.maxima.requests if self.maxima else self._requests
        if not self._requests <= call.requests <= most_requests:
            raise ValueError(f"plan was made for {self._requests} requests, and seqused_k has {call.requests}")
        if self._padded_to is None or call.tokens > self._padded_to:
            if self.maxima:
                raise ValueError(f"plan was made for up to {self._padded_to} tokens, and q has {call.tokens}")
            self._finish(call.tokens)
        if (key := (call, shifted, is_capturing(self.device))) not in self._checked:
            self._assert_fits(call.tokens, *((limits.MAX_CONTEXT, 2**32) if shifted else (call.slots, call.pages)))
            self._checked.add(key)

    def _assert_fits(self, tokens: int, slots: int, pool: int) -> None:
        if self.checks_values:
            assert_on_device(self._planner.check(tokens, min(slots, limits.MAX_CONTEXT), pool), UNSOUND)


@define_op("plan(Tensor plan, Tensor cu_seqlens_q, Tensor seqused_k, Tensor? block_table, int? padded_to) -> ()")
def _plan(handle: Tensor, *batch: Any) -> None:
    """An op, so that profilers and dispatch modes see planning as they see attention."""
    plan = Plan.of(handle)
    assert isinstance(plan, DevicePlan)
    plan.run_kernels(*batch)
