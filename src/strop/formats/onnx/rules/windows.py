"""Convolution and pooling. ONNX puts channels first and the graph puts them last; the transposes between are free."""

import dataclasses
import math
from typing import Literal

import numpy as np

from strop.errors import ShapeError
from strop.formats import limits
from strop.formats.onnx.registry import Ints, Static, onnx_rule
from strop.graph import ops
from strop.graph.core import Value, Values
from strop.graph.types import INT64
from strop.graph.window import Window

AutoPad = Literal["NOTSET", "", "VALID", "SAME_UPPER", "SAME_LOWER"]


def channels_last(x: Value) -> Value:
    return ops.moveaxis(x, 1, -1)


def channels_first(x: Value) -> Value:
    return ops.moveaxis(x, -1, 1)


def _filters(weights: Value, kernel_shape: Ints) -> Value:
    """[a, b, *taps] as [*taps, b, a]."""
    if weights.ndim < 3 or (kernel_shape and tuple(kernel_shape) != weights.shape[2:]):
        raise ShapeError(f"The weights {weights.type} are not filters of the size {list(kernel_shape)}.")
    return weights.transpose(*range(2, weights.ndim), 1, 0)


def _spans(window: Window) -> list[int]:
    return [(size - 1) * dilation + 1 for size, dilation in zip(window.size, window.dilations, strict=True)]


def _pairs(pads: Ints, rank: int) -> list[tuple[int, int]]:
    """ONNX lists all the beginnings, then all the ends."""
    return list(zip(pads[:rank], pads[rank:], strict=True)) if pads else [(0, 0)] * rank


def _halves(total: int, auto_pad: AutoPad) -> tuple[int, int]:
    less, more = total // 2, total - total // 2
    return (less, more) if auto_pad == "SAME_UPPER" else (more, less)


def window_over(x: Value, size: Ints, strides: Ints, dilations: Ints, pads: Ints, auto_pad: AutoPad) -> Window:
    if x.ndim != len(size) + 2:
        raise ShapeError(f"A window of {list(size)} needs a batch, channels and {len(size)} more axes, not {x.type}.")
    window = ops.sliding_window(size, strides, dilations, _pairs(() if auto_pad == "VALID" else pads, len(size)))
    reach = zip(x.shape[2:], _spans(window), window.padding, strict=True)
    limits.require_table_size(*(max(n + sum(pads), span) for n, span, pads in reach))
    if not auto_pad.startswith("SAME"):
        return window
    axes = zip(x.shape[2:], window.strides, _spans(window), strict=True)
    totals = [max((n - 1) // stride * stride + span - n, 0) for n, stride, span in axes]
    return dataclasses.replace(window, padding=tuple(_halves(total, auto_pad) for total in totals))


@onnx_rule("Conv")
def conv(
    x: Value,
    weights: Value,
    bias: Value | None = None,
    *,
    auto_pad: AutoPad = "NOTSET",
    dilations: Ints = (),
    group: int = 1,
    kernel_shape: Ints = (),
    pads: Ints = (),
    strides: Ints = (),
) -> Value:
    filters = _filters(weights, kernel_shape)
    y = ops.conv(
        channels_last(x), filters, window_over(x, weights.shape[2:], strides, dilations, pads, auto_pad), group
    )
    return channels_first(y if bias is None else y + bias)


@onnx_rule("ConvTranspose")
def conv_transpose(
    x: Value,
    weights: Value,
    bias: Value | None = None,
    *,
    auto_pad: AutoPad = "NOTSET",
    dilations: Ints = (),
    group: int = 1,
    kernel_shape: Ints = (),
    output_padding: Ints = (),
    output_shape: Ints = (),
    pads: Ints = (),
    strides: Ints = (),
) -> Value:
    filters, rank = _filters(weights, kernel_shape), weights.ndim - 2
    window = window_over(x, weights.shape[2:], strides, dilations, pads, "VALID" if auto_pad == "VALID" else "NOTSET")
    padding, space, zeros = [], [], []
    for axis, (n, stride, span) in enumerate(zip(x.shape[2:], window.strides, _spans(window), strict=True)):
        covered, extra = (n - 1) * stride + span, output_padding[axis] if output_padding else 0
        low, high = window.padding[axis]
        if output_shape or auto_pad.startswith("SAME"):
            surplus = covered + extra - (output_shape[axis - rank] if output_shape else n * stride)
            low, high = _halves(surplus, auto_pad) if surplus >= 0 else (0, surplus if output_shape else 0)
        # Cells past the last window are zero. Fewer than a stride of them still belong to the forward convolution.
        beyond = max(extra - high, 0)
        padding.append((low, max(high - extra, 0)))
        space.append(covered - sum(padding[-1]) + min(beyond, stride - 1))
        zeros.append((0, max(beyond - stride + 1, 0)))
    window = dataclasses.replace(window, padding=tuple(padding))
    y = ops.pad(ops.conv_transpose(channels_last(x), filters, window, space, group), [(0, 0), *zeros, (0, 0)])
    return channels_first(y if bias is None else y + bias)


def _overhang(x: Value, window: Window, ceil_mode: int) -> list[int]:
    """How far `ceil_mode` lets the last window reach past the padding. That window must still start on the data."""
    reach = []
    for n, stride, span, (low, high) in zip(x.shape[2:], window.strides, _spans(window), window.padding, strict=True):
        room = n + low + high - span
        extra = -room % stride
        reach.append(extra if ceil_mode and room + extra < n + low else 0)
    return reach


def _extended(window: Window, overhang: Ints) -> Window:
    padding = tuple((low, high + extra) for (low, high), extra in zip(window.padding, overhang, strict=True))
    return dataclasses.replace(window, padding=padding)


@onnx_rule("MaxPool")
def max_pool(
    x: Value,
    *,
    kernel_shape: Ints,
    auto_pad: AutoPad = "NOTSET",
    ceil_mode: int = 0,
    dilations: Ints = (),
    pads: Ints = (),
    storage_order: int = 0,
    strides: Ints = (),
    outputs: int = 1,
) -> Values:
    window = window_over(x, kernel_shape, strides, dilations, pads, auto_pad)
    window = _extended(window, _overhang(x, window, ceil_mode))
    y = channels_first(ops.max_pool(channels_last(x), window))
    return (y, _winners(x, y, window, storage_order)) if outputs > 1 else (y,)


def _winners(x: Value, y: Value, window: Window, column_major: int) -> Value:
    """Where in the flattened `x` each maximum first occurs."""
    space = x.shape[2:]
    limits.require_node_count(math.prod(window.size))
    places = np.arange(math.prod(space)).reshape(space, order="F" if column_major else "C")
    places, cells = np.pad(places, window.padding, constant_values=-1), ops.pad(x, [(0, 0), (0, 0), *window.padding])
    found = ops.full(y.shape, 0, INT64)
    for tap in reversed(list(np.ndindex(window.size))):
        axes = zip(tap, y.shape[2:], window.strides, window.dilations, strict=True)
        seen = tuple(slice(k * d, k * d + (n - 1) * s + 1, s) for k, n, s, d in axes)
        at = ops.constant(places[seen])
        found = ops.where(ops.equal(cells[(..., *seen)], y) & (at >= 0), at, found)
    return found + (ops.positions(x, 0) * x.shape[1] + ops.positions(x, 1)) * math.prod(space)


@onnx_rule("MaxUnpool", since=9)
def max_unpool(
    x: Value, places: Value, shape: Static | None = None, *, kernel_shape: Ints, pads: Ints = (), strides: Ints = ()
) -> Value:
    window = window_over(x, kernel_shape, strides, (), pads, "NOTSET")
    axes = zip(x.shape[2:], window.strides, window.size, window.padding, strict=True)
    implied = (*x.shape[:2], *((n - 1) * stride + size - sum(pair) for n, stride, size, pair in axes))
    whole = implied if shape is None else shape.tolist()
    return ops.scatter(ops.full([math.prod(whole)], 0, x.dtype), places.reshape(-1), x.reshape(-1), 0).reshape(*whole)


@onnx_rule("Col2Im", since=18)
def fold(x: Value, image: Static, block: Static, *, dilations: Ints = (), pads: Ints = (), strides: Ints = ()) -> Value:
    """Each channel is a transposed convolution of its blocks, with one filter for each cell of a block."""
    window = ops.sliding_window(block.tolist(), strides, dilations, _pairs(pads, block.size))
    cells, space = math.prod(window.size), image.tolist()
    limits.require_table_size(cells, cells)
    blocks = x.reshape(x.shape[0] * (x.shape[1] // cells), cells, *window.slide((1, *space, 1), 1)[1:-1])
    filters = ops.constant(np.eye(cells, dtype=x.dtype).reshape(*window.size, 1, cells))
    return ops.conv_transpose(channels_last(blocks), filters, window, space).reshape(x.shape[0], -1, *space)


@onnx_rule("AveragePool")
def average_pool(
    x: Value,
    *,
    kernel_shape: Ints,
    auto_pad: AutoPad = "NOTSET",
    ceil_mode: int = 0,
    count_include_pad: int = 0,
    dilations: Ints = (),
    pads: Ints = (),
    strides: Ints = (),
) -> Value:
    window = window_over(x, kernel_shape, strides, dilations, pads, auto_pad)
    overhang, cells = _overhang(x, window, ceil_mode), channels_last(x)
    # ONNX's own test of dilated windows counts the overhang as padding. PyTorch, which has no dilation here, does not.
    if count_include_pad and (not any(overhang) or max(window.dilations) > 1):
        return channels_first(ops.sum_pool(cells, _extended(window, overhang)) / math.prod(window.size))
    if count_include_pad:  # the padding counts, but the overhang does not
        cells = ops.pad(cells, [(0, 0), *window.padding, (0, 0)])
        window = ops.sliding_window(window.size, window.strides, window.dilations)
    return channels_first(ops.average_pool(cells, _extended(window, overhang)))


@onnx_rule("LpPool", since=2)
def norm_pool(
    x: Value,
    *,
    kernel_shape: Ints,
    auto_pad: AutoPad = "NOTSET",
    ceil_mode: int = 0,
    dilations: Ints = (),
    p: int = 2,
    pads: Ints = (),
    strides: Ints = (),
) -> Value:
    window = window_over(x, kernel_shape, strides, dilations, pads, auto_pad)
    total = ops.sum_pool(abs(channels_last(x)) ** p, _extended(window, _overhang(x, window, ceil_mode)))
    return channels_first(total ** (1 / p))


@onnx_rule("GlobalAveragePool")
def global_average_pool(x: Value) -> Value:
    return channels_first(ops.mean(channels_last(x), range(1, x.ndim - 1), keepdims=True))


@onnx_rule("GlobalMaxPool")
def global_max_pool(x: Value) -> Value:
    return channels_first(ops.max(channels_last(x), range(1, x.ndim - 1), keepdims=True))


@onnx_rule("GlobalLpPool", since=2)
def global_norm_pool(x: Value, *, p: int = 2) -> Value:
    return ops.sum(abs(x) ** p, range(2, x.ndim), keepdims=True) ** (1 / p)
