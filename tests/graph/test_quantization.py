"""Rounding, judged by exact arithmetic, and the gradients that pass straight through it."""

import math
from fractions import Fraction

import numpy as np
import pytest

from strop.graph import ops
from strop.graph.core import trace
from strop.graph.gradient import value_and_gradients
from strop.graph.quantization import FakeQuantize, Measured, Quantize, Requantize
from strop.graph.types import type_of


def evaluate(function, *arrays):
    return trace(function, map(type_of, arrays)).evaluate(*arrays)[0]


def slope(function, x):
    return evaluate(lambda x: value_and_gradients(function(x), [x])[1], x)


def nearest_up(x):
    return math.floor(x + Fraction(1, 2))


def nearest_away(x):
    return nearest_up(abs(x)) * (-1 if x < 0 else 1)


@pytest.mark.parametrize(("away", "nearest"), [(False, round), (True, nearest_away)])
def test_ties_go_where_the_format_says(away, nearest):
    x = np.float32([-200, -2.5, -1.5, -0.5, -0.49999997, 0.49999997, 0.5, 1.5, 2.5, 200])
    quantize = Quantize(np.dtype(np.int8), -128, 127, away)
    codes = evaluate(quantize, x, np.float32(1), np.float32(3))
    assert codes.tolist() == [min(max(nearest(Fraction(each)) + 3, -128), 127) for each in x.tolist()]


@pytest.mark.parametrize("twice", [False, True])
def test_requantize_is_exact(twice):
    random = np.random.default_rng(0)
    totals = np.concatenate([random.integers(-(1 << 24), 1 << 24, 500), np.arange(-250, 250)]).astype(np.int32)
    # A multiplier of one half makes ties.
    multipliers = np.concatenate([random.integers(1 << 30, 1 << 31, 500), np.full(500, 1 << 30)]).astype(np.int32)
    shifts = np.concatenate([random.integers(28, 48, 500), random.integers(31, 35, 500)]).astype(np.int32)

    def exact(total, multiplier, shift):
        first = min(shift, 31) if twice else shift
        return nearest_away(Fraction(nearest_up(Fraction(total * multiplier, 2**first)), 2 ** (shift - first)))

    expected = list(map(exact, totals.tolist(), multipliers.tolist(), shifts.tolist()))
    assert evaluate(Requantize(twice), totals, multipliers, shifts).tolist() == expected


@pytest.mark.parametrize("sign", [-1, 1])
@pytest.mark.parametrize("zero", [-128, -7, 0])
def test_the_gradient_of_an_activation_is_its_slope_across_whole_steps(zero, sign):
    def snap(x):
        return sign * FakeQuantize(-128, 127)(x, ops.constant(0.25), ops.constant(float(zero)))

    x = np.random.default_rng(0).uniform(-70, 70, 2000).astype(np.float32)
    across = (evaluate(snap, x + 0.25) - evaluate(snap, x - 0.25)) / 0.5
    assert {0, sign} <= set(across)
    # The ends of the range show half a slope, and count as cut off, as a ReLU's 0 does.
    passes = across == sign
    if zero > -128:  # it is no ReLU, so descent may lead back inside
        passes |= np.sign(x) == sign
    np.testing.assert_array_equal(slope(snap, x), sign * passes)


def test_a_weight_can_leave_the_end_of_its_range():
    snap = FakeQuantize(-127, 127, saturates=False)
    x = np.float32([-500, -127, 0.2, 127, 500])
    assert slope(lambda x: 3 * snap(x, ops.constant(1.0), ops.constant(0.0)), x).tolist() == [3] * 5


def test_a_measured_scale_passes_no_gradient():
    assert slope(lambda x: x * Measured()(ops.max(x)), np.float32([1, 4])).tolist() == [4, 4]
