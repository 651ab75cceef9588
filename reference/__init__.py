"""float64 twins of the ops, sharing no code with them."""

from prefixattn.reference import layers
from prefixattn.reference.attention import merge_states, paged_attention, write_kv
from prefixattn.reference.llama import llama_logits

__all__ = ["layers", "llama_logits", "merge_states", "paged_attention", "write_kv"]
