"""Move transposes towards the outputs, so that those between two layers meet and cancel.

Reshapes that only add or drop axes of length 1 travel with them: the batching transform puts one on each side of
every convolution.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import TypeAlias, TypeVar

from strop.formats.writing.calls import with_rank
from strop.formats.writing.idioms import Mean
from strop.formats.writing.resizing import Resize
from strop.graph import ops
from strop.graph.composites import AlongAxes
from strop.graph.core import Graph, Node, Primitive, Value, Values
from strop.graph.elementwise import Pointwise
from strop.graph.indexing import Gather
from strop.graph.movement import Assemble, Broadcast, Reshape, Slice, Transpose
from strop.graph.quantization import Rescaling
from strop.graph.reduction import Reduce

T = TypeVar("T")
# For each axis of a new tensor, the axis of the old one that it is. None is a new axis of length 1.
Axes: TypeAlias = Sequence[int | None]
_MOVABLE = (Pointwise, Rescaling, Reduce, Mean, AlongAxes, Slice, Assemble, Gather, Resize)


def cancel_transposes(graph: Graph) -> Graph:
    data = graph.downstream(graph.inputs)

    def rule(node: Node, operands: Values) -> Value | None:
        primitive = node.primitive
        if isinstance(primitive, Transpose):
            return rearranged(operands[0], primitive.order)
        if isinstance(primitive, Reshape) and (kept := _kept_axes(node)) is not None:
            return rearranged(operands[0], [kept.get(axis) for axis in range(len(primitive.shape))])
        if not isinstance(primitive, _MOVABLE):
            return None
        deciding = operands[:1] if isinstance(primitive, Rescaling | Gather) else operands
        pairs = zip(deciding, node.inputs, strict=False)
        whole = [x for x, old in pairs if old in data and not isinstance(x.node.primitive, Broadcast)]
        views = [x for x in whole if _source(x)[0] is not x]
        # Each operand that is not a view would gain a transpose.
        if not views or 2 * len(views) < len(whole):
            return None
        return _in_layout_of(max(views, key=_is_transposed), node, operands)

    return graph.rewrite(rule)


def rearranged(x: Value, axes: Axes) -> Value:
    """`x` with these axes, by the fewest views of what it is itself a view of. Axes left out have length 1."""
    shape = _picked(x.shape, axes, 1)
    source, places = _source(x)
    wanted = [None if axis is None else places.get(axis) for axis in axes]
    if isinstance(source.node.primitive, Broadcast):
        return ops.broadcast_to(rearranged(with_rank(source.node.inputs[0], source.ndim), wanted), shape)
    order = [axis for axis in wanted if axis is not None]
    if order != sorted(order):
        spare = [axis for axis in range(source.ndim) if axis not in order]
        if len(wanted) == source.ndim:
            order = [spare.pop(0) if axis is None else axis for axis in wanted]
        source = ops.transpose(source, spare + order)
    return ops.reshape(source, shape)


def _picked(items: Sequence[T], axes: Axes, new: T) -> tuple[T, ...]:
    return tuple(new if axis is None else items[axis] for axis in axes)


def _long_axes(x: Value) -> list[int]:
    return [axis for axis, n in enumerate(x.shape) if n != 1]


def _kept_axes(reshape: Node) -> dict[int, int] | None:
    """The operand's axis for each long axis of the result, if none is split or merged."""
    (x,), (y,) = reshape.inputs, reshape.outputs
    same = [n for n in x.shape if n != 1] == [n for n in y.shape if n != 1]
    return dict(zip(_long_axes(y), _long_axes(x), strict=True)) if same else None


def _source(x: Value) -> tuple[Value, dict[int, int]]:
    """What `x` is a rearrangement of, and the axis there of each of its long axes."""
    places = {axis: axis for axis in _long_axes(x)}
    while True:
        primitive = x.node.primitive
        step = dict(enumerate(primitive.order)) if isinstance(primitive, Transpose) else None
        if step is None and (not isinstance(primitive, Reshape) or (step := _kept_axes(x.node)) is None):
            return x, places
        x, places = x.node.inputs[0], {axis: step[place] for axis, place in places.items()}


def _is_transposed(x: Value) -> bool:
    order = list(_source(x)[1].values())
    return order != sorted(order)


def _in_layout_of(view: Value, node: Node, operands: Values) -> Value | None:
    """The node's result, computed in the layout of what `view` shows."""
    source, places = _source(view)
    short = ([axis for axis, n in enumerate(x.shape) if n == 1][::-1] for x in (view, source))
    places |= dict(zip(*short, strict=False))
    back = [places.get(axis) for axis in range(view.ndim)]
    there = [back.index(axis) if axis in back else None for axis in range(source.ndim)]
    full = [with_rank(x, view.ndim) for x in operands]
    if any(x.shape[axis] != 1 for x in (*full, *node.outputs) for axis in range(view.ndim) if axis not in places):
        return None
    primitive = _moved(node.primitive, places, there, view.ndim)
    return None if primitive is None else rearranged(primitive(*(rearranged(x, there) for x in full)), back)


def _moved(primitive: Primitive, places: dict[int, int], there: Axes, rank: int) -> Primitive | None:
    match primitive:
        case Slice(region):
            return Slice(_picked(region, there, range(1)))
        case Assemble(shape, regions, fill):
            return Assemble(_picked(shape, there, 1), tuple(_picked(each, there, range(1)) for each in regions), fill)
        case Gather(axis):
            return Gather(places[axis]) if axis in places else None
        case Resize(lengths, sampling):
            return Resize(tuple(sorted((places[axis], n) for axis, n in lengths)), sampling)
        case Reduce() | Mean() | AlongAxes():
            axes = tuple(sorted(places[axis] for axis in primitive.axes if axis in places))
            # Softmax and the norms have operators of their own only along the last axes.
            worse = are_last(primitive.axes, rank) and not are_last(axes, len(there))
            if not axes or (worse and isinstance(primitive, AlongAxes)):
                return None
            return dataclasses.replace(primitive, axes=axes)
    return primitive


def are_last(axes: Sequence[int], rank: int) -> bool:
    return list(axes) == list(range(rank - len(axes), rank))
