"""The defaults for where a model runs and how large its pool is."""

import torch

from prefixattn.ops.backends import resolve

from ..llama import Llama

Device = torch.device | str | int | None

_HOST_POOL_BYTES = 2 << 30
_GPU_POOL_SHARE = 0.75  # of what the weights leave free; the rest is for activations, plans and graphs
_MAX_CONTEXTS = 32  # so that a small model does not take a whole GPU


def choose_device(device: Device, backend: str) -> torch.device:
    """The device with its index, or an error if it is absent or `backend` cannot run on it."""
    try:
        chosen = torch.device(("cuda" if torch.cuda.is_available() else "cpu") if device is None else device)
    except RuntimeError as error:
        raise ValueError(f"device must be 'cpu' or a CUDA device, got {device!r}") from error
    if chosen.type == "cpu":
        chosen = torch.device("cpu")
    elif chosen.type != "cuda" or (chosen.index or 0) >= torch.cuda.device_count():
        raise ValueError(f"device must be 'cpu' or one of {torch.cuda.device_count()} CUDA devices, got {device!r}")
    elif chosen.index is None:
        chosen = torch.device("cuda", torch.cuda.current_device())
    resolve(backend, chosen)
    return chosen


def default_cache_tokens(model: Llama) -> int:
    config, budget = model.config, _HOST_POOL_BYTES
    if model.device.type == "cuda":
        torch.cuda.empty_cache()  # what PyTorch has merely cached does not count as free
        budget = int(torch.cuda.mem_get_info(model.device)[0] * _GPU_POOL_SHARE)
    token_bytes = 2 * config.num_hidden_layers * config.num_key_value_heads * config.head_dim * model.dtype.itemsize
    return max(min(budget // token_bytes, _MAX_CONTEXTS * config.max_position_embeddings), 1)
