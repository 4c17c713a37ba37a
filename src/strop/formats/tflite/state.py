"""What a model remembers between calls: its variable tensors and its resource variables."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from strop.errors import StropError
from strop.formats.base import contents
from strop.formats.quantized import Grid
from strop.formats.tflite.importer import Parsed, Run
from strop.formats.tflite.parser import Operator
from strop.formats.tflite.rules.control import resource_name
from strop.formats.tflite.tensors import Tensor
from strop.graph import ops
from strop.graph.core import Value
from strop.graph.types import Array


class Memory(NamedTuple):
    first: Array  # what it holds before the first call, in the file's own type
    grid: Grid | None
    streams: bool  # whether it is meant to last from call to call

    def start(self, real: bool) -> Value:
        x = ops.constant(self.first)
        return self.grid.dequantize(x) if real and self.grid else x


def find_state(model: Parsed) -> dict[str, Memory]:
    operators = [operator for subgraph in model.subgraphs for operator in subgraph.operators]
    whole_sequences = {x for operator in operators if _takes_sequences(operator) for x in operator.states}

    def zeros(tensor: Tensor, streams: bool) -> Memory:
        grid = model.grids[tensor]
        zero = np.array(grid.zero.flat[0] if grid else 0, tensor.dtype)
        return Memory(np.broadcast_to(zero, tensor.shape), grid, streams)

    tensors = (tensor for subgraph in model.subgraphs for tensor in subgraph.tensors)
    state = {each.name: zeros(each, each not in whole_sequences) for each in tensors if each.is_variable}
    starts = {each.options.get("init_subgraph_index", -1) for each in operators if each.name == "CALL_ONCE"}
    later = [each for at, subgraph in enumerate(model.subgraphs) if at not in starts for each in subgraph.operators]
    names = _handles(operators)
    # A handle that was passed in from another subgraph could be any variable's.
    changed = {names.get(each.inputs[0]) for each in later if each.name == "ASSIGN_VARIABLE"}
    state |= {name: zeros(tensor, name in changed or None in changed) for name, tensor in _uses(operators, names)}
    run = Run(model, {name: each.start(real=False) for name, each in state.items()})
    for index in starts:
        run.call(index, ())
    if len(run.state) > len(state):
        raise StropError("It sets a variable through a handle that the same subgraph did not make.")
    return {name: each._replace(first=contents(run.state[name])) for name, each in state.items()}


def _takes_sequences(operator: Operator) -> bool:
    x = operator.inputs[0] if operator.states and "SEQUENCE" in operator.name else None
    return x is not None and (len(x.signature) != 3 or x.signature[not operator.options.get("time_major")] != 1)


def _handles(operators: list[Operator]) -> dict[Tensor | None, str]:
    return {
        y: resource_name(each.options.get("container"), each.options.get("shared_name"))
        for each in operators
        if each.name == "VAR_HANDLE"
        for y in each.outputs
    }


def _uses(operators: list[Operator], names: dict[Tensor | None, str]) -> Iterator[tuple[str, Tensor]]:
    """Each resource variable's name, with a tensor that has its type."""
    for operator in operators:
        if operator.name in ("ASSIGN_VARIABLE", "READ_VARIABLE") and operator.inputs[0] in names:
            tensors = operator.outputs if operator.name == "READ_VARIABLE" else operator.inputs[1:]
            yield from ((names[operator.inputs[0]], tensor) for tensor in tensors if tensor is not None)
