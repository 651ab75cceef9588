"""A minimal Llama, and an engine that serves it through the prefix cache."""

from prefixattn.model.config import LLAMA_3_8B, LlamaConfig, RopeScaling
from prefixattn.model.engine import Engine, Result, Score
from prefixattn.model.scheduler import Progress

__all__ = ["LLAMA_3_8B", "Engine", "LlamaConfig", "Progress", "Result", "RopeScaling", "Score"]
