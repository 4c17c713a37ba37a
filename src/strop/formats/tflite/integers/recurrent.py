"""LSTM and SVDF with 8-bit data and 16-bit memory."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from strop.errors import ShapeError
from strop.formats.quantized import Grid
from strop.formats.tflite.integers.call import Call, kernel
from strop.formats.tflite.integers.fixed import (
    ONE,
    divide_rounding,
    logistic_table,
    look_up,
    saturated,
    scaled,
    tanh_table,
)
from strop.formats.tflite.integers.products import dense_on_codes
from strop.formats.tflite.rules.recurrent import CELL, HIDDEN, Gate, Lstm, remember, sweep
from strop.graph import ops
from strop.graph.core import Value, Values
from strop.graph.quantization import divide_by_power_of_two, round_away
from strop.graph.types import FLOAT64, INT32, INT64, Array


def _function(table: Array, x: Value) -> Value:
    return look_up(table, x, -ONE - 1).astype(INT32)


def _normalised(x: Value, weights: Value, bias: Value, scale: float) -> Value:
    """Layer normalisation with ten spare bits. The result has three whole bits."""
    wide, n = x.astype(INT64), x.shape[-1]
    mean = ops.sum(wide, -1, keepdims=True) * 1024 / n
    variance = (ops.sum(wide * wide, -1, keepdims=True) * ((1 << 20) // n) - mean * mean) / (1 << 20)
    variance = ops.where(variance < 1, max(1, int(10000 * scale)), variance)
    unit = round_away((wide * 1024 - mean).astype(FLOAT64) / ops.sqrt(variance.astype(FLOAT64))).astype(INT64)
    y = divide_rounding(unit * weights.astype(INT64) + bias.astype(INT64), 1024).astype(INT32)
    return saturated(scaled(y, scale * 4096))


def _limited(x: Value, limit: float, grid: Grid) -> Value:
    steps = int(np.minimum(np.float32(limit) / grid.scale, grid.high))
    return ops.clip(x, -steps, steps) if steps > 0 else x


@kernel("LSTM", "UNIDIRECTIONAL_SEQUENCE_LSTM")
def lstm(call: Call) -> Sequence[Value] | None:
    """Gates are int16 with three whole bits. The fifth intermediate is the hidden state before any projection."""
    layer = Lstm.of(call.inputs)
    if layer.x.dtype != np.int8 or len(call.intermediates) != 5 or (inner := call.intermediates[4]) is None:
        return None
    gates, (data, state, memory) = layer.gates, (call.operand(at)[1] for at in (0, HIDDEN, CELL))
    cell_bits = 15 + round(float(np.log2(memory.scale)))
    if not 0 <= cell_bits <= 6:
        raise ShapeError(
            f"Its cell state has the scale 2**{cell_bits - 15}, and LiteRT is right only from 2**-15 to 2**-9.",
            remedy="Convert the model again, calibrated on data that takes the cell past 0.5 but not past 64.",
        )

    def unit(gate: Gate) -> Any:
        own = call.intermediates[gate.position]
        return own.scale if gate.norm and own else np.float32(2**-12)

    def factors(first: int, source: Grid) -> Array:
        each = [call.scale(first + gate.position) * source.scale / unit(gate) for gate in gates]
        return np.repeat(each, gates[0].weights.shape[0])

    def finish(gate: Gate, total: Value, cell: Value) -> Value:
        if gate.peephole is not None:
            factor = memory.scale * call.scale(9 + min(gate.position, 2)) / unit(gate)
            total = saturated(total + scaled(cell * gate.peephole.astype(INT32), factor))
        if gate.norm is not None:
            total = _normalised(total, gate.norm, gate.bias, float(call.scale(20 + gate.position)))
        return _function(tanh_table(3) if gate.position == 2 else logistic_table(), total)

    def advance(driven: Value, hidden: Value, cell: Value) -> Values:
        echo = dense_on_codes(hidden, int(state.zero), [gate.recurrence for gate in gates])
        *totals, last = ops.split(saturated(driven + scaled(echo, factors(5, state))), len(gates), -1)
        cell = cell.astype(INT32)
        *admit, keep, candidate = (finish(gate, total, cell) for gate, total in zip(gates, totals, strict=False))
        added = divide_by_power_of_two((admit[0] if admit else ONE - keep) * candidate, 15 + cell_bits)
        cell = _limited(saturated(divide_by_power_of_two(keep * cell, 15) + added), call.options["cell_clip"], memory)
        shown = finish(gates[-1], last, cell) * _function(tanh_table(cell_bits), cell)
        hidden = saturated(scaled(shown, np.float32(2**-30) / inner.scale) + inner.zero, np.int8).astype(np.int8)
        if layer.projection is not None:
            total = dense_on_codes(hidden, int(inner.zero), [layer.projection])
            total = total if layer.projection_bias is None else total + layer.projection_bias
            hidden = saturated(scaled(total, call.scale(16) * inner.scale / state.scale) + state.zero, np.int8)
            hidden = _limited(hidden, call.options["proj_clip"], call.out).astype(np.int8)
        return hidden, cell.astype(np.int16)

    total = dense_on_codes(layer.x, int(data.zero), [gate.weights for gate in gates])
    total = total if gates[-1].norm else total + ops.concatenate([gate.bias for gate in gates])
    driven = saturated(scaled(total, factors(1, data)))
    return sweep(advance, driven, (layer.hidden, layer.cell), call.options.get("time_major", True))


@kernel("SVDF")
def svdf(call: Call) -> Sequence[Value]:
    (x, data), (memory, grid), time_weights = call.operand(0), call.operand(4), call.steps(2)
    features = dense_on_codes(x, int(data.zero), [call.operand(1)[0]])
    features = ops.clip(scaled(features, data.scale * call.scale(1) / grid.scale) + grid.zero, grid.low, grid.high)
    memory = remember(memory, features.astype(memory.dtype), time_weights.shape[1])
    terms = (memory.astype(INT32) - grid.zero) * time_weights
    total, bias = ops.sum(terms.reshape(x.shape[0], -1, call.options["rank"] * terms.shape[-1]), -1), call.given(3)
    steps = scaled(total if bias is None else total + bias, grid.scale * call.scale(2) / call.out.scale)
    return *call.finish(steps, (-np.inf, np.inf)), memory  # LiteRT leaves the ReLU to the output's range
