"""Finding a model's last layer in its graph, and all that must change with that layer's width."""

from __future__ import annotations

import math
from dataclasses import dataclass, field

import numpy as np

from strop.errors import StropError
from strop.graph.composites import AlongAxes
from strop.graph.core import Graph, Node, Value, Variable
from strop.graph.elementwise import Elementwise, Pointwise
from strop.graph.matmul import MatMul
from strop.graph.movement import Broadcast, Reshape, Transpose
from strop.graph.quantization import is_measured, is_rounding
from strop.graph.reduction import Reduce
from strop.graph.types import Array, Shape, compact, replace_axis
from strop.graph.window import Conv, Pool

_REMEDY = "A head is a dense layer or a 1x1 convolution, followed only by a bias, activations, pooling and reshaping."


@dataclass
class Head:
    """The last layer. `results` and `operands` give the axis along which a value has one position for each class."""

    layer: Node
    results: dict[Value, int] = field(default_factory=dict)  # the layer's result, and what is computed from it
    operands: dict[Value, int] = field(default_factory=dict)  # its weights, and the views through which they are read
    fills: dict[Variable, float | None] = field(default_factory=dict)  # what each weight starts from; None is random

    @property
    def classes(self) -> int:
        (result,) = self.layer.outputs
        return result.shape[self.results[result]]

    def fresh(self, classes: int, keep: bool = False) -> dict[Variable, Array]:
        """New contents for the head's weights: the same on every call, and drawn as PyTorch's Linear draws them.

        With `keep`, a new class starts as the mean of the old ones, so it changes no answer until it is trained.
        """
        arrays = {}
        for variable, fill in self.fills.items():
            value = variable.value
            shape = replace_axis(value.shape, self.operands[value], classes)
            if keep:
                old, axis = variable.read(), self.operands[value]
                added = old.mean(axis, keepdims=True).repeat(classes - old.shape[axis], axis)
                arrays[variable] = np.concatenate([old, added], axis)
            elif fill is None:
                bound = 1 / math.sqrt(math.prod(shape) // classes)
                arrays[variable] = np.random.default_rng(0).uniform(-bound, bound, shape).astype(value.dtype)
            else:
                arrays[variable] = np.full(shape, fill, value.dtype)
        return arrays

    def check(self, before: Graph, after: Graph, classes: int) -> None:
        """Make sure that, of the outputs' shapes, the class axes changed and nothing else."""
        for old, new in zip(before.outputs, after.outputs, strict=True):
            expected = replace_axis(old.shape, self.results[old], classes) if old in self.results else old.shape
            if new.shape != expected:
                raise StropError(f"Node {new.node} would give {new.type}, not {list(expected)}.", remedy=_REMEDY)


def find_head(graph: Graph) -> Head:
    """The head of the first output that has one."""
    varying = graph.downstream(graph.inputs)
    problems = []
    for output in graph.outputs:
        nodes = Graph(graph.inputs, [output]).nodes
        layers = [node for node in nodes if isinstance(node.primitive, MatMul | Conv) and node.outputs[0] in varying]
        if layers:
            try:
                return _head_from(layers[-1], graph, varying)
            except StropError as error:
                problems.append(error)
    raise problems[0] if problems else StropError("It has no dense or convolution layer.", remedy=_REMEDY)


def _head_from(layer: Node, graph: Graph, varying: set[Value]) -> Head:
    head, (result,), primitive = Head(layer), layer.outputs, layer.primitive
    weights = [x for x in layer.inputs if x not in varying]
    wide = isinstance(primitive, Conv) and (primitive.groups > 1 or max(primitive.window.size) > 1)
    if len(weights) != 1 or wide:
        raise StropError(f"Its last layer, {layer}, is not a head.", remedy=_REMEDY)
    # Weights on the left of a product have a row for each class; all others have a column.
    axis = result.ndim - (2 if weights[0] is layer.inputs[0] else 1)
    head.results[result] = axis
    _follow_back(head, weights[0], axis, None)
    if not head.fills:
        raise StropError(f"Its last layer, {layer}, has no stored weights.", remedy=_REMEDY)
    after = graph.downstream([result])
    earlier = varying - after
    for node in graph.nodes:
        for position, x in enumerate(node.inputs):
            if x in head.results and node.outputs[0] not in head.results:
                _follow_forward(head, node, position, earlier, after)
    return head


def _follow_forward(head: Head, node: Node, position: int, earlier: set[Value], after: set[Value]) -> None:
    """Carry the class axis from an operand of `node` to its result."""
    x, result, primitive = node.inputs[position], node.outputs[0], node.primitive
    axis: int | None = head.results[x]
    assert axis is not None
    if isinstance(primitive, Reduce) and axis in primitive.axes:
        return
    if isinstance(primitive, Reshape):
        axis = _same_axis(x.shape, axis, result.shape)
    elif not isinstance(primitive, AlongAxes) and not (isinstance(primitive, Pool) and axis == x.ndim - 1):
        axis = primitive.carry_axis(position, axis, [each.type for each in node.inputs])
    if axis is None or any(each in earlier and not is_measured(each) for each in node.inputs):
        raise StropError(f"Node {node} depends on the width of the last layer, {head.layer}.", remedy=_REMEDY)
    head.results[result] = axis
    if isinstance(primitive, Pointwise):
        neutral = 1 if primitive in (Elementwise("multiply"), Elementwise("divide")) else 0
        for other in node.inputs:
            if other not in after and not is_measured(other):
                _follow_back(head, other, axis, neutral)


def _follow_back(head: Head, x: Value, axis: int | None, fill: float | None) -> None:
    """Trace an operand back to the weight that it shows, if it has one."""
    classes = x.shape[axis or 0]
    path = {}
    while axis is not None:
        path[x] = axis
        primitive, sources = x.node.primitive, [each for each in x.node.inputs if each.scalar is None]
        if isinstance(primitive, Variable):
            head.operands |= path
            head.fills[primitive] = fill
            return
        if x.known is not None and (x.scalar is not None or compact(x.known).shape[axis] < classes):
            return  # all classes share it
        if is_rounding(x.node):
            x = x.node.inputs[0]
            continue
        if len(sources) != 1 or not isinstance(primitive, Reshape | Transpose | Broadcast | Pointwise):
            break
        (source,) = sources
        if isinstance(primitive, Reshape):
            axis = _same_axis(x.shape, axis, source.shape)
        elif isinstance(primitive, Transpose):
            axis = primitive.order[axis]
        elif isinstance(primitive, Broadcast):
            axis -= x.ndim - source.ndim
            if axis < 0 or source.shape[axis] != classes:
                return  # all classes share it
        x = source
    raise StropError(f"The weights of the last layer, {head.layer}, are not stored class by class.", remedy=_REMEDY)


def _same_axis(shape: Shape, axis: int, reshaped: Shape) -> int | None:
    """Where `axis` is after a reshape, unless that merges or splits it."""
    before = math.prod(shape[:axis])
    found = [at for at, n in enumerate(reshaped) if n == shape[axis] and math.prod(reshaped[:at]) == before]
    # Only an axis of length 1 can match twice; it most likely kept its place from the back, or else from the front.
    return next((at for at in (axis + len(reshaped) - len(shape), axis, *found) if at in found), None)
