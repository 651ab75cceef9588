"""Runs a request log through the real cache, with no model. `report` and `chart` present the results."""

from .shapes import SHAPES, ModelShape, model_shape
from .simulate import ROUTINGS, ReplayResult, Setting, replay
from .trace import LoggedRequest, Trace, read_trace

__all__ = [
    "ROUTINGS",
    "SHAPES",
    "LoggedRequest",
    "ModelShape",
    "ReplayResult",
    "Setting",
    "Trace",
    "model_shape",
    "read_trace",
    "replay",
]
