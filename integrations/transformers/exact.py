"""Puts a whole model on our ops, so that its logits keep their bits between batches, caches and training."""

import copy
import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from prefixattn.ops.checks.tensors import FLOATS

from . import forwards
from .attention import NAME, register
from .masks import HOW_TO_PACK, require

_FAMILIES = {"llama": "Llama", "mistral": "Mistral", "qwen2": "Qwen2", "qwen3": "Qwen3"}
_STATIC_ROPES = "default", "linear", "llama3", "yarn"  # the others depend on the length of the batch
# By a module's class, or for those of transformers by its name after the family's.
_FORWARDS: dict[Any, Callable[..., Any] | None] = {
    nn.Linear: forwards.linear,
    "RMSNorm": forwards.rms_norm,
    "MLP": forwards.mlp,
    "RotaryEmbedding": forwards.rotations,
    "Attention": forwards.attention,
    "DecoderLayer": forwards.decoder_layer,
    **dict.fromkeys(["ForCausalLM", "Model", nn.Embedding, nn.ModuleList]),  # these only move elements
}


def make_exact(model: Any) -> Any:
    """Change a Llama, Mistral, Qwen 2 or Qwen 3 in place, and return it. Its parameters stay as they are."""
    _check_config(model)
    replacements = {module: _forward_of(name, module, model) for name, module in model.named_modules()}
    # `from_pretrained` turns on the Hub's kernels, and then `train()` and `eval()` put back each module's own forward.
    for module in model.modules():
        if getattr(module, "use_kernels", False):
            module.use_kernels = False
    for name, module in model.named_modules():
        replaced = vars(module).get("forward")
        if replacements[module] and replaced and getattr(replaced, "func", None) is not replacements[module]:
            raise NotImplementedError(f"make_exact cannot keep the bits of {name}, whose forward was replaced")

    register()
    config, own_config = model.config, copy.deepcopy(model.config)  # another model may share it
    for module, forward in replacements.items():
        if getattr(module, "config", None) is config:
            module.config = own_config
        if forward:
            module.forward = functools.partial(forward, module)
    model.set_attn_implementation(NAME)
    base = model.base_model
    if not hasattr(base.rotary_emb, "frequency_bits"):  # or it has been here before
        _keep_frequencies(base.rotary_emb)
        names = list(inspect.signature(base.forward).parameters)
        base.register_forward_pre_hook(functools.partial(_before_a_pass, model, names), with_kwargs=True)
    return model


def _check_config(model: Any) -> None:
    config = model.config
    if config.model_type not in _FAMILIES:
        raise NotImplementedError(f"make_exact serves {', '.join(_FAMILIES)}, and got model_type={config.model_type!r}")
    for name, value, allowed in (
        ("hidden_act", config.hidden_act, ("silu", "swish")),
        ("rope_type", config.rope_parameters["rope_type"], _STATIC_ROPES),
        ("attention_dropout", config.attention_dropout, (0,)),
        ("dtype", model.dtype, FLOATS),
    ):
        if value not in allowed:
            raise NotImplementedError(f"make_exact cannot keep the bits of {name}={value!r}; it takes {allowed}")


def _forward_of(name: str, module: nn.Module, model: Any) -> Callable[..., Any] | None:
    """What replaces a module's own, if anything has to."""
    kind = type(module)
    is_theirs = kind.__module__.startswith("transformers.")
    role = kind.__name__.removeprefix(_FAMILIES[model.config.model_type]) if is_theirs else kind
    if role in _FORWARDS or name.endswith("mlp.act_fn"):
        return _FORWARDS.get(role)
    kind_name = f"{kind.__module__.partition('.')[0]}'s {kind.__name__}"
    raise NotImplementedError(f"make_exact cannot keep the bits of {name or 'the model'}, which is {kind_name}")


def _keep_frequencies(rotary: Any) -> None:
    """As integers, since casting a model rounds its floating-point buffers too. Those may be rounded already."""
    frequencies = rotary.inv_freq
    if frequencies.dtype != torch.float32:
        frequencies = type(rotary)(rotary.config).inv_freq.to(frequencies.device)
    rotary.register_buffer("frequency_bits", frequencies.double().view(torch.int64), persistent=False)


def _before_a_pass(model: Any, names: list[str], base: Any, args: tuple, kwargs: dict[str, Any]) -> tuple[tuple, dict]:
    """Refuses what would not be exact, and counts positions from each request's first real token."""
    _check_still_exact(model)
    inputs = dict(zip(names, args)) | kwargs
    tokens: Any = inputs.get("inputs_embeds") if inputs.get("input_ids") is None else inputs["input_ids"]
    mask, cache = inputs.get("attention_mask"), inputs.get("cache", inputs.get("past_key_values"))
    if tokens is None or (mask is not None and not (isinstance(mask, Tensor) and mask.ndim == 2)):
        return (), inputs  # `generate` has made such a mask along with the positions, or the pass will be refused
    is_real = None
    if mask is not None:
        cached = 0 if cache is None else cache.get_seq_length()
        columns = (torch.arange(tokens.shape[1], device=mask.device) + cached).clamp(max=mask.shape[1] - 1)
        is_real = mask[:, columns].bool()
    if (positions := inputs.get("position_ids")) is None:
        if mask is not None:
            inputs["position_ids"] = (mask.bool().cumsum(1) - 1).clamp(min=0)[:, columns].to(tokens.device)
    elif tokens.shape[1] > 1 and inputs.get("cu_seq_lens_q") is None:
        makes_cache = base.config.use_cache if inputs.get("use_cache") is None else inputs["use_cache"]
        if (
            mask is not None
            or cache is not None
            or (makes_cache and not (base.training and base.gradient_checkpointing))
        ):
            _refuse_packed(positions, is_real)
    return (), inputs


def _refuse_packed(positions: Tensor, is_real: Tensor | None) -> None:
    """For a pass in which transformers does not look for packed documents, and so would let them see each other."""
    is_break = positions.diff() != 1
    if is_real is not None:
        is_break = is_break & (is_real[:, 1:] & is_real[:, :-1]).to(positions.device)
    require(~is_break.any(), "position_ids that jump, beside a cache or a mask", HOW_TO_PACK)


def _check_still_exact(model: Any) -> None:
    if torch.is_autocast_enabled(model.device.type):
        raise NotImplementedError("make_exact cannot keep the bits under autocast: cast the model instead")
    if (implementation := model.config._attn_implementation) != NAME:
        raise NotImplementedError(f"make_exact cannot keep the bits of attn_implementation={implementation!r}")
    for name, module in model.named_modules():
        forward = _forward_of(name, module, model)
        if forward and not (isinstance(module.forward, functools.partial) and module.forward.func is forward):
            raise NotImplementedError(f"{name} was changed after make_exact, and is not exact: call make_exact again")
