"""Find dilated convolutions that are written as plain ones between space-to-batch and batch-to-space.

That form pads to a multiple of the dilation, so it is another graph for each length. A dilated convolution is not.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

from strop.compiler.simplify import simplify
from strop.formats.writing.calls import along
from strop.formats.writing.lowerings import Widths, pad_widths
from strop.graph import ops
from strop.graph.core import Graph, Node, Primitive, Value, Values
from strop.graph.elementwise import Pointwise
from strop.graph.movement import Assemble, Reshape, Slice, Transpose
from strop.graph.window import Conv

# From [batch, rows, step, columns, step, channels] to [step, step, batch, rows, columns, channels].
_STEPS_FIRST = Transpose((2, 4, 0, 1, 3, 5))
# A bias and an activation may lie between the convolution and the cut.
_MOST_BETWEEN = 3


def find_dilation(graph: Graph) -> Graph:
    """The move to the batch sinks below the convolution, where it cancels the move back."""
    return simplify(graph.rewrite(_before_the_move)).rewrite(_with_own_padding)


def _before_the_move(node: Node, operands: Values) -> Value | None:
    primitive = node.primitive
    if not isinstance(primitive, Conv | Pointwise) or not isinstance((x := operands[0]).node.primitive, Reshape):
        return None
    moved = x.node.inputs[0]
    if moved.node.primitive != _STEPS_FIRST or x.shape[1:] != moved.shape[3:]:
        return None
    down, across, samples, rows, columns, channels = moved.shape
    whole = moved.node.inputs[0].reshape(samples, rows * down, columns * across, channels)
    if not isinstance(primitive, Conv):
        y = _by_channel(primitive, whole, operands[1:])
    elif primitive.window == ops.sliding_window(primitive.window.size):
        y = Conv(dataclasses.replace(primitive.window, dilations=(down, across)), primitive.groups)(whole, operands[1])
    else:
        return None
    shape = node.outputs[0].shape
    return y and _STEPS_FIRST(y.reshape(samples, shape[1], down, shape[2], across, shape[3])).reshape(*shape)


def _by_channel(primitive: Pointwise, x: Value, others: Sequence[Value]) -> Value | None:
    """The primitive on data of another size, if its other operands vary only with the channel."""
    vectors = [vector for each in others if (vector := along(each, [each.ndim - 1]))]
    return primitive.broadcasting(x, *vectors) if len(vectors) == len(others) else None


def _with_own_padding(node: Node, operands: Values) -> Value | None:
    """Zeros added before a dilated convolution, less the cells cut from its result, are its padding."""
    primitive = node.primitive
    if isinstance(primitive, Slice) and all(cells.step == 1 for cells in primitive.region):
        pairs = zip(primitive.region, operands[0].shape, strict=True)
        return _cut(operands[0], [(-cells.start, cells.stop - n) for cells, n in pairs], _MOST_BETWEEN)
    if isinstance(primitive, Conv) and isinstance(pad := operands[0].node.primitive, Assemble) and pad.fill == 0:
        widths = pad_widths(pad)
        return _repadded(primitive, widths, operands[0].node.inputs[0], operands[1]) if widths else None
    return None


def _cut(y: Value, widths: Widths, depth: int) -> Value | None:
    primitive, inputs = y.node.primitive, y.node.inputs
    if depth and isinstance(primitive, Pointwise):
        x = _cut(inputs[0], widths, depth - 1)
        return x and _by_channel(primitive, x, inputs[1:])
    return _repadded(primitive, widths, *inputs)


def _repadded(conv: Primitive, widths: Widths, *operands: Value) -> Value | None:
    if not isinstance(conv, Conv) or max(conv.window.dilations) == 1 or max(conv.window.strides) > 1:
        return None
    pairs = zip(conv.window.padding, widths[1:-1], strict=True)
    padding = tuple((low + before, high + after) for (low, high), (before, after) in pairs)
    if any(widths[0] + widths[-1]) or min(map(min, padding)) < 0:
        return None
    return Conv(dataclasses.replace(conv.window, padding=padding), conv.groups)(*operands)
