"""A plan: the host planner's records on the device, made once per step and used by every layer."""

import itertools
import weakref
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from prefixattn.kernels.records import MAX_CONTEXT
from prefixattn.ops import limits
from prefixattn.ops.batch import Batch, check_batch_tensors, check_pages, check_pool, read_batch
from prefixattn.ops.checks import FLOATS, FP8
from prefixattn.ops.geometry import Geometry, Launch, Records, Schedule, Wave, make_geometry, record_sizes
from prefixattn.ops.library import never_compiled
from prefixattn.ops.planner import Work, plan_work

# An op cannot take a Python object, and integers that change would make torch.compile start again. So it takes
# a host tensor that holds a plan's number.
_plans: "weakref.WeakValueDictionary[int, Plan]" = weakref.WeakValueDictionary()
_numbers = itertools.count()

RANK_EDGES = 5  # the ranges open with the plain kernel's: wide and narrow items, in each of two waves


class Maxima(NamedTuple):
    tokens: int
    requests: int


class Plan:
    """See `plan_attention`.

    `cu_seqlens_q`, `seqused_k` and `block_table` are the batch's, on the plan's device. With maxima they keep their
    addresses, and are padded to `max_requests` with empty requests.
    """

    cu_seqlens_q: Tensor
    seqused_k: Tensor
    block_table: Tensor | None
    schedule: Schedule

    def __init__(
        self, geometry: Geometry, page_size: int, device: torch.device, maxima: Maxima | None, batch: Batch
    ) -> None:
        self.geometry, self.page_size, self.device, self.maxima = geometry, page_size, device, maxima
        self.captured = False  # a CUDA graph holds its addresses
        number = next(_numbers)
        self.handle, _plans[number] = torch.from_numpy(np.array([number])), self
        if maxima:
            self.cu_seqlens_q, self.seqused_k = self._zeros(maxima.requests + 1), self._zeros(maxima.requests)
            self.block_table = None if geometry.shape.page is None else self._zeros(maxima.requests, 0)
            self.schedule = self._fixed_schedule(maxima)
        self._replan(batch)

    @staticmethod
    def of(handle: Tensor) -> "Plan":
        return _plans[handle.tolist()[0]]

    @property
    def workspace_bytes(self) -> int:
        """The records, and the partial states that each call allocates while it runs."""
        return 4 * (self._buffer.numel() + self.schedule.slots * self.geometry.shape.slot_size)

    @never_compiled
    def update(self, cu_seqlens_q: Tensor, seqused_k: Tensor, block_table: Tensor | None) -> None:
        """Plan another batch. With maxima this happens in place, so that a captured graph serves the new batch."""
        check_batch_tensors(cu_seqlens_q, seqused_k, block_table, None)
        self._replan(read_batch(cu_seqlens_q, seqused_k, block_table, self.geometry.shape.causal))

    def _replan(self, batch: Batch) -> None:
        self._check_fit(batch)
        try:
            pages, fault = check_pages(batch, self.page_size, self.geometry.window), None
        except ValueError as error:
            if self.geometry.window is None:
                raise
            pages, fault = 0, str(error)  # a call's first_slot may yet say that old keys were dropped
        self._upload_batch(batch)
        self._upload_work(batch, share=fault is None)
        self._pages, self._fault = pages, fault
        self._tokens, self._longest = int(batch.starts[-1]), int(batch.keys.max(initial=0, where=batch.fresh > 0))

    def check_call(self, tokens: int, requests: int, slots: int, pool: int, shifted: bool) -> None:
        """Compare a call's sizes with the batch that was planned."""
        planned = len(self._batch.keys)
        most_tokens, most_requests = self.maxima or (self._tokens, planned)
        if not (self._tokens <= tokens <= most_tokens and planned <= requests <= most_requests):
            raise ValueError(
                f"plan was made for {self._tokens} tokens in {planned} requests"
                f"{f', padded up to {most_tokens} in {most_requests}' if self.maxima else ''}; "
                f"q and seqused_k have {tokens} in {requests}"
            )
        if not shifted:
            if self._fault or self._longest > slots:
                raise ValueError(
                    self._fault or f"plan was made for {self._longest} keys, and a request has {slots} slots"
                )
            check_pool(self._pages, pool)

    def check_batch(self, batch: Batch) -> None:
        """Compare a call's values too, where the host can see them."""
        planned, count = self._batch, len(self._batch.keys)
        same = (batch.starts[: count + 1] == planned.starts).all() and (batch.keys[:count] == planned.keys).all()
        if same and batch.table is not None and planned.table is not None:
            width = min(batch.table.shape[1], planned.table.shape[1])
            same = (batch.table[:count, :width] == planned.table[:, :width]).all()
        if not same or batch.starts[-1] != self._tokens:
            raise ValueError("plan was made for other cu_seqlens_q, seqused_k or block_table: call plan.update")

    def _check_fit(self, batch: Batch) -> None:
        if (batch.table is None) != (self.geometry.shape.page is None):
            raise ValueError("block_table must be None for every batch of a plan, or for none")
        if self.maxima is None:
            if self.captured:
                raise ValueError("a plan in a CUDA graph can be updated only if it has max_tokens and max_requests")
            return
        tokens, requests = batch.starts[-1], len(batch.keys)
        if tokens > self.maxima.tokens or requests > self.maxima.requests:
            raise ValueError(
                f"the batch has {tokens} tokens in {requests} requests, and the plan has "
                f"max_tokens={self.maxima.tokens} and max_requests={self.maxima.requests}"
            )
        if self.captured and batch.table is not None and self.block_table is not None:
            limits.check_count("block_table", batch.table.shape[1], self.block_table.shape[1], "columns, in a graph,")

    def _zeros(self, *shape: int) -> Tensor:
        with torch.inference_mode(False):  # or only code in inference mode could update it
            return torch.zeros(shape, dtype=torch.int32, device=self.device)

    def _staging(self, size: int) -> tuple[Tensor, np.ndarray]:
        """Pinned, so that a copy to the GPU does not wait for it. PyTorch reuses the memory only after the copy."""
        staged = torch.empty(size, dtype=torch.int32, pin_memory=self.device.type == "cuda")
        return staged, staged.numpy()

    def _upload_batch(self, batch: Batch) -> None:
        count = len(batch.keys)
        rows, width = self.maxima.requests if self.maxima else count, 0 if batch.table is None else batch.table.shape[1]
        sizes = [rows + 1, rows, count * width]
        staged, host = self._staging(sum(sizes))
        host[: count + 1], host[count + 1 : rows + 1] = batch.starts, batch.starts[-1]
        host[rows + 1 : rows + 1 + count], host[rows + 1 + count : 2 * rows + 1] = batch.keys, 0
        if batch.table is not None:
            snapshot = host[2 * rows + 1 :].reshape(count, width)
            snapshot[:] = batch.table
            batch = batch._replace(table=snapshot)
        self._batch = batch
        starts, keys, table = staged.to(self.device, non_blocking=True).split_with_sizes(sizes)
        if not self.maxima:
            self.cu_seqlens_q, self.seqused_k = starts, keys
            self.block_table = None if batch.table is None else table.view(count, width)
            return
        self.cu_seqlens_q.copy_(starts)
        self.seqused_k.copy_(keys)
        if self.block_table is not None:
            if width > self.block_table.shape[1]:
                self.block_table = self._zeros(rows, width)
            self.block_table[:count, :width] = table.view(count, width)

    def _upload_work(self, batch: Batch, share: bool) -> None:
        if self.maxima is None:
            work = plan_work(batch, self.geometry, share=share)
            self.shares, self.schedule = work.shares, self._exact_schedule(work)
        else:
            # Padding rows are one more request with no keys, whose output is 0.
            starts = np.append(batch.starts, self.maxima.tokens)
            padded = Batch(starts, np.diff(starts), np.append(batch.keys, 0), batch.table)
            work = plan_work(padded, self.geometry, share=share)
            if len(work.queued) > self._most_items(self.maxima) or work.slots > self.schedule.slots:
                work = plan_work(padded, self.geometry, share=False, split=False)
            self.shares = batch.table is not None  # as far as a captured call can know
        self._write(work)

    def _most_items(self, maxima: Maxima) -> int:
        return 8 * self.geometry.most_chains(*maxima) * self.geometry.copies + 32 * self.geometry.gangs

    def _allocate(self, tokens: int, merges: int, items: int) -> Records:
        self._sizes = record_sizes(RANK_EDGES + 2 * self.geometry.gangs + 1, tokens, merges, items, items)
        size = sum(self._sizes)
        self._buffer = self._zeros(size) if self.maxima else torch.empty(size, dtype=torch.int32, device=self.device)
        return Records(*self._buffer.split_with_sizes(self._sizes))

    def _waves(self, grids: list[int]) -> tuple[Wave, ...]:
        """`grids` has the plain kernel's wide and narrow grid for each wave."""
        gangs = self.geometry.gangs
        return tuple(
            Wave(Launch(gangs, RANK_EDGES + i // 2 * gangs), Launch(grids[i], i), Launch(grids[i + 1], i + 1))
            for i in range(0, len(grids), 2)
        )

    def _exact_schedule(self, work: Work) -> Schedule:
        records = self._allocate(len(work.entries), len(work.merges), len(work.queued))
        return Schedule(records, self._waves(work.rank_sizes), len(work.merges), work.slots)

    def _fixed_schedule(self, maxima: Maxima) -> Schedule:
        geometry, tokens = self.geometry, maxima.tokens
        waves = 2 if maxima.requests > 1 and geometry.shape.page else 1
        return Schedule(
            self._allocate(tokens, tokens, self._most_items(maxima)),
            self._waves(list(geometry.plain_grids(*maxima)) * waves),
            min(tokens, 4 * geometry.workers),
            geometry.most_slots(tokens, MAX_CONTEXT),
        )

    def _write(self, work: Work) -> None:
        at = Records(0, *itertools.accumulate(self._sizes[:-1]))
        size, target = at.ranked + work.ranked.size, self._buffer
        staged, host = (target, target.numpy()) if self.device.type == "cpu" else self._staging(size)
        host[: at.entries] = len(work.queued)  # ranges that no item needs are empty
        host[0] = host[RANK_EDGES] = 0
        host[1 : 1 + len(work.rank_sizes)] = list(itertools.accumulate(work.rank_sizes))
        host[RANK_EDGES + 1 :][: work.queue_sizes.size] = work.queue_sizes.cumsum()
        host[at.merges] = len(work.merges)
        tables = work.entries, work.merges, work.queued, work.ranked
        for start, records in zip((at.entries, at.merges + 1, at.queued, at.ranked), tables):
            host[start : start + records.size] = records.reshape(-1)
        if staged is not target:
            target[:size].copy_(staged, non_blocking=True)


@never_compiled
def plan_attention(
    cu_seqlens_q: Tensor,
    seqused_k: Tensor,
    block_table: Tensor | None,
    *,
    num_q_heads: int,
    num_kv_heads: int,
    head_dim: int,
    page_size: int,
    causal: bool = True,
    window: int | None = None,
    dtype: torch.dtype = torch.bfloat16,
    device: torch.device | str | None = None,
    max_tokens: int | None = None,
    max_requests: int | None = None,
) -> Plan:
    """Spread a batch over the SMs, and find the pages that its requests share. A plan changes speed, never bits.

    The three tensors are those of `paged_attention`. Give them on the host, with `device`, and nothing waits
    for the GPU. `dtype` is q's. With `max_tokens` and `max_requests`, `Plan.update` works in place and q may be
    padded; if only one is given, the other is this batch's.
    """
    requests = check_batch_tensors(cu_seqlens_q, seqused_k, block_table, None)
    limits.check_heads("num_q_heads", num_q_heads, "num_kv_heads", num_kv_heads)
    limits.check_dim("head_dim", head_dim)
    limits.check_window(window, causal)
    if page_size < 1:
        raise ValueError(f"page_size must be at least 1, got {page_size}")
    if dtype not in (*FLOATS, FP8):
        raise ValueError(f"dtype must be one of {FLOATS}, got {dtype}")
    device = torch.device(device or (seqused_k if block_table is None else block_table).device)
    if device.type == "cuda" and device.index is None:
        device = torch.device("cuda", torch.cuda.current_device())
    maxima = None
    if max_tokens is not None or max_requests is not None:
        maxima = Maxima(
            int(cu_seqlens_q[-1]) if max_tokens is None else max_tokens,
            requests if max_requests is None else max_requests,
        )
        limits.check_count("max_tokens", maxima.tokens, limits.MAX_TOKENS, "tokens")
        limits.check_count("max_requests", maxima.requests, limits.MAX_REQUESTS, "requests")
    page = None if block_table is None else page_size
    geometry = make_geometry((num_q_heads, num_kv_heads), head_dim, dtype, page, causal, window, device)
    return Plan(geometry, page_size, device, maxima, read_batch(cu_seqlens_q, seqused_k, block_table, causal))
