"""Products of dequantised tensors, computed on their integers.

The scales of a product's operands can be taken out of its sum. What is left is exact in int32, and is what dot-product
instructions compute.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from strop.compiler.patterns import operands_of
from strop.graph import ops
from strop.graph.core import Graph, Node, Value, Values, behind_views
from strop.graph.matmul import MatMul
from strop.graph.quantization import Dequantize, Quantize
from strop.graph.scan import Scan
from strop.graph.types import FLOAT32, INT32, INT64, Array, DType, compact, replace_axis
from strop.graph.window import Conv

Product = Callable[[Value, Value], Value]


def centred(codes: Value, zero: Value | Array | int, dtype: DType = INT32) -> Value:
    """Codes as signed steps from zero."""
    zero = zero.astype(dtype) if isinstance(zero, Value) else ops.constant(zero, dtype)
    return codes.astype(dtype) if zero.known is not None and not zero.known.any() else codes.astype(dtype) - zero


def sum_type(x: DType, w: DType, depth: int) -> DType:
    """The narrower type that holds `depth` products of codes, whatever their zero points."""
    if x.itemsize == w.itemsize == 1:
        return INT32  # as every runtime does; real sums are nowhere near the worst case
    return INT32 if depth << 8 * (x.itemsize + w.itemsize) <= 1 << 32 else INT64


def integer_product(product: Product, x: Value, zero: Value, w: Value, ones: Value) -> Value:
    """`product(x - zero, w)`, for codes `x` and centred weights `w`. `ones` is one sample or row of x, filled with 1.

    A zero point that is not one known number is taken out of the sum, so that its operand stays 8 bits wide.
    """
    if zero.scalar is not None:
        return product(centred(x, int(zero.scalar), w.dtype), w)
    return product(x.astype(w.dtype), w) - zero.astype(w.dtype) * product(ones.astype(w.dtype), w)


class _Scaled(NamedTuple):
    """A value as `(codes - zero) * scale`. The last two have the rank of the first."""

    codes: Value
    scale: Value
    zero: Value


def _scaled(value: Value) -> _Scaled | None:
    """The integers behind `value`, if it is a view of a dequantised tensor."""
    source = behind_views(value)
    if not isinstance(source.node.primitive, Dequantize) or source.node.inputs[0].dtype.kind not in "iu":
        return None
    codes, *settings = source.node.inputs
    views = Graph([source], [value])

    def follow(setting: Value) -> Value | None:
        if setting.size == 1:
            return setting.reshape(*[1] * value.ndim)
        if setting.known is not None:
            return ops.constant(_varying_part(views.evaluate(np.broadcast_to(setting.known, source.shape))[0]))
        return setting.reshape(*[1] * (value.ndim - setting.ndim), *setting.shape) if value is source else None

    scale, zero = map(follow, settings)
    return None if scale is None or zero is None else _Scaled(views(codes)[0], scale, zero)


def _varying_part(array: Array) -> Array:
    """The array with each axis along which it is constant shrunk to length 1."""
    array = compact(array)
    for axis in range(array.ndim):
        if (array == (first := array.take([0], axis))).all():
            array = first
    return array


def _product(product: MatMul | Conv, a: _Scaled, b: _Scaled, dtype: DType) -> Value | None:
    """The product as a dequantised sum, unless a scale varies along the axes that are summed."""
    rank = a.codes.ndim
    summed = (range(1, rank), range(rank - 1)) if isinstance(product, Conv) else ([rank - 1], [rank - 2])
    for side, axes in zip((a, b), summed, strict=True):
        if side.codes.dtype.itemsize > 2 or any(x.shape[axis] > 1 for axis in axes for x in (side.scale, side.zero)):
            return None
    depth = math.prod(b.codes.shape[axis] for axis in summed[1])
    weights = centred(b.codes, b.zero, sum_type(a.codes.dtype, b.codes.dtype, depth))
    ones = ops.full(replace_axis(a.codes.shape, 0 if isinstance(product, Conv) else rank - 2, 1), 1, a.codes.dtype)
    total = integer_product(product, a.codes, a.zero, weights, ones)
    return Dequantize()(total, a.scale * b.scale, ops.constant(0, dtype))


def _is_sum(scaled: _Scaled) -> bool:
    return scaled.codes.dtype.itemsize >= 4 and scaled.zero.scalar == 0 and scaled.scale.known is not None


def _with_bias(a: Value, b: Value) -> Value | None:
    """A bias that has the scale of a sum of products joins it as it is."""
    total = _scaled(a)
    if total is None or not _is_sum(total) or (bias := _scaled(b)) is None or not _is_sum(bias):
        return None
    assert total.scale.known is not None and bias.scale.known is not None
    if not np.allclose(total.scale.known, bias.scale.known, rtol=1e-6, atol=0):
        return None
    return Dequantize()(total.codes + bias.codes.astype(total.codes.dtype), total.scale, total.zero)


def _requantized(quantize: Quantize, x: Value, scale: Value, zero: Value) -> Value | None:
    """Codes from codes, with one multiplication and no division."""
    source = _scaled(x)
    if source is None or scale.scalar is None or source.scale.known is None:
        return None
    same = source.scale.scalar == scale.scalar and zero.scalar is not None and source.zero.scalar == zero.scalar
    if same and source.codes.dtype == quantize.dtype and np.iinfo(quantize.dtype).max == quantize.high:
        return source.codes
    if not _is_sum(source) or x.dtype != FLOAT32:
        return None
    return quantize(source.codes.astype(FLOAT32) * (source.scale / scale), ops.constant(1, FLOAT32), zero)


def use_integers(graph: Graph) -> Graph:
    """Rounds as ONNX Runtime's integer kernels do: the sum and its bias in integers, then one float32 factor."""

    def rule(node: Node, operands: Values) -> Value | Values | None:
        primitive = node.primitive
        if isinstance(primitive, MatMul | Conv):
            a, b = map(_scaled, operands)
            return None if a is None or b is None else _product(primitive, a, b, operands[0].dtype)
        if isinstance(primitive, Quantize):
            return _requantized(primitive, *operands)
        if isinstance(primitive, Scan):
            return dataclasses.replace(primitive, body=use_integers(primitive.body)).apply(*operands)
        if operands_of("add", node.outputs[0]):
            return _with_bias(*operands)
        return None

    return graph.rewrite(rule)
