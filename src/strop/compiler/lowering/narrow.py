"""Products of narrow numbers, on instructions that multiply and add all that fit in a 32-bit word.

Once the summed axis is packed into words, such a product has the shape of any other, and gets the same tiles.
"""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import numpy as np

from strop.compiler.lowering.primitives import Methods, RoundedHigh, Words
from strop.compiler.lowering.windows import Product, as_conv, direct, padded
from strop.compiler.patterns import operands_of
from strop.graph import ops
from strop.graph.core import Graph, Node, Value
from strop.graph.elementwise import Cast
from strop.graph.matmul import MatMul
from strop.graph.quantization import divide_by_power_of_two
from strop.graph.types import FLOAT32, INT32, compact
from strop.graph.window import Conv, ConvTranspose, Window

# The element types of each dot product's operands, the quickest first. There is also "dot_bf16".
DOTS = {"dot_u8_s8": (np.uint8, np.int8), "dot_s8_s8": (np.int8, np.int8), "dot_s16_s16": (np.int16, np.int16)}
_EXACT_IN_FLOAT32 = 1 << 24


def product(primitive: Product, a: Value, b: Value, methods: Methods) -> Value | None:
    """The product by a narrow method, if one applies."""
    if a.dtype == INT32 and isinstance(primitive, MatMul | Conv):
        return _of_integers(primitive, _Codes.of(a), _Codes.of(b), methods)
    if a.dtype != FLOAT32 or "dot_bf16" not in methods.dots:
        return None
    if isinstance(primitive, ConvTranspose) and (forward := as_conv(primitive, a, b)):
        primitive, a, b = forward
    if not isinstance(primitive, MatMul | Conv) or not _fills_words(primitive, b, 2):
        return None
    from ml_dtypes import bfloat16

    return _of_words(primitive, a.astype(bfloat16), b.astype(bfloat16), "dot_bf16")


class _Codes(NamedTuple):
    """An int32 tensor as `codes - zero`, and the bounds of that difference."""

    codes: Value
    zero: int
    low: int
    high: int

    @staticmethod
    def of(x: Value) -> _Codes:
        primitive, sources = x.node.primitive, x.node.inputs
        if x.known is not None:
            return _Codes(x, 0, int(compact(x.known).min()), int(compact(x.known).max()))
        if primitive.is_view:
            inner = _Codes.of(sources[0])
            return inner._replace(codes=primitive(inner.codes))
        if isinstance(primitive, Cast) and sources[0].dtype.kind in "iu" and sources[0].dtype.itemsize < 4:
            x = sources[0]
        elif operands_of("subtract", x):
            a, b = map(_Codes.of, sources)
            low, high = a.low - b.high, a.high - b.low
            return _Codes(a.codes, a.zero + b.low, low, high) if b.low == b.high else _Codes(x, 0, low, high)
        return _Codes(x, 0, np.iinfo(x.dtype).min, np.iinfo(x.dtype).max)

    def offset_for(self, dtype: Any) -> int | None:
        """What to add so that the tensor, and zero for its padding, fit the type."""
        limits = np.iinfo(dtype)
        least, most = limits.min - min(self.low, 0), limits.max - max(self.high, 0)
        return min(max(0, least), most) if least <= most else None

    def astype(self, dtype: Any, offset: int = 0) -> Value:
        """Integer arithmetic wraps round, so the sum may be made in the narrow type."""
        moved = self.codes.astype(dtype)
        return moved + np.array(offset - self.zero).astype(dtype) if offset != self.zero else moved


def _of_integers(primitive: MatMul | Conv, a: _Codes, b: _Codes, methods: Methods) -> Value | None:
    summed = range(b.codes.ndim - 1) if isinstance(primitive, Conv) else [b.codes.ndim - 2]
    for dot, (left, right) in DOTS.items():
        offset, count = a.offset_for(left), 4 // np.dtype(left).itemsize
        fits = offset is not None and b.offset_for(right) == 0
        if dot in methods.dots and fits and _fills_words(primitive, b.codes, count):
            assert offset is not None
            total = _of_words(primitive, a.astype(left, offset), b.astype(right), dot, offset)
            return total - offset * ops.sum(b.astype(INT32), summed, keepdims=True) if offset else total
    largest = max(-a.low, a.high) * max(-b.low, b.high) * math.prod(b.codes.shape[axis] for axis in summed)
    if largest > _EXACT_IN_FLOAT32:
        return None
    return direct(primitive, a.astype(FLOAT32), b.astype(FLOAT32)).astype(INT32)


def _fills_words(primitive: MatMul | Conv, b: Value, count: int) -> bool:
    """Whether words are full enough to pay. The channels of a group cannot be padded in place."""
    depth = b.shape[-2]
    return depth % count == 0 or (depth > 2 and not (isinstance(primitive, Conv) and primitive.groups > 1))


def _of_words(primitive: MatMul | Conv, a: Value, b: Value, dot: str, fill: int = 0) -> Value:
    if isinstance(primitive, Conv):
        window = primitive.window
        a = padded(a, window.padding, fill)
        primitive = Conv(
            Window(window.size, window.strides, window.dilations, ((0, 0),) * len(window.size)), primitive.groups
        )
    return direct(primitive, _words(a, a.ndim - 1), _words(b, b.ndim - 2), dot)


def _words(x: Value, axis: int) -> Value:
    count = 4 // x.dtype.itemsize
    x = ops.pad(x, [(0, -n % count if at == axis else 0) for at, n in enumerate(x.shape)])
    return Words()(ops.moveaxis(x.reshape(*x.shape[:axis], -1, count, *x.shape[axis + 1 :]), axis + 1, -1))


def requantize(node: Node, graph: Graph, total: Value, multiplier: Value, shift: Value) -> Value | None:
    """Requantize, rounded twice, without 64-bit lanes. It is most of an 8-bit layer's work when the sums are short."""
    if total.dtype != INT32 or shift.known is None or shift.known.min() < 31:
        return None
    high, bits = RoundedHigh()(total, ops.broadcast_to(multiplier, total.shape)), shift.known - 31
    if multiplier.scalar == 1 << 30:  # a power of two, as one operand of every addition has
        high = total - ops.shift_right(total, 1)
    if not _loses_negatives(node.outputs[0], graph):
        return divide_by_power_of_two(high, ops.constant(bits, INT32))
    return ops.shift_right(high + ((1 << bits.astype(np.int64)) >> 1), bits)


def _loses_negatives(x: Value, graph: Graph) -> bool:
    """Whether all that reads `x` is a ReLU on codes, to which the rounding of negative numbers makes no difference."""
    zero = 0
    while x not in graph.outputs and len(graph.readers[x]) == 1:
        (reader,) = graph.readers[x]
        x, number = reader.outputs[0], reader.inputs[-1].scalar
        if number is None or not operands_of("add", x):
            return number is not None and bool(operands_of("maximum", x)) and int(number) >= zero
        zero += int(number)
    return False
