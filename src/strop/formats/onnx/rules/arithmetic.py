"""Arithmetic, comparison and logic on each element."""

import functools
import math
import operator
from collections.abc import Callable, Mapping
from typing import Literal

import ml_dtypes

from strop.errors import UnsupportedError
from strop.formats.common.halves import is_half, rounded
from strop.formats.onnx.registry import Setting, onnx_rule
from strop.formats.onnx.tensors import dtype_of
from strop.graph import ops
from strop.graph.core import Value
from strop.graph.elementwise import Bitcast, Cast
from strop.graph.host import Host
from strop.graph.movement import broadcast_shapes
from strop.graph.types import BOOL, FLOAT32, FLOAT64, DType, TensorType

_UNARY: dict[str, Callable[[Value], Value]] = {
    "Abs": ops.abs,
    "Acos": ops.acos,
    "Acosh": lambda x: ops.log(x + ops.sqrt(x * x - 1)),
    "Asin": ops.asin,
    "Asinh": lambda x: _odd(lambda y: ops.log1p(y + y * y / (1 + ops.sqrt(y * y + 1))), x),
    "Atan": ops.atan,
    "Atanh": lambda x: 0.5 * (ops.log1p(x) - ops.log1p(-x)),
    "BitwiseNot": ops.invert,
    "Ceil": ops.ceil,
    "Cos": ops.cos,
    "Cosh": lambda x: 0.5 * (ops.exp(x) + ops.exp(-x)),
    "Erf": ops.erf,
    "Exp": ops.exp,
    "Expm1": lambda x: ops.where(abs(x) < 1, ops.tanh(x / 2) * (ops.exp(x) + 1), ops.exp(x) - 1),
    "Floor": ops.floor,
    "IsNaN": lambda x: ~ops.equal(x, x),
    "Log": ops.log,
    "Log1p": ops.log1p,
    "Neg": ops.negative,
    "Not": ops.invert,
    "Reciprocal": lambda x: 1 / x,
    "Round": ops.round,
    "Sign": lambda x: (x > 0).astype(x.dtype) - (x < 0).astype(x.dtype),
    "Sin": ops.sin,
    "Sinh": lambda x: ops.tanh(x) * _UNARY["Cosh"](x),  # a difference of exponentials would cancel near zero
    "Sqrt": ops.sqrt,
    "Tan": lambda x: ops.sin(x) / ops.cos(x),
}
_BINARY: dict[str, Callable[[Value, Value], Value]] = {
    "Add": ops.add,
    "And": ops.bitwise_and,
    "BitwiseAnd": ops.bitwise_and,
    "BitwiseOr": ops.bitwise_or,
    "BitwiseXor": ops.bitwise_xor,
    "Div": ops.divide,
    "Equal": lambda a, b: _equal_strings(a, b) if a.dtype.hasobject else ops.equal(a, b),
    "Greater": operator.gt,
    "GreaterOrEqual": operator.ge,
    "Less": ops.less,
    "LessOrEqual": ops.less_equal,
    "Mul": ops.multiply,
    "Or": ops.bitwise_or,
    "Sub": ops.subtract,
    "Xor": ops.bitwise_xor,
}
_VARIADIC: dict[str, Callable[[Value, Value], Value]] = {"Max": ops.maximum, "Min": ops.minimum, "Sum": ops.add}


def _equal_strings(a: Value, b: Value) -> Value:
    return Host("Equal", lambda x, y: [x == y], (TensorType(BOOL, broadcast_shapes(a.shape, b.shape)),))(a, b)


def _odd(positive_half: Callable[[Value], Value], x: Value) -> Value:
    sign = ops.where(x < 0, ops.constant(-1, x.dtype), 1)
    return sign * positive_half(sign * x)


def _unary(function: Callable[[Value], Value], x: Value) -> Value:
    return function(x)


def _binary(function: Callable[[Value, Value], Value], a: Value, b: Value) -> Value:
    return function(a, b)


def _variadic(function: Callable[[Value, Value], Value], *inputs: Value) -> Value:
    return functools.reduce(function, inputs)


def _define(rule: Callable[..., Value], table: Mapping[str, Callable[..., Value]]) -> None:
    for op_type, function in table.items():
        onnx_rule(op_type)(functools.partial(rule, function))


_define(_unary, _UNARY)
_define(_binary, _BINARY)
_define(_variadic, _VARIADIC)


@onnx_rule("Mean")
def mean(*inputs: Value) -> Value:
    return _variadic(ops.add, *inputs) / len(inputs)


@onnx_rule("Pow")
def power(base: Value, exponent: Setting) -> Value:
    if base.dtype.kind == "f":
        return base ** exponent.astype(base.dtype)
    exact = base.astype(FLOAT64) ** exponent.astype(FLOAT64)
    return (exact if exponent.dtype.kind == "f" else ops.round(exact)).astype(base.dtype)


@onnx_rule("Mod", since=10)
def remainder(a: Value, b: Value, *, fmod: int = 0) -> Value:
    """The result has the sign of `a` with `fmod`, and otherwise that of `b`."""
    rest = ops.fmod(a, b)
    return rest if fmod else ops.where(((rest < 0) ^ (b < 0)) & ~ops.equal(rest, 0), rest + b, rest)


@onnx_rule("IsInf", since=10)
def is_infinite(x: Value, *, detect_negative: int = 1, detect_positive: int = 1) -> Value:
    below, above = ops.equal(x, -math.inf), ops.equal(x, math.inf)
    return (below & bool(detect_negative)) | (above & bool(detect_positive))


@onnx_rule("Where", since=9)
def where(condition: Value, a: Value, b: Value) -> Value:
    return ops.where(condition, a, b)


@onnx_rule("BitShift", since=11)
def shift(x: Value, bits: Value, *, direction: Literal["LEFT", "RIGHT"]) -> Value:
    return ops.shift_left(x, bits) if direction == "LEFT" else ops.shift_right(x, bits)


@onnx_rule("BitCast", since=26)
def bitcast(x: Value, *, to: int) -> Value:
    dtype, source = dtype_of(to), x.node.inputs[:1]
    if dtype.itemsize == 2 and isinstance(x.node.primitive, Cast) and is_half(source[0].dtype):
        x = source[0]  # it was widened on its way in
    x = x.astype("uint8") if x.dtype == BOOL else x  # compiled code holds a bool as one bit
    return x.astype(BOOL) if dtype == BOOL and x.dtype.itemsize == 1 else Bitcast(dtype)(x)


def _converted(x: Value, dtype: DType, saturate: int) -> Value:
    if (dtype.hasobject and not x.dtype.hasobject) or dtype.name == "float8_e8m0fnu":
        raise UnsupportedError(f"Strop does not cast to {'strings' if dtype.hasobject else dtype}.")
    if is_half(dtype):
        return rounded(x, dtype)
    if x.dtype.isbuiltin != 1 or dtype.isbuiltin != 1:  # NumPy has no direct casts among the narrow types
        x = x.astype(FLOAT32)
    if saturate and dtype.name.startswith("float8"):
        top = float(ml_dtypes.finfo(dtype).max)  # type: ignore[no-untyped-call]
        x = ops.clip(x, -top, top)
    return x.astype(dtype)


@onnx_rule("Cast", since=6)
def cast(x: Value, *, to: int, saturate: int = 1, round_mode: str = "up") -> Value:
    return x if x.dtype == dtype_of(to) else _converted(x, dtype_of(to), saturate)


@onnx_rule("CastLike", since=15)
def cast_like(x: Value, like: TensorType, *, saturate: int = 1, round_mode: str = "up") -> Value:
    return x if x.dtype == like.dtype else _converted(x, like.dtype, saturate)
