"""Fitting what a user's code hands in to what a link carries."""

from typing import Any

import numpy as np

from strop.errors import ShapeError, StropError
from strop.graph.types import Array
from strop.pipeline.caps import show_tensors
from strop.pipeline.dimensions import squeezed
from strop.runtime.tensors import RAW_BYTES, TensorsData, TensorsInfo, fits


def conformed(data: Any, info: TensorsInfo | None) -> tuple[Array, ...]:
    """`data` is one tensor, or a tuple, a `TensorsData` or a list of arrays. Axes of length 1 come and go as needed."""
    if isinstance(data, dict):
        raise StropError("A stream's tensors go by position.", remedy="Give a tuple, not a dict.")
    listed = isinstance(data, list) and (len(info or ()) > 1 or all(isinstance(x, np.ndarray | bytes) for x in data))
    values = data if listed or isinstance(data, tuple | TensorsData) else [data]
    given = TensorsData(values)
    if not len(given):
        raise ShapeError("A frame must have at least one tensor.")
    if info is None:
        return given.arrays
    if len(given) != len(info):
        raise ShapeError(f"Expected {show_tensors(info)}, but got {show_tensors(given.info)}.")
    if all(x.shape == y.shape and x.dtype == y.dtype for x, y in zip(given, info, strict=True)):
        return given.arrays
    # Whole numbers in floats could be real values or a quantised model's codes.
    if any(x.dtype.kind == "f" != y.dtype.kind for x, y in zip(given, info, strict=True)):
        remedy = "Give integers, or use caps of float32, which a quantised model takes as real values."
        raise ShapeError(f"Expected {show_tensors(info)}, but got {show_tensors(given.info)}.", remedy=remedy)
    triples = zip(values, given, info.shapes, strict=True)
    shaped = tuple(raw if isinstance(raw, RAW_BYTES) else _shaped(array, shape) for raw, array, shape in triples)
    return TensorsData(
        shaped, TensorsInfo(x._replace(name=x.name or f"tensor {at}") for at, x in enumerate(info))
    ).arrays


def _shaped(array: Array, shape: tuple[int | None, ...]) -> Array:
    if fits([n for n in array.shape if n != 1], squeezed(shape)):
        return array.reshape([-1 if n is None else n for n in shape])
    return array
