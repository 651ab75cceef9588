"""`torch.cuda`, as far as the package and its hosts call it."""

import contextlib
import ctypes

import torch

import pretend_cuda
from pretend_cuda import stream
from pretend_cuda.memory import CAPACITY, index_of, native

SMS = 4  # the interpreter takes its time over each program, busy or not


class Properties:
    multi_processor_count, total_memory, warp_size, gcnArchName = SMS, CAPACITY, 32, ""
    clock_rate, memory_clock_rate, memory_bus_width, L2_cache_size = 1_000_000, 1_000_000, 384, 1 << 16

    def __init__(self, device=None):
        if not 0 <= index_of(device) < pretend_cuda.DEVICES:
            raise AssertionError("Invalid device id")
        self.major, self.minor = divmod(pretend_cuda.capability(), 10)
        self.name = f"Pretend sm_{pretend_cuda.capability()}"


def _exchange_device(index):
    return -1 if index < 0 else native.exchange_device(index)


def _set_sync_debug_mode(mode):
    stream.sync_debug_mode = ("default", "warn", "error").index(mode) if isinstance(mode, str) else mode


@ctypes.CFUNCTYPE(ctypes.c_bool, ctypes.c_int)
def _wait_from_native(index):
    """For `torch.Event`, `torch.Stream` and `torch.accelerator`. An exception cannot pass through C."""
    with contextlib.suppress(RuntimeError):
        stream.wait(index, "synchronize")
        return True
    return False


def _clone_storage(storage, clone=torch.UntypedStorage.clone):
    """For `copy.deepcopy`. The constructor of a storage knows no CUDA in a CPU build."""
    if storage.device.type != "cuda":
        return clone(storage)
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage).clone().untyped_storage()


_CUDA = {
    "is_available": lambda: True,
    "is_initialized": lambda: True,
    "is_bf16_supported": lambda including_emulation=True: including_emulation or pretend_cuda.capability() >= 80,
    "device_count": lambda: pretend_cuda.DEVICES,
    "get_device_properties": lambda device=None: Properties(device),
    "_CudaDeviceProperties": Properties,
    "_exchange_device": _exchange_device,
    "_maybe_exchange_device": lambda index: _exchange_device(index),
    # Order
    "synchronize": lambda device=None: stream.wait(index_of(device), "synchronize"),
    "set_sync_debug_mode": _set_sync_debug_mode,
    "current_stream": lambda device=None: stream.Stream(device),
    "stream": lambda chosen: torch.cuda.device(chosen.device),
    "Stream": stream.Stream,
    "Event": stream.Event,
    "CUDAGraph": stream.Graph,
    "graph": stream.Capture,
    "graph_pool_handle": object,
    "is_current_stream_capturing": lambda: bool(stream.capturing) and stream.capturing.index == index_of(),
    # Memory
    "memory_allocated": lambda device=None: native.allocated_bytes(index_of(device)),
    "max_memory_allocated": lambda device=None: native.peak_bytes(index_of(device)),
    "reset_peak_memory_stats": lambda device=None: native.reset_peak(index_of(device)),
    "mem_get_info": lambda device=None: (CAPACITY - native.allocated_bytes(index_of(device)), CAPACITY),
    # The devices draw from the host's generator.
    "get_rng_state": lambda device="cuda": torch.get_rng_state(),
}
_IDLE = "_lazy_init", "empty_cache", "set_stream", "manual_seed", "manual_seed_all", "set_rng_state"


def install():
    native.install(_wait_from_native)
    for name, stand_in in (_CUDA | {name: lambda *_, **__: None for name in _IDLE}).items():
        assert hasattr(torch.cuda, name), name
        setattr(torch.cuda, name, stand_in)
    torch.version.cuda = torch.version.cuda or "13.0"
    torch._C._cuda_getDevice, torch._C._cuda_setDevice = lambda: index_of(), lambda index: _exchange_device(index)
    torch._C._cuda_getCurrentRawStream = lambda index: 0
    torch.UntypedStorage.clone = _clone_storage
    torch._C._dynamo.guards._empty_strided_cuda = lambda size, stride, dtype: torch.empty_strided(
        size, stride, dtype=dtype, device="cuda"
    )
