"""One step of an RNN, a GRU and an LSTM, for a layer or a format to scan along a sequence.

`recurrence` is [hidden, gates * hidden], and `bias` is the one that goes with it.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeAlias

from strop.graph import ops
from strop.graph.core import Value, Values

Activation: TypeAlias = Callable[[Value], Value]


class Cell(NamedTuple):
    bias: Value  # the part that can be added to the product of the inputs, for all steps at once
    advance: Callable[..., Values]  # from one step of that sum, and the states, to the new states


def rnn(recurrence: Value, bias: Value, squash: Activation) -> Cell:
    return Cell(bias, lambda driven, h: (squash(driven + h @ recurrence),))


def gru(recurrence: Value, bias: Value, gate: Activation, squash: Activation, reset_after: bool) -> Cell:
    """With `reset_after`, the reset gate acts on the state's product and its bias, not on the state."""
    cut = 2 * recurrence.shape[0]  # the update and reset gates come before it, the candidate after

    def advance(driven: Value, h: Value) -> Values:
        echo = h @ (recurrence if reset_after else recurrence[:, :cut])
        update, reset = ops.split(gate(driven[:, :cut] + echo[:, :cut]), 2, axis=1)
        recalled = reset * (echo[:, cut:] + bias[cut:]) if reset_after else (reset * h) @ recurrence[:, cut:]
        candidate = squash(driven[:, cut:] + recalled)
        return (candidate + update * (h - candidate),)

    return Cell(ops.pad(bias[:cut], [(0, cut // 2)]) if reset_after else bias, advance)


def lstm(
    recurrence: Value,
    bias: Value,
    gate: Activation,
    squash: Activation,
    emit: Activation,
    order: str,
    peepholes: Sequence[Value] = (),
    coupled: bool = False,
) -> Cell:
    """`order` spells out how the input, forget and output gates and the candidate are stored, as in "ifco".

    `peepholes` has one vector for each gate, in that order. If `coupled`, the forget gate is 1 minus the input gate.
    """
    peeping = dict(zip(order.replace("c", ""), peepholes, strict=False))

    def advance(driven: Value, h: Value, c: Value) -> Values:
        totals = dict(zip(order, ops.split(driven + h @ recurrence, 4, axis=1), strict=True))

        def opened(name: str, c: Value) -> Value:
            return gate(totals[name] + c * peeping[name] if peeping else totals[name])

        admit = opened("i", c)
        keep = 1 - admit if coupled else opened("f", c)
        c = keep * c + admit * squash(totals["c"])
        return opened("o", c) * emit(c), c

    return Cell(bias, advance)
