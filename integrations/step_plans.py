"""What the servers' back ends share: a step's plans, one for each kind of layer that the model has."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from prefixattn.ops import Plan, plan_attention


class LayerKind(NamedTuple):
    """Under the names that `plan_attention` takes."""

    num_q_heads: int
    num_kv_heads: int
    head_dim: int
    window: int | None
    causal: bool = True


class Room(NamedTuple):
    tokens: int
    requests: int
    columns: int  # of the block table


class StepPlans:
    """Its plans keep their memory, so a CUDA graph of one step serves any later one that fits the room."""

    def __init__(self, room: Room, page_size: int, dtype: torch.dtype) -> None:
        self.room, self._page_size, self._dtype = room, page_size, dtype
        self._plans: dict[LayerKind, Plan] = {}

    def __getitem__(self, kind: LayerKind) -> Plan:
        return self._plans[kind]

    def update(self, kinds: Iterable[LayerKind], starts: Tensor, keys: Tensor, table: Tensor, tokens: int) -> None:
        """Plan a batch, whose `tokens` count the rows of q with their padding.

        A bad batch fails a device-side assertion, here or in the first call with each plan.
        """
        is_narrow = table.shape[1] < self.room.columns
        for kind in kinds:
            if kind not in self._plans:
                self._plans[kind] = self._make_plan(kind, starts, keys, table)
                if tokens == self.room.tokens and not is_narrow:
                    continue
            plan = self._plans[kind]
            # The first call makes the same checks. Only a table narrower than the plan's is a limit that it cannot see.
            plan.checks_values = is_narrow
            try:
                plan.update(starts, keys, table, padded_to=tokens)
            finally:
                plan.checks_values = True

    def _make_plan(self, kind: LayerKind, starts: Tensor, keys: Tensor, table: Tensor) -> Plan:
        if missing := self.room.columns - table.shape[1]:  # a plan in a graph cannot widen its table later
            table = torch.nn.functional.pad(table, (0, missing))
        sizes: dict[str, Any] = {
            "page_size": self._page_size,
            "max_tokens": self.room.tokens,
            "max_requests": self.room.requests,
        }
        return plan_attention(starts, keys, table, **kind._asdict(), **sizes, dtype=self._dtype)
