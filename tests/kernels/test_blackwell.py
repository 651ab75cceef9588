"""Triton's tcgen05 code has a race before release 3.8, so there our dots take mma.sync. No GPU is needed."""

import re

import compile_report
import pytest
import torch
import triton
import triton.language as tl
from attention_tools import patched

from prefixattn.bench.batches import Format, make_inputs, own
from prefixattn.kernels import launch
from prefixattn.ops import layers
from prefixattn.ops.dispatch import tilings

RACY = min(launch.RELEASE, (3, 7))  # the installed release, if it has the race


@triton.jit
def _someone_elses(x):
    where = x + tl.arange(0, 64)[:, None] * 64 + tl.arange(0, 64)[None, :]
    tl.store(where, tl.dot(tl.load(where), tl.load(where)).to(tl.bfloat16))


def multiply():
    layers.matmul(*torch.zeros(2, 128, 256, dtype=torch.bfloat16), backend="triton")


def attend():
    make_inputs([own(200, 30)], Format(4, 1, 64), "cpu").attend("triton")


def instructions(release, *calls):
    """The tensor-core instructions of each kernel that has any, for sm_100."""
    with patched(launch, "RELEASE", release), compile_report.target(100) as reports:
        for call in calls:
            call()
    assert all("sm_100" in report.sass for report in reports)
    found = [set(re.findall(r"\b(?:UTC)?HMMA\b", report.sass)) for report in reports]
    return ["tcgen05" if "UTCHMMA" in names else "mma.sync" for names in found if names]


@pytest.mark.compiler
def test_a_triton_with_the_race_gives_our_kernels_no_tcgen05_and_leaves_others_theirs():
    def other():
        _someone_elses[1,](torch.zeros(64, 64, dtype=torch.bfloat16))

    assert instructions(RACY, multiply, attend, other) == ["mma.sync"] * 3 + ["tcgen05"]


@pytest.mark.compiler
@pytest.mark.sweep
def test_a_later_triton_gives_them_tcgen05_from_the_same_cache():
    assert instructions(RACY, multiply, attend) == ["mma.sync"] * 3
    assert instructions((3, 8), multiply, attend) == ["tcgen05"] * 3


@pytest.mark.parametrize("release", [(3, 6), (3, 7), (3, 8), (3, 9)], ids=str)
def test_only_cards_with_tcgen05_are_held_back_and_only_before_3_8(release):
    with patched(launch, "RELEASE", release):
        held = [card for card in (80, 86, 89, 90, 100, 103, 110, 120, 121) if tilings.compile_as(card)]
    assert held == ([100, 103, 110] if release < (3, 8) else [])
