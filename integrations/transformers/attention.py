"""`attn_implementation="prefixattn"`: its registration, and what each layer calls."""

import functools
import re
import sys
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from prefixattn.ops import paged_attention, varlen_attention

from .masks import Lengths, make_mask, measure, refuse_restarts, require

NAME = "prefixattn"
_CHOOSER = "get_correct_attn_implementation"
# Keywords by which models ask for what the op lacks. The other keywords are a model's inputs on their way past.
_REFUSED = ("position_bias", "sinks", "indices", "block_indices", "head_mask")


def register() -> None:
    """Make the name known to transformers. It changes no model that does not ask for it."""
    from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedModel

    AttentionInterface.register(NAME, attend)
    AttentionMaskInterface.register(NAME, make_mask)
    choose = vars(PreTrainedModel)[_CHOOSER]
    if not isinstance(choose, functools.partialmethod):
        setattr(PreTrainedModel, _CHOOSER, functools.partialmethod(_choose_or_refuse, choose))


def _choose_or_refuse(model: Any, choose: Callable[..., str], *args: Any, **kwargs: Any) -> str:
    """transformers accepts any registered name, even for a model that would never call it."""
    chosen = choose(model, *args, **kwargs)
    if chosen == NAME and not model._can_set_attn_implementation() and _reads_the_name(type(model)):
        raise NotImplementedError(
            f"{type(model).__name__} has attention code of its own, which prefixattn cannot replace; "
            'use attn_implementation="eager"'
        )
    return chosen


def _reads_the_name(model_class: type) -> bool:
    """Whether one of transformers' own models takes its mask or its attention class by the implementation's name."""
    names = vars(sys.modules[model_class.__module__]) if model_class.__module__.startswith("transformers.") else ()
    return any(re.fullmatch(r"create_\w+_mask|\w+_ATTENTION_CLASSES", name) for name in names)


def attend(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: object,
    dropout: float = 0.0,
    scaling: float | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    sliding_window: int | None = None,
    is_causal: bool | None = None,
    output_attentions: bool | None = None,
    **kwargs: Any,
) -> tuple[Tensor, None]:
    """Takes [requests, heads, tokens, dim] and returns [requests, tokens, heads, dim].

    As in "eager", a mask decides what is visible. `sliding_window` and `is_causal` serve layers that bring none.
    """
    require(not dropout, f"dropout={dropout} (model.eval() turns it off)")
    require(not output_attentions, "output_attentions=True, because it never forms the weights")
    require(query.dtype == key.dtype == value.dtype, "queries, keys and values of mixed dtypes, as autocast makes")
    for name in _REFUSED:
        require(kwargs.get(name) is None, name)
    shape, mask = (len(query), query.shape[2], key.shape[2]), attention_mask
    if mask is None:
        causal = getattr(module, "is_causal", False) if is_causal is None else is_causal
        mask = measure(shape, key.shape[2], 0, None, causal, sliding_window, query.device)
    require(isinstance(mask, Lengths), "a custom attention_mask: it takes padding alone, as [batch, tokens]")
    assert isinstance(mask, Lengths)
    require(not mask.lacks_keys, "a cache that has dropped keys that the mask still shows")
    require(mask.shape == shape, "a layer with other queries or keys than its mask was made for")
    q, mask = query.transpose(1, 2).flatten(0, 1), mask.to(query.device)
    if (starts := kwargs.get("cu_seq_lens_q")) is not None:
        require((starts == kwargs.get("cu_seq_lens_k", starts)).all(), "a cu_seq_lens_k other than cu_seq_lens_q")
        require(
            shape[1] == shape[2] and (mask.seqused_k.sum() == len(q)), "cu_seq_lens_q beside padding or cached tokens"
        )
        mask = replace(mask, cu_seqlens_q=starts.int(), is_packed=True, order=None)
    if not mask.is_packed and mask.causal and getattr(module, "layer_idx", None) == 0:
        refuse_restarts(kwargs.get("position_ids"), mask)
    if mask.is_packed or (torch.is_grad_enabled() and any(each.requires_grad for each in (query, key, value))):
        require(softcap is None and s_aux is None, "a soft cap or sinks, with gradients or packed sequences")
        return _attend_packed(mask, q, key, value, scaling), None
    out = paged_attention(
        q if mask.order is None else q[mask.order],
        *(key.transpose(1, 2), value.transpose(1, 2), mask.cu_seqlens_q, mask.seqused_k, None),
        max_seqlen_q=shape[1],
        softmax_scale=scaling,
        causal=mask.causal,
        window=mask.window,
        softcap=softcap,
        sinks=None if s_aux is None else s_aux.float(),
        first_slot=mask.first_slot,
    )
    if mask.order is not None:
        out = torch.empty_like(out).index_copy_(0, mask.order, out)
    return out.unflatten(0, shape[:2]), None


def _attend_packed(mask: Lengths, q: Tensor, key: Tensor, value: Tensor, scale: float | None) -> Tensor:
    """With gradients. Each sequence's keys are those of its own queries."""
    requests, queries, slots = mask.shape
    require(queries == slots, "gradients through cached tokens or cross-attention")
    require(mask.causal or not mask.has_padding, "gradients of bidirectional attention with an attention_mask")
    rows = q, key.transpose(1, 2).flatten(0, 1), value.transpose(1, 2).flatten(0, 1)
    q, k, v = (each if mask.order is None else each[mask.order] for each in rows)
    longest = None if mask.is_packed else queries
    out = varlen_attention(
        q, k, v, mask.cu_seqlens_q, softmax_scale=scale, causal=mask.causal, window=mask.window, max_seqlen=longest
    )
    if mask.order is not None:
        out = torch.empty_like(out).index_copy(0, mask.order, out)
    return out.unflatten(0, (requests, queries))
