"""Arithmetic, comparisons and logic on each element."""

import functools
import math
from collections.abc import Callable, Sequence

import numpy as np

from strop.formats.tflite.registry import Setting, tflite_rule
from strop.formats.tflite.rules.activations import fused
from strop.formats.tflite.tensors import Tensor
from strop.graph import ops
from strop.graph.core import Value
from strop.graph.elementwise import Bitcast
from strop.graph.types import FLOAT32, INT32


def sign(x: Value) -> Value:
    return (x > 0).astype(x.dtype) - (x < 0).astype(x.dtype)


def floor_mod(a: Value, b: Value) -> Value:
    rest = ops.fmod(a, b)
    return ops.where(~ops.equal(rest, 0) & ((rest < 0) ^ (b < 0)), rest + b, rest)


def floor_div(a: Value, b: Value) -> Value:
    return ops.floor(a / b) if a.dtype.kind == "f" else (a - floor_mod(a, b)) / b


def squared_difference(a: Value, b: Value) -> Value:
    difference = a - b
    return difference * difference


_UNARY: dict[str, Callable[[Value], Value]] = {
    "ABS": ops.abs,
    "CEIL": ops.ceil,
    "COS": ops.cos,
    "EXP": ops.exp,
    "FLOOR": ops.floor,
    "LOG": ops.log,
    "LOGICAL_NOT": ops.invert,
    "LOGISTIC": ops.sigmoid,
    "NEG": ops.negative,
    "ROUND": ops.round,
    "RSQRT": lambda x: 1 / ops.sqrt(x),
    "SIGN": sign,
    "SIN": ops.sin,
    "SQRT": ops.sqrt,
    "SQUARE": lambda x: x * x,
    "TANH": ops.tanh,
    "ZEROS_LIKE": ops.zeros_like,
    # Sparse and float16 constants are dense float32 values from the start.
    "DENSIFY": lambda x: x,
    "DEQUANTIZE": lambda x: x,
    "QUANTIZE": lambda x: x,
}

_BINARY: dict[str, Callable[[Value, Value], Value]] = {
    "ADD": ops.add,
    "SUB": ops.subtract,
    "DIV": ops.divide,
    "ATAN2": ops.atan2,
    "BITWISE_XOR": ops.bitwise_xor,
    "EQUAL": ops.equal,
    "FLOOR_DIV": floor_div,
    "FLOOR_MOD": floor_mod,
    "GREATER": lambda a, b: a > b,
    "GREATER_EQUAL": lambda a, b: a >= b,
    "LESS": ops.less,
    "LESS_EQUAL": ops.less_equal,
    "LOGICAL_AND": ops.bitwise_and,
    "LOGICAL_OR": ops.bitwise_or,
    "MAXIMUM": ops.maximum,
    "MINIMUM": ops.minimum,
    "NOT_EQUAL": lambda a, b: ~ops.equal(a, b),
    "RIGHT_SHIFT": ops.shift_right,
    "SQUARED_DIFFERENCE": squared_difference,
}


def _unary_rule(function: Callable[[Value], Value]) -> Callable[..., Value]:
    def rule(x: Value) -> Value:
        return function(x)

    return rule


def _binary_rule(function: Callable[[Value, Value], Value]) -> Callable[..., Value]:
    def rule(a: Value, b: Value, *, fused_activation_function: int = 0) -> Value:
        return fused(function(a, b), fused_activation_function)

    return rule


for _name, _unary in _UNARY.items():
    tflite_rule(_name)(_unary_rule(_unary))
for _name, _binary in _BINARY.items():
    tflite_rule(_name)(_binary_rule(_binary))


@tflite_rule("MUL")
def multiply(a: Value, b: Value, *, outputs: Sequence[Tensor], fused_activation_function: int = 0) -> Value:
    if outputs[0].kind != "COMPLEX64":
        return fused(a * b, fused_activation_function)
    (ar, ai), (br, bi) = ((x[..., 0], x[..., 1]) for x in (a, b))
    return ops.stack([ar * br - ai * bi, ar * bi + ai * br], -1)


@tflite_rule("ADD_N")
def add_n(first: Value, *others: Value) -> Value:
    return functools.reduce(ops.add, others, first)


@tflite_rule("POW")
def power(base: Value, exponent: Setting) -> Value:
    if base.dtype.kind == "f":
        return ops.power(base, exponent)
    return ops.round(ops.power(base.astype(np.float64), exponent.astype(np.float64))).astype(base.dtype)


@tflite_rule("CAST")
def cast(x: Value, *, outputs: Sequence[Tensor], in_data_type: int = 0, out_data_type: int = 0) -> Value:
    """The options repeat the tensors' types, when they are there at all."""
    y = x.astype(outputs[0].dtype)
    return ops.stack([y, ops.zeros_like(y)], -1) if outputs[0].kind == "COMPLEX64" else y


@tflite_rule("BITCAST")
def bitcast(x: Value, *, outputs: Sequence[Tensor]) -> Value:
    """Where the widths differ, the narrow type's elements lie along a last axis, the lowest first."""
    dtype = outputs[0].dtype
    if x.dtype.itemsize == dtype.itemsize:
        return Bitcast(dtype)(x)
    source, target = (np.dtype(f"u{each.itemsize}") for each in (x.dtype, dtype))
    narrow, wide = sorted((source, target), key=lambda each: each.itemsize)
    shifts = np.arange(0, 8 * wide.itemsize, 8 * narrow.itemsize)
    bits = Bitcast(source)(x).astype(wide)
    if source == wide:
        return Bitcast(dtype)(ops.shift_right(bits[..., None], shifts).astype(target))
    return Bitcast(dtype)(ops.sum(ops.shift_left(bits, shifts), -1))


@tflite_rule("SELECT_V2")
def select_broadcasting(condition: Setting, a: Value, b: Value) -> Value:
    return ops.where(condition, a, b)


@tflite_rule("SELECT")
def select(condition: Value, a: Value, b: Value) -> Value:
    """A vector of conditions chooses whole rows."""
    return ops.where(condition.reshape(*condition.shape, *[1] * (a.ndim - condition.ndim)), a, b)


@tflite_rule("BUCKETIZE")
def bucketize(x: Value, *, boundaries: Sequence[float]) -> Value:
    passed = x.astype(FLOAT32)[..., None] >= np.array(boundaries, FLOAT32)
    return ops.sum(passed.astype(INT32), -1)


@tflite_rule("FAKE_QUANT")
def fake_quant(x: Value, *, min: float, max: float, num_bits: int) -> Value:
    """The range is nudged so that it holds zero exactly. The gradient passes straight through the rounding."""
    top = 2**num_bits - 1
    step = np.float32(max - min) / top
    zero = np.clip(math.floor(-min / step + 0.5), 0, top)
    inside = ops.clip(x, -zero * step, (top - zero) * step)
    rounded = ops.floor(inside * (1 / step) + (zero + 0.5)) * step - zero * step
    return inside + ops.stop_gradient(rounded - inside)
