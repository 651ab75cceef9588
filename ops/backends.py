"""Which back ends exist here."""

import functools
import importlib.util
import os

import torch

from prefixattn.loading import loading

BACKENDS = ("hopper", "triton", "cpu", "torch")
OLDEST_NUMBA = (0, 61)
HAS_TRITON = importlib.util.find_spec("triton") is not None


class UnsupportedError(ValueError):
    """The back end that was named cannot serve a call that another could."""

    def __init__(self, backend: str, reason: str) -> None:
        super().__init__(f"backend {backend!r} cannot serve this call: {reason}")


def capability(device: torch.device) -> int:
    """90 for a Hopper GPU, and for the CPU under Triton's interpreter; 0 where no kernel can run."""
    if device.type == "cuda" and torch.version.cuda:
        properties = torch.cuda.get_device_properties(device)
        return 10 * properties.major + properties.minor
    return 90 if device.type == "cpu" and os.environ.get("TRITON_INTERPRET") == "1" else 0


def sm_count(device: torch.device) -> int:
    """0 for a CPU, also under Triton's interpreter."""
    return torch.cuda.get_device_properties(device).multi_processor_count if device.type == "cuda" else 0


def has_fp8(device: torch.device) -> bool:
    return not 0 < capability(device) < 89


def _why_no_triton(device: torch.device) -> str | None:
    if not HAS_TRITON:
        return "Triton is not installed"
    if capability(device) < 80:
        return f"it needs tensors on an NVIDIA GPU of sm_80 or later, and these are on {device}"
    return None


@functools.cache
def _why_no_numba() -> str | None:
    """Every way to a CPU kernel leads through here first, so this also imports them all, safe from forks."""
    with loading:
        if not (reason := _check_numba()):
            from prefixattn.kernels.cpu import checksum, matmul, merge, rowwise, write  # noqa: F401

            from .dispatch import cpu_attention  # noqa: F401
    return reason


def _check_numba() -> str | None:
    try:
        import numba
    except ImportError as error:
        return f"it needs Numba, which comes with prefixattn's [cpu] extra ({error})"
    if numba.version_info.short < OLDEST_NUMBA:
        return f"it needs Numba {'.'.join(map(str, OLDEST_NUMBA))} or later, got {numba.__version__}"
    return "NUMBA_DISABLE_JIT is set" if vars(numba.config)["DISABLE_JIT"] else None


def why_not(backend: str, device: torch.device) -> str | None:
    """What keeps a back end from taking any tensors on `device`, if anything does."""
    if backend == "cpu":
        return _why_no_numba() if device.type == "cpu" else f"it needs tensors on the CPU, and these are on {device}"
    return None if backend == "torch" else _why_no_triton(device)


def resolve(backend: str, device: torch.device) -> str:
    """Whose code runs: "triton", "cpu" or "torch". Only attention tells "hopper" from "triton", and does so itself."""
    if backend == "auto":
        tuned = "triton" if device.type == "cuda" else "cpu"
        return "torch" if why_not(tuned, device) else tuned
    if backend not in BACKENDS:
        raise ValueError(f"backend must be 'auto' or one of {BACKENDS}, got {backend!r}")
    if reason := why_not(backend, device):
        raise UnsupportedError(backend, reason)
    return "triton" if backend == "hopper" else backend


def host_sees(device: torch.device, backend: str = "auto") -> bool:
    """Whether a check may read values there: on the CPU, and on the "torch" back end, which waits for them anyway."""
    return device.type == "cpu" or (device.type != "meta" and resolve(backend, device) == "torch")


def is_capturing(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()


def why_not_hopper(device: torch.device, dtype: torch.dtype, head_dim: int, page_size: int | None) -> str | None:
    """`dtype` is the cache's, and a `page_size` of None stands for a dense cache."""
    from prefixattn.kernels.launch import TESTED

    if capability(device) != 90:
        return f"it needs an sm_90 GPU, and {device} is sm_{capability(device)}"
    if not TESTED:
        return "it needs a Triton release from 3.6 to 3.9"
    if dtype not in (torch.bfloat16, torch.float16):
        return f"it needs a bfloat16 or float16 cache, got {dtype}"
    if head_dim not in (64, 128, 256):
        return f"it needs a head dim of 64, 128 or 256, got {head_dim}"
    if page_size is not None and page_size % 8:  # the swizzle of shared memory repeats every 8 keys
        return f"it needs a page size that is a multiple of 8, got {page_size}"
    return None


def choose_backend(device: torch.device | str, dtype: torch.dtype, head_dim: int, page_size: int | None) -> str:
    """The back end that "auto" gives to attention over a contiguous cache."""
    device = torch.device(device)
    if (backend := resolve("auto", device)) != "triton":
        return backend
    return "triton" if why_not_hopper(device, dtype, head_dim, page_size) else "hopper"
