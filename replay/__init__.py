"""Runs a request log through the real cache, with no model. `report` and `chart` present the results."""

from .shapes import SHAPES, Shape, model_shape
from .simulate import ROUTINGS, Result, Setting, replay
from .trace import Request, Trace, read_trace

__all__ = [
    "ROUTINGS",
    "SHAPES",
    "Request",
    "Result",
    "Setting",
    "Shape",
    "Trace",
    "model_shape",
    "read_trace",
    "replay",
]
