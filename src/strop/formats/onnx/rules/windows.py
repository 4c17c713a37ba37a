"""Convolution and pooling. ONNX puts channels first and the graph puts them last; the transposes between are free."""

import dataclasses
import math
from typing import Literal

from strop.errors import ShapeError
from strop.formats.onnx.registry import Ints, onnx_rule
from strop.graph import ops
from strop.graph.core import Value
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


def _window(x: Value, size: Ints, strides: Ints, dilations: Ints, pads: Ints, auto_pad: AutoPad) -> Window:
    if x.ndim != len(size) + 2:
        raise ShapeError(f"A window of {list(size)} needs a batch, channels and {len(size)} more axes, not {x.type}.")
    window = ops.sliding_window(size, strides, dilations, _pairs(() if auto_pad == "VALID" else pads, len(size)))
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
    y = ops.conv(channels_last(x), filters, _window(x, weights.shape[2:], strides, dilations, pads, auto_pad), group)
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
    window = _window(x, weights.shape[2:], strides, dilations, pads, "VALID" if auto_pad == "VALID" else "NOTSET")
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
    storage_order: int = 0,  # concerns only the second output, the indices
    strides: Ints = (),
) -> Value:
    window = _window(x, kernel_shape, strides, dilations, pads, auto_pad)
    return channels_first(ops.max_pool(channels_last(x), _extended(window, _overhang(x, window, ceil_mode))))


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
    window = _window(x, kernel_shape, strides, dilations, pads, auto_pad)
    overhang, cells = _overhang(x, window, ceil_mode), channels_last(x)
    if count_include_pad and not any(overhang):
        return channels_first(ops.sum_pool(cells, window) / math.prod(window.size))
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
    window = _window(x, kernel_shape, strides, dilations, pads, auto_pad)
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
