"""Sizes the device planner's buffers and grids, and launches its kernels. Importing this imports Triton."""

import functools
from typing import Any, NamedTuple

import torch
from torch import Tensor

from prefixattn.counts import cdiv
from prefixattn.kernels.attention.records import MAX_CONTEXT, KernelShape, power_of_two
from prefixattn.kernels.launch import Launcher
from prefixattn.kernels.planning import balance, batch, cuts, places, schedule, sharing

from ..dispatch.call import Call
from ..dispatch.kernel_args import on_device
from .buffers import int32s
from .geometry import MOST_QUEUES, NO_LAUNCH, RANK_EDGES, Geometry, Launch, Pass, Records, Schedule, record_sizes

LONG_QUEUE = 16  # tiles; starting a program of the Hopper kernel costs about one
DECODE_QUEUES = 3  # per SM, for a few decodes that may be long
TOKENS_PER_PROGRAM = 512  # of the scheduling kernel
SCAN = 1024  # runs that the cutting kernel reads at a time
PLAN_BLOCK, CALL_BLOCK = 256, 128  # runs that a scheduling program ranks, for a plan and for a call with none
LATER_PIECES = 64  # at most, for each queue
COPIERS = 8  # programs of the balancing kernel, for each pass
# A node is shared only if that saves a fifth of its tasks, so all nodes have at most four times the requests' tasks.
# Each of those may have to be cut once.
ITEMS_PER_TASK = 1 + 4 * 2


class _Launchers:
    def __init__(self, shape: KernelShape, queues: int, device: torch.device) -> None:
        lanes = max(power_of_two(queues), 32)
        self.read = _bind(device, Launcher(batch.read_batch, shape, num_warps=8))
        self.check = _bind(device, Launcher(batch.check_batch, shape.causal))
        self.share = _bind(device, Launcher(sharing.find_sharing, shape, num_warps=8))
        self.cut = _bind(device, Launcher(cuts.cut_runs, SCAN, PLAN_BLOCK, shape, num_warps=16))
        self.schedule = _bind(device, Launcher(schedule.schedule, PLAN_BLOCK, shape, num_warps=8))
        self.balance = _bind(
            device, Launcher(balance.balance, RANK_EDGES, queues, lanes, max(2 * lanes, 256), num_warps=1)
        )


def _bind(device: torch.device, launcher: Launcher) -> Any:
    """Takes the grid's two sizes, then the arguments."""
    return on_device(device, lambda stream, x, y, *args: launcher(x, y, stream, *args))


@functools.lru_cache(maxsize=256)
def launchers(shape: KernelShape, queues: int, device: torch.device) -> _Launchers:
    return _Launchers(shape, queues, device)


@functools.lru_cache(maxsize=256)
def comparer(page: int | None, device: torch.device) -> Any:
    return _bind(device, Launcher(batch.compare_batch, page, num_warps=8))


def compare(given: tuple, own: tuple, page: int) -> Tensor:
    """Whether two batches, each of `cu_seqlens_q`, `seqused_k` and a table or None, agree. A tensor of one element."""
    (starts, keys, table), (own_starts, own_keys, own_table) = given, own
    is_same = keys.new_ones(1)
    if table is None:
        comparer(None, keys.device)(len(keys), 1, starts, keys, None, 0, own_starts, own_keys, None, 0, 0, is_same)
    else:
        planned = own_starts, own_keys, own_table, own_table.stride(0), min(table.shape[1], own_table.shape[1])
        comparer(page, keys.device)(len(keys), 1, starts, keys, table, table.stride(0), *planned, is_same)
    return is_same


class CallLaunchers(NamedTuple):
    alone: Launcher  # for runs that fit one block
    cut: Launcher
    after_cut: Launcher


def call_launcher(shape: KernelShape) -> CallLaunchers:
    """For `schedule_call`."""
    return CallLaunchers(
        alone=Launcher(schedule.schedule, CALL_BLOCK, shape),
        cut=Launcher(cuts.cut_runs, SCAN, CALL_BLOCK, shape, num_warps=16),
        after_cut=Launcher(schedule.schedule, CALL_BLOCK, shape),
    )


def _cut_sizes(runs: int, block: int) -> list[int]:
    """Of the summaries and the tallies that `cut_runs` writes, in int32. Each is a multiple of 16 bytes."""
    return [cdiv(cuts.HEADER.value + runs * cuts.SUMMARY_SIZE.value, 4) * 4, cdiv(runs, block) * places.BINS.value]


class DevicePlanner:
    """One plan's buffers. `read` takes a batch, and `check` and `schedule` then work on that batch."""

    def __init__(self, geometry: Geometry, device: torch.device) -> None:
        self._geometry, self._device = geometry, device
        self._launch = launchers(geometry.shape, geometry.queues, device)
        self._is_sound = torch.ones(1, dtype=torch.int32, device=device)

    def allocate_tree(self, requests: int) -> None:
        self._most_requests, length = requests, cdiv(requests + 1, 4) * 4  # each part starts on 16 bytes
        sizes = [length * batch.DEPTHS.value, *_cut_sizes(2 * requests + 1, PLAN_BLOCK), length]
        sizes += [length] * len(sharing.Tree._fields)
        parts = int32s(self._device, sum(sizes), zeroed=False).split_with_sizes(sizes)
        self._hashes, self._summaries, self._tallies, self._top_pages, *tree = parts
        self._tree = None if self._geometry.shape.page is None else sharing.Tree(*tree)

    def allocate_records(self, tokens: int) -> None:
        geometry = self._geometry
        self._partials = geometry.most_partials(tokens, MAX_CONTEXT)
        self._later_pieces = LATER_PIECES * geometry.queues
        items = geometry.most_tasks(tokens, self._most_requests) * ITEMS_PER_TASK + self._later_pieces
        sizes = record_sizes(RANK_EDGES + 2 * geometry.queues + 1, tokens, tokens, *[items * geometry.head_groups] * 2)
        self._records = Records(*int32s(self._device, sum(sizes), zeroed=False).split_with_sizes(sizes))

    def read(
        self, starts: Tensor, keys: Tensor, table: Tensor | None, own: tuple[Tensor, Tensor, Tensor | None]
    ) -> None:
        """Copy the batch into the plan's `own` tensors, and find what its requests share."""
        geometry, requests, rows = self._geometry, len(keys), self._most_requests
        self._own, self._requests = own, requests
        columns, stride, own_stride = 0, 0, 0
        if table is not None and own[2] is not None:
            columns, stride, own_stride = table.shape[1], table.stride(0), own[2].stride(0)
        sizes = columns, requests, geometry.reach
        self._launch.read(
            rows + 1, 1, starts, keys, table, stride, *sizes, *own, own_stride, rows, self._hashes, self._top_pages
        )
        for step in range(sharing.STEPS if self._tree else 0):
            self._launch.share(requests, 1, step, *own, own_stride, *sizes, geometry.workers, self._hashes, self._tree)

    def check(self, tokens: int, slots: int, pool: int) -> Tensor:
        """Whether the batch is valid and fits those sizes, as a tensor of one element."""
        self._launch.check(
            1, 1, *self._own[:2], self._top_pages, self._is_sound, self._most_requests, tokens, slots, pool
        )
        return self._is_sound

    def schedule(self, tokens: int) -> Schedule:
        """The launches follow from `tokens` and the buffers alone, so a graph of them suits any later batch."""
        geometry, records, requests = self._geometry, self._records, self._requests
        runs = 2 * requests + 1 if self._tree else requests + 1
        lengths = *self._own[:2], requests, tokens, geometry.reach, self._tree
        cut = self._summaries, self._tallies
        self._launch.cut(1, 1, *cut, *lengths, geometry.workers, self._partials, self._later_pieces)
        self._launch.schedule(
            *(min(runs, 4 * geometry.workers), _token_programs(tokens, requests)),
            *(records.entries, records.merges, records.ranked, records.ranges),
            *(*lengths, *cut, geometry.workers, None, self._partials, self._later_pieces),
        )
        pass_count = 2 if self._tree and self._most_requests > 1 else 1
        self._launch.balance(pass_count, COPIERS, records.ranked, records.queued, records.ranges)
        wide, narrow = geometry.triton_grids(tokens, min(self._most_requests, tokens))
        passes = tuple(
            Pass(
                hopper=Launch(geometry.queues, RANK_EDGES + number * geometry.queues),
                wide=Launch(wide, 2 * number),
                narrow=Launch(narrow, 2 * number),
                decodes=NO_LAUNCH,
            )
            for number in range(pass_count)
        )
        return Schedule(records, passes, min(tokens, 4 * geometry.workers), self._partials)


def _token_programs(tokens: int, requests: int) -> int:
    return min(cdiv(max(tokens, 1), TOKENS_PER_PROGRAM * max(requests, 1)), 64)


def _count_queues(call: Call, geometry: Geometry, tasks: int, keys: int) -> int:
    """Long work goes to several programs per SM, so that the hardware evens out what the snake order did not."""
    tokens, requests = call.q.shape[0], call.seqused_k.shape[0]
    likely = min(tasks, requests * cdiv(call.max_seqlen_q or tokens, geometry.task_tokens)) * geometry.head_groups
    tiles = min(keys, geometry.reach) // geometry.shape.tile
    per_sm = min(likely * tiles // geometry.queues, 2 * tiles)
    # Decodes mostly run in graphs, whose hint is the longest context. Most programs for their cuts would stay idle.
    useful = max(likely // geometry.queues, DECODE_QUEUES) if tokens <= requests else MOST_QUEUES
    return geometry.queues * max(min(per_sm // LONG_QUEUE, useful, MOST_QUEUES), 1)


def schedule_call(stream: int, call: Call, geometry: Geometry, hopper: bool, launch: CallLaunchers) -> Schedule:
    """For a call with no plan. It shares nothing, and assigns items in snake order.

    Sizes alone bound the buffers. The hints choose grids and the room to split, so a wrong one is only slow.
    """
    tokens, requests = call.q.shape[0], call.seqused_k.shape[0]
    most_keys = MAX_CONTEXT if call.first_slot is not None and geometry.window else call.slots
    keys = min(call.max_seqlen_k or most_keys, most_keys)
    tasks, partials = geometry.most_tasks(tokens, requests), geometry.most_partials(tokens, keys)
    later_pieces = min(partials, tasks * (geometry.count_segments(keys) - 1), LATER_PIECES * geometry.queues)
    most_items = (tasks + later_pieces) * geometry.head_groups
    queues = (
        min(_count_queues(call, geometry, tasks, keys), most_items) if hopper else 1
    )  # the Triton kernel has one list
    runs = requests + 1
    sizes = record_sizes(queues + 1, tokens, tokens, most_items, 0) + _cut_sizes(runs, CALL_BLOCK)
    ranges, entries, merges, items, _, *cut = call.seqused_k.new_empty(sum(sizes)).split_with_sizes(sizes)
    lengths = call.cu_seqlens_q, call.seqused_k, requests, tokens, geometry.reach, None
    leading = _token_programs(tokens, requests), stream, entries, merges, items, ranges, *lengths
    trailing = geometry.workers, queues, partials, later_pieces
    # A launch of no programs only compiles, so that a batch of the other size will not have to.
    is_small = runs <= CALL_BLOCK
    if is_small or not launch.alone.used:
        launch.alone(runs if is_small else 0, *leading, None, None, *trailing)
    if not is_small or not launch.after_cut.used:
        launch.cut(0 if is_small else 1, 1, stream, *cut, *lengths, geometry.workers, partials, later_pieces)
        launch.after_cut(0 if is_small else runs, *leading, *cut, *trailing)
    wide, narrow = geometry.triton_grids(tokens, requests)
    only_pass = Pass(hopper=Launch(queues, 0), wide=Launch(wide, 0), narrow=Launch(narrow, 0), decodes=NO_LAUNCH)
    at_once = min(tokens, partials // 2, 4 * geometry.workers)
    return Schedule(Records(ranges, entries, merges, items, items), (only_pass,), at_once, partials)
