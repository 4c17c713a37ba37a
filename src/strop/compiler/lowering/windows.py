"""Products, convolutions and pools as sums over views.

A convolution is a sum of products of two views, one of which shows each window of the padded input, so no kernel needs
to know what a convolution is.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from strop.compiler.lowering.primitives import Index, Space, named
from strop.graph import ops
from strop.graph.core import Value
from strop.graph.matmul import MatMul
from strop.graph.movement import Assemble
from strop.graph.reduction import Reduce, neutral
from strop.graph.types import INT32, Shape
from strop.graph.window import Conv, ConvFilterGradient, ConvTranspose, Pool, Window

Product = MatMul | Conv | ConvTranspose | ConvFilterGradient

# Phases that are computed apart leave their epilogue to a pass of its own, which costs about this many products.
_WORTH_A_PASS = 48


def direct(primitive: Product, a: Value, b: Value, dot: str = "multiply") -> Value:
    """The product, one multiplication at a time. A matrix product or a convolution may be of words, with a `dot`."""
    match primitive:
        case MatMul():
            result = _matmul(a, b, dot)
        case Conv(window, groups):
            result = _conv(window, groups, a, b, dot)
        case ConvFilterGradient(window, groups):
            result = _conv_filter_gradient(window, groups, a, b)
        case ConvTranspose(window, groups, space):
            result = _conv_transpose(_Phases(window, space), groups, a, b)
    return ops.reshape(result, primitive.infer(a.type, b.type).shape)


def as_conv(adjoint: ConvTranspose, y: Value, filters: Value) -> tuple[Conv, Value, Value] | None:
    """With stride 1, the adjoint of a convolution is one too, by the filters flipped and transposed."""
    window = adjoint.window
    reaches = [(size - 1) * gap for size, gap in zip(window.size, window.dilations, strict=True)]
    padding = tuple((n - before, n - after) for n, (before, after) in zip(reaches, window.padding, strict=True))
    if adjoint.groups > 1 or max(window.strides) > 1 or min(map(min, padding)) < 0:
        return None
    flipped = ops.moveaxis(filters[(slice(None, None, -1),) * len(reaches)], -1, -2)
    return Conv(Window(window.size, window.strides, window.dilations, padding)), y, flipped


def by_phases(adjoint: ConvTranspose, y: Value, filters: Value) -> Value | None:
    """A strided adjoint as a small convolution for each phase, where one for all would mostly multiply by zeros."""
    window, phases = adjoint.window, _Phases(adjoint.window, adjoint.space)
    wasted = math.prod(phases.taps.values()) - math.prod(window.size) / math.prod(window.strides)
    if wasted * y.shape[-1] / adjoint.groups < _WORTH_A_PASS or max(window.dilations) > 1 or adjoint.groups > 1:
        return None
    parts, regions = [], []
    for phase in np.ndindex(window.strides):
        axes = list(zip(phase, window.strides, window.size, window.padding, adjoint.space, strict=True))
        places = [range(at, length, stride) for at, stride, _, _, length in axes]
        cells = [range((at + before) % stride, size, stride)[::-1] for at, stride, size, (before, _), _ in axes]
        if all(places) and all(cells):
            # The last of these cells belongs to the earliest window that covers a place.
            firsts = [
                (at + before - each[0]) // stride
                for (at, stride, _, (before, _), _), each in zip(axes, cells, strict=True)
            ]
            seen = zip(firsts, places, cells, y.shape[1:-1], strict=True)
            data = padded(y, [(-first, first + len(at) + len(taps) - 1 - n) for first, at, taps, n in seen])
            taps = ops.moveaxis(ops.crop(filters, [*cells, *map(range, filters.shape[-2:])]), -1, -2)
            parts.append(ops.conv(data, taps))
            regions.append((range(y.shape[0]), *places, range(filters.shape[-2])))
    return Assemble(adjoint.infer(y.type, filters.type).shape, tuple(regions))(*parts) if parts else None


def pool(primitive: Pool, x: Value) -> Value:
    space, windows = _pool_windows(primitive, x)
    return _reduce(Reduce(primitive.combine, space.axes), windows)


def _reduce(reduce: Reduce, x: Value) -> Value:
    return x if reduce.infer(x.type) == x.type else reduce(x)


def _matmul(a: Value, b: Value, dot: str) -> Value:
    stack = named("stack", a.shape[:-2])
    space = Space({**stack, "row": a.shape[-2], "column": b.shape[-1]}, {"depth": a.shape[-1]})
    return space.contract(space.view(a, *stack, "row", "depth"), space.view(b, *stack, "depth", "column"), dot)


def _in_groups(x: Value, groups: int) -> Value:
    return x.reshape(*x.shape[:-1], groups, -1)


def padded(x: Value, padding: Sequence[tuple[int, int]], fill: float = 0) -> Value:
    return ops.pad(x, [(0, 0), *padding, (0, 0)], fill)


def _slid(window: Window) -> list[Index]:
    """Where, in the padded input, each tap of each window falls."""
    steps = zip(window.strides, window.dilations, strict=True)
    return [{f"at{axis}": stride, f"tap{axis}": dilation} for axis, (stride, dilation) in enumerate(steps)]


def _conv(window: Window, groups: int, x: Value, filters: Value, dot: str) -> Value:
    x, filters, shape = padded(x, window.padding), _in_groups(filters, groups), window.slide(x.shape, 1)
    taps = named("tap", window.size)
    space = Space(
        {"sample": shape[0], **named("at", shape[1:-1]), "group": groups, "out": filters.shape[-1]},
        {**taps, "in": filters.shape[-3]},
    )
    windows = space.view(_in_groups(x, groups), "sample", *_slid(window), "group", "in")
    return space.contract(windows, space.view(filters, *taps, "in", "group", "out"), dot)


def _conv_filter_gradient(window: Window, groups: int, x: Value, y: Value) -> Value:
    x, y = _in_groups(padded(x, window.padding), groups), _in_groups(y, groups)
    places = named("at", y.shape[1:-2])
    space = Space(
        {**named("tap", window.size), "in": x.shape[-1], "group": groups, "out": y.shape[-1]},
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
        whole = ops.pad(y, [(0, 0), *widths, *[(0, 0)] * len(channels)], fill)
        return space.view(whole, "sample", *indices, *channels)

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
        {"sample": shape[0], **named("at", shape[1:-1]), "channel": shape[-1]}, named("tap", pool.window.size)
    )
    whole = padded(x, pool.window.padding, neutral(pool.combine, x.dtype))
    return space, space.view(whole, "sample", *_slid(pool.window), "channel")


def unpool(pool: Pool, upstream: Value, y: Value, x: Value) -> Value:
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
