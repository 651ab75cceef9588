"""What a run was made on. Results are published, so nothing here names a host or a path."""

import json
import os
import platform
import shutil
import subprocess
from importlib import metadata
from pathlib import Path
from typing import Any

import cpuinfo
import torch

PACKAGES = ("prefixattn", "triton", "numba", "numpy", "transformers", "llama-cpp-python", "vllm", "flashinfer-python")


def memory_bytes(on_gpu: bool) -> int:
    if on_gpu:
        return torch.cuda.get_device_properties(0).total_memory
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


def describe_machine(on_gpu: bool, commit: str | None) -> dict[str, Any]:
    hardware = {"cpu": cpuinfo.get_cpu_info().get("brand_raw"), "threads": torch.get_num_threads(), "gpu": None}
    versions: dict[str, Any] = {"python": platform.python_version(), "torch": str(torch.__version__)}
    versions |= {name: found.version if (found := _installed(name)) else None for name in PACKAGES}
    if on_gpu:
        gpu = torch.cuda.get_device_properties(0)
        hardware |= {"gpu": gpu.name, "capability": f"{gpu.major}.{gpu.minor}", "sms": gpu.multi_processor_count}
        versions["cuda"] = torch.version.cuda
    return {"hardware": hardware, "versions": versions, "commit": commit or _find_commit()}


def _installed(name: str) -> metadata.Distribution | None:
    return next(iter(metadata.distributions(name=name)), None)


def _find_commit() -> str | None:
    """Of the checkout that this file is in, or of the git URL that pip installed. A wheel has none."""
    root = Path(__file__).resolve().parents[2]
    if (root / ".git").exists() and shutil.which("git"):
        command = ["git", "describe", "--always", "--dirty", "--abbrev=12", "--exclude=*"]
        return subprocess.run(command, cwd=root, capture_output=True, text=True).stdout.strip() or None
    origin = (package := _installed("prefixattn")) and package.read_text("direct_url.json")
    return json.loads(origin or "{}").get("vcs_info", {}).get("commit_id")
