"""The public torch ops."""

from prefixattn.ops import layers
from prefixattn.ops.attention import paged_attention
from prefixattn.ops.backends import choose_backend
from prefixattn.ops.merge import merge_states
from prefixattn.ops.plan import Plan, plan_attention
from prefixattn.ops.write import write_kv

__all__ = ["Plan", "choose_backend", "layers", "merge_states", "paged_attention", "plan_attention", "write_kv"]
