"""The public torch ops."""

from . import layers
from .attention import paged_attention
from .backends import choose_backend
from .merge import merge_states
from .planning.plan import Plan, plan_attention
from .write import write_kv

__all__ = ["Plan", "choose_backend", "layers", "merge_states", "paged_attention", "plan_attention", "write_kv"]
