"""RNN, GRU and LSTM: three cells in one scan, with the product of the inputs computed for all steps beforehand."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Literal, NamedTuple

from strop.errors import ShapeError, UnsupportedError
from strop.formats.base import known_contents
from strop.formats.onnx.registry import Floats, Strings, onnx_rule
from strop.formats.onnx.rules import activations as functions
from strop.graph import cells, ops
from strop.graph.cells import Activation, Cell
from strop.graph.core import Value, Values

Direction = Literal["forward", "reverse", "bidirectional"]


def _affine(x: Value, *, alpha: float = 1.0, beta: float = 0.0) -> Value:
    return alpha * x + beta


def _scaled_tanh(x: Value, *, alpha: float = 1.0, beta: float = 1.0) -> Value:
    return alpha * ops.tanh(beta * x)


# Each function, and the parameters that it takes from activation_alpha and activation_beta.
_ACTIVATIONS: dict[str, tuple[Callable[..., Value], tuple[str, ...]]] = {
    "relu": (functions.relu, ()),
    "tanh": (functions.tanh, ()),
    "sigmoid": (functions.sigmoid, ()),
    "softsign": (functions.softsign, ()),
    "softplus": (functions.softplus, ()),
    "elu": (functions.elu, ("alpha",)),
    "leakyrelu": (functions.leaky_relu, ("alpha",)),
    "thresholdedrelu": (functions.thresholded_relu, ("alpha",)),
    "hardsigmoid": (functions.hard_sigmoid, ("alpha", "beta")),
    "affine": (_affine, ("alpha", "beta")),
    "scaledtanh": (_scaled_tanh, ("alpha", "beta")),
}


class _Pass(NamedTuple):
    """One direction of a layer."""

    side: int
    recurrence: Value  # [hidden, gates * hidden]
    recurrence_bias: Value
    activations: Sequence[Activation]


def _activations(
    names: Strings, defaults: Strings, alphas: Floats, betas: Floats, sides: int
) -> list[list[Activation]]:
    """The functions of each direction."""
    parameters = {"alpha": list(alphas), "beta": list(betas)}
    chosen: list[Activation] = []
    for name in names or [*defaults] * sides:
        if name.lower() not in _ACTIVATIONS:
            raise UnsupportedError(f"Strop does not know the activation {name!r}.")
        function, takes = _ACTIVATIONS[name.lower()]
        chosen.append(partial(function, **{key: parameters[key].pop(0) for key in takes if parameters[key]}))
    if len(chosen) < sides * len(defaults):
        raise ShapeError(f"It names {len(chosen)} activations, but needs {sides * len(defaults)}.")
    return [chosen[side * len(defaults) :][: len(defaults)] for side in range(sides)]


def _initial_state(state: Value | None, zeros: Value, layout: int) -> Value:
    if state is None:
        return zeros
    stored = known_contents(state)
    if stored is not None and not stored.any():  # the exporter's way of saying "no state", not something to learn
        state = ops.stop_gradient(state)
    state = ops.moveaxis(state, 1, 0) if layout else state
    if state.type != zeros.type:
        raise ShapeError(f"Its initial state is {state.type}, where {zeros.type} is needed.")
    return state


def _sweep(
    advance: Callable[..., Values], inputs: Value, states: Sequence[Value], lengths: Value | None, reverse: bool
) -> ops.Results[Value]:
    """Past a sequence's length its states stand still and its output is zero, whichever way the loop goes."""

    def step(carried: Sequence[Value], sliced: Sequence[Value]) -> ops.Results[Value]:
        new = advance(sliced[0], *carried)
        if lengths is None:
            return ops.Results(new, [new[0]])
        live = sliced[1]
        return ops.Results(
            [ops.where(live, *pair) for pair in zip(new, carried, strict=True)], [ops.where(live, new[0], 0)]
        )

    masks = [] if lengths is None else [ops.positions(inputs, 0, lengths.dtype) < lengths[:, None]]
    return ops.scan(step, states, [inputs, *masks], reverse=reverse)


def _layer(
    cell: Callable[[_Pass], Cell],
    gates: int,
    operands: tuple[Value, Value, Value, Value | None, Value | None],
    initial: Sequence[Value | None],
    activations: Callable[[int], list[list[Activation]]],
    direction: Direction,
    hidden_size: int | None,
    layout: int,
) -> Values:
    """All steps' outputs, then each last state."""
    x, weights, recurrence, bias, lengths = operands
    x = x.transpose(1, 0, 2) if layout else x
    (steps, batch, features), hidden = x.shape, hidden_size or recurrence.shape[-1]
    sides, width = 2 if direction == "bidirectional" else 1, gates * hidden
    bias = ops.full((sides, 2 * width), 0, x.dtype) if bias is None else bias
    for given, shape in zip(
        (weights, recurrence, bias), [(width, features), (width, hidden), (2 * width,)], strict=True
    ):
        if given.shape != (sides, *shape):
            raise ShapeError(f"For the input {x.type} it needs weights of {[sides, *shape]}, but has {given.type}.")
    states = [_initial_state(each, ops.full((sides, batch, hidden), 0, x.dtype), layout) for each in initial]
    if lengths is not None and lengths.scalar == steps:
        lengths = None
    sweeps = []
    for side, chosen in enumerate(activations(sides)):
        early_bias, advance = cell(_Pass(side, recurrence[side].transpose(1, 0), bias[side, width:], chosen))
        inputs = x @ weights[side].transpose(1, 0) + (bias[side, :width] + early_bias)
        backwards = side == 1 or direction == "reverse"
        sweeps.append(_sweep(advance, inputs, [state[side] for state in states], lengths, backwards))
    sequence = ops.stack([each.stacked[0] for each in sweeps], 1)
    last = [ops.stack(state, layout) for state in zip(*(each.carried for each in sweeps), strict=True)]
    return ops.moveaxis(sequence, 2, 0) if layout else sequence, *last


def _clipped(activation: Activation, limit: float) -> Activation:
    return activation if limit == math.inf else lambda x: activation(ops.clip(x, -limit, limit))


@onnx_rule("RNN", since=7)
def rnn(
    x: Value,
    weights: Value,
    recurrence: Value,
    bias: Value | None = None,
    lengths: Value | None = None,
    initial_h: Value | None = None,
    *,
    activation_alpha: Floats = (),
    activation_beta: Floats = (),
    activations: Strings = (),
    clip: float = math.inf,
    direction: Direction = "forward",
    hidden_size: int | None = None,
    layout: Literal[0, 1] = 0,
) -> Values:
    def cell(one: _Pass) -> Cell:
        return cells.rnn(one.recurrence, one.recurrence_bias, _clipped(one.activations[0], clip))

    chosen = partial(_activations, activations, ["Tanh"], activation_alpha, activation_beta)
    return _layer(cell, 1, (x, weights, recurrence, bias, lengths), [initial_h], chosen, direction, hidden_size, layout)


@onnx_rule("GRU", since=7)
def gru(
    x: Value,
    weights: Value,
    recurrence: Value,
    bias: Value | None = None,
    lengths: Value | None = None,
    initial_h: Value | None = None,
    *,
    activation_alpha: Floats = (),
    activation_beta: Floats = (),
    activations: Strings = (),
    clip: float = math.inf,
    direction: Direction = "forward",
    hidden_size: int | None = None,
    layout: Literal[0, 1] = 0,
    linear_before_reset: int = 0,
) -> Values:
    def cell(one: _Pass) -> Cell:
        gate, squash = (_clipped(each, clip) for each in one.activations)
        return cells.gru(one.recurrence, one.recurrence_bias, gate, squash, bool(linear_before_reset))

    chosen = partial(_activations, activations, ["Sigmoid", "Tanh"], activation_alpha, activation_beta)
    return _layer(cell, 3, (x, weights, recurrence, bias, lengths), [initial_h], chosen, direction, hidden_size, layout)


@onnx_rule("LSTM", since=7)
def lstm(
    x: Value,
    weights: Value,
    recurrence: Value,
    bias: Value | None = None,
    lengths: Value | None = None,
    initial_h: Value | None = None,
    initial_c: Value | None = None,
    peepholes: Value | None = None,
    *,
    activation_alpha: Floats = (),
    activation_beta: Floats = (),
    activations: Strings = (),
    clip: float = math.inf,
    direction: Direction = "forward",
    hidden_size: int | None = None,
    input_forget: int = 0,
    layout: Literal[0, 1] = 0,
) -> Values:
    def cell(one: _Pass) -> Cell:
        gate, squash, emit = one.activations
        gate, squash = _clipped(gate, clip), _clipped(squash, clip)
        peeping = () if peepholes is None else ops.split(peepholes[one.side], 3)
        return cells.lstm(one.recurrence, one.recurrence_bias, gate, squash, emit, "iofc", peeping, bool(input_forget))

    chosen = partial(_activations, activations, ["Sigmoid", "Tanh", "Tanh"], activation_alpha, activation_beta)
    operands = (x, weights, recurrence, bias, lengths)
    return _layer(cell, 4, operands, [initial_h, initial_c], chosen, direction, hidden_size, layout)
