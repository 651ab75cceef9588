"""What the real compiler makes of the attention kernels. No GPU is needed."""

import re
from dataclasses import replace

import compile_report
import pytest
import torch
from attention_tools import forget_calls

from prefixattn import ops
from prefixattn.bench.batches import Format, int32, make_inputs, own

pytestmark = pytest.mark.compiler

SHARED_BYTES = {80: 163 << 10, 89: 99 << 10, 90: 227 << 10}
EVERY_OPTION = {"window": 200, "softcap": 30.0, "sinks": torch.zeros(32), "alibi_slopes": torch.ones(32)}


def compile_ops(capability, backend, format, options):
    inputs = make_inputs([own(600, 3)], format, "cpu", **options)
    k = inputs.q[:, : format.kv_heads]
    scales = {name: value for name, value in options.items() if name.endswith("_scale")}
    with compile_report.target(capability) as reports:
        out, lse = inputs.attend(backend, return_lse=True) if options else (inputs.attend(backend), torch.zeros(3, 32))
        ops.write_kv(k, k, inputs.k_cache, inputs.v_cache, int32(range(3)), backend=backend, **scales)
        ops.merge_states(out, lse, out, lse, backend=backend)
    return reports


def compiled(capability, backend, format, **options):
    """The reports of the attention kernels, once all kernels have compiled and fit."""
    reports = compile_ops(capability, backend, format, options)
    assert {r.name for r in reports} == {"cut_runs", "schedule", "attend", "merge_partials", "write", "merge_results"}
    assert all(r.shared <= SHARED_BYTES[capability] and not r.warnings for r in reports)
    return [r for r in reports if r.name == "attend"]


def tile_loops(sass):
    """The innermost loops that hold the wgmma of both products, as text."""
    both = [loop for loop in compile_report.loops(sass) if loop.count("WARPGROUP.ARRIVE") == 2 and "EXIT" not in loop]
    return compile_report.innermost(both)


@pytest.mark.parametrize(
    ("format", "options"),
    [
        (Format(), {}),
        pytest.param(Format(dim=64, dtype=torch.float16), EVERY_OPTION, marks=pytest.mark.slow),
        pytest.param(Format(dim=256), {}, marks=pytest.mark.slow),
    ],
    ids=["usual", "every option", "dim 256"],
)
def test_the_hopper_kernel_has_a_clean_inner_loop(format, options):
    report, _ = compiled(90, "hopper", format, **options)
    loops = tile_loops(report.sass)
    assert len(loops) == 2  # one per warpgroup
    for loop in loops:
        assert not re.search(r"\b(LDL|STL|PRMT)\b", loop)


@pytest.mark.parametrize(
    ("capability", "format"),
    [(89, Format()), (80, Format(dim=32, dtype=torch.float32))],
    ids=["sm_89", "sm_80 float32"],
)
def test_the_triton_kernel_fits_the_card(capability, format):
    assert len(compiled(capability, "triton", format)) == 2


def count_compilations(backend):
    counts = []
    with compile_report.target(90) as reports:
        for dense in False, True:
            for size in 40, 1, 2, 16, 17, 32, 33:
                forget_calls()
                inputs = make_inputs([own(size * 15, size)] * size, Format(2, 1, 64), "cpu")
                if dense:
                    k_cache = inputs.k_cache.new_zeros(size, 1, 16 * size + 1, 64).transpose(1, 2)
                    inputs = replace(inputs, k_cache=k_cache, v_cache=k_cache.clone(), block_table=None)
                for plan in inputs.plan(), inputs.plan(max_tokens=2000), None:
                    inputs.attend(backend, plan=plan, max_seqlen_q=size)
                k, slots = inputs.q[:, :1], torch.arange(size * size + 1)[size % 2 :][: size * size]
                ops.write_kv(k, k, inputs.k_cache, inputs.v_cache, slots, backend=backend)
                counts.append(len(reports))
    return counts


@pytest.mark.parametrize("backend", [pytest.param("hopper", marks=pytest.mark.slow), "triton"])
def test_nothing_recompiles_after_the_first_call(backend):
    counts = count_compilations(backend)
    assert counts == [counts[0]] * 7 + [counts[7]] * 7 and counts[0] > 0
