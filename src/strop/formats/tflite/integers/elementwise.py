"""Integer kernels that work on each element alone."""

from collections.abc import Sequence

import numpy as np

from strop.formats.tflite.integers.call import Call, kernel
from strop.formats.tflite.integers.fixed import (
    interpolated,
    look_up,
    multiplier_of,
    scaled,
    shifted,
    sigmoid_between_knots,
    times,
    top_half,
)
from strop.graph import ops
from strop.graph.core import Graph, Value
from strop.graph.quantization import round_away
from strop.graph.types import FLOAT32, INT32, Array

_RANGES = {"RELU": (0, np.inf), "RELU6": (0, 6), "RELU_N1_TO_1": (-1, 1), "RELU_0_TO_1": (0, 1)}


@kernel("ADD", "SUB", "SQUARED_DIFFERENCE")
def add(call: Call) -> Sequence[Value]:
    """Both operands gain low bits, and are brought to twice the larger of their scales."""
    wide = call.out.dtype.itemsize > 1
    gain = 1 << ((0 if wide else 7) if call.name == "SQUARED_DIFFERENCE" else 15 if wide else 20)
    common = 2 * float(max(call.scale(0), call.scale(1)))
    a, b = (scaled(call.steps(at) * gain, float(call.scale(at)) / common) for at in (0, 1))
    step = (common / gain) ** (2 if call.name == "SQUARED_DIFFERENCE" else 1)
    (total,) = call.apply([a, b], fused_activation_function=0)
    return call.finish(scaled(total, np.float64(step) / call.out.scale))


@kernel("MUL")
def multiply(call: Call) -> Sequence[Value]:
    return call.finish(
        scaled(call.steps(0) * call.steps(1), np.float64(call.scale(0)) * call.scale(1) / call.out.scale)
    )


@kernel(*_RANGES)
def relu(call: Call) -> Sequence[Value]:
    return call.finish(scaled(call.steps(0), call.scale(0) / call.out.scale), _RANGES[call.name])


@kernel("QUANTIZE")
def requantize(call: Call) -> Sequence[Value] | None:
    if call.grids[0] is None:
        return None
    factor = np.float64(call.scale(0)) / call.out.scale
    return call.finish(call.steps(0) if factor == 1 else scaled(call.steps(0), factor))


@kernel("LEAKY_RELU", "PRELU")
def leaky_relu(call: Call) -> Sequence[Value]:
    x = call.steps(0)
    if call.name == "PRELU":
        below = scaled(x * call.steps(1), call.scale(0) * call.scale(1) / call.out.scale)
    else:
        below = scaled(x, call.scale(0) * np.float32(call.options.get("alpha", 0)) / call.out.scale)
    return call.finish(ops.where(x >= 0, scaled(x, call.scale(0) / call.out.scale), below))


def _every_code(call: Call) -> Array:
    x, grid = call.operand(0)
    return np.arange(grid.low, grid.high + 1).astype(x.dtype)


@kernel("ELU", "EXP", "GELU", "LOG", "LOGISTIC", "TANH")
def by_table(call: Call) -> Sequence[Value]:
    """A function of 8 bits is a table, which gives the same codes on every backend. One of 16 is interpolated."""
    (x, grid), out = call.operand(0), call.out

    def function(reals: Array) -> Array:
        return Graph([], call.apply([ops.constant(reals, FLOAT32)])).evaluate()[0]

    if x.dtype.itemsize == 1:
        steps = round_away(ops.constant(function(grid.decode(_every_code(call))) * (1 / out.scale)))
        (table,) = Graph([], call.finish(ops.clip(steps, -256, 256))).evaluate()
        return [look_up(table, x, grid.low)]
    if call.name in ("LOGISTIC", "TANH"):
        return call.finish(sigmoid_between_knots(call.steps(0), float(call.scale(0)), call.name == "TANH"))
    low, high = (float(grid.decode(np.array(end))) for end in (grid.low, grid.high))
    return [interpolated(lambda t: function(t) / (out.scale * 65535 / 2), low, high, x.astype(INT32)).astype(out.dtype)]


@kernel("HARD_SWISH")
def hard_swish(call: Call) -> Sequence[Value] | None:
    """The input on the output's scale, times a gate that rises from 0 to 1 between -3 and 3, all in 16 bits."""
    x, grid = call.operand(0)
    if x.dtype.itemsize > 1:
        return None
    fine, fine_scale = (_every_code(call) - grid.zero) << 7, call.scale(0) / 128
    multiplier, shift = multiplier_of(fine_scale / np.float32(3 / 32768))
    exponent = 31 - int(shift)
    gate = times(shifted(fine, max(exponent - 1, 0)), top_half(multiplier))
    gate = (shifted(gate, min(exponent, 1)) + (1 << 15)) >> 1
    multiplier, shift = multiplier_of(fine_scale / call.out.scale)
    product = gate * times(fine, top_half(multiplier))
    steps = shifted(np.sign(product) * (abs(product) >> 15), 31 - int(shift))
    table = np.clip(steps + call.out.zero, call.out.low, call.out.high).astype(call.out.dtype)
    return [look_up(table, x, grid.low)]
