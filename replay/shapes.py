"""The shape of a model's attention, and how many of its tokens fit in some memory."""

from typing import NamedTuple


class ModelShape(NamedTuple):
    layers: int
    kv_heads: int
    head_dim: int
    q_heads: int

    def tokens_in(self, memory_bytes: float, element_bytes: int = 2) -> int:
        return int(memory_bytes // (2 * self.layers * self.kv_heads * self.head_dim * element_bytes))


SHAPES = {
    "llama-3-8b": ModelShape(32, 8, 128, 32),
    "llama-3-70b": ModelShape(80, 8, 128, 64),
    "qwen2.5-7b": ModelShape(28, 4, 128, 28),
    "smollm2-135m": ModelShape(30, 3, 64, 9),
}


def model_shape(name: str) -> ModelShape:
    """A built-in shape, or that in the config.json of a Hugging Face model or folder."""
    if name.lower() in SHAPES:
        return SHAPES[name.lower()]
    from transformers import AutoConfig

    try:
        config = AutoConfig.from_pretrained(name, trust_remote_code=False).get_text_config()
    except (OSError, ValueError) as error:
        cause = str(error).partition("\n")[0]
        raise ValueError(f"model {name!r} is none of {', '.join(SHAPES)}, and has no usable config: {cause}") from None
    heads = getattr(config, "num_attention_heads", None)
    if not heads or getattr(config, "kv_lora_rank", None) or getattr(config, "multi_query", False):
        raise ValueError(f"model {name!r} does not give its cache as layers, KV heads and a head dim")
    return ModelShape(
        config.num_hidden_layers,
        getattr(config, "num_key_value_heads", None) or heads,
        getattr(config, "head_dim", None) or config.hidden_size // heads,
        heads,
    )
