"""Primitives in terms of simpler ones, for formats that have no operator for them."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator
from typing import TypeAlias

import numpy as np

from strop.formats.writing.calls import bare, with_rank
from strop.graph import ops
from strop.graph.core import Value
from strop.graph.elementwise import Elementwise
from strop.graph.movement import Assemble, Region, whole
from strop.graph.ordering import Cumulative
from strop.graph.reduction import neutral
from strop.graph.types import Array, Shape, replace_axis
from strop.graph.window import Conv, ConvFilterGradient, ConvTranspose, Pool, Window

Widths: TypeAlias = list[tuple[int, int]]


def log1p(x: Value) -> Value:
    """The ratio makes up for what the sum loses of a small x."""
    total = 1 + x
    return ops.where(ops.equal(total, 1) | ops.equal(x, math.inf), x, ops.log(total) * (x / (total - 1)))


def joined_axis(assemble: Assemble) -> int | None:
    """The axis along which the parts lie side by side, in order, if they fill the result."""
    everything = whole(assemble.shape)
    for axis, length in enumerate(assemble.shape):
        others = all(r[:axis] + r[axis + 1 :] == everything[:axis] + everything[axis + 1 :] for r in assemble.regions)
        if others and [at for region in assemble.regions for at in region[axis]] == list(range(length)):
            return axis
    return None


def pad_widths(assemble: Assemble) -> Widths | None:
    """The cells before and after the part, if there is one part and it is in one piece."""
    if len(assemble.regions) > 1 or any(len(each) > 1 and each.step != 1 for each in assemble.regions[0]):
        return None
    return [(each[0], n - 1 - each[-1]) for each, n in zip(assemble.regions[0], assemble.shape, strict=True)]


def assemble_by_pads(assemble: Assemble, *parts: Value) -> Value:
    first, *others = zip(parts, assemble.regions, strict=True)
    result = _spread(*first, assemble.shape, assemble.fill)
    for part, region in others:
        inside = [
            ops.constant(np.isin(np.arange(n), cells).reshape(-1, *[1] * (len(region) - axis - 1)))
            for axis, (cells, n) in enumerate(zip(region, assemble.shape, strict=True))
            if len(cells) < n
        ]
        result = ops.where(functools.reduce(ops.bitwise_and, inside), _spread(part, region, assemble.shape, 0), result)
    return result


def _spread(x: Value, region: Region, shape: Shape, fill: float) -> Value:
    x = ops.crop(x, [range(len(cells))[:: -1 if cells.step < 0 else 1] for cells in region])
    for axis, cells in enumerate(region):
        if len(cells) > 1 and abs(cells.step) > 1:
            gaps = [(0, abs(cells.step) - 1 if at == axis + 1 else 0) for at in range(x.ndim + 1)]
            x = ops.reshape(ops.pad(ops.expand_dims(x, axis + 1), gaps, fill), replace_axis(x.shape, axis, -1))
    return ops.pad(x, [(min(r), n - min(r) - m) for r, n, m in zip(region, shape, x.shape, strict=True)], fill)


def gather_by_take(take: Callable[[Value, Value, int], Value], table: Value, indices: Value, axis: int) -> Value | None:
    """A Gather that picks whole slices, through an operator with the meaning of NumPy's `take`."""
    least = with_rank(bare(indices), indices.ndim)
    varying = [at for at, n in enumerate(least.shape) if n > 1 or at == axis]
    start, stop = varying[0], varying[-1] + 1
    if any(table.shape[at] > 1 for at in range(start, stop) if at != axis):
        return None
    rows = table.reshape(*table.shape[:start], table.shape[axis], *table.shape[stop:])
    if (
        least.known is not None
        and (start, stop) == (axis, axis + 1)
        and (runs := _runs(least.known, table.shape[axis]))
    ):
        parts = [ops.crop(table, [run if at == axis else range(n) for at, n in enumerate(table.shape)]) for run in runs]
        return ops.broadcast_to(ops.concatenate(parts, axis), indices.shape)
    return ops.broadcast_to(take(rows, least.reshape(*least.shape[start:stop]), start), indices.shape)


def _runs(indices: Array, length: int) -> list[range]:
    """The indices as three runs at most, each up or down, which is what a mirrored padding gathers."""
    cells, runs = indices.ravel(), list[range]()
    while cells.size and len(runs) < 3 and cells.min() >= 0 and cells.max() < length:
        step = -1 if cells.size > 1 and cells[1] < cells[0] else 1
        count = int(np.append(np.diff(cells) != step, True).argmax()) + 1
        runs.append(range(int(cells[0]), int(cells[0]) + count * step, step))
        cells = cells[count:]
    return [] if cells.size else runs


def cumulative_by_doubling(cumulative: Cumulative, x: Value) -> Value:
    """Each round takes in twice as many earlier elements."""
    for power in range((x.shape[cumulative.axis] - 1).bit_length()):
        shift = -(1 << power) if cumulative.reverse else 1 << power
        widths = [(shift, -shift) if at == cumulative.axis else (0, 0) for at in range(x.ndim)]
        x = Elementwise(cumulative.combine)(x, ops.pad(x, widths, neutral(cumulative.combine, x.dtype).item()))
    return x


def padded_first(x: Value, window: Window, fill: float = 0) -> tuple[Value, Window]:
    """The data with the window's padding, and the window without."""
    inner = ops.sliding_window(window.size, window.strides, window.dilations)
    return ops.pad(x, [(0, 0), *window.padding, (0, 0)], fill), inner


def _taps(x: Value, window: Window, fill: float) -> Iterator[tuple[Shape, Value]]:
    space = window.slide(x.shape, 1)[1:-1]
    padded, _ = padded_first(x, window, fill)
    for tap in np.ndindex(window.size):
        axes = zip(tap, space, window.strides, window.dilations, strict=True)
        yield tap, padded[:, *(slice(k * d, k * d + (n - 1) * s + 1, s) for k, n, s, d in axes)]


def pool_by_taps(pool: Pool, x: Value) -> Value:
    seen = (each for _, each in _taps(x, pool.window, neutral(pool.combine, x.dtype).item()))
    return functools.reduce(Elementwise(pool.combine), seen)


def conv_by_taps(conv: Conv, x: Value, filters: Value) -> Value:
    def grouped(y: Value) -> Value:
        return y.reshape(-1, conv.groups, y.shape[-1] // conv.groups).transpose(1, 0, 2)

    total = functools.reduce(ops.add, (grouped(seen) @ grouped(filters[tap]) for tap, seen in _taps(x, conv.window, 0)))
    return total.transpose(1, 0, 2).reshape(*conv.window.slide(x.shape, filters.shape[-1]))


def conv_transpose_by_conv(adjoint: ConvTranspose, y: Value, filters: Value) -> Value:
    """Spread the data out by the strides, and slide the mirrored filters over that."""
    window, groups, rank = adjoint.window, adjoint.groups, len(adjoint.space)
    cells = [range(0, n * stride, stride) for n, stride in zip(y.shape[1:-1], window.strides, strict=True)]
    shape = (y.shape[0], *(each[-1] + 1 for each in cells), y.shape[-1])
    spread = _spread(y, (range(shape[0]), *cells, range(shape[-1])), shape, 0)
    axes = zip(window.size, window.dilations, window.padding, adjoint.space, shape[1:-1], strict=True)
    widths = [((k - 1) * d - low, n + low - m) for k, d, (low, _), n, m in axes]
    mirrored = filters[(slice(None, None, -1),) * rank].reshape(*filters.shape[:-1], groups, -1)
    swapped = mirrored.transpose(*range(rank), rank + 2, rank + 1, rank).reshape(
        *window.size, y.shape[-1] // groups, -1
    )
    inner = ops.sliding_window(window.size, dilations=window.dilations)
    return ops.conv(ops.pad(spread, [(0, 0), *widths, (0, 0)]), swapped, inner, groups)


def filter_gradient_by_conv(adjoint: ConvFilterGradient, x: Value, y: Value) -> Value:
    """Samples and channels change places, and so do strides and dilations; the result's gradient is the filter."""
    window, rank = adjoint.window, x.ndim
    data = x.reshape(*x.shape[:-1], adjoint.groups, -1).transpose(rank, *range(1, rank), 0)
    data = data.reshape(*data.shape[:-2], math.prod(data.shape[-2:]))
    swapped = Window(y.shape[1:-1], window.dilations, window.strides, window.padding)
    total = ops.conv(data, ops.moveaxis(y, 0, -2), swapped, adjoint.groups)
    return ops.moveaxis(total[:, *map(slice, window.size)], 0, -2)
