"""From whatever a user hands in to an array of numbers."""

from typing import Any

import numpy as np

from strop.errors import ShapeError
from strop.formats.common.halves import is_half
from strop.graph.types import Array


def as_numbers(value: Any, name: str) -> Array:
    try:
        only_dlpack = hasattr(value, "__dlpack__") and not hasattr(value, "__array__")
        array = np.from_dlpack(value) if only_dlpack else np.asarray(value)
    except (ValueError, TypeError, RuntimeError, BufferError) as error:
        raise ShapeError(f"{name!r} is not an array: {error}") from error
    if array.dtype.kind not in "biuf" and not is_half(array.dtype):
        raise ShapeError(f"{name!r} must hold real numbers, but holds {array.dtype.name} values.")
    return array
