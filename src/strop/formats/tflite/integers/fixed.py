"""Fixed-point arithmetic: real factors as integer multipliers, and tables of the functions of 16-bit numbers."""

import math
from collections.abc import Callable
from functools import cache

import numpy as np
from numpy.typing import ArrayLike

from strop.errors import ShapeError
from strop.graph import ops
from strop.graph.core import Value
from strop.graph.quantization import Requantize
from strop.graph.types import FLOAT64, INT32, INT64, Array

ONE = (1 << 15) - 1  # as near as 15 fractional bits come


def multiplier_of(factor: ArrayLike) -> tuple[Array, Array]:
    """`factor` as multiplier / 2**shift, with 31 bits in the multiplier."""
    fraction, exponent = np.frexp(np.asarray(factor, FLOAT64))
    if not np.isfinite(fraction).all() or (exponent > 30).any():
        raise ShapeError("The scale of its output is zero, or absurdly small beside those of its inputs.")
    multiplier = np.trunc(fraction * 2**31 + np.copysign(0.5, fraction)).astype(INT64)
    carry = multiplier == 1 << 31
    vanishes = exponent + carry < -31
    return np.where(vanishes, 0, multiplier >> carry), np.where(vanishes, 31, 31 - exponent - carry)


def scaled(x: Value, factor: ArrayLike) -> Value:
    """`x` times `factor`, as int32. An int32 is rounded twice; an int64 once, with 15 bits in the multiplier."""
    multiplier, shift = multiplier_of(factor)
    if x.dtype == INT64:
        multiplier, shift = top_half(multiplier), np.maximum(shift - 16, 1)
    return Requantize(twice=x.dtype != INT64)(x, ops.constant(multiplier, INT32), ops.constant(shift, INT32))


def top_half(multiplier: Array) -> Array:
    return np.asarray(np.minimum((multiplier + (1 << 15)) >> 16, ONE))


def divide_rounding(x: Value, divisor: Value | Array | int) -> Value:
    """Integer division to the nearest, with ties away from zero."""
    half = ops.divide(divisor, ops.constant(2, x.dtype))
    return (x + ops.where(x > 0, half, -half)) / divisor


def saturated(x: Value, dtype: type[np.integer] = np.int16) -> Value:
    return ops.clip(x, np.iinfo(dtype).min, np.iinfo(dtype).max)


def look_up(table: Array, x: Value, first: int) -> Value:
    """`table` holds a function's value at `first` and each integer after it."""
    return ops.take(ops.constant(table), x.astype(INT32) - first)


# What follows makes tables. Its arrays are int64 that hold 16-bit numbers.


def times(a: Array | int, b: Array | int) -> Array:
    """A product that keeps 15 bits fewer."""
    return np.asarray(np.minimum((np.multiply(a, b) + (1 << 14)) >> 15, ONE))


def shifted(x: Array, bits: int) -> Array:
    """`x` times 2**bits: saturated, or rounded with ties away from zero."""
    if bits >= 0:
        return np.asarray(np.clip(x << bits, -ONE - 1, ONE))
    return np.asarray(np.sign(x) * ((abs(x) + (1 << -bits - 1)) >> -bits))


def _fixed(real: float, whole_bits: int = 0) -> int:
    return round(real * (1 << 15 - whole_bits))


def _exp_of_negative(x: Array, whole_bits: int) -> Array:
    """A Taylor series around -1/8 for the last quarter, times a factor for each higher bit."""
    point = 15 - whole_bits
    quarter = 1 << point - 2
    tail = (x & quarter - 1) - quarter
    t = shifted(tail, whole_bits) + _fixed(1 / 8)
    square = times(t, t)
    higher = shifted(times(shifted(times(square, square), -2) + times(square, t), _fixed(1 / 3)) + square, -1)
    centre = _fixed(math.exp(-1 / 8))
    y = np.minimum(centre + times(centre, t + higher), ONE)
    for power in range(-2, min(whole_bits, 5)):
        y = np.where((tail - x) >> point + power & 1, times(y, _fixed(math.exp(-(2.0**power)))), y)
    return np.where(x == 0, ONE, np.where(x < -32 << point, 0, y))


def _two_over_one_plus(x: Array) -> Array:
    """Three of Newton's steps. The result has two whole bits."""
    half = (x + ONE + 1) >> 1
    y = _fixed(48 / 17, 2) + times(half, _fixed(-32 / 17, 2))
    for _ in range(3):
        y = y + shifted(times(y, _fixed(1, 2) - times(half, y)), 2)
    return y


@cache
def logistic_table() -> Array:
    """gemmlowp's logistic of every int16 with three whole bits."""
    x = np.arange(-ONE - 1, ONE + 1)
    y = shifted(_two_over_one_plus(_exp_of_negative(-abs(x), 3)), 1)
    return np.select([x > 0, x < 0], [y, ONE - y], 1 << 14).astype(np.int16)


@cache
def tanh_table(whole_bits: int) -> Array:
    """gemmlowp's tanh of every int16."""
    x = np.arange(-ONE - 1, ONE + 1)
    y = shifted(_two_over_one_plus(_exp_of_negative(-abs(x), whole_bits + 1)) - _fixed(1, 2), 2)
    return np.asarray(np.sign(x) * y, np.int16)


@cache
def _logistic_knots() -> Array:
    """The logistic of 0, 1/24, 2/24 and so on, in 16 bits. Each knot is raised by half of its segment's sag."""
    exact = (1 << 16) / (1 + np.exp(np.arange(511) / -48))
    sag = exact[1::2] - (exact[:-1:2] + exact[2::2]) / 2
    return np.append(np.rint(exact[:-1:2] + sag / 2), 0xFFFF).astype(INT32)  # the last one meets the ceiling


def sigmoid_between_knots(x: Value, scale: float, is_tanh: bool) -> Value:
    """The logistic or the tanh of int16 steps, with 15 fractional bits. Tanh is the same curve, twice as steep."""
    multiplier, shift = scale * 3 * 4096, 0  # to steps of 1/512 of a segment of the logistic
    while multiplier <= ONE / 2 and shift <= 30:
        multiplier, shift = multiplier * 2, shift + 1
    x = ops.shift_right(x * min(int(multiplier), 0xFFFF) + (1 << shift >> 1), shift)
    bits, knots = 9 - is_tanh, _logistic_knots()
    at = ops.minimum(ops.shift_right(abs(x), bits), 255)
    y = look_up(knots << bits, at, 0) + look_up(np.diff(knots, append=knots[-1]), at, 0) * (abs(x) & (1 << bits) - 1)
    if is_tanh:
        y = ops.shift_right(ops.where(at < 255, y, 0xFFFF << 8) - (1 << 23) + 128, 8)
        return ops.where(x < 0, -y, y)
    y = ops.shift_right(ops.where(at < 255, y, ONE << 10) + 512, 10)
    return ops.where(x < 0, ONE + 1 - y, y)


def interpolated(function: Callable[[Array], Array], low: float, high: float, x: Value) -> Value:
    """`function` from 513 knots, for an `x` whose 16 bits span `low` to `high`. Knots halve their segments' errors."""
    exact = function(np.linspace(low, high, 1025)) * (ONE + 1)

    def nearest(y: Array) -> Array:
        return np.asarray(np.trunc(y + np.copysign(0.5, y)))

    knots = nearest(exact[::2])
    knots[:-1] -= nearest((nearest((exact[2::2] + knots[:-1]) / 2) - nearest(exact[1::2])) / 2)
    table = knots.clip(-ONE - 1, ONE).astype(INT32)
    at = ops.shift_right(x, 7)
    return look_up(table, at, -256) + ops.shift_right(look_up(np.diff(table), at, -256) * (x & 127) + 64, 7)
