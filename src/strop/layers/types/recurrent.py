"""RNN, LSTM and GRU: each is one cell, which a layer takes one step of or scans along the rows of N:1:T:I."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Annotated, NamedTuple

from strop.errors import ShapeError
from strop.graph import cells, ops
from strop.graph.core import Value, Values
from strop.layers.activations import ACTIVATIONS, Activation
from strop.layers.context import Layer
from strop.layers.properties import Count, Fraction, Index, number
from strop.layers.registry import WeightKeys, register_layer


@dataclass(frozen=True, kw_only=True)
class CellKeys:
    unit: Count
    hidden_state_activation: Activation = "tanh"
    dropout_rate: Fraction = 0
    integrate_bias: bool = False


class Cell(NamedTuple):
    keys: CellKeys
    states: int
    drive: Callable[[Value], Value]  # all that needs no state, so that it is done for all steps at once
    advance: Callable[..., Values]  # from that and the states to the new states


def _weights(layer: Layer, x: Value, gates: int, prefix: str = "") -> tuple[CellKeys, Value, Value, Value, Value]:
    """The matrices for the input and for the state, then their biases."""
    keys = layer.spec.properties.call(CellKeys)
    width = gates * keys.unit
    matrices = (
        layer.weight(f"{prefix}weight_ih", (x.shape[-1], width)),
        layer.weight(f"{prefix}weight_hh", (keys.unit, width)),
    )
    if keys.integrate_bias:
        return keys, *matrices, layer.bias(f"{prefix}bias_h", (width,)), ops.full((width,), 0)
    return keys, *matrices, layer.bias(f"{prefix}bias_ih", (width,)), layer.bias(f"{prefix}bias_hh", (width,))


def _driven(keys: CellKeys, states: int, inward: Value, bias: Value, cell: cells.Cell) -> Cell:
    return Cell(keys, states, lambda x: x @ inward + (bias + cell.bias), cell.advance)


def _rnn(layer: Layer, x: Value) -> Cell:
    keys, inward, around, bias, state_bias = _weights(layer, x, 1)
    return _driven(keys, 1, inward, bias, cells.rnn(around, state_bias, ACTIVATIONS[keys.hidden_state_activation]))


def _lstm(layer: Layer, x: Value, recurrent_activation: str, prefix: str = "") -> Cell:
    keys, inward, around, bias, state_bias = _weights(layer, x, 4, prefix)
    gate, squash = ACTIVATIONS[recurrent_activation], ACTIVATIONS[keys.hidden_state_activation]
    return _driven(keys, 2, inward, bias, cells.lstm(around, state_bias, gate, squash, squash, "ifco"))


def _gru(layer: Layer, x: Value, recurrent_activation: str, reset_after: bool) -> Cell:
    keys, inward, around, bias, state_bias = _weights(layer, x, 3)
    gate, squash = ACTIVATIONS[recurrent_activation], ACTIVATIONS[keys.hidden_state_activation]
    return _driven(keys, 1, inward, bias, cells.gru(around, state_bias, gate, squash, reset_after))


def _scanned(layer: Layer, cell: Cell, x: Value, return_sequences: bool, reverse: bool = False) -> Value:
    """From zero states. Dropout acts on each step's state, so later steps see it too."""
    samples, channels, steps, _ = x.shape
    if channels != 1:
        raise ShapeError(f"It takes 1:T:I, but its input has {channels} channels.")

    def step(states: Sequence[Value], sliced: Sequence[Value]) -> ops.Results[Value]:
        h, *others = cell.advance(sliced[0], *states)
        h = h * sliced[1]
        return ops.Results([h, *others], [h])

    masks = layer.dropout_mask((samples, steps, cell.keys.unit), cell.keys.dropout_rate)
    sequences = [ops.moveaxis(each, 1, 0) for each in (cell.drive(x[:, 0]), masks)]
    out = ops.scan(step, [ops.full((samples, cell.keys.unit), 0)] * cell.states, sequences, reverse=reverse)
    y = ops.moveaxis(out.stacked[0], 0, 1) if return_sequences else out.carried[0]
    return y.reshape(samples, 1, -1, cell.keys.unit)


def _stepped(layer: Layer, cell: Cell, x: Value, *states: Value) -> list[Value]:
    samples, unit = x.shape[0], cell.keys.unit
    if x.shape[1:3] != (1, 1) or any(each.shape != (samples, 1, 1, unit) for each in states):
        found = [list(each.shape[1:]) for each in (x, *states)]
        raise ShapeError(f"It takes an input of 1:1:I and states of 1:1:{unit}, not {found}.")
    h, *others = cell.advance(cell.drive(x[:, 0, 0]), *(each[:, 0, 0] for each in states))
    return [each[:, None, None] for each in (h * layer.dropout_mask(h.shape, cell.keys.dropout_rate), *others)]


_register = partial(register_layer, keys=[WeightKeys, CellKeys])


@_register("rnn")
def rnn(layer: Layer, x: Value, *, return_sequences: bool = False) -> Value:
    return _scanned(layer, _rnn(layer, x), x, return_sequences)


@_register("lstm")
def lstm(
    layer: Layer,
    x: Value,
    *,
    recurrent_activation: Activation = "sigmoid",
    return_sequences: bool = False,
    bidirectional: bool = False,
    max_timestep: Count | None = None,
) -> Value:
    forward = _scanned(layer, _lstm(layer, x, recurrent_activation), x, return_sequences)
    if not bidirectional:
        return forward
    backward = _scanned(layer, _lstm(layer, x, recurrent_activation, "reverse_"), x, return_sequences, reverse=True)
    return ops.concatenate([forward, backward], 3)


@_register("gru")
def gru(
    layer: Layer,
    x: Value,
    *,
    recurrent_activation: Activation = "sigmoid",
    return_sequences: bool = False,
    reset_after: bool = True,
) -> Value:
    return _scanned(layer, _gru(layer, x, recurrent_activation, reset_after), x, return_sequences)


@_register("rnncell")
def rnn_cell(layer: Layer, x: Value, h: Value) -> list[Value]:
    return _stepped(layer, _rnn(layer, x), x, h)


@_register("lstmcell")
def lstm_cell(
    layer: Layer, x: Value, h: Value, c: Value, *, recurrent_activation: Activation = "sigmoid"
) -> list[Value]:
    return _stepped(layer, _lstm(layer, x, recurrent_activation), x, h, c)


@_register("grucell")
def gru_cell(
    layer: Layer, x: Value, h: Value, *, recurrent_activation: Activation = "sigmoid", reset_after: bool = True
) -> list[Value]:
    return _stepped(layer, _gru(layer, x, recurrent_activation, reset_after), x, h)


Probability = Annotated[float, partial(number, least=0, below=1 + 1e-9)]


@_register("zoneout_lstmcell")
def zoneout_lstm_cell(
    layer: Layer,
    x: Value,
    h: Value,
    c: Value,
    *,
    recurrent_activation: Activation = "sigmoid",
    hidden_state_zoneout_rate: Probability = 0,
    cell_state_zoneout_rate: Probability = 0,
    test: bool = False,
    max_timestep: Count = 1,
    timestep: Index = 0,
) -> list[Value]:
    """In training, each element of a state keeps its old value at the given rate. `test` stores the masks instead."""
    if timestep >= max_timestep:
        raise ShapeError(f"Key 'timestep': {timestep} must be below max_timestep, {max_timestep}.")
    states = lstm_cell(layer, x, h, c, recurrent_activation=recurrent_activation)
    rates = {"hidden": hidden_state_zoneout_rate, "cell": cell_state_zoneout_rate}
    for at, (old, (name, rate)) in enumerate(zip((h, c), rates.items(), strict=True)):
        if test:
            masks = layer.state(f"{name}_state_zoneout_mask", (max_timestep * layer.batch_size, *old.shape[1:]), "ones")
        if layer.training:
            if test:
                fresh = ops.take(
                    masks, timestep * layer.batch_size + ops.fmod(ops.positions(x, 0).reshape(-1), layer.batch_size)
                )
            else:
                fresh = (layer.uniform(old.shape) >= rate).astype(old.dtype)
            states[at] = old + fresh * (states[at] - old)
    return states
