"""A minimal Llama, and an engine that serves it through the prefix cache."""

from .config import LLAMA_3_8B, LlamaConfig, RopeScaling
from .engine.engine import Engine, NotFiniteError, Result, Score
from .engine.scheduler import Progress

__all__ = ["LLAMA_3_8B", "Engine", "LlamaConfig", "NotFiniteError", "Progress", "Result", "RopeScaling", "Score"]
