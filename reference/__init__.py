"""float64 twins of the ops, sharing no code with them."""

from prefixattn.reference.attention import merge_states, paged_attention, write_kv

__all__ = ["merge_states", "paged_attention", "write_kv"]
