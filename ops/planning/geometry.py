"""What both planners know of a call, and what they hand to the launches."""

import math
from typing import Any, NamedTuple

import numpy as np
import torch

from prefixattn.counts import cdiv
from prefixattn.kernels.attention.records import (
    ITEM_ROWS,
    MAX_CONTEXT,
    NARROW_ROWS,
    Entry,
    Item,
    KernelShape,
    Merge,
    power_of_two,
    segment_start,
    tile_size,
)

from .. import backends
from ..checks import limits

BOUNDS = segment_start(np.arange(80))  # past the longest context in the smallest tiles
SEGMENT_OF = np.repeat(np.arange(len(BOUNDS) - 1, dtype=np.int32), np.diff(BOUNDS))
RANK_EDGES = 5  # a plan's ranges open with the Triton kernel's: wide and narrow items, in each of two passes
MOST_QUEUES = 8  # per SM, where the Hopper kernel has more programs than SMs


class Geometry(NamedTuple):
    shape: KernelShape
    window: int | None
    workers: int  # SMs

    @property
    def reach(self) -> int:
        """The window, or one that hides nothing."""
        return self.window or 2 * MAX_CONTEXT

    @property
    def task_tokens(self) -> int:
        """A task is one tile of rows over a run of keys. It holds whole tokens."""
        return ITEM_ROWS // self.shape.group

    @property
    def queues(self) -> int:
        """Lists of item records. A list has an SM for each head of a head group, and they work side by side."""
        return self.workers // self.shape.head_group

    @property
    def head_groups(self) -> int:
        """Records that it takes to cover all KV heads."""
        return self.shape.kv_heads // self.shape.head_group

    @property
    def partial_budget(self) -> int:
        return limits.WORKSPACE_BYTES // (4 * self.shape.partial_size)

    def most_tasks(self, tokens: int, requests: int) -> int:
        """With no sharing. Padding counts as one more request."""
        return min(tokens, tokens // self.task_tokens + requests + 1)

    def count_segments(self, keys: int) -> int:
        return int(SEGMENT_OF[max(min(keys, MAX_CONTEXT) - 1, 0) // self.shape.tile]) + 1

    def most_partials(self, tokens: int, keys: int) -> int:
        segments = self.count_segments(keys)
        return min(self.partial_budget, tokens * segments) if segments > 1 else 0

    def triton_grids(self, tokens: int, requests: int) -> tuple[int, int]:
        """Records to take at once, wide and narrow, when the items are not known. Idle programs cost little."""
        narrow_tokens = requests * (NARROW_ROWS // self.shape.group)
        wide = self.most_tasks(max(tokens - narrow_tokens, 0), requests) * self.head_groups
        narrow = requests * self.head_groups
        return min(max(wide, self.queues), 16 * self.queues), min(max(narrow, 4 * self.queues), 16 * self.queues)


def make_geometry(
    heads: tuple[int, int],
    dim: int,
    dtype: torch.dtype,
    page: int | None,
    causal: bool,
    window: int | None,
    device: torch.device,
) -> Geometry:
    (q_heads, kv_heads), workers = heads, backends.sm_count(device)
    head_group = math.gcd(kv_heads, workers)
    if not workers:
        # Each of torch's threads has a queue, and stands for an SM on every head.
        head_group, workers = kv_heads, kv_heads * torch.get_num_threads()
    shape = KernelShape(
        kv_heads=kv_heads,
        group=q_heads // kv_heads,
        head_group=head_group,
        dim=dim,
        width=max(16, power_of_two(dim)),
        tile=tile_size(dim, dtype.itemsize),
        page=page,
        causal=causal,
        partial_size=cdiv(q_heads * (dim + 2), 32) * 32,  # whole cache lines
    )
    return Geometry(shape, window and min(window, MAX_CONTEXT), workers)


class Maxima(NamedTuple):
    tokens: int
    requests: int


class Launch(NamedTuple):
    grid: int  # in records; each takes a program for each head of its group
    ranges_at: int


NO_LAUNCH = Launch(0, 0)


class Pass(NamedTuple):
    hopper: Launch
    wide: Launch
    narrow: Launch
    decodes: Launch  # of the 16-row kernel, in place of the Hopper one


class Records(NamedTuple):
    """Parts of one int32 buffer."""

    ranges: Any
    entries: Any
    merges: Any  # after their count
    queued: Any  # the items for the Hopper kernel,
    ranked: Any  # and for the Triton one


def record_sizes(ranges: int, tokens: int, merges: int, queued: int, ranked: int) -> list[int]:
    """Of the parts of `Records`, in int32. Each part starts on 16 bytes, or Triton would compile for either case."""
    item = len(Item._fields)
    sizes = ranges, tokens * len(Entry._fields), 1 + merges * len(Merge._fields), queued * item, ranked * item
    return [(size + 3) & ~3 for size in sizes]


class Schedule(NamedTuple):
    records: Records
    passes: tuple[Pass, ...]
    merges: int  # how many to take at once
    partials: int

    def items(self) -> Item:
        """All of a plan's, with an array for each field. It waits for the device."""
        size = int(self.records.ranges[RANK_EDGES - 1]) * len(Item._fields)
        return Item(*self.records.ranked[:size].cpu().numpy().reshape(-1, len(Item._fields)).T)
