"""Streams of frames through models, described as GStreamer and NNStreamer describe them."""

from strop.pipeline.custom import register_custom_filter, register_custom_if, unregister_custom_filter
from strop.pipeline.element import ElementError
from strop.pipeline.frame import Frame
from strop.pipeline.pipeline import Pipeline
from strop.pipeline.runner import State

__all__ = [
    "ElementError",
    "Frame",
    "Pipeline",
    "State",
    "register_custom_filter",
    "register_custom_if",
    "unregister_custom_filter",
]
