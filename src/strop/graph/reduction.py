"""Operations that combine the elements along some axes."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from strop.graph.core import Gradients, Primitive, Value
from strop.graph.elementwise import FUNCTIONS, cast, constant, equal, where
from strop.graph.movement import broadcast_to, reshape
from strop.graph.types import INT64, Array, DType, TensorType, resolve_axis

Combine = Literal["add", "multiply", "maximum", "minimum"]
Axes = int | Sequence[int] | None


def neutral(combine: Combine, dtype: DType) -> Any:
    """The number that `combine` ignores."""
    if combine in ("add", "multiply"):
        return dtype.type(combine == "multiply")
    if dtype.kind in "iu":
        return dtype.type(np.iinfo(dtype).min if combine == "maximum" else np.iinfo(dtype).max)
    if dtype.kind == "b":
        return np.bool_(combine == "minimum")
    return dtype.type(-np.inf if combine == "maximum" else np.inf)


@dataclass(frozen=True)
class Reduce(Primitive):
    """The reduced axes stay, with length 1."""

    combine: Combine
    axes: tuple[int, ...]

    def infer(self, x: TensorType) -> TensorType:
        return x.with_shape([1 if axis in self.axes else n for axis, n in enumerate(x.shape)])

    def evaluate(self, x: Array) -> Array:
        ufunc: Any = FUNCTIONS[self.combine].meaning
        # NumPy sums along outer axes one element at a time, which loses too much in the element's own type.
        wide = np.float64 if x.dtype.kind == "f" else x.dtype
        return np.asarray(
            ufunc.reduce(x, self.axes, wide, keepdims=True, initial=neutral(self.combine, x.dtype)), x.dtype
        )

    def gradient(self, upstream: Value, result: Value, x: Value) -> Gradients:
        if self.combine == "add":
            return (broadcast_to(upstream, x.shape),)
        if self.combine == "multiply":
            # The product of the others, without dividing by a zero.
            zero = cast(equal(x, 0), x.dtype)
            nonzero = x + zero
            other_zeros = Reduce("add", self.axes)(zero) - zero
            return (where(other_zeros > 0, 0, upstream * self(nonzero) / nonzero),)
        winners = cast(equal(x, result), x.dtype)
        return (winners * (upstream / Reduce("add", self.axes)(winners)),)

    def batch(self, size: int, batched: Sequence[bool], x: Value) -> Value:
        return Reduce(self.combine, tuple(axis + 1 for axis in self.axes))(x)

    def carry_axis(self, operand: int, axis: int, types: Sequence[TensorType]) -> int | None:
        return None if axis in self.axes else axis


def resolve_axes(axes: Axes, rank: int) -> tuple[int, ...]:
    """Sorted, counted from the front; None means all."""
    listed = range(rank) if axes is None else [axes] if isinstance(axes, int) else axes
    return tuple(sorted({resolve_axis(axis, rank) for axis in listed}))


def reduce(combine: Combine, x: Value, axes: Axes = None, keepdims: bool = False) -> Value:
    axes = resolve_axes(axes, x.ndim)
    result = Reduce(combine, axes)(x) if axes else x
    return result if keepdims else reshape(result, [n for axis, n in enumerate(x.shape) if axis not in axes])


def sum(x: Value, axes: Axes = None, keepdims: bool = False) -> Value:
    return reduce("add", x, axes, keepdims)


def prod(x: Value, axes: Axes = None, keepdims: bool = False) -> Value:
    return reduce("multiply", x, axes, keepdims)


def max(x: Value, axes: Axes = None, keepdims: bool = False) -> Value:
    return reduce("maximum", x, axes, keepdims)


def min(x: Value, axes: Axes = None, keepdims: bool = False) -> Value:
    return reduce("minimum", x, axes, keepdims)


def mean(x: Value, axes: Axes = None, keepdims: bool = False) -> Value:
    return sum(x, axes, keepdims) / math.prod(x.shape[axis] for axis in resolve_axes(axes, x.ndim))


def positions(x: Value, axis: int, dtype: DType = INT64) -> Value:
    """0, 1, 2... along `axis`, shaped to broadcast against `x`."""
    axis = resolve_axis(axis, x.ndim)
    return constant(np.arange(x.shape[axis], dtype=dtype).reshape(-1, *[1] * (x.ndim - axis - 1)))


def arg_extreme(combine: Combine, x: Value, axis: int, keepdims: bool = False, last: bool = False) -> Value:
    """Where the first (or last) maximum or minimum is. NaN counts as one, as in NumPy."""
    hit = equal(x, reduce(combine, x, axis, keepdims=True)) | ~equal(x, x)
    if last:
        return max(where(hit, positions(x, axis), 0), axis, keepdims)
    return min(where(hit, positions(x, axis), x.shape[axis]), axis, keepdims)


def argmax(x: Value, axis: int = -1, keepdims: bool = False) -> Value:
    return arg_extreme("maximum", x, axis, keepdims)


def argmin(x: Value, axis: int = -1, keepdims: bool = False) -> Value:
    return arg_extreme("minimum", x, axis, keepdims)
