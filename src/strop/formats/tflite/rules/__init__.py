"""What each operator means. Importing this package fills the table of rules."""

from strop.formats.tflite.rules import (
    activations,
    arithmetic,
    control,
    detection,
    indexing,
    products,
    recurrent,
    reductions,
    shapes,
    signals,
    windows,
)

__all__ = [
    "activations",
    "arithmetic",
    "control",
    "detection",
    "indexing",
    "products",
    "recurrent",
    "reductions",
    "shapes",
    "signals",
    "windows",
]
