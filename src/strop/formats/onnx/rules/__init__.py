"""What each ONNX operator means, by subject. Importing a module files its rules."""

from strop.formats.onnx.rules import (  # noqa: F401
    activations,
    arithmetic,
    attention,
    classical,
    control,
    detection,
    indexing,
    microsoft,
    norms,
    products,
    quantized,
    quantized_microsoft,
    recurrent,
    reductions,
    resize,
    sequences,
    shapes,
    signals,
    structure,
    windows,
)
