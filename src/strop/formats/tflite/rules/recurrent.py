"""Recurrent layers: each is one scan, with the product of the inputs computed for all steps beforehand."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeAlias

from strop.errors import ShapeError
from strop.formats.tflite.registry import State, tflite_rule
from strop.formats.tflite.rules.activations import fused
from strop.formats.tflite.rules.products import dense
from strop.graph import cells, ops
from strop.graph.core import Value, Values

Operands: TypeAlias = Sequence[Value | None]
# The product of data with weights of [outputs, inputs]. A dynamic-range layer gets one that works on integers.
Dense: TypeAlias = Callable[[Value, Sequence[Value]], Value]

HIDDEN, CELL = 18, 19  # among an LSTM's inputs


def joined_dense(x: Value, weights: Sequence[Value]) -> Value:
    """One product for several matrices, whose results lie side by side."""
    return dense(x, ops.concatenate(weights))


def sweep(
    advance: Callable[..., Values], inputs: Value, states: Sequence[Value], time_major: bool, reverse: bool = False
) -> Values:
    """The first state after each step, then the last states. Inputs of two axes are a single step."""
    states = [each.reshape(inputs.shape[time_major and inputs.ndim == 3], -1) for each in states]
    if inputs.ndim == 2:
        new = advance(inputs, *states)
        return new[0], *new

    def step(carried: Sequence[Value], sliced: Sequence[Value]) -> ops.Results[Value]:
        new = advance(sliced[0], *carried)
        return ops.Results(new, new[:1])

    axis = 0 if time_major else 1
    results = ops.scan(step, states, [ops.moveaxis(inputs, axis, 0)], reverse=reverse)
    return ops.moveaxis(results.stacked[0], 0, axis), *results.carried


class Gate(NamedTuple):
    position: int  # 0 to 3: input, forget, cell, output
    weights: Value
    recurrence: Value
    peephole: Value | None
    bias: Value
    norm: Value | None


class Lstm(NamedTuple):
    """An LSTM's 24 inputs. With three gates, the input gate is 1 minus the forget gate."""

    x: Value
    gates: list[Gate]
    projection: Value | None
    projection_bias: Value | None
    hidden: Value
    cell: Value

    @staticmethod
    def of(inputs: Operands) -> "Lstm":
        given = [*inputs, *[None] * 24]

        def needed(at: int) -> Value:
            if (x := given[at]) is None:
                raise ShapeError(f"Its input {at} is missing.")
            return x

        peepholes = (given[9], given[10], None, given[11])
        gates = [
            Gate(at, needed(1 + at), needed(5 + at), peepholes[at], needed(12 + at), given[20 + at])
            for at in range(given[1] is None, 4)
        ]
        return Lstm(needed(0), gates, given[16], given[17], needed(HIDDEN), needed(CELL))


def _clipped(x: Value, limit: float) -> Value:
    return ops.clip(x, -limit, limit) if limit > 0 else x


@tflite_rule("LSTM", "UNIDIRECTIONAL_SEQUENCE_LSTM", states=(HIDDEN, CELL))
def lstm(
    *inputs: Value | None,
    fused_activation_function: int,
    cell_clip: float,
    proj_clip: float,
    time_major: bool = True,
    diagonal_recurrent_tensors: bool = False,
    reverse: bool = False,
    extra: Value | None = None,
    product: Dense = joined_dense,
) -> Values:
    """`extra` is added to the product of the inputs."""
    layer = Lstm.of(inputs)
    gates, normalised = layer.gates, layer.gates[-1].norm is not None
    driven = product(layer.x, [gate.weights for gate in gates])
    driven = driven if extra is None else driven + extra
    driven = driven if normalised else driven + ops.concatenate([gate.bias for gate in gates])
    recurrence = [gate.recurrence for gate in gates]

    def finish(gate: Gate, total: Value, cell: Value) -> Value:
        total = total if gate.peephole is None else total + cell * gate.peephole
        total = total if gate.norm is None else ops.normalize(total, -1, 1e-8) * gate.norm + gate.bias
        return fused(total, fused_activation_function) if gate.position == 2 else ops.sigmoid(total)

    def advance(driven: Value, hidden: Value, cell: Value) -> Values:
        if diagonal_recurrent_tensors:
            echo = ops.concatenate([hidden * each for each in recurrence], -1)
        else:
            echo = product(hidden, recurrence)
        *totals, last = ops.split(driven + echo, len(gates), -1)
        *admit, keep, candidate = (finish(gate, total, cell) for gate, total in zip(gates, totals, strict=False))
        cell = _clipped(keep * cell + (admit[0] if admit else 1 - keep) * candidate, cell_clip)
        hidden = finish(gates[-1], last, cell) * fused(cell, fused_activation_function)
        if layer.projection is not None:
            hidden = product(hidden, [layer.projection])
            hidden = _clipped(hidden if layer.projection_bias is None else hidden + layer.projection_bias, proj_clip)
        return hidden, cell

    return sweep(advance, driven, (layer.hidden, layer.cell), time_major, reverse)


def _both_ways(sides: Sequence[Values], merge: bool) -> Values:
    sequences = [side[0] for side in sides]
    return *([ops.concatenate(sequences, -1)] if merge else sequences), *sides[0][1:], *sides[1][1:]


def _side_inputs(
    x: Value, auxiliary: Value | None, weights: Operands, backwards: bool, product: Dense
) -> tuple[Value, Value | None]:
    """An auxiliary input feeds both directions if it has weights. If not, it is the backward direction's input."""
    matrices = [each for each in weights if each is not None]
    if auxiliary is None or not auxiliary.size:
        return x, None
    return (x, product(auxiliary, matrices)) if matrices else (auxiliary if backwards else x, None)


@tflite_rule("BIDIRECTIONAL_SEQUENCE_LSTM", states=range(35, 39))
def bidirectional_lstm(
    x: Value,
    *inputs: Value | None,
    fused_activation_function: int,
    cell_clip: float,
    proj_clip: float,
    merge_outputs: bool,
    time_major: bool,
    product: Dense = joined_dense,
) -> Values:
    given = [*inputs, *[None] * 47]

    def side(at: int) -> Values:
        data, extra = _side_inputs(x, given[38], given[39 + 4 * at :][:4], bool(at), product)
        return lstm(
            data,
            *given[17 * at :][:17],
            *given[34 + 2 * at :][:2],
            fused_activation_function=fused_activation_function,
            cell_clip=cell_clip,
            proj_clip=proj_clip,
            time_major=time_major,
            reverse=bool(at),
            extra=extra,
            product=product,
        )

    return _both_ways([side(0), side(1)], merge_outputs)


@tflite_rule("RNN", "UNIDIRECTIONAL_SEQUENCE_RNN")
def rnn(
    x: Value,
    weights: Value,
    recurrence: Value,
    bias: Value,
    hidden: State,
    *,
    fused_activation_function: int,
    time_major: bool = True,
    reverse: bool = False,
    extra: Value | None = None,
    product: Dense = joined_dense,
) -> Values:
    def advance(driven: Value, hidden: Value) -> Values:
        return (fused(driven + product(hidden, [recurrence]), fused_activation_function),)

    driven = product(x, [weights]) + bias
    return sweep(advance, driven if extra is None else driven + extra, [hidden], time_major, reverse)


@tflite_rule("BIDIRECTIONAL_SEQUENCE_RNN", states=(4, 8))
def bidirectional_rnn(
    x: Value,
    *inputs: Value | None,
    fused_activation_function: int,
    merge_outputs: bool,
    time_major: bool,
    product: Dense = joined_dense,
) -> Values:
    given = [*inputs, *[None] * 11]

    def side(at: int) -> Values:
        data, extra = _side_inputs(x, given[8], [given[9 + at]], bool(at), product)
        return rnn(
            data,
            *(each for each in given[4 * at :][:4] if each is not None),
            fused_activation_function=fused_activation_function,
            time_major=time_major,
            reverse=bool(at),
            extra=extra,
            product=product,
        )

    return _both_ways([side(0), side(1)], merge_outputs)


def remember(memory: Value, features: Value, length: int) -> Value:
    """An SVDF's memory as [batch, filters, length], with the newest features at the end and the oldest gone."""
    return ops.concatenate([memory.reshape(*features.shape, length)[..., 1:], features[..., None]], -1)


@tflite_rule("SVDF")
def svdf(
    x: Value,
    feature_weights: Value,
    time_weights: Value,
    bias: Value | None,
    memory: State,
    *,
    rank: int,
    fused_activation_function: int,
    product: Dense = joined_dense,
) -> Values:
    memory = remember(memory, product(x, [feature_weights]), time_weights.shape[1])
    y = ops.sum((memory * time_weights).reshape(x.shape[0], -1, rank * time_weights.shape[1]), -1)
    return fused(y if bias is None else y + bias, fused_activation_function), memory


@tflite_rule("GRU")
def gru(
    x: Value,
    recurrence: Value,
    recurrence_bias: Value | None,
    weights: Value,
    bias: Value | None,
    initial: Value,
    *,
    fused_activation_function: int = 0,
    return_sequences: bool = False,
    time_major: bool = False,
) -> Value:
    """circle's GRU, which is Keras's with `reset_after`. Its runtime has time first and tanh, whatever the options."""
    if recurrence_bias is None:
        recurrence_bias = ops.full(recurrence.shape[:1], 0, x.dtype)
    cell = cells.gru(recurrence.transpose(1, 0), recurrence_bias, ops.sigmoid, ops.tanh, reset_after=True)
    driven = dense(x, weights, bias) + cell.bias
    sequence, last = sweep(cell.advance, driven, [ops.stop_gradient(initial)], time_major=True)
    return sequence if return_sequences else last[None]
