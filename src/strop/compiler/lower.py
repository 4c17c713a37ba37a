"""Rewrite composites, products and windows as the few things that loop nests can do.

What is left: views, elementwise work, reductions, sums of products, assembly, indexing and loops. A convolution
becomes a sum of products over two views, one of which shows each window of the padded input, so no kernel needs to
know what a convolution is.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from strop.graph import ops
from strop.graph.composites import Composite
from strop.graph.core import Graph, Node, Primitive, Value, Values
from strop.graph.matmul import MatMul
from strop.graph.movement import Assemble
from strop.graph.reduction import Reduce, neutral
from strop.graph.scan import Scan
from strop.graph.types import INT32, Array, Shape, TensorType
from strop.graph.window import Conv, ConvFilterGradient, ConvTranspose, Pool, Unpool, Window


@dataclass(frozen=True)
class Affine(Primitive):
    """A view in which each axis walks along one axis of the operand, or none. Several may walk the same one."""

    shape: Shape
    walks: tuple[tuple[int, int] | None, ...]  # the operand's axis, and the step along it
    start: Shape
    is_view = True

    def infer(self, x: TensorType) -> TensorType:
        return x.with_shape(self.shape)

    def evaluate(self, x: Array) -> Array:
        strides = [0 if walk is None else x.strides[walk[0]] * walk[1] for walk in self.walks]
        corner = x[(*(slice(at, None) for at in self.start), ...)]
        return np.lib.stride_tricks.as_strided(corner, self.shape, strides, writeable=False)


@dataclass(frozen=True)
class Contract(Primitive):
    """The sum of `a * b` along `axes`, which stay with length 1. Both operands are read from memory, many times."""

    axes: tuple[int, ...]

    def infer(self, a: TensorType, b: TensorType) -> TensorType:
        return Reduce("add", self.axes).infer(a)

    def evaluate(self, a: Array, b: Array) -> Array:
        return Reduce("add", self.axes).evaluate(a * b)


# An operand's index along one axis: a sum of named loop counters, each with its step, and under "" a constant.
Index = str | Mapping[str, int]


class Space:
    """Named loops: those of the result, then those that are reduced."""

    def __init__(self, kept: Mapping[str, int], reduced: Mapping[str, int]) -> None:
        self.sizes = {**kept, **reduced}
        self.axes = tuple(range(len(kept), len(self.sizes)))

    def view(self, x: Value, *indices: Index) -> Value:
        sums = [{each: 1} if isinstance(each, str) else each for each in indices]
        walks = {name: (axis, step) for axis, terms in enumerate(sums) for name, step in terms.items()}
        start = tuple(terms.get("", 0) for terms in sums)
        return Affine(tuple(self.sizes.values()), tuple(map(walks.get, self.sizes)), start)(x)

    def contract(self, a: Value, b: Value) -> Value:
        return a * b if all(a.shape[axis] == 1 for axis in self.axes) else Contract(self.axes)(a, b)


def lower(graph: Graph) -> Graph:
    return graph.rewrite(_lower_node)


def _lower_node(node: Node, operands: Values) -> Value | Sequence[Value] | None:
    primitive, result = node.primitive, node.outputs[0]
    if operands and all(each.size == 0 for each in node.outputs):
        return [ops.zeros_like(each) for each in node.outputs]
    match primitive:
        case Composite():
            return lower(Graph(operands, [primitive.decompose(*operands)])).outputs
        case Scan(length=0):
            return [*operands[: primitive.carried], *map(ops.zeros_like, node.outputs[primitive.carried :])]
        case Scan():
            return dataclasses.replace(primitive, body=lower(primitive.body)).apply(*operands)
        case Reduce(combine) if operands[0].size == 0:
            return ops.full(result.shape, neutral(combine, result.dtype), result.dtype)
        case Reduce() if operands[0].shape == result.shape:
            return operands[0]
        case MatMul() | Conv() | ConvTranspose() | ConvFilterGradient() if any(each.size == 0 for each in operands):
            return ops.zeros_like(result)
        case MatMul():
            lowered = _matmul(*operands)
        case Conv(window, groups):
            lowered = _conv(window, groups, *operands)
        case ConvFilterGradient(window, groups):
            lowered = _conv_filter_gradient(window, groups, *operands)
        case ConvTranspose(window, groups, space):
            lowered = _conv_transpose(_Phases(window, space), groups, *operands)
        case Pool(combine, window):
            space, windows = _pool_windows(primitive, operands[0])
            lowered = _reduce(Reduce(combine, space.axes), windows)
        case Unpool(pool):
            lowered = _unpool(pool, *operands)
        case _:
            return None
    return ops.reshape(lowered, result.shape)


def _reduce(reduce: Reduce, x: Value) -> Value:
    return x if reduce.infer(x.type) == x.type else reduce(x)


def _named(prefix: str, sizes: Sequence[int]) -> dict[str, int]:
    return {f"{prefix}{axis}": size for axis, size in enumerate(sizes)}


def _matmul(a: Value, b: Value) -> Value:
    stack = _named("stack", a.shape[:-2])
    space = Space({**stack, "row": a.shape[-2], "column": b.shape[-1]}, {"depth": a.shape[-1]})
    return space.contract(space.view(a, *stack, "row", "depth"), space.view(b, *stack, "depth", "column"))


def _in_groups(x: Value, groups: int) -> Value:
    return x.reshape(*x.shape[:-1], groups, -1)


def _padded(x: Value, padding: Sequence[tuple[int, int]], fill: float = 0) -> Value:
    return ops.pad(x, [(0, 0), *padding, (0, 0)], fill)


def _slid(window: Window) -> list[Index]:
    """Where, in the padded input, each tap of each window falls."""
    steps = zip(window.strides, window.dilations, strict=True)
    return [{f"at{axis}": stride, f"tap{axis}": dilation} for axis, (stride, dilation) in enumerate(steps)]


def _conv(window: Window, groups: int, x: Value, filters: Value) -> Value:
    x, filters, shape = _padded(x, window.padding), _in_groups(filters, groups), window.slide(x.shape, 1)
    taps = _named("tap", window.size)
    space = Space(
        {"sample": shape[0], **_named("at", shape[1:-1]), "group": groups, "out": filters.shape[-1]},
        {**taps, "in": filters.shape[-3]},
    )
    windows = space.view(_in_groups(x, groups), "sample", *_slid(window), "group", "in")
    return space.contract(windows, space.view(filters, *taps, "in", "group", "out"))


def _conv_filter_gradient(window: Window, groups: int, x: Value, y: Value) -> Value:
    x, y = _in_groups(_padded(x, window.padding), groups), _in_groups(y, groups)
    places = _named("at", y.shape[1:-2])
    space = Space(
        {**_named("tap", window.size), "in": x.shape[-1], "group": groups, "out": y.shape[-1]},
        {"sample": y.shape[0], **places},
    )
    windows = space.view(x, "sample", *_slid(window), "group", "in")
    return space.contract(windows, space.view(y, "sample", *places, "group", "out"))


class _Phases:
    """Runs a strided window backwards without scattering.

    Write a position of the input as `stride * at + phase`. The windows that cover it are those at `at + first + tap`
    for a few values of `tap`, and each covers it with its cell `phase + padding - stride * (first + tap)`. Where that
    cell does not exist, the table of cells is padded. So the adjoint is one more window, of stride 1.
    """

    def __init__(self, window: Window, space: Shape) -> None:
        self.window, self.space = window, space
        self.kept: dict[str, int] = {}
        self.taps: dict[str, int] = {}
        self._first: list[int] = []
        self._extents = [
            (size - 1) * dilation + 1 for size, dilation in zip(window.size, window.dilations, strict=True)
        ]
        self._gaps: list[int] = []
        for axis, (stride, (before, _), extent) in enumerate(
            zip(window.strides, window.padding, self._extents, strict=True)
        ):
            # With stride 1, taps step over the gaps of a dilated window instead of multiplying by them.
            gap = window.dilations[axis] if stride == 1 else 1
            first, last = -((extent - 1 - before) // stride), (stride - 1 + before) // stride
            self.kept |= {f"at{axis}": -(-space[axis] // stride), f"phase{axis}": stride}
            self.taps[f"tap{axis}"] = (last - first) // gap + 1
            self._first.append(first)
            self._gaps.append(gap)

    def windows(self, space: Space, y: Value, *channels: str, fill: float = 0) -> Value:
        """For each position and tap, the element of `y` whose window covers it."""
        widths, indices = [], []
        for axis, (first, gap) in enumerate(zip(self._first, self._gaps, strict=True)):
            reach = first + self.kept[f"at{axis}"] + (self.taps[f"tap{axis}"] - 1) * gap
            widths.append((-first, reach - y.shape[axis + 1]))
            indices.append({f"at{axis}": 1, f"tap{axis}": gap})
        padded = ops.pad(y, [(0, 0), *widths, *[(0, 0)] * len(channels)], fill)
        return space.view(padded, "sample", *indices, *channels)

    def cells(self, space: Space, table: Value, *channels: str, fill: float = 0) -> Value:
        """For each position and tap, the entry of `table` ([*window, *channels]) for the cell that covers it."""
        shape, region, indices = [], [], []
        for axis, (size, stride) in enumerate(zip(self.window.size, self.window.strides, strict=True)):
            if stride == 1:
                shape.append(size)
                region.append(range(size))
                indices.append({f"tap{axis}": -1, "": size - 1})
            else:
                length = stride * self.taps[f"tap{axis}"]
                start = length - stride - (self.window.padding[axis][0] - stride * self._first[axis])
                shape.append(length)
                region.append(range(start, start + self._extents[axis], self.window.dilations[axis]))
                indices.append({f"phase{axis}": 1, f"tap{axis}": -stride, "": length - stride})
        rest = table.shape[len(shape) :]
        if (*shape, *rest) != table.shape:
            table = Assemble((*shape, *rest), ((*region, *map(range, rest)),), fill)(table)
        return space.view(table, *indices, *channels)

    def interleave(self, result: Value) -> Value:
        rounded = [self.kept[f"at{axis}"] * stride for axis, stride in enumerate(self.window.strides)]
        return result.reshape(result.shape[0], *rounded, -1)[:, *(slice(n) for n in self.space)]


def _conv_transpose(phases: _Phases, groups: int, y: Value, filters: Value) -> Value:
    y, filters = _in_groups(y, groups), _in_groups(filters, groups)
    space = Space(
        {"sample": y.shape[0], **phases.kept, "group": groups, "in": filters.shape[-3]},
        {**phases.taps, "out": y.shape[-1]},
    )
    windows, cells = phases.windows(space, y, "group", "out"), phases.cells(space, filters, "in", "group", "out")
    return phases.interleave(space.contract(windows, cells))


def _pool_windows(pool: Pool, x: Value) -> tuple[Space, Value]:
    shape = pool.infer(x.type).shape
    space = Space(
        {"sample": shape[0], **_named("at", shape[1:-1]), "channel": shape[-1]}, _named("tap", pool.window.size)
    )
    padded = _padded(x, pool.window.padding, neutral(pool.combine, x.dtype))
    return space, space.view(padded, "sample", *_slid(pool.window), "channel")


def _unpool(pool: Pool, upstream: Value, y: Value, x: Value) -> Value:
    phases = _Phases(pool.window, x.shape[1:-1])
    space = Space({"sample": x.shape[0], **phases.kept, "channel": x.shape[-1]}, phases.taps)
    count = math.prod(pool.window.size)
    numbers = ops.constant(np.arange(count, dtype=INT32).reshape(pool.window.size))
    cell = phases.cells(space, numbers, fill=-1)
    if pool.combine == "add":
        chosen = cell >= 0
    else:
        forward, windows = _pool_windows(pool, x)
        highest = ops.equal(windows, y.reshape(*y.shape, *[1] * len(pool.window.size)))
        winner = _reduce(Reduce("minimum", forward.axes), ops.where(highest, numbers, count))
        chosen = ops.equal(phases.windows(space, ops.reshape(winner, y.shape), "channel"), cell)
    shares = ops.where(chosen, phases.windows(space, upstream, "channel"), 0)
    return phases.interleave(_reduce(Reduce("add", space.axes), shares))
