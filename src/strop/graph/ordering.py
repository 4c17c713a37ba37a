"""Operations for which the order of the elements along an axis matters: running totals and sorting."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from strop.errors import ShapeError
from strop.graph.core import Gradients, Primitive, Value
from strop.graph.elementwise import FUNCTIONS, cast, equal, where
from strop.graph.indexing import take_along_axis
from strop.graph.movement import index, pad
from strop.graph.reduction import neutral
from strop.graph.types import INT32, INT64, Array, TensorType, resolve_axis


@dataclass(frozen=True)
class Lengthwise(Primitive):
    """Works on each line along `axis` alone, and keeps the shape."""

    axis: int

    def batch(self, size: int, batched: Sequence[bool], x: Value) -> Value:
        return dataclasses.replace(self, axis=self.axis + 1)(x)

    def carry_axis(self, operand: int, axis: int, types: Sequence[TensorType]) -> int | None:
        return None if axis == self.axis else axis


@dataclass(frozen=True)
class Cumulative(Lengthwise):
    """Each element combined with all before it (all after it, if `reverse`)."""

    combine: Literal["add", "multiply"] = "add"
    reverse: bool = False

    def infer(self, x: TensorType) -> TensorType:
        return x

    def evaluate(self, x: Array) -> Array:
        ufunc: Any = FUNCTIONS[self.combine].meaning
        flipped = (self.axis,) if self.reverse else ()
        totals: Array = ufunc.accumulate(np.flip(x, flipped), self.axis, x.dtype)
        return np.flip(totals, flipped)

    def gradient(self, upstream: Value, result: Value, x: Value) -> Gradients:
        # An element feeds the results on one side of it, so credit flows the other way.
        gathered = Cumulative(self.axis, "add", not self.reverse)
        if self.combine == "add":
            return (gathered(upstream),)
        # Dividing a product by one factor fails for zeros. Only the first zero has any effect on the results.
        zero = equal(x, 0)
        first = zero & equal(Cumulative(self.axis, "add", self.reverse)(cast(zero, INT32)), 1)
        at_first = gathered(upstream * self(where(first, 1, x)))
        return (where(first, at_first, gathered(upstream * result) / where(zero, 1, x)),)


@dataclass(frozen=True)
class Argsort(Lengthwise):
    """The positions that sort each line. Equal elements keep their order, and NaN is the largest."""

    descending: bool = False

    def infer(self, x: TensorType) -> TensorType:
        return TensorType(INT64, x.shape)

    def evaluate(self, x: Array) -> Array:
        if not self.descending:
            return np.argsort(x, self.axis, kind="stable")
        backwards = np.argsort(np.flip(x, self.axis), self.axis, kind="stable")
        return np.asarray(x.shape[self.axis] - 1 - np.flip(backwards, self.axis))


def cumulative(
    combine: Literal["add", "multiply"], x: Value, axis: int, exclusive: bool = False, reverse: bool = False
) -> Value:
    """With `exclusive`, an element's own result leaves it out."""
    axis = resolve_axis(axis, x.ndim)
    if exclusive and x.size:
        shift = (-1, 1) if reverse else (1, -1)
        x = pad(x, [shift if at == axis else (0, 0) for at in range(x.ndim)], neutral(combine, x.dtype).item())
    return Cumulative(axis, combine, reverse)(x)


def cumsum(x: Value, axis: int = -1, exclusive: bool = False, reverse: bool = False) -> Value:
    return cumulative("add", x, axis, exclusive, reverse)


def argsort(x: Value, axis: int = -1, descending: bool = False) -> Value:
    return Argsort(resolve_axis(axis, x.ndim), descending)(x)


def sort(x: Value, axis: int = -1, descending: bool = False) -> Value:
    return take_along_axis(x, argsort(x, axis, descending), axis)


def top_k(x: Value, k: int, axis: int = -1, largest: bool = True) -> tuple[Value, Value]:
    """The `k` best elements in order, and their positions. Of equal ones, the first wins."""
    axis = resolve_axis(axis, x.ndim)
    if not 0 <= k <= x.shape[axis]:
        raise ShapeError(f"Cannot take the top {k} along axis {axis} of {x.type}.")
    best = index(argsort(x, axis, largest), (*[slice(None)] * axis, slice(k)))
    return take_along_axis(x, best, axis), best
