from unittest import mock

import compile_report
import ptx_on_cpu
import pytest
import torch
from tiny_llama import chunk, make_engine
from triton.runtime import JITFunction

from prefixattn.kernels.layers.matmul import TILES
from prefixattn.ops import layers

pytestmark = pytest.mark.compiler

SMALLEST_SHARED_MEMORY = 99 * 1024  # for one program on sm_86 and sm_89


def compile_llama_3_8b_layers(capability):
    """The reports of a warm-up, and of any compilation that other row counts cause after it."""

    def empty(*shape, dtype=torch.bfloat16):
        return torch.empty(shape, dtype=dtype)

    def run(rows):
        layers.matmul(empty(rows, 4096), weight, residual=empty(rows, 4096), backend="triton")
        layers.matmul(empty(rows, 4096), qkv_weight, backend="triton")
        layers.matmul(*(empty(n, 64, dtype=torch.float32) for n in (rows, 64)), backend="triton")
        layers.rms_norm(empty(rows, 4096), empty(4096), 1e-5, backend="triton")
        layers.rope(empty(rows, 48, 128)[:, :40], empty(rows, 128, dtype=torch.float32), backend="triton")
        layers.gated_matmul(empty(rows, 4096), empty(28672, 4096), backend="triton")
        layers.gated_silu(empty(rows, 28672), backend="triton")
        layers.log_softmax(empty(rows, 128256), backend="triton")

    weight, qkv_weight = empty(4096, 4096), empty(6144, 4096)
    with compile_report.target(capability) as reports:
        layers.warm_up_matmul(weight, 1024, with_residual=True, backend="triton")
        layers.warm_up_matmul(qkv_weight, 1024, backend="triton")
        layers.warm_up_matmul(empty(28672, 4096), 1024, gated=True, backend="triton")
        run(5)
        warm = len(reports)
        for rows in (1, 2, 16, 17, 32, 33, 64, 100, 256, 500, 875, 1024):
            run(rows)
    return reports[:warm], reports[warm:]


@pytest.mark.parametrize("capability", [86, pytest.param(90, marks=pytest.mark.slow)])
def test_kernels_compile_cleanly_and_only_during_warm_up(capability):
    warm_up, later = compile_llama_3_8b_layers(capability)
    assert len(warm_up) > len(TILES) + 5
    assert later == []
    for report in warm_up:
        assert (report.spilled, report.warnings) == (0, []), report.name
        assert capability == 90 or report.shared <= SMALLEST_SHARED_MEMORY


def compile_engine(capability):
    """The names of the kernels that an engine compiles in its warm-up, and after it."""
    with compile_report.target(capability) as reports:
        runner = make_engine(config={"num_hidden_layers": 1}, backend="hopper" if capability == 90 else "triton").runner
        runner.warm_up(64)
        warm = len(reports)
        for requests, fresh, start in [(1, 1, 0), (2, 16, 1), (16, 1, 255), (17, 2, 500), (33, 1, 16), (1, 33, 900)]:
            chunks = [chunk(start, fresh, 64)] * requests
            logits = runner.model.logits(runner.run(chunks))
            layers.log_softmax(logits, index=torch.zeros(requests, dtype=torch.int64), backend="triton")
    names = [report.name for report in reports]
    return names[:warm], names[warm:]


@pytest.mark.parametrize("capability", [pytest.param(80, marks=pytest.mark.slow), 90])
def test_an_engine_compiles_nothing_after_its_warm_up(capability):
    warm_up, later = compile_engine(capability)
    assert {"attend", "write", "_matmul_kernel", "_log_softmax_kernel"} <= set(warm_up)
    assert later == []


@pytest.mark.skipif(torch.cuda.is_available(), reason="the stand-in driver cannot load beside a real one")
def test_a_layer_takes_seven_launches_beside_attention_and_none_asks_triton_again():
    chunks = [chunk(100, 5, 64)]
    with ptx_on_cpu.target(90, run=False):
        runner = make_engine(config={"num_hidden_layers": 3}, backend="hopper").runner
        runner.run(chunks)
        before = ptx_on_cpu.count_launches()
        with mock.patch.object(JITFunction, "run", side_effect=AssertionError):
            runner.run(chunks)
    assert ptx_on_cpu.count_launches() - before == 3 * (7 + 1)
