"""ONNX operators for what works on each element alone."""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np
from onnx import helper

from strop.formats.writing.calls import bare, broadcasting, call, with_rank
from strop.formats.writing.lowerings import log1p
from strop.graph import ops
from strop.graph.core import Value
from strop.graph.elementwise import FUNCTIONS
from strop.graph.quantization import Quantize
from strop.graph.types import BOOL, FLOAT32, INT32, INT64, Array, DType, TensorType

UINT64 = np.dtype(np.uint64)

_SAME_NAME = "add abs sqrt exp log sin cos asin acos atan tanh sigmoid erf floor ceil round equal less where"
_OPERATORS = {name: name.title() for name in _SAME_NAME.split()} | {
    "subtract": "Sub",
    "multiply": "Mul",
    "divide": "Div",
    "power": "Pow",
    "maximum": "Max",
    "minimum": "Min",
    "negative": "Neg",
    "less_equal": "LessOrEqual",
}
_LOGIC = {"bitwise_and": "And", "bitwise_or": "Or", "bitwise_xor": "Xor", "invert": "Not"}
_EXTREMES_OF_FLAGS = {"maximum": "bitwise_or", "minimum": "bitwise_and"}


def type_code(dtype: DType) -> int:
    return int(helper.np_dtype_to_tensor_dtype(dtype))


def arithmetic_type(dtype: DType) -> DType:
    """ONNX Runtime has kernels for few integer types. The way back from a wider one wraps as the narrow one would."""
    if dtype.kind not in "biu" or dtype.itemsize == 8 or dtype == INT32:
        return dtype
    return INT32 if dtype.itemsize < 4 else INT64


def cast(x: Value, dtype: DType) -> Value:
    return broadcasting("Cast", dtype, x, to=type_code(dtype))


def bitcast(x: Value, dtype: DType) -> Value:
    if {x.dtype.kind, dtype.kind} <= {"i", "u"}:
        return cast(x, dtype)
    return broadcasting("BitCast", dtype, x, to=type_code(dtype))


def elementwise(name: str, *operands: Value) -> Value:
    dtype = operands[-1].dtype
    result = BOOL if FUNCTIONS[name].predicate else dtype
    if dtype == BOOL and (logic := _LOGIC.get(_EXTREMES_OF_FLAGS.get(name, name))):
        return broadcasting(logic, BOOL, *operands)
    if name in _LOGIC:
        return broadcasting(f"Bitwise{_LOGIC[name]}", dtype, *operands)
    if name in _SPELLED_OUT:
        return _SPELLED_OUT[name](*operands)
    wide = INT64 if (name, dtype) == ("where", UINT64) else arithmetic_type(dtype)
    if wide != dtype:
        widened = [x if (name, at) == ("where", 0) else x.astype(wide) for at, x in enumerate(operands)]
        return elementwise(name, *widened).astype(result)
    if name == "fmod":
        a, b = operands
        if dtype.kind == "f":
            return broadcasting("Mod", dtype, a, b, fmod=1)
        return ops.where(ops.equal(b, 0), 0, a - a / b * b)
    if name == "divide" and dtype.kind != "f":
        return _divide_integers(*operands)
    return broadcasting(_OPERATORS[name], result, *operands)


def _divide_integers(a: Value, b: Value) -> Value:
    if b.known is not None and (b.known > 0).all():
        return broadcasting("Div", a.dtype, a, b)
    # Processors trap on a division by 0, and of the lowest number by -1. The result is a product in both cases.
    trapping = ops.equal(b, 0) | ops.equal(b + 1, 0) if a.dtype.kind == "i" else ops.equal(b, 0)
    return ops.where(trapping, a * b, broadcasting("Div", a.dtype, a, ops.where(trapping, 1, b)))


def _atan2(y: Value, x: Value) -> Value:
    angle = ops.atan(ops.where(ops.equal(y, 0), y, y / x))
    half_turn = ops.where(1 / y + y < 0, ops.constant(-math.pi, y.dtype), math.pi)  # the reciprocal has a zero's sign
    return ops.where(1 / x + x < 0, angle + half_turn, angle)


def _shift(x: Value, count: Value, direction: str) -> Value:
    """ONNX shifts only unsigned numbers, and only by less than their width."""
    bits = count.astype(INT64)
    inside = (bits >= 0) & (bits < 8 * x.dtype.itemsize)
    operands = x.astype(UINT64), ops.where(inside, bits, 0).astype(UINT64)
    return ops.where(inside, broadcasting("BitShift", UINT64, *operands, direction=direction).astype(x.dtype), 0)


def _shift_right(x: Value, count: Value) -> Value:
    if x.dtype.kind == "u":
        return _shift(x, count, "RIGHT")
    sign = -(x < 0).astype(x.dtype)
    return _shift(x ^ sign, count, "RIGHT") ^ sign


_SPELLED_OUT: dict[str, Callable[..., Value]] = {
    "log1p": log1p,
    "atan2": _atan2,
    "shift_left": lambda x, count: _shift(x, count, "LEFT"),
    "shift_right": _shift_right,
}


def clip(x: Value, low: float, high: float) -> Value:
    if (low, high) == (0, math.inf):
        return call("Relu", x.type, x)
    return call("Clip", x.type, x, ops.constant(low, x.dtype), ops.constant(high, x.dtype))


def leaky_relu(x: Value, slope: Value) -> Value:
    if slope.scalar is not None:
        return call("LeakyRelu", x.type, x, alpha=float(slope.scalar))
    return call("PRelu", x.type, x, bare(slope))


def _linear(operator: str, result: DType, x: Value, scale: Value, zero: Value, codes: DType) -> Value | None:
    """A call of QuantizeLinear or DequantizeLinear, if they can say these settings."""
    if scale.dtype != FLOAT32 or zero.known is None or codes.kind not in "iu":
        return None
    scale, zero = (with_rank(bare(each), x.ndim) for each in (scale, zero))
    shape = np.broadcast_shapes(scale.shape, zero.shape)
    axes = [axis for axis, n in enumerate(shape) if n > 1]
    assert zero.known is not None
    points = np.broadcast_to(zero.known, shape)
    fits = np.array_equal(points, points.astype(codes)) if codes.itemsize < 4 else codes == INT32 and not points.any()
    if len(axes) > 1 or not fits:
        return None
    flat = [-1] * len(axes)
    scale = ops.broadcast_to(scale, shape).reshape(*flat)
    settings = scale if scale.known is None else _dense(scale.known), _dense(points.astype(codes).reshape(flat))
    return call(operator, TensorType(result, x.shape), x, *settings, **({"axis": axes[0]} if axes else {}))


def _dense(array: Array) -> Value:
    return ops.constant(array.copy())


def quantize(primitive: Quantize, x: Value, scale: Value, zero: Value) -> Value | None:
    if primitive.ties_away or primitive.dtype.itemsize > 2:
        return None
    limits = np.iinfo(primitive.dtype)
    if (primitive.low, primitive.high) != (limits.min, limits.max):
        x = ops.minimum(ops.maximum(x, (primitive.low - zero) * scale), (primitive.high - zero) * scale)
    return _linear("QuantizeLinear", primitive.dtype, x, scale, zero, primitive.dtype)


def dequantize(codes: Value, scale: Value, zero: Value) -> Value | None:
    return _linear("DequantizeLinear", FLOAT32, codes, scale, zero, codes.dtype)
