"""Convolution, pooling and upsampling."""

from collections.abc import Sequence
from functools import partial
from typing import Annotated, Literal, TypeAlias

from strop.errors import ShapeError, StropError
from strop.graph import ops
from strop.graph.core import Value
from strop.graph.types import replace_axis
from strop.graph.window import Window
from strop.layers.context import Layer
from strop.layers.properties import Count, Pair, choice, several, whole
from strop.layers.registry import register_layer

MOST_PADDING = 1 << 14


def _padding(text: str, names: tuple[str, ...], lengths: tuple[int, ...]) -> str | tuple[int, ...]:
    if text[0].isalpha():
        return choice(text, names)
    return several(text, partial(whole, least=0, most=MOST_PADDING), lengths)


Padding: TypeAlias = Annotated[str | tuple[int, ...], partial(_padding, names=("valid", "same"), lengths=(1, 2, 4))]
Padding1D: TypeAlias = Annotated[
    str | tuple[int, ...], partial(_padding, names=("valid", "same", "causal"), lengths=(1, 2))
]


def _window(x: Value, size: Sequence[int], stride: Sequence[int], dilation: Sequence[int], padding: Padding) -> Window:
    spans = [(k - 1) * d + 1 for k, d in zip(size, dilation, strict=True)]
    if padding == "same":  # the odd cell goes to the bottom or the right
        totals = [
            max(0, (-(-n // s) - 1) * s + span - n) for n, s, span in zip(x.shape[2:], stride, spans, strict=True)
        ]
        pads = [(total // 2, total - total // 2) for total in totals]
    elif isinstance(padding, str):
        pads = [(span - 1 if padding == "causal" else 0, 0) for span in spans]
    else:
        top, bottom, left, right = (each for each in padding for _ in range(4 // len(padding)))
        pads = [(top, bottom), (left, right)]
    return ops.sliding_window(size, stride, dilation, pads)


def _last(x: Value) -> Value:
    return ops.moveaxis(x, 1, 3)


def _biased(layer: Layer, y: Value) -> Value:
    """From channels-last to the layer's result."""
    return ops.moveaxis(y + layer.bias("bias", (1, y.shape[3], 1, 1)).reshape(-1), 3, 1)


@register_layer("conv2d")
def conv2d(
    layer: Layer,
    x: Value,
    *,
    filters: Count,
    kernel_size: Pair,
    stride: Pair = (1, 1),
    padding: Padding = "valid",
    dilation: Pair = (1, 1),
    groups: Count = 1,
) -> Value:
    channels = x.shape[1]
    if channels % groups or filters % groups:
        raise ShapeError(f"Key 'groups': {groups} must divide both the {channels} channels and the {filters} filters.")
    taps = layer.weight("filter", (filters, channels // groups, *kernel_size)).transpose(2, 3, 1, 0)
    return _biased(layer, ops.conv(_last(x), taps, _window(x, kernel_size, stride, dilation, padding), groups))


@register_layer("depthwiseconv2d")
def depthwise_conv2d(
    layer: Layer,
    x: Value,
    *,
    kernel_size: Pair,
    filters: Count | None = None,
    stride: Pair = (1, 1),
    padding: Padding = "valid",
    dilation: Pair = (1, 1),
) -> Value:
    """`filters` counts all output channels, and is by default one for each input channel."""
    groups = x.shape[1]
    if (filters := filters or groups) % groups:
        raise ShapeError(f"Key 'filters': {filters} must be a multiple of the {groups} channels.")
    return conv2d(
        layer,
        x,
        filters=filters,
        kernel_size=kernel_size,
        stride=stride,
        padding=padding,
        dilation=dilation,
        groups=groups,
    )


@register_layer("conv1d")
def conv1d(
    layer: Layer,
    x: Value,
    *,
    filters: Count,
    kernel_size: Count,
    stride: Count = 1,
    padding: Padding1D = "valid",
    dilation: Count = 1,
    groups: Count = 1,
) -> Value:
    if x.shape[2] != 1:
        raise ShapeError(f"It takes C:1:W, but its input has the height {x.shape[2]}.")
    return conv2d(
        layer,
        x,
        filters=filters,
        kernel_size=(1, kernel_size),
        stride=(1, stride),
        padding=padding if isinstance(padding, str) else (0, 0, padding[0], padding[-1]),
        dilation=(1, dilation),
        groups=groups,
    )


@register_layer("conv2dtranspose")
def conv2d_transpose(
    layer: Layer,
    x: Value,
    *,
    filters: Count,
    kernel_size: Pair,
    stride: Pair = (1, 1),
    padding: Padding = "valid",
    dilation: Pair = (1, 1),
) -> Value:
    def reach(size: Sequence[int]) -> list[int]:
        axes = zip(x.shape[2:], stride, size, dilation, strict=True)
        return [(n - 1) * s + (k - 1) * d + 1 for n, s, k, d in axes]

    taps = layer.weight("filter", (filters, x.shape[1], *kernel_size)).transpose(2, 3, 0, 1)
    y = ops.conv_transpose(_last(x), taps, ops.sliding_window(kernel_size, stride, dilation), reach(kernel_size))
    # NNTrainer works out the width from the kernel's height.
    height, width = reach([kernel_size[0]] * 2)
    (top, bottom), (left, right) = _window(x, kernel_size, stride, dilation, padding).padding
    if top + bottom >= height or left + right >= width:
        raise ShapeError(f"Key 'padding': It leaves nothing of a result of {height} by {width}.")
    if width > y.shape[2]:
        y = ops.pad(y, [(0, 0), (0, 0), (0, width - y.shape[2]), (0, 0)])
    return _biased(layer, y[:, top : height - bottom, left : width - right])


@register_layer("pooling2d", keys=())
def pooling2d(
    layer: Layer,
    x: Value,
    *,
    pooling: Literal["max", "average", "global_max", "global_average"],
    pool_size: Pair | None = None,
    stride: Pair = (1, 1),
    padding: Padding = "valid",
) -> Value:
    if pooling.startswith("global"):
        window = ops.sliding_window(x.shape[2:])
    elif pool_size is None:
        raise StropError("The key 'pool_size' is missing.")
    else:
        window = _window(x, pool_size, stride, (1, 1), padding)
    if any(max(pads) >= size for pads, size in zip(window.padding, window.size, strict=True)):
        raise ShapeError("Key 'padding': It must be less than pool_size, or a window would hold only padding.")
    return ops.moveaxis((ops.max_pool if pooling.endswith("max") else ops.average_pool)(_last(x), window), 3, 1)


@register_layer("upsample2d", keys=())
def upsample2d(
    layer: Layer, x: Value, *, upsample: Literal["nearest", "bilinear"] = "nearest", kernel_size: Pair
) -> Value:
    """Each cell becomes several along each axis. Bilinear ones lean towards a neighbour, with the edges repeated."""
    y = _last(x)
    for axis, factor in enumerate(kernel_size, start=1):
        cells = ops.expand_dims(y, axis + 1)
        spread = ops.broadcast_to(cells, replace_axis(cells.shape, axis + 1, factor))
        if upsample == "bilinear" and y.shape[axis] > 1:
            along = (slice(None),) * axis
            edged = ops.concatenate([cells[*along, :1], cells, cells[*along, -1:]], axis)
            lean = (ops.positions(spread, axis + 1, x.dtype) + 0.5) / factor - 0.5
            spread = (
                spread + ops.relu(-lean) * (edged[*along, :-2] - cells) + ops.relu(lean) * (edged[*along, 2:] - cells)
            )
        y = spread.reshape(*replace_axis(y.shape, axis, y.shape[axis] * factor))
    return ops.moveaxis(y, 3, 1)
