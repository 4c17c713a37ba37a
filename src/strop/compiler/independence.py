"""Prove that the samples of a batch do not affect each other, which is what allows a batch to be split or merged.

One trace cannot tell the batch size from any other 2 in the model, so two traces are walked side by side. Each pair of
values is shown to be either the same for every batch, or made of one part for each sample that depends on it alone.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np

from strop.graph.core import Constant, Graph, Node, Primitive, Value
from strop.graph.indexing import ScatterAdd
from strop.graph.movement import Assemble, Broadcast, Region, Reshape, Slice
from strop.graph.scan import Scan, flat
from strop.graph.types import Array, compact

SIZES = (2, 3)


class _Place(NamedTuple):
    """Position i along `axis` belongs to sample `i // inner % size`; [N*T] has an `inner` of T, and [T*N] of 1."""

    axis: int
    inner: int


# The places where the samples may be said to lie; several fit a value that repeats itself. Empty means no samples.
_Places: TypeAlias = frozenset[_Place]
_Pair: TypeAlias = tuple[Value, Value]
_SHARED: _Places = frozenset()
_LEADING = _Place(0, 1)


class _Unproven(Exception):
    """The samples may affect each other."""


def samples_are_independent(small: Graph, large: Graph) -> bool:
    """Whether each sample's outputs depend on that sample alone: not on the others, their number or its position.

    The graphs are one function traced at 2 and at 3 samples, which lie along axis 0 of every input and output.
    False means that there is no proof.
    """
    try:
        ends = [*_paired(small.inputs, large.inputs), *_paired(small.outputs, large.outputs)]
        _require(all(a.shape[:1] + b.shape[:1] == SIZES and _fits((a, b), 0) for a, b in ends))
        outputs = _follow(small, large, [frozenset([_LEADING])] * len(small.inputs))
    except _Unproven:
        return False
    return all(_LEADING in places for places in outputs)


def keeps_its_form(proven: Graph, actual: Graph) -> bool:
    """Whether what holds for a few samples carries over to more. It does not for x[:4], say."""

    def steps(graph: Graph) -> list[Node]:
        varying = graph.downstream(graph.inputs)
        return [node for node in graph.nodes if node.outputs[0] in varying and not node.primitive.is_view]

    def alike(a: Node, b: Node) -> bool:
        numbers = [(x.scalar, y.scalar) for x, y in zip(a.inputs, b.inputs, strict=False)]
        differ = any(x is not None and y is not None and x.tobytes() != y.tobytes() for x, y in numbers)
        return a.primitive.title == b.primitive.title and not differ

    few, many = steps(proven), steps(actual)
    rows = {x.shape[:1] for x in (*actual.inputs, *actual.outputs)}
    return len(rows) == 1 and len(few) == len(many) and all(map(alike, few, many))


def _require(condition: object) -> None:
    if not condition:
        raise _Unproven


def _some(places: Iterable[_Place]) -> _Places:
    found = frozenset(places)
    _require(found)
    return found


def _paired(these: Sequence[Value], those: Sequence[Value]) -> list[_Pair]:
    _require(len(these) == len(those))
    return list(zip(these, those, strict=True))


def _fits(pair: _Pair, axis: int | None) -> bool:
    """Whether the types agree, but for `axis`, which grows with the batch."""
    a, b = pair
    if a.dtype != b.dtype or a.ndim != b.ndim:
        return False
    lengths = enumerate(zip(a.shape, b.shape, strict=True))
    return all(m * SIZES[1] == n * SIZES[0] if at == axis else m == n for at, (m, n) in lengths)


def _follow(small: Graph, large: Graph, inputs: Sequence[_Places]) -> list[_Places]:
    """Where the samples lie in each output."""
    places = dict(zip(_paired(small.inputs, large.inputs), inputs, strict=True))
    outputs = _paired(small.outputs, large.outputs)
    twins: set[tuple[Node, Node]] = set()
    pending = list(outputs)
    while pending:
        a, b = pair = pending.pop()
        if pair in places:
            continue
        if a.known is not None or b.known is not None:
            places[pair] = _in_constants(pair)
            continue
        _require(type(a.node.primitive) is type(b.node.primitive))
        _require(a.node.outputs.index(a) == b.node.outputs.index(b))
        if (a.node, b.node) not in twins:
            twins.add((a.node, b.node))
            pending += _paired(a.node.inputs, b.node.inputs)
    for one, other in sorted(twins, key=lambda nodes: nodes[0].serial):
        results = _through(one, other, [places[pair] for pair in _paired(one.inputs, other.inputs)])
        for pair, found in zip(_paired(one.outputs, other.outputs), results, strict=True):
            _require(found or _fits(pair, None))
            places[pair] = found and _some(place for place in found if _fits(pair, place.axis))
    return [places[pair] for pair in outputs]


def _through(one: Node, other: Node, operands: Sequence[_Places]) -> Sequence[_Places]:
    if isinstance(one.primitive, Scan) and isinstance(other.primitive, Scan):
        return _through_scan(one.primitive, other.primitive, operands)
    if isinstance(one.primitive, Broadcast) and not operands[0]:
        return [_along_growing_axis((one.outputs[0], other.outputs[0]), lambda place: True)]
    # The samples must end up in the same place, whichever operand brings them and in both traces.
    arrivals = [
        {moved for place in places if (moved := _moved(node, size, at, place))}
        for at, places in enumerate(operands)
        for node, size in zip((one, other), SIZES, strict=True)
        if places
    ]
    found = _some(set.intersection(*arrivals)) if arrivals else _SHARED
    for axis in {place.axis for place in found} or [None]:
        _require(_settings(one.primitive, axis) == _settings(other.primitive, axis))
    return [found] * len(one.outputs)


def _moved(node: Node, size: int, operand: int, place: _Place) -> _Place | None:
    """Where the samples at `place` in an operand lie in the result."""
    if not isinstance(node.primitive, Reshape):
        axis = node.primitive.carry_axis(operand, place.axis, [value.type for value in node.inputs])
        return None if axis is None else _Place(axis, place.inner)
    distance = place.inner * math.prod(node.inputs[0].shape[place.axis + 1 :])  # from one sample to the next
    for axis, length in enumerate(node.primitive.shape):
        stride = math.prod(node.primitive.shape[axis + 1 :])
        if stride and distance and distance % stride == 0 and stride * length % (distance * size) == 0:
            return _Place(axis, distance // stride)
    return None


def _settings(primitive: Primitive, axis: int | None) -> object:
    """What must be equal in the two traces: all but the shape of the result, and lengths along the samples' axis."""

    def across(region: Region) -> list[range]:
        return [positions for at, positions in enumerate(region) if at != axis]

    match primitive:
        case Reshape() | Broadcast():
            return None
        case Slice(region):
            return across(region)
        case Assemble(_, regions, fill):
            return [across(region) for region in regions], fill
        case ScatterAdd(along):
            return along
    return primitive


def _through_scan(one: Scan, other: Scan, operands: Sequence[_Places]) -> list[_Places]:
    _require(dataclasses.replace(one, body=other.body) == other)
    carried, sliced, shared = one.operands(operands)
    steps = [places and _some(_Place(axis - 1, inner) for axis, inner in places if axis) for places in sliced]
    while True:
        out = one.results(_follow(one.body, other.body, [*carried, *steps, *shared]))
        # What is carried must lie in the same place before and after a step. Each round leaves fewer places.
        agreed = [(a or b) and _some(a & b) for a, b in zip(carried, out.carried, strict=True)]
        if agreed == list(carried):
            stacked = [frozenset(_Place(axis + 1, inner) for axis, inner in places) for places in out.stacked]
            return flat([agreed, stacked, out.summed])
        carried = agreed


def _along_growing_axis(pair: _Pair, holds: Callable[[_Place], bool]) -> _Places:
    """The places that `holds` accepts along the axis that grows with the batch, if there is one."""
    if _fits(pair, None):
        return _SHARED
    axis = next((at for at in range(pair[0].ndim) if _fits(pair, at)), None)
    if axis is None:
        raise _Unproven
    each = pair[0].shape[axis] // SIZES[0]
    divisors = {n for low in range(1, math.isqrt(each) + 1) if each % low == 0 for n in (low, each // low)}
    return _some(filter(holds, (_Place(axis, inner) for inner in divisors)))


def _in_constants(pair: _Pair) -> _Places:
    """Constants must be equal, or hold one and the same part for each sample."""
    a, b = map(_contents, pair)

    def repeats(place: _Place) -> bool:
        if a.strides[place.axis] == b.strides[place.axis] == 0:
            return _equal(*(x[(slice(None),) * place.axis + (0, ...)] for x in (a, b)))
        block = place.inner * math.prod(a.shape[place.axis + 1 :])
        parts = [x.reshape(-1, size, block)[:, at] for x, size in zip((a, b), SIZES, strict=True) for at in range(size)]
        return all(_equal(parts[0], part) for part in parts[1:])

    places = _along_growing_axis(pair, repeats)
    _require(places or _equal(a, b))
    return places


def _contents(value: Value) -> Array:
    """Work on constants that is folded in the small trace may be too large to fold in the other."""
    graph = Graph([], [value])
    _require(all(node.inputs or isinstance(node.primitive, Constant) for node in graph.nodes))
    return graph.evaluate()[0]


def _equal(a: Array, b: Array) -> bool:
    a, b = np.broadcast_arrays(compact(a), compact(b))
    return np.array_equal(a, b, equal_nan=a.dtype.kind == "f")
