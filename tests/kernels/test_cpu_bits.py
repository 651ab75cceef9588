"""Every CPU gives the same bits, whatever its instruction set, its threads and their floating-point mode."""

import json
import os
import subprocess
import sys

import cpu_digests
import pytest
import torch
from attention_tools import torch_threads

from prefixattn.kernels.cpu.primitives import target
from prefixattn.ops import layers

# A change of the arithmetic changes these. Print the new ones with tests/support/cpu_digests.py.
DIGESTS = {
    "attention bfloat16": "295c13c29675",
    "attention bfloat16, options": "7a7cecd00ca2",
    "attention bfloat16, FP8": "d983014b97d8",
    "layers bfloat16": "d7e3689aef02",
    "engine bfloat16": "b37e8e050301",
    "attention float16": "5dbe0bf5450d",
    "attention float16, options": "549d5f8d396c",
    "attention float16, FP8": "c1ca15d34abc",
    "layers float16": "286ae46e98d4",
    "engine float16": "378e2033fbe5",
    "attention float32": "c744faa33e3c",
    "attention float32, options": "50d2f5ec3677",
    "attention float32, FP8": "16c7c097e2ed",
    "layers float32": "e7607d02e0db",
    "engine float32": "f3368d836a94",
}
X86_TARGETS = {
    "x86-64": ([], "default"),  # no fma and no float16
    "haswell": (["avx2", "fma", "f16c"], "avx2"),
    "skylake-avx512": (["avx512f", "avx512bw", "avx512dq", "avx512vl", "fma", "f16c"], "avx512"),
}


@pytest.mark.parametrize("threads", [1, 2, 7])
def test_this_machine_reproduces_the_digests(threads):
    with torch_threads(threads):
        assert cpu_digests.all_digests() == DIGESTS


def test_the_callers_floating_point_mode_changes_no_bit_and_is_kept():
    x, weight = torch.full((40, 64), 2.0**-100), torch.full((4000, 64), 2.0**-40)  # each product is subnormal
    for flush in True, False:
        torch.set_flush_denormal(flush)
        with torch_threads(3):
            out = layers.matmul(x, weight, backend="cpu")
        assert not out.view(torch.int32).any()
        assert (x[0, 0] * weight[0, 0]).view(torch.int32) == (0 if flush else 512)


@pytest.mark.slow
@pytest.mark.parametrize("name", X86_TARGETS)
def test_code_for_another_instruction_set_reproduces_the_digests(name):
    features, torch_capability = X86_TARGETS[name]
    if not target.IS_X86 or not set(features) <= set(target.FEATURES):
        pytest.skip("this CPU cannot run it")
    environment = {
        "NUMBA_CPU_NAME": name,
        "NUMBA_CPU_FEATURES": ",".join(f"+{feature}" for feature in features),
        "ATEN_CPU_CAPABILITY": torch_capability,
        "OMP_NUM_THREADS": "1",
    }
    printed = subprocess.check_output([sys.executable, cpu_digests.__file__], env=os.environ | environment)
    assert json.loads(printed) == DIGESTS
