"""The plugin that gives vLLM `--attention-backend PREFIXATTN`. vLLM calls `register` in each of its processes."""

from typing import Any

NAME = "PREFIXATTN"


def register() -> Any:
    """Add the name to vLLM's back ends, and return its entry. Nothing more is loaded until someone selects it."""
    from vllm.v1.attention.backends.registry import AttentionBackendEnum, register_backend

    if NAME not in AttentionBackendEnum.__members__:
        register_backend(NAME, "prefixattn.integrations.vllm_backend.Backend")
        # A spawned engine unpickles its config before it loads plugins, so the entry has to bring itself along.
        AttentionBackendEnum[NAME].__reduce_ex__ = lambda protocol: (register, ())
    return AttentionBackendEnum[NAME]
