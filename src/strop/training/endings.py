"""Deployed models often end in Softmax or Sigmoid. A loss works from what went into it, so it is applied once."""

from __future__ import annotations

import math
from typing import NamedTuple

from strop.compiler.reals import without_rounding
from strop.graph.composites import LogSoftmax, Softmax
from strop.graph.core import Graph, Value
from strop.graph.elementwise import Elementwise
from strop.graph.movement import Reshape
from strop.graph.quantization import is_rounding


class Ending(NamedTuple):
    """The last thing that a model computes, and the views from there to its output."""

    result: Value
    views: Graph
    rounded: bool = False  # whether the output is quantised on the way

    @property
    def is_softmax(self) -> bool:
        return isinstance(self.result.node.primitive, Softmax | LogSoftmax)

    @property
    def is_sigmoid(self) -> bool:
        return self.result.node.primitive == Elementwise("sigmoid")

    def logits(self) -> Value:
        """What a final sigmoid was given, in the output's shape. With no sigmoid, the output itself."""
        return self.views(self.result.node.inputs[0] if self.is_sigmoid else self.result)[0]

    def log_probabilities(self) -> Value:
        """The logarithm of a final softmax, in the output's shape, finite even where the softmax underflows."""
        return self.views(LogSoftmax(self._softmax_axes)(self.result.node.inputs[0]))[0]

    def class_axis(self) -> int | None:
        """The output's axis that a final softmax runs along, if it survives the views."""
        if not self.is_softmax:
            return None
        axes = [axis for axis in self._softmax_axes if self.result.shape[axis] > 1]
        axis = axes[0] if len(axes) == 1 else None
        for node in self.views.nodes:
            if axis is None:
                break
            before, after = node.inputs[0], node.outputs[0]
            if isinstance(node.primitive, Reshape):
                axis = _reshaped_axis(before, after, axis)
            else:
                axis = node.primitive.carry_axis(0, axis, [before.type])
        return axis

    @property
    def _softmax_axes(self) -> tuple[int, ...]:
        primitive = self.result.node.primitive
        assert isinstance(primitive, Softmax | LogSoftmax)
        return primitive.axes


def ending_of(output: Value) -> Ending:
    """Probabilities that a file rounds to 8 bits are read from before the rounding, where small ones are not yet 0."""
    result = output
    while result.node.primitive.is_view or is_rounding(result.node):
        result = result.node.inputs[0]
    views = Graph([result], [output])
    if not any(map(is_rounding, views.nodes)):
        return Ending(result, views)
    ending = Ending(result, without_rounding(views), rounded=True)
    return ending if ending.is_softmax or ending.is_sigmoid else Ending(output, Graph([output], [output]))


def _reshaped_axis(before: Value, after: Value, axis: int) -> int | None:
    """An axis survives a reshape if another has its length and as many elements before it."""
    place = (math.prod(before.shape[:axis]), before.shape[axis])
    return next((at for at, n in enumerate(after.shape) if (math.prod(after.shape[:at]), n) == place), None)
