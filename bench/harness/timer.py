"""Timing, on a CPU and on a GPU. Every call that the measurements make to `torch.cuda` is here."""

import gc
import math
import random
import statistics
import time
import traceback
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import NamedTuple

import torch
from torch import Tensor

from prefixattn.model.engine.graphs import paused_collector
from prefixattn.ops.backends import UnsupportedError

from .records import AbsentError, Row, UnableError, explain

Outputs = tuple[Tensor, ...]
Run = Callable[[], Outputs]
Announce = Callable[[str | None], None]

MIN_ROUNDS = 3


class Peaks(NamedTuple):
    tflops: float
    gbps: float


def shuffled(names: list[str], rounds: int) -> Iterator[str]:
    """A card is power limited, so what ran just before moves a time by a few percent. Shuffling evens that out."""
    order = random.Random(0)
    for _ in range(rounds):
        yield from order.sample(names, len(names))


class Timer:
    """Times by the host's clock. `announce` is told who is about to run, and so who is to blame for a crash."""

    device = torch.device("cpu")
    case_seconds = 1.5  # a slow case gets fewer rounds
    miss_tokens = 256  # of the prefix, computed along with the fresh ones: the last chunk of a miss

    def __init__(self, rounds: int, announce: Announce) -> None:
        self.rounds, self.announce = rounds, announce

    def reset(self) -> None:
        gc.collect()
        torch.manual_seed(0)

    def synchronize(self) -> None:
        """The CPU has no queue."""

    @contextmanager
    def attempt(self, row: Row) -> Iterator[None]:
        """Turns an error into the row's status, unless it has left the device unusable."""
        self.announce(row.name)
        try:
            yield
            self.synchronize()
        except (UnableError, UnsupportedError) as error:
            row.drop("unsupported", error)
        except AbsentError as error:
            row.drop("absent", error)
        except Exception as error:
            traceback.print_exc()
            self.synchronize()
            row.drop("failed", explain(error))

    def host_micros(self, call: Callable[[], object], repeats: int = 1) -> float:
        """Of one call, starting from an idle device and without waiting for it."""
        self.synchronize()
        start = time.perf_counter()
        for _ in range(repeats):
            call()
        return 1e6 * (time.perf_counter() - start) / repeats

    def count_rounds(self, seconds_each: float) -> int:
        return max(min(int(self.case_seconds / seconds_each), self.rounds), MIN_ROUNDS)

    def first_run(self, prepare: Callable[[], Run]) -> tuple[Run, Outputs, int | None]:
        """Also the most memory that it took beside its outputs, where the allocator counts that."""
        run = prepare()
        return run, run(), None

    def capture(self, run: Run) -> tuple[Run, Outputs, float]:
        """What `time_rounds` takes, its outputs, and roughly its seconds. `run` must have run, and must outlive it."""
        start, outputs = time.perf_counter(), run()
        self.synchronize()
        return run, outputs, time.perf_counter() - start

    def time_rounds(self, replays: Mapping[str, Callable[[], object]], rounds: int) -> dict[str, list[float]]:
        """Microseconds of each round."""
        times: dict[str, list[float]] = {name: [] for name in replays}
        for name in shuffled(list(replays), rounds):
            self.announce(name)
            times[name].append(self.host_micros(replays[name]))
        return times

    def peaks(self, dtype: torch.dtype) -> Peaks | None:
        """None for a CPU, where the cases fit in cache and the implementations compute in different types."""
        return None


class GpuTimer(Timer):
    """Times graph replays by device events, each from a cold L2."""

    case_seconds = 10.0
    miss_tokens = 8192

    def __init__(self, rounds: int, announce: Announce) -> None:
        super().__init__(rounds, announce)
        self.device = torch.device("cuda", torch.cuda.current_device())
        card = torch.cuda.get_device_properties(self.device)
        self.flush_bytes = 5 * card.L2_cache_size
        self.peak_side = min(256 * card.multi_processor_count, 8192)  # of the product that sets the arithmetic peak
        self._stream = torch.cuda.Stream()  # torch's own for captures is on whichever device was captured on first
        self._peaks: dict[torch.dtype, Peaks] = {}

    def reset(self) -> None:
        super().reset()
        torch.cuda.empty_cache()

    def synchronize(self) -> None:
        torch.cuda.synchronize()

    def first_run(self, prepare: Callable[[], Run]) -> tuple[Run, Outputs, int | None]:
        gc.collect()
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        run, outputs, _ = super().first_run(prepare)
        return run, outputs, max(torch.cuda.max_memory_allocated() - before - sum(out.nbytes for out in outputs), 0)

    def capture(self, run: Run) -> tuple[Run, Outputs, float]:
        graph = torch.cuda.CUDAGraph()
        with paused_collector(), torch.cuda.graph(graph, stream=self._stream):
            outputs = run()
        for output in outputs:
            output.fill_(math.nan)  # what the replay leaves unwritten must show

        def replay() -> Outputs:
            graph.replay()
            return outputs

        return super().capture(replay)

    def time_rounds(self, replays: Mapping[str, Callable[[], object]], rounds: int) -> dict[str, list[float]]:
        self.announce(None)
        flush = torch.empty(self.flush_bytes // 4, dtype=torch.int32, device=self.device)
        events: dict[str, list] = {name: [] for name in replays}
        for name in shuffled(list(replays), rounds):
            start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
            flush.sum()
            start.record()
            replays[name]()
            end.record()
            events[name].append((start, end))
        self.synchronize()
        return {name: [1000 * start.elapsed_time(end) for start, end in pairs] for name, pairs in events.items()}

    def peaks(self, dtype: torch.dtype) -> Peaks:
        """Of a large matrix product and a large copy, on random data: zeros run faster."""
        if dtype not in self._peaks:
            a, b, product = torch.randn(3, self.peak_side, self.peak_side, dtype=dtype, device=self.device)
            source, target = torch.randn(2, self.flush_bytes, device=self.device)
            calls = {"flops": lambda: torch.mm(a, b.T, out=product), "bytes": lambda: target.copy_(source)}
            micros = {name: statistics.median(times) for name, times in self.time_rounds(calls, 9).items()}
            self._peaks[dtype] = Peaks(
                2 * self.peak_side**3 / micros["flops"] / 1e6, 2 * source.nbytes / micros["bytes"] / 1e3
            )
        return self._peaks[dtype]
