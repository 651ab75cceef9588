"""Compile kernels for a GPU that is not there, and say what the compiler made of them.

    with compile_report.target(90) as reports:   # or 80, 89, 100
        op(*cpu_tensors, backend="triton")       # every launch inside is compiled, reported and not run

A line per kernel: shared memory, registers, spills, and any ptxas warning. Warning C7510 means that
the wgmma instructions were serialized. With sass=FOLDER the machine code is saved too.
`plain_kernel` compiles the plain attention kernel alone, and counts the instructions in its tile loop.

It cannot share a process with kernels_on_cpu, so a test that uses it has the marker `compiler`.
"""

import contextlib
import re
import subprocess
import tempfile
from collections import Counter
from pathlib import Path
from types import SimpleNamespace
from typing import NamedTuple
from unittest import mock

import torch
import triton
from attention_tools import patched, sms
from triton.backends.compiler import GPUTarget
from triton.backends.nvidia.compiler import get_ptxas, sm_arch_from_capability
from triton.runtime import JITFunction, driver

from prefixattn.kernels.attention import triton as triton_kernel
from prefixattn.kernels.launch import Launcher
from prefixattn.ops import backends


class Loop(NamedTuple):
    """Machine instructions in one turn of a loop, for one warp."""

    instructions: int
    skippable: int  # of those, behind a branch; in our tile loop they are the mask, which most tiles do not need
    tensor_core: int
    barriers: int
    shared_stores: int
    spills: int  # loads and stores of local memory
    async_loads: int


def loops(sass):
    """The text of each loop in a kernel's machine code, from its label to its jump back."""
    labels = {match[1]: match.start() for match in re.finditer(r"^(\.L_x_\d+):", sass, re.MULTILINE)}
    jumps = re.finditer(r"BRA.*`\((?P<label>\.L_x_\d+)\)", sass)
    return [sass[labels[jump["label"]] : jump.end()] for jump in jumps if labels[jump["label"]] < jump.start()]


def innermost(texts):
    return [text for text in texts if not any(other != text and other in text for other in texts)]


def opcodes(sass):
    return Counter(re.findall(r"^\s+/\*[0-9a-f]{4,}\*/\s+(?:@!?\w+\s+)?([A-Z0-9_]+)", sass, re.MULTILINE))


def _count(loop):
    count = opcodes(loop)
    jumped_over = re.finditer(r"BRA.*`\((\.L_x_\d+)\)((?s:.*?))^\1:", loop, re.MULTILINE)
    return Loop(
        instructions=count.total(),
        skippable=sum(opcodes(match[2]).total() for match in jumped_over),
        tensor_core=count["HMMA"] + count["HGMMA"],
        barriers=count["BAR"],
        shared_stores=count["STS"] + count["STSM"],
        spills=count["LDL"] + count["STL"],
        async_loads=count["LDGSTS"],
    )


def tensor_core_loops(sass):
    """The counts of each innermost loop that uses the tensor cores."""
    return [_count(loop) for loop in innermost([loop for loop in loops(sass) if re.search(r"\bHG?MMA\b", loop)])]


def _report(kernel, capability, sass):
    with tempfile.TemporaryDirectory() as folder:
        ptx, cubin = Path(folder, "kernel.ptx"), Path(folder, "kernel.cubin")
        ptx.write_text(kernel.asm["ptx"])
        fused = str(kernel.metadata.enable_fp_fusion).lower()
        flags = ["-v", f"--fmad={fused}", f"--gpu-name={sm_arch_from_capability(capability)}"]
        command = [get_ptxas(capability).path, *flags, ptx, "-o", cubin]
        log = subprocess.run(command, capture_output=True, text=True, check=True).stderr
        cubin.write_bytes(kernel.asm["cubin"])  # the code that a card gets, since Triton gives ptxas more flags
        command = [triton.knobs.nvidia.nvdisasm.path, "-c", cubin]
        code = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    report = SimpleNamespace(
        name=kernel.name,
        shared=kernel.metadata.shared,
        registers=int(re.search(r"(\d+) registers", log)[1]),
        spilled=int(re.search(r"(\d+) bytes spill stores", log)[1]),
        warnings=re.findall(r"C75\d\d.*", log),
        sass=code,
        ir=kernel.asm["ttgir"],
    )
    facts = f"{report.shared} bytes shared, {report.registers} registers, {report.spilled} bytes spilled"
    print(f"{kernel.name} sm_{capability}: {facts}", *report.warnings)
    if sass:
        Path(sass).mkdir(exist_ok=True)
        Path(sass, f"{kernel.name}.sass").write_text(code)
    return report


@contextlib.contextmanager
def target(capability=90, sass=None):
    """Yields a list that gains one report per distinct compilation."""
    absent_gpu = SimpleNamespace(
        get_current_target=lambda: GPUTarget("cuda", capability, 32),
        get_current_device=lambda: capability,  # keeps each target's compilations apart
        get_current_stream=lambda device=None: 0,
        get_active_torch_device=lambda: torch.device("cpu"),
    )
    run, seen, reports = JITFunction.run, set(), []

    def compile_only(self, *args, warmup, **kwargs):
        kernel = run(self, *args, warmup=True, **kwargs)
        if kernel.hash not in seen:
            seen.add(kernel.hash)
            reports.append(_report(kernel, capability, sass))

    with (
        mock.patch.object(driver, "_active", absent_gpu),
        mock.patch.object(JITFunction, "run", compile_only),
        patched(backends, "capability", lambda device: capability),
        sms(132),
    ):
        yield reports


def plain_kernel(capability, inputs, narrow=False):
    """The report of the plain kernel for a call's wide items or its narrow ones, with its tile loop as `loop`."""
    launch = Launcher.__call__

    def launch_that_one(self, *args):
        if self.kernel is triton_kernel.attend and self.constants[-1] == narrow:
            launch(self, *args)

    with target(capability) as reports, mock.patch.object(Launcher, "__call__", launch_that_one):
        inputs.attend("triton")
    (report,) = reports
    (report.loop,) = tensor_core_loops(report.sass)
    print(report.loop)
    return report
