"""A plan, made once per step and used by every layer, and the checks that a call and its plan belong together."""

import itertools
import weakref
from typing import NamedTuple, NoReturn

import numpy as np
import torch
from torch import Tensor

from prefixattn.counts import check_count

from ..backends import is_capturing
from ..checks.assertions import assert_on_device
from ..checks.batch import Batch, check_batch_tensors, read_batch
from ..dispatch.library import never_compiled
from .geometry import Geometry, Maxima, Schedule
from .tasks import count_keys, make_tasks

# An op cannot take a Python object, and integers that change would make torch.compile start again. So it takes
# a host tensor that holds a plan's number.
_plans: "weakref.WeakValueDictionary[int, Plan]" = weakref.WeakValueDictionary()
_numbers = itertools.count()
_STALE = "plan was made for other cu_seqlens_q, seqused_k or block_table: call plan.update"


class Sizes(NamedTuple):
    """What a batch needs, or what a call's tensors hold."""

    tokens: int
    requests: int
    slots: int  # of one request
    pages: int  # of the pool


class Plan:
    """See `plan_attention`, which makes a `HostPlan` or a `DevicePlan`.

    `cu_seqlens_q`, `seqused_k` and `block_table` are the batch's, on the plan's device. With maxima they keep their
    addresses, and are padded to `max_requests` with empty requests.
    """

    planner: str
    cu_seqlens_q: Tensor
    seqused_k: Tensor
    block_table: Tensor | None
    shares: bool  # or may, after an update
    checks_values = True  # False leaves out the device planner's assertions; its kernels are safe without them

    def __init__(self, geometry: Geometry, page_size: int, device: torch.device, maxima: Maxima | None) -> None:
        self.geometry, self.page_size, self.device, self.maxima = geometry, page_size, device, maxima
        self.captured: set[Sizes] = set()  # the calls with it that lie in CUDA graphs
        self.version = number = next(_numbers)  # no other batch of any plan has it
        self.handle, _plans[number] = torch.from_numpy(np.array([number])), self
        self._requests, self._padded_to = 0, maxima and maxima.tokens

    def __reduce_ex__(self, protocol: object) -> NoReturn:
        raise TypeError("a plan cannot be copied or pickled: make another with plan_attention")

    @staticmethod
    def of(handle: Tensor) -> "Plan":
        return _plans[handle.tolist()[0]]

    @property
    def schedule(self) -> Schedule:
        raise NotImplementedError

    @property
    def workspace_bytes(self) -> int:
        """The records, and the partial states that each call allocates while it runs."""
        return 4 * (sum(map(len, self.schedule.records)) + self.schedule.partials * self.geometry.shape.partial_size)

    @property
    def keys_read(self) -> int:
        """How many keys one call loads for each KV head, in whole tiles. Reading it may wait for the device."""
        return count_keys(self.schedule.items(), self.geometry) // self.geometry.head_groups

    @property
    def keys_read_unshared(self) -> int:
        """What `keys_read` would be if no pages were shared."""
        return count_keys(make_tasks(self._on_host(), self.geometry, None).fields, self.geometry)

    @never_compiled
    def update(
        self, cu_seqlens_q: Tensor, seqused_k: Tensor, block_table: Tensor | None, *, padded_to: int | None = None
    ) -> None:
        """Plan another batch. With maxima this happens in place, so that a captured graph serves the new batch.

        `padded_to` lowers `max_tokens` for this batch, which saves the time of the padding that q does not have.
        """
        requests = check_batch_tensors(cu_seqlens_q, seqused_k, block_table, None)
        if (block_table is None) != (self.geometry.shape.page is None):
            raise ValueError("block_table must be None for every batch of a plan, or for none")
        if self.maxima:
            padded_to = self.maxima.tokens if padded_to is None else padded_to
            check_count("padded_to", padded_to, most=self.maxima.tokens, of="tokens")
            if requests > self.maxima.requests:
                raise ValueError(
                    f"the batch has {requests} requests, and the plan has max_requests={self.maxima.requests}"
                )
        elif padded_to is not None:
            raise ValueError("padded_to needs a plan that has max_tokens")
        elif self.captured:
            raise ValueError("a plan in a CUDA graph can be updated only if it has max_tokens and max_requests")
        if self.captured and block_table is not None and self.block_table is not None:
            check_count("block_table", block_table.shape[1], most=self.block_table.shape[1], of="columns, in a graph,")
        self._replan(cu_seqlens_q, seqused_k, block_table, padded_to)
        self._requests, self._padded_to = requests, padded_to
        self._columns = 0 if block_table is None else block_table.shape[1]
        self.version, self._own_writes = next(_numbers), self._count_writes()

    def schedule_for(self, geometry: Geometry, device: torch.device, call: Sizes, shifted: bool) -> Schedule:
        """Checks that the plan suits a call. If that is `shifted` by a `first_slot`, the plan cannot know its slots."""
        # The workers are left out, since torch's count of threads may have changed.
        if (geometry.shape, geometry.window, device) != (self.geometry.shape, self.geometry.window, self.device):
            made, needed = _facts(self.geometry, self.device), _facts(geometry, device)
            name = next(name for name in made if made[name] != needed[name])
            raise ValueError(f"plan was made for {name}={made[name]}, and this call has {name}={needed[name]}")
        if self._count_writes() != self._own_writes:
            raise ValueError(
                "the plan's own cu_seqlens_q, seqused_k or block_table was changed: call plan.update instead"
            )
        self._check_sizes(call, shifted)
        if is_capturing(device):
            self.captured.add(call)
        return self.schedule

    def check_values(self, starts: Tensor, keys: Tensor, table: Tensor | None, on_host: Batch | None) -> None:
        """Compare a call's batch with the plan's: on the host if that has it, and otherwise with no wait."""
        is_own = starts.data_ptr() == self.cu_seqlens_q.data_ptr() and keys.data_ptr() == self.seqused_k.data_ptr()
        if is_own and (table is None or _same_rows(table, self.block_table)):
            return
        if on_host is None:
            from .device import compare

            own = self.cu_seqlens_q, self.seqused_k, self.block_table
            assert_on_device(compare((starts, keys, table), own, self.page_size), _STALE)
        elif not _same_batch(on_host, self._on_host()):
            raise ValueError(_STALE)

    def _on_host(self) -> Batch:
        """The batch as it was given. It may wait for the device."""
        count = self._requests
        table = None if self.block_table is None else self.block_table[:count, : self._columns]
        return read_batch(self.cu_seqlens_q[: count + 1], self.seqused_k[:count], table, self.geometry.shape.causal)

    def _replan(self, starts: Tensor, keys: Tensor, table: Tensor | None, padded_to: int | None) -> None:
        raise NotImplementedError

    def _check_sizes(self, call: Sizes, shifted: bool) -> None:
        raise NotImplementedError

    def _count_writes(self) -> int:
        return self.cu_seqlens_q._version + self.seqused_k._version + getattr(self.block_table, "_version", 0)


def _same_batch(call: Batch, planned: Batch) -> bool:
    count = len(planned.keys)
    same = (call.starts[: count + 1] == planned.starts).all() and (call.keys[:count] == planned.keys).all()
    if same and call.table is not None and planned.table is not None:
        width = min(call.table.shape[1], planned.table.shape[1])
        same = (call.table[:count, :width] == planned.table[:, :width]).all()
    return bool(same and call.starts[-1] == planned.starts[-1])


def _same_rows(table: Tensor, other: Tensor | None) -> bool:
    return other is not None and table.data_ptr() == other.data_ptr() and table.stride(0) == other.stride(0)


def _facts(geometry: Geometry, device: torch.device) -> dict[str, object]:
    """All that tells two plans' geometries apart, by the names that the user gave."""
    shape = geometry.shape
    return {
        "num_q_heads": shape.kv_heads * shape.group,
        "num_kv_heads": shape.kv_heads,
        "head_dim": shape.dim,
        "page_size": shape.page or "dense",
        "causal": shape.causal,
        "window": geometry.window,
        "dtype": "float32" if shape.tile < 128 and shape.dim <= 128 else "16 bits",
        "device": device,
        "SMs": geometry.workers,
    }
