"""The matrix product."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

from strop.errors import ShapeError
from strop.graph.core import Gradients, Primitive, Value
from strop.graph.elementwise import Operand, as_values
from strop.graph.movement import broadcast_shapes, broadcast_to, moveaxis, reshape
from strop.graph.types import Array, TensorType


@dataclass(frozen=True)
class MatMul(Primitive):
    """[..., rows, depth] times [..., depth, columns], with equal leading axes."""

    def infer(self, a: TensorType, b: TensorType) -> TensorType:
        if a.dtype != b.dtype or len(b.shape) < 2 or (*a.shape[:-2], a.shape[-1]) != b.shape[:-1]:
            raise ShapeError(f"Cannot multiply the matrices {a} and {b}.")
        return a.with_shape((*a.shape[:-1], b.shape[-1]))

    def evaluate(self, a: Array, b: Array) -> Array:
        return a @ b

    def gradient(self, upstream: Value, result: Value, a: Value, b: Value) -> Gradients:
        return self(upstream, _flip(b)), self(_flip(a), upstream)

    def batch(self, size: int, batched: Sequence[bool], a: Value, b: Value) -> Value:
        return matmul(a, b)

    def carry_axis(self, operand: int, axis: int, types: Sequence[TensorType]) -> int | None:
        return None if axis == len(types[0].shape) - 1 - operand else axis


def _flip(x: Value) -> Value:
    return moveaxis(x, -1, -2)


def matmul(left: Operand, right: Operand) -> Value:
    """NumPy's matmul, vectors and broadcasting included."""
    a, b = as_values(left, right)
    if a.ndim == 0 or b.ndim == 0 or a.shape[-1] != b.shape[-min(b.ndim, 2)]:
        raise ShapeError(f"Cannot multiply the matrices {a.type} and {b.type}.")
    if b.ndim == 1:
        return matmul(a, b[:, None])[..., 0]
    if a.ndim == 1:
        return matmul(a[None], b)[..., 0, :]
    leading = broadcast_shapes(a.shape[:-2], b.shape[:-2])
    shape = (*leading, a.shape[-2], b.shape[-1])
    # A matrix shared by the whole stack makes one tall product, whose gradient needs no stack of copies.
    if math.prod(b.shape[:-2]) == 1:
        rows = reshape(a, (math.prod(a.shape[:-1]), a.shape[-1]))
        return reshape(MatMul()(rows, reshape(b, b.shape[-2:])), shape)
    if math.prod(a.shape[:-2]) == 1:
        return _flip(matmul(_flip(b), _flip(a)))
    return MatMul()(broadcast_to(a, (*leading, *a.shape[-2:])), broadcast_to(b, (*leading, *b.shape[-2:])))
