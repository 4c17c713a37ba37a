"""From subgraphs to graph, for one set of input types."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from strop.errors import ShapeError, StropError, within
from strop.formats.base import standing_in
from strop.formats.limits import require_nesting, require_node_count, require_tensor_size
from strop.formats.tflite.integers import MOVERS, Call, on_integers, on_reals
from strop.formats.tflite.tensors import Tensor
from strop.graph import ops
from strop.graph.core import Value, Values, origin

if TYPE_CHECKING:
    from strop.formats.tflite.grids import Grids
    from strop.formats.tflite.parser import Operator, Subgraph
    from strop.formats.tflite.stored import Stored

_ON_PARTS = MOVERS | {"CAST", "MEAN", "RANK", "SHAPE", "SUM"}


class Parsed(NamedTuple):
    subgraphs: Sequence[Subgraph]
    stored: Mapping[Tensor, Stored]
    grids: Grids


class Run:
    """One pass through a model, which builds its graph. With `real`, quantised tensors hold real values.

    `state` holds the current contents of variable tensors and resource variables, by name. Operators replace them.
    """

    def __init__(self, model: Parsed, state: Mapping[str, Value], real: bool = False) -> None:
        self._model, self._real = model, real
        self.state = dict(state)
        self.resources: list[str] = []  # a handle is a position in this list
        self.values: dict[Tensor, Value] = {}  # what each tensor held last
        self.given: Mapping[str, Value] = {}  # what stands in for stored and computed tensors, by name
        self._depth = self._applied = 0

    def handle(self, name: str) -> int:
        if name not in self.resources:
            self.resources.append(name)
        return self.resources.index(name)

    def subgraph(self, index: int) -> Subgraph:
        if not 0 <= index < len(self._model.subgraphs):
            raise StropError(f"There is no subgraph {index}.")
        return self._model.subgraphs[index]

    def call(self, index: int, inputs: Sequence[Value]) -> Values:
        """The outputs of a subgraph."""
        subgraph = self.subgraph(index)
        if len(inputs) != len(subgraph.inputs):
            raise StropError(f"Subgraph {index} takes {len(subgraph.inputs)} inputs, but is given {len(inputs)}.")
        return self.through(subgraph, inputs)

    def through(self, subgraph: Subgraph, inputs: Sequence[Value]) -> Values:
        values = dict(zip(subgraph.inputs, inputs, strict=True))
        require_nesting(self._depth)
        self._applied += 1 + len(subgraph.operators)
        require_node_count(self._applied)
        self._depth += 1
        try:
            for operator in subgraph.operators:
                with within(f"operator {operator.label}"), origin(operator.label):
                    self._step(operator, values)
        finally:
            self._depth -= 1
        outputs = tuple(self._read(tensor, values) for tensor in subgraph.outputs)
        self.values |= values
        return outputs

    def _apply(self, operator: Operator, inputs: Sequence[Value | None]) -> Sequence[Value]:
        """An operator's results, followed by the new contents of its `states`."""
        groups = (operator.inputs, (*operator.outputs, *operator.states), operator.intermediates)
        grids = [[self._model.grids[tensor] for tensor in group] for group in groups]
        options = {**operator.options, "outputs": operator.outputs, "run": self}
        call = Call(operator.name, operator.rule, options, inputs, *grids)
        if operator.name in _ON_PARTS and any(x and x.kind == "COMPLEX64" for x in operator.inputs):
            return _on_parts(operator, call)
        if not any(map(any, grids)):
            return call.apply(inputs)
        return on_reals(call) if self._real else on_integers(call)

    def _step(self, operator: Operator, values: dict[Tensor, Value]) -> None:
        inputs = [None if tensor is None else self._read(tensor, values) for tensor in operator.inputs]
        try:
            with np.errstate(all="ignore"):
                results = self._apply(operator, inputs)
            pairs = list(zip((*operator.outputs, *operator.states), results, strict=True))
        except (ArithmeticError, LookupError, MemoryError, TypeError, ValueError) as error:
            # Rules assume a valid operator. Lists of the wrong length and the like end up here.
            types = ", ".join(str(x.type) for x in inputs if x is not None)
            raise ShapeError(f"Its options, inputs ({types}) and outputs do not fit together: {error}.") from error
        for tensor, value in pairs:
            require_tensor_size(value.shape, value.dtype.itemsize)
            if tensor.is_variable:
                self.state[tensor.name] = value
        values.update((y, standing_in(self.given, y.name, value)) for y, value in pairs[: len(operator.outputs)])

    def _read(self, tensor: Tensor, values: dict[Tensor, Value]) -> Value:
        if tensor.is_variable and tensor not in values:
            return self.state[tensor.name]
        if tensor not in values:
            if tensor in self._model.stored:
                values[tensor] = standing_in(self.given, tensor.name, self._model.stored[tensor].value(self._real))
            elif 0 in tensor.shape:  # an empty constant has no bytes to mark it as one
                values[tensor] = ops.full(tensor.shape, 0, tensor.dtype)
            else:
                raise StropError(f"The tensor {tensor.name!r} has no data, and nothing computes it before it is read.")
        return values[tensor]


def _on_parts(operator: Operator, call: Call) -> Sequence[Value]:
    """Complex tensors through an operator that treats real and imaginary parts alike, or reads only the first."""
    pairs = list(zip(call.inputs, operator.inputs, strict=True))
    real, imaginary = (
        call.apply([x[..., part] if x and tensor and tensor.kind == "COMPLEX64" else x for x, tensor in pairs])
        for part in (0, 1)
    )
    results = zip(real, imaginary, operator.outputs, strict=True)
    return [ops.stack([a, b], -1) if tensor.kind == "COMPLEX64" else a for a, b, tensor in results]
