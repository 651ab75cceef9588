"""Runs a request log through the real cache, with no model. `report` and `chart` present the results."""

from prefixattn.replay.shapes import SHAPES, Shape, model_shape
from prefixattn.replay.simulate import ROUTINGS, Result, Setting, replay
from prefixattn.replay.trace import Request, Trace, read_trace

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
