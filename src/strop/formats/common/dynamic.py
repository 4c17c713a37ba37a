"""Results whose shapes depend on data. Each asks the runtime for as little as will fix the shape."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from strop.formats.base import contents
from strop.graph import ops
from strop.graph.core import Value, Values
from strop.graph.host import Host
from strop.graph.types import BOOL, INT64, Array, TensorType

OBJECT = np.dtype(object)
_MOST_AXES = 64  # NumPy's own limit


def true_positions(mask: Value) -> Value:
    """Where the flattened `mask` is not zero, in order."""
    flat = mask.astype(BOOL).reshape(mask.size)
    return ops.argsort(~flat)[: contents(ops.sum(flat.astype(INT64))).item()]


def nonzero(mask: Value) -> Value:
    """The coordinates of the elements that are not zero, as [count, axes]."""
    flat, coordinates = true_positions(mask), []
    for length in mask.shape[::-1]:
        coordinates.append(ops.fmod(flat, length))
        flat = flat / length
    return ops.stack(coordinates[::-1], 1) if coordinates else ops.full((flat.size, 0), 0, INT64)


def boxed(items: Sequence[Any]) -> Array:
    """A vector of objects. `np.array` would look inside them."""
    return np.fromiter(items, OBJECT, len(items))


def _describe(box: Array) -> list[Array]:
    rows = np.zeros((len(box), 2 + _MOST_AXES), INT64)
    for row, array in zip(rows, map(np.asarray, box), strict=True):
        row[: 2 + array.ndim] = ord("O" if array.dtype.kind == "U" else array.dtype.char), array.ndim, *array.shape
    return [rows]


def unbox(box: Value) -> Values:
    """The arrays in a vector of objects, each with the type that it turns out to have."""
    rows = contents(Host("shapes", _describe, (TensorType(INT64, (box.size, 2 + _MOST_AXES)),))(box)).tolist()
    types = tuple(TensorType(np.dtype(chr(code)), tuple(shape[:rank])) for code, rank, *shape in rows)
    return Host("unbox", list, types).apply(box) if types else ()


def _call_and_box(function: Callable[..., Sequence[Any]], *arrays: Array) -> list[Array]:
    return [boxed(function(*arrays))]


def call_with_free_shapes(name: str, function: Callable[..., Sequence[Any]], results: int, *inputs: Value) -> Values:
    """A host call whose results' types are not known until it has run."""
    return unbox(Host(name, partial(_call_and_box, function), (TensorType(OBJECT, (results,)),))(*inputs))
