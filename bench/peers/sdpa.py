"""PyTorch's attention at its best. Gathering and widening keys, making a mask and packing outputs are not timed."""

import math
from itertools import groupby
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

from ..batches import Inputs
from ..harness.records import UnableError
from ..harness.timer import Outputs, Run


def _equal_neighbours(inputs: Inputs) -> list[slice]:
    """Requests of equal lengths, which one call can take."""
    groups = groupby(range(len(inputs.keys)), lambda request: (inputs.fresh[request], inputs.keys[request]))
    return [slice(members[0], members[-1] + 1) for members in (list(group) for _, group in groups)]


def _bias(inputs: Inputs, fresh: int, keys: int) -> Tensor | None:
    """[q_heads or 1, fresh, keys], or None where every row sees every key alike."""
    option, device = inputs.options.get, inputs.q.device
    slopes = option("alibi_slopes")
    if slopes is None and (fresh == 1 or not option("causal", True)):
        return None
    distance = torch.arange(keys - fresh, keys, device=device)[:, None] - torch.arange(keys, device=device)
    bias = torch.zeros(1, 1, 1, device=device) if slopes is None else -slopes[:, None, None] * distance
    return torch.where((distance < 0) | (distance >= option("window", keys)), -math.inf, bias)


def _arguments(inputs: Inputs, requests: slice, dtype: torch.dtype) -> dict[str, Any]:
    fresh, keys, window = inputs.fresh[requests.start], inputs.keys[requests.start], inputs.options.get("window")
    oldest = max(keys - fresh - window + 1, 0) if window else 0
    q = inputs.q[inputs.starts[requests.start] : inputs.starts[requests.stop]].unflatten(0, (-1, fresh))
    k, v = (cache[inputs.pages[requests].long()].flatten(1, 2)[:, oldest:keys] for cache in inputs.args[1:3])
    q, k, v = (part.to(dtype).transpose(1, 2) for part in (q, k, v))
    if q.is_cpu:  # faster there; cuDNN takes the strides as they are
        q, k, v = q.contiguous(), k.contiguous(), v.contiguous()
    arguments = {"query": q, "key": k, "value": v, "scale": inputs.options.get("softmax_scale")}
    if fresh == keys and not window and "alibi_slopes" not in inputs.options:
        return {**arguments, "is_causal": inputs.options.get("causal", True), "enable_gqa": True}

    # A group's heads become rows of their KV head, so that its keys are read once.
    kv_heads, group = k.shape[1], q.shape[1] // k.shape[1]
    arguments["query"] = q.view(len(q), kv_heads, group * fresh, -1)
    if (bias := _bias(inputs, fresh, keys - oldest)) is not None:
        folded = bias.repeat(1, group, 1) if len(bias) == 1 else bias.view(kv_heads, group * fresh, -1)
        arguments["attn_mask"] = folded.to(dtype)[None]
    return arguments


def sdpa(inputs: Inputs, dtype: torch.dtype | None = None) -> Run:
    """The run gives an output for each call, which `pack_outputs` joins."""
    calls = [_arguments(inputs, requests, dtype or inputs.q.dtype) for requests in _equal_neighbours(inputs)]
    return lambda: tuple([scaled_dot_product_attention(**call) for call in calls])


def pack_outputs(inputs: Inputs, outputs: Outputs) -> Outputs:
    _, q_heads, dim = inputs.q.shape
    return (torch.cat([out.reshape(len(out), q_heads, -1, dim).transpose(1, 2).flatten(0, 1) for out in outputs]),)


def cudnn_dense(inputs: Inputs) -> Run:
    """The bar for a miss on contiguous keys."""
    if inputs.fresh != inputs.keys or len(set(inputs.fresh)) > 1:
        raise UnableError("takes only misses of one length")
    return sdpa_kernel(SDPBackend.CUDNN_ATTENTION)(sdpa(inputs))
