"""The plugin that gives SGLang `--attention-backend prefixattn`. SGLang calls `register` in each of its processes."""

from collections.abc import Callable
from typing import Any

NAME = "prefixattn"
PAGE_SIZE = 16
# SGLang keeps a list of back ends for each of these models, since they need windows or sinks. "triton" is on them all.
_MODELS_WITH_A_LIST = ("GptOss", "Exaone", "Gemma4")
_BACKEND_SETTINGS = ("attention_backend", "prefill_attention_backend", "decode_attention_backend")


def register() -> None:
    """Add the name to SGLang's back ends, and to those that its deterministic mode allows with the radix cache."""
    from sglang.srt.arg_groups import choices
    from sglang.srt.arg_groups.resolution_hooks import register_resolution_hook
    from sglang.srt.layers.attention.attention_registry import register_attention_backend
    from sglang.srt.plugins.hook_registry import HookRegistry

    choices.add_attention_backend_choices([NAME])
    choices.add_deterministic_attention_backend_choices([NAME])
    choices.add_radix_supported_deterministic_attention_backend_choices([NAME])
    register_attention_backend(NAME)(_make_backend)
    HookRegistry.register("sglang.srt.arg_groups.overrides._page_size_default", _default_page_size)
    register_resolution_hook("handle_model_specific_adjustments")(_pass_the_models_lists)


def _make_backend(runner: Any) -> Any:
    from .sglang_backend import Backend

    return Backend(runner)


def _pass_the_models_lists(server_args: Any, adjust: Callable[[Any], None]) -> None:
    """Run SGLang's checks of the model, and show them "triton" for our name, since no plugin can add to a list."""
    from sglang.srt.arg_groups import model_hook
    from sglang.srt.arg_groups.model_override_base import ResolvedView, model_config_of

    true_view = model_hook.resolved_view

    def view_as_triton(args: Any) -> Any:
        view = true_view(args)
        ours = [setting for setting in _BACKEND_SETTINGS if getattr(view, setting) == NAME]
        if ours and model_config_of(args).hf_config.architectures[0].startswith(_MODELS_WITH_A_LIST):
            return ResolvedView(view, dict.fromkeys(ours, "triton"))
        return view

    model_hook.resolved_view = view_as_triton
    try:
        adjust(server_args)
    finally:
        model_hook.resolved_view = true_view


def _default_page_size(default: dict[str, Any], settings: Any) -> dict[str, Any]:
    """SGLang's own default is pages of one token, which the Hopper kernel cannot read."""
    return {"page_size": PAGE_SIZE} if default and settings.attention_backend == NAME else default
