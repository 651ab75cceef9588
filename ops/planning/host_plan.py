"""A plan that is made on the host, where every value can be checked."""

import torch
from torch import Tensor

from .. import backends
from ..checks.batch import check_pages, check_pool, read_batch
from .buffers import PlanMemory
from .geometry import Geometry, Maxima, Schedule
from .host import plan_work
from .plan import Plan, Sizes


class HostPlan(Plan):
    planner = "host"

    def __init__(self, geometry: Geometry, page_size: int, device: torch.device, maxima: Maxima | None) -> None:
        super().__init__(geometry, page_size, device, maxima)
        self._memory = PlanMemory(geometry, device, maxima)

    @property
    def schedule(self) -> Schedule:
        return self._memory.schedule

    def _check_sizes(self, call: Sizes, shifted: bool) -> None:
        tokens, requests, slots, pages = self._needs
        most_tokens, most_requests = (self._padded_to or 0, self.maxima.requests) if self.maxima else (tokens, requests)
        if not (tokens <= call.tokens <= most_tokens and requests <= call.requests <= most_requests):
            padding = f", padded up to {most_tokens} in {most_requests}" if self.maxima else ""
            raise ValueError(
                f"plan was made for {tokens} tokens in {requests} requests{padding}; "
                f"q and seqused_k have {call.tokens} in {call.requests}"
            )
        if not shifted:
            if self._fault or slots > call.slots:
                raise ValueError(self._fault or f"plan was made for {slots} keys, and a request has {call.slots} slots")
            check_pool(pages, call.pages)

    def _replan(self, starts: Tensor, keys: Tensor, table: Tensor | None, padded_to: int | None) -> None:
        if backends.is_capturing(self.device):  # each replay would bring back the batch of the capture
            raise ValueError(
                "a CUDA graph cannot capture the host planner: plan before each replay, or pass planner='device'"
            )
        batch = read_batch(starts, keys, table, self.geometry.shape.causal)
        try:
            pages, fault = check_pages(batch, self.page_size, self.geometry.window), None
        except ValueError as error:
            if self.geometry.window is None:
                raise
            pages, fault = 0, str(error)  # a call's first_slot may yet say that old keys were dropped
        longest = 0 if fault else int(batch.keys.max(initial=0, where=batch.fresh > 0))
        needs = Sizes(int(batch.starts[-1]), len(batch.keys), longest, pages)
        if padded_to is not None and needs.tokens > padded_to:
            raise ValueError(f"the batch has {needs.tokens} tokens, and the plan has max_tokens={padded_to}")
        if self.captured and not any(all(map(int.__le__, needs, call)) for call in self.captured):
            raise ValueError(f"the batch needs {needs}, and the plan's CUDA graphs have only {sorted(self.captured)}")

        padded, memory = batch if padded_to is None else batch.padded(padded_to), self._memory
        any_grid = not self.maxima and backends.sm_count(self.device) > 0
        work = plan_work(padded, self.geometry, share=fault is None, any_grid=any_grid)
        memory.write_work(work if memory.has_room(work) else plan_work(padded, self.geometry, share=False, split=False))
        memory.write_batch(batch)
        self._needs, self._fault = needs, fault
        self.cu_seqlens_q, self.seqused_k, self.block_table = memory.cu_seqlens_q, memory.seqused_k, memory.block_table
        self.shares = batch.table is not None if self.maxima else work.shares
