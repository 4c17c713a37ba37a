"""What a model takes and gives, and how a caller's arrays are made to fit."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from types import MappingProxyType
from typing import Any

import numpy as np

from strop.errors import ShapeError, StropError
from strop.formats.base import TensorInfo
from strop.formats.quantized import Grid
from strop.graph.types import Array, DType


class TensorsInfo(tuple[TensorInfo, ...]):
    """A model's inputs or outputs in file order, each a named tuple (name, dtype, shape). A free axis is None."""

    grids: Mapping[int, Grid] = MappingProxyType({})  # of the quantised ones, by position

    @property
    def names(self) -> list[str]:
        return [each.name for each in self]

    def conform(self, values: Sequence[Any]) -> list[Array]:
        """`values` as arrays that a program can read. Their shapes are checked later, when it is built."""
        if len(values) != len(self):
            raise ShapeError(f"The model's inputs are {self.names}, but {len(values)} were given.")
        if self.grids:
            values = [self._quantized(at, value) for at, value in enumerate(values)]
        return [as_array(value, info.dtype, info.name) for value, info in zip(values, self, strict=True)]

    def _quantized(self, at: int, value: Any) -> Array:
        """Floats given to a quantised input are real values; integers are its codes."""
        array = as_numbers(value, self[at].name)
        if at not in self.grids or array.dtype.kind != "f":
            return array
        if np.isnan(array.max(initial=0)):
            raise ShapeError(f"{self[at].name!r} is quantised, so it cannot hold NaN.")
        return self.grids[at].encode(array)


def in_order(given: Any, names: Sequence[str], what: str) -> Sequence[Any]:
    """One value for each of `names`, out of a dict, a tuple, or a lone array."""
    if type(given) is np.ndarray and len(names) == 1:
        return (given,)
    if isinstance(given, Mapping):
        if given.keys() != set(names):
            raise StropError(f"Expected the {what} {list(names)}, but got {list(given)}.")
        return [given[name] for name in names]
    # A list is one array's rows unless several arrays are due.
    values = given if isinstance(given, tuple) or (isinstance(given, list) and len(names) > 1) else (given,)
    if len(values) != len(names):
        raise ShapeError(f"Expected the {what} {list(names)}, but got {len(values)}.", remedy="Pass a tuple or a dict.")
    return values


def as_numbers(value: Any, name: str) -> Array:
    try:
        array = np.asarray(value)
    except (ValueError, TypeError, RuntimeError) as error:
        raise ShapeError(f"{name!r} is not an array: {error}") from error
    if array.dtype.kind not in "biuf":
        raise ShapeError(f"{name!r} must hold real numbers, but holds {array.dtype.name} values.")
    return array


def as_array(value: Any, dtype: DType, name: str) -> Array:
    """A contiguous, aligned array of `dtype`. Floats may be rounded, but an integer type must hold every value."""
    if type(value) is np.ndarray and value.dtype == dtype:
        flags = value.flags
        return value if flags.c_contiguous and flags.aligned else value.copy()
    array = as_numbers(value, name)
    if np.can_cast(array.dtype, dtype):
        return array.astype(dtype, order="C")
    with np.errstate(all="ignore"):
        converted = array.astype(dtype, order="C")
    if dtype.kind != "f" and (lost := array[converted != array]).size:
        raise ShapeError(f"{name!r} takes {dtype} values, which cannot hold {lost[0]}.")
    return converted


def show_shape(shape: Sequence[int | str | None]) -> str:
    return f"[{', '.join('?' if length is None else str(length) for length in shape)}]"
