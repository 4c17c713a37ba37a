"""Between real values and the integers that stand for them: real = scale * (code - zero)."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from strop.errors import ShapeError
from strop.graph import ops
from strop.graph.composites import Activation, Composite
from strop.graph.core import Gradients, Node, Value, Values, behind_views
from strop.graph.elementwise import shift_right
from strop.graph.movement import broadcast_shapes, with_batch
from strop.graph.types import INT32, INT64, DType, TensorType


class Rescaling(Composite):
    """Maps each element of its first operand alone. The other two, one number or one a channel, broadcast to it."""

    def infer(self, *types: TensorType) -> TensorType:
        if broadcast_shapes(*(each.shape for each in types)) != types[0].shape:
            raise ShapeError(f"The scale {types[1]} and the zero point {types[2]} do not fit {types[0]}.")
        return super().infer(*types)

    def batch(self, size: int, batched: Sequence[bool], *inputs: Value) -> Value:
        (x,) = with_batch(size, batched[:1], inputs[:1])
        pairs = zip(inputs[1:], batched[1:], strict=True)
        return self(x, *(y.reshape(size, *[1] * (x.ndim - y.ndim), *y.shape[1:]) if has else y for y, has in pairs))

    def carry_axis(self, operand: int, axis: int, types: Sequence[TensorType]) -> int | None:
        return axis + len(types[0].shape) - len(types[operand].shape)


def round_away(x: Value) -> Value:
    """To the nearest whole number, with ties away from zero, as C rounds."""
    # With a whole half, the largest float below 0.5 would be carried up to 1.
    nearly_half = np.nextafter(x.dtype.type(0.5), x.dtype.type(0))
    size = ops.floor(abs(x) + nearly_half)
    return ops.where(x < 0, -size, size)


@dataclass(frozen=True)
class Quantize(Rescaling):
    """(real, scale, zero), all floats, to codes from `low` to `high`. ONNX rounds ties to even, and TFLite away."""

    dtype: DType
    low: int
    high: int
    ties_away: bool = False

    def decompose(self, x: Value, scale: Value, zero: Value) -> Value:
        steps = (round_away if self.ties_away else ops.round)(x / scale)
        return ops.clip(steps + zero, self.low, self.high).astype(self.dtype)


@dataclass(frozen=True)
class Dequantize(Rescaling):
    """(codes, scale, zero) to real values of the scale's type."""

    def decompose(self, codes: Value, scale: Value, zero: Value) -> Value:
        return (codes.astype(scale.dtype) - zero) * scale

    def apply(self, *inputs: Value) -> Values:
        """Never folded: whoever reads the result may want the integers."""
        return Node(self, inputs, [self.infer(*(each.type for each in inputs))]).outputs


@dataclass(frozen=True)
class FakeQuantize(Rescaling):
    """Quantize and Dequantize in one, for training. The gradient goes straight through the rounding.

    An activation `saturates`. A range that starts at zero is the file's ReLU, and the gradient stops at both its ends.
    At the ends of any other range it may still lead back inside, or a clipped logit would never recover. A weight is
    free to leave its range.
    """

    low: int
    high: int
    saturates: bool = True

    def decompose(self, x: Value, scale: Value, zero: Value) -> Value:
        steps = ops.round(x * (1 / scale))
        return ops.minimum(ops.maximum(steps, self.low - zero), self.high - zero) * scale

    def gradient(self, upstream: Value, result: Value, x: Value, scale: Value, zero: Value) -> Gradients:
        if not self.saturates:
            return upstream, None, None
        off_floor, off_ceiling = result > (self.low + 0.5 - zero) * scale, result < (self.high - 0.5 - zero) * scale
        if zero.scalar is not None and zero.scalar > self.low:
            return ops.where(ops.where(upstream > 0, off_floor, off_ceiling), upstream, 0), None, None
        return ops.where(off_floor & off_ceiling, upstream, 0), None, None


@dataclass(frozen=True)
class Requantize(Rescaling):
    """(accumulator, multiplier, shift) to accumulator * multiplier / 2**shift, as int32.

    Rounded once, ties go up. Rounded `twice`, the first 31 bits go that way and the rest with ties away from zero,
    which is what gemmlowp's doubling multiply and rounding shift come to.
    """

    twice: bool

    def decompose(self, total: Value, multiplier: Value, shift: Value) -> Value:
        first = ops.minimum(shift, 31) if self.twice else shift
        wide = first.astype(INT64)
        high = shift_right(total.astype(INT64) * multiplier.astype(INT64) + _half(wide), wide).astype(INT32)
        return divide_by_power_of_two(high, shift - first) if self.twice else high


def _half(bits: Value) -> Value:
    """Half of 2**bits, rounded down."""
    top = 8 * bits.dtype.itemsize - 1
    return shift_right(ops.constant(1 << (top - 1), bits.dtype), top - bits)


def divide_by_power_of_two(x: Value, bits: Value | int) -> Value:
    """An int32 over 2**bits, to the nearest, with ties away from zero."""
    bits = bits if isinstance(bits, Value) else ops.constant(bits, INT32)
    below = shift_right(x, 31) & -ops.minimum(bits, 1)  # -1 for a negative number that loses bits
    return shift_right(x + _half(bits) + below, bits)


@dataclass(frozen=True)
class Measured(Activation):
    """Marks a scale or a zero point that is taken from the data on each call. It is no part of what a model learns."""

    def decompose(self, x: Value) -> Value:
        return x

    def gradient(self, upstream: Value, result: Value, x: Value) -> Gradients:
        return (None,)


def is_measured(x: Value) -> bool:
    """Whether `x` is such a scale, alone or times another."""
    x = behind_views(x)
    factors = x.node.inputs if x.node.primitive.title == "multiply" else (x,)
    return any(isinstance(behind_views(each).node.primitive, Measured) for each in factors)


def is_rounding(node: Node) -> bool:
    """Whether the result stands for the same real values as the first operand, but for rounding."""
    return isinstance(node.primitive, Quantize | Dequantize | FakeQuantize)
