"""What each ONNX operator means, by subject. Importing a module files its rules."""

from strop.formats.onnx.rules import (  # noqa: F401
    activations,
    arithmetic,
    attention,
    indexing,
    norms,
    products,
    quantized,
    quantized_microsoft,
    recurrent,
    reductions,
    resize,
    shapes,
    structure,
    windows,
)
