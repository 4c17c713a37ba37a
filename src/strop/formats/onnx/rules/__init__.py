"""What each ONNX operator means, by subject. Importing a module files its rules."""

from strop.formats.onnx.rules import (  # noqa: F401
    activations,
    arithmetic,
    attention,
    indexing,
    norms,
    products,
    recurrent,
    reductions,
    resize,
    shapes,
    structure,
    windows,
)
