"""What a lowered graph is made of, besides views, elementwise work, reductions, assembly, indexing and loops.

These exist only between lowering and fusion, so they have a shape rule and nothing else.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from strop.graph import ops
from strop.graph.core import Node, Primitive, Value, Values
from strop.graph.reduction import Reduce
from strop.graph.types import FLOAT32, INT32, Array, Shape, TensorType

Matrix = tuple[tuple[float, ...], ...]


class Methods(NamedTuple):
    """The ways to multiply that a backend offers and the user's precision allows."""

    lanes: int  # float32 numbers in a vector
    winograd: bool = False
    dots: frozenset[str] = frozenset()  # see `narrow.DOTS`
    fixed_point: bool = False  # whether it has `RoundedHigh`
    training: bool = False  # whether what is derived from weights must be derived again on each run


@dataclass(frozen=True)
class Affine(Primitive):
    """A view in which each axis walks along one axis of the operand, or none. Several may walk the same one."""

    shape: Shape
    walks: tuple[tuple[int, int] | None, ...]  # the operand's axis, and the step along it
    start: Shape
    is_view = True

    def infer(self, x: TensorType) -> TensorType:
        return x.with_shape(self.shape)

    def evaluate(self, x: Array) -> Array:
        strides = [0 if walk is None else x.strides[walk[0]] * walk[1] for walk in self.walks]
        corner = x[tuple(slice(at, None) for at in self.start)]
        return np.lib.stride_tricks.as_strided(corner, self.shape, strides, writeable=False)


class Lowered(Primitive):
    def apply(self, *inputs: Value) -> Values:
        """Never folded. Work on constants is hoisted out of the program anyway, and a kernel is quicker."""
        return Node(self, inputs, [self.infer(*(each.type for each in inputs))]).outputs


@dataclass(frozen=True)
class Contract(Lowered):
    """The sum of `a * b` along `axes`, which stay with length 1. Both operands are read from memory, many times.

    If `product` names a dot product, the operands are `Words`.
    """

    axes: tuple[int, ...]
    product: str = "multiply"

    def infer(self, a: TensorType, b: TensorType) -> TensorType:
        total = Reduce("add", self.axes).infer(a)
        return total._replace(dtype=FLOAT32) if self.product == "dot_bf16" else total


@dataclass(frozen=True)
class RoundedHigh(Lowered):
    """(a * b + 2**30) >> 31, for two int32 tensors of one shape: a product of fixed-point numbers."""

    def infer(self, a: TensorType, b: TensorType) -> TensorType:
        return a


@dataclass(frozen=True)
class Packed(Lowered):
    """The operand, in row-major memory."""

    gap: int = 0  # unused elements after each position of the first axis

    def infer(self, x: TensorType) -> TensorType:
        return x


@dataclass(frozen=True)
class Words(Lowered):
    """The last axis, which is four bytes long, as one int32."""

    def infer(self, x: TensorType) -> TensorType:
        return TensorType(INT32, x.shape[:-1])


@dataclass(frozen=True)
class Mix(Lowered):
    """Small constant matrices, applied in registers. Each takes an axis to one along which the operand repeats."""

    passes: tuple[tuple[int, int, Matrix], ...]  # the result's axis, the operand's, and the matrix
    guarded: bool = False  # whether a result that is not finite stops the run

    def infer(self, x: TensorType) -> TensorType:
        return Reduce("add", tuple(source for _, source, _ in self.passes)).infer(x)


# An operand's index along one axis: a sum of named loop counters, each with its step, and under "" a constant.
Index = str | Mapping[str, int]


class Space:
    """Named loops: those of the result, then those that are reduced."""

    def __init__(self, kept: Mapping[str, int], reduced: Mapping[str, int]) -> None:
        self.sizes = {**kept, **reduced}
        self.axes = tuple(range(len(kept), len(self.sizes)))

    def view(self, x: Value, *indices: Index) -> Value:
        sums = [{each: 1} if isinstance(each, str) else each for each in indices]
        walks = {name: (axis, step) for axis, terms in enumerate(sums) for name, step in terms.items()}
        start = tuple(terms.get("", 0) for terms in sums)
        return Affine(tuple(self.sizes.values()), tuple(map(walks.get, self.sizes)), start)(x)

    def contract(self, a: Value, b: Value, product: str = "multiply") -> Value:
        if product == "multiply" and all(a.shape[axis] == 1 for axis in self.axes):
            return a * b
        return Contract(self.axes, product)(a, b)

    def mix(self, x: Value, passes: Sequence[tuple[str, str, Matrix]], guarded: bool = False) -> Value:
        """The result has just the kept loops as its axes."""
        names = list(self.sizes)
        mixed = Mix(tuple((names.index(a), names.index(b), matrix) for a, b, matrix in passes), guarded)(x)
        return ops.reshape(mixed, mixed.shape[: self.axes[0]])


def named(prefix: str, sizes: Sequence[int]) -> dict[str, int]:
    return {f"{prefix}{axis}": size for axis, size in enumerate(sizes)}
