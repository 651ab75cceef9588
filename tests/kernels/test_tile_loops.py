"""What the plain kernel's tile loop compiles to on cards that have only mma.sync. These are counts, not timings."""

import itertools

import pytest
import torch
from compile_report import plain_kernel

from prefixattn.bench.batches import Format, make_inputs, own

pytestmark = pytest.mark.compiler

SHARED_BYTES = {80: 163 << 10, 86: 99 << 10, 89: 99 << 10, 120: 99 << 10}
VARIANTS = {
    "bfloat16": {},
    "float16": {"dtype": torch.float16},
    "window": {"window": 300},
    "dense": {"dense": True},
    "pages of 256": {"page": 256},
}


def compiled_loop(capability, dim, narrow=False, dense=False, window=None, **format):
    """With pages of 16 unless told otherwise. The kernel must fit the card."""
    inputs = make_inputs([own(600, 3)], Format(dim=dim, **format), "cpu", window=window)
    report = plain_kernel(capability, inputs.repaged(None) if dense else inputs, narrow)
    assert report.shared <= SHARED_BYTES[capability]
    return report.loop


def cases(*axes, always=None):
    return [pytest.param(*case, marks=() if case == always else pytest.mark.sweep) for case in itertools.product(*axes)]


@pytest.mark.parametrize(
    ("capability", "dim", "variant"), cases(SHARED_BYTES, [64, 128], VARIANTS, always=(89, 64, "bfloat16"))
)
def test_the_wide_loop_keeps_its_scores_in_registers(capability, dim, variant):
    loop = compiled_loop(capability, dim, **VARIANTS[variant])
    assert loop.barriers <= 3 and loop.async_loads
    assert (loop.shared_stores, loop.spills) == (0, 0)


@pytest.mark.parametrize(
    ("capability", "dim", "fp8"), [*cases(SHARED_BYTES, [256], [False]), *cases([89, 120], [64, 128, 256], [True])]
)
def test_dim_256_and_fp8_keep_them_there_too_and_spill_little(capability, dim, fp8):
    loop = compiled_loop(capability, dim, fp8=fp8)
    assert loop.barriers <= 3 and loop.async_loads and not loop.shared_stores
    assert loop.spills <= (40 if dim == 256 else 10)


@pytest.mark.parametrize(
    ("capability", "dim", "fp8"),
    [*cases(SHARED_BYTES, [64, 128, 256], [False], always=(89, 128, False)), *cases([89, 120], [128, 256], [True])],
)
def test_the_narrow_loop_loads_asynchronously(capability, dim, fp8):
    """Its warps share 16 rows, so its scores have to cross shared memory."""
    loop = compiled_loop(capability, dim, narrow=True, fp8=fp8)
    assert loop.async_loads and loop.barriers <= 21 and not loop.spills
