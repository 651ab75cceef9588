"""What a step of the engine costs the host on a GPU: `python tests/support/host_time.py`.

SmolLM2-135M's shape runs without graphs on the real launchers, over a driver that returns at once. Tensors come from
torch's CPU allocator. The embedding is left out, since its few torch ops would compute on the CPU.
"""

import statistics
import time
from unittest import mock

import ptx_on_cpu
import torch
from tiny_llama import chunk

from prefixattn.bench.cases.llama import SMOLLM2_135M
from prefixattn.model.engine.runner import Runner
from prefixattn.model.llama import Llama
from prefixattn.ops import attention, write

STEPS = {"decode": (2047, 1), "hit": (2032, 16), "miss": (0, 2048)}


def measure(runner, cached, fresh, rounds=200):
    """The launches of one step, and its median milliseconds."""
    chunks, times = [chunk(cached, fresh, 128)], []
    embedded = torch.zeros(fresh, 576).bfloat16(), torch.zeros(fresh, 64)
    runner.model.embed = lambda *_: embedded
    for _ in range(rounds):
        before, start = ptx_on_cpu.count_launches(), time.perf_counter()
        runner.run(chunks)
        times.append(time.perf_counter() - start)
    return ptx_on_cpu.count_launches() - before, 1000 * statistics.median(times)


if __name__ == "__main__":
    torch.set_num_threads(1)
    with (
        ptx_on_cpu.target(90, run=False),
        # On a card the host cannot see values, and so spends nothing on checking them.
        mock.patch.object(attention._Prepared, "_read_batch", lambda *_: None),
        mock.patch.object(write, "_check_values", lambda *_: None),
    ):
        runner = Runner(Llama(SMOLLM2_135M, torch.device("cpu"), torch.bfloat16, "hopper"), 128, 16)
        for name, step in STEPS.items():
            print("{}: {} launches, {:.2f} ms".format(name, *measure(runner, *step)))
