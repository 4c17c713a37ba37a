"""What detectors and warping models use: sampling at computed positions, and choosing boxes."""

import functools
import math
from typing import Literal

import numpy as np

from strop.errors import ShapeError
from strop.formats import limits
from strop.formats.base import contents
from strop.formats.common.boxes import suppress
from strop.formats.common.dynamic import call_with_free_shapes
from strop.formats.common.sampling import Kernel, Tap, interpolate, taps, weighted_cells
from strop.formats.onnx.registry import Ints, Setting, Static, onnx_rule
from strop.formats.onnx.rules.windows import channels_first, channels_last, window_over
from strop.graph import ops
from strop.graph.core import Value
from strop.graph.types import FLOAT32, INT64, Array

_KERNELS: dict[str, Kernel] = {"nearest": "nearest", "linear": "linear", "cubic": "cubic"}
_MOST_TAPS = 256


def _reflected(x: Value, low: float, high: float) -> Value:
    span = high - low
    return high - abs(ops.fmod(abs(x - low), 2 * span) - span) if span else ops.zeros_like(x)


@onnx_rule("GridSample", since=16)
def grid_sample(
    x: Value,
    grid: Value,
    *,
    align_corners: int = 0,
    mode: Literal["nearest", "linear", "cubic", "bilinear", "bicubic"] = "linear",
    padding_mode: Literal["zeros", "border", "reflection"] = "zeros",
) -> Value:
    kernel, margin = _KERNELS[mode.removeprefix("bi")], 0 if align_corners else 0.5
    if grid.shape[0] != x.shape[0] or grid.shape[-1] != x.ndim - 2:
        raise ShapeError(f"The grid {grid.type} does not hold positions in {x.type}.")

    def brought_in(position: Value, n: int) -> Value:
        if padding_mode == "reflection":
            position = _reflected(position, -margin, n - 1 + margin)
        return position if padding_mode == "zeros" else ops.clip(position, 0, n - 1)

    axes = []
    for n, unit in zip(x.shape[2:], ops.split(grid, x.ndim - 2, -1)[::-1], strict=True):
        position = (unit[..., 0] + 1) * ((n - 1) / 2 + margin) - margin
        if kernel == "cubic":  # its taps reach past the edge even from inside
            axes.append([Tap(brought_in(cell, n), weight) for cell, weight in taps(position, kernel)])
        else:
            axes.append(taps(brought_in(position, n), kernel))
    if math.prod(map(len, axes)) > _MOST_TAPS:
        raise ShapeError(f"{x.type} has too many axes for {mode} sampling.")
    image = channels_last(x if x.dtype.kind == "f" else x.astype(FLOAT32))
    return channels_first(interpolate(image, axes)).astype(x.dtype)


@onnx_rule("AffineGrid", since=20)
def affine_grid(theta: Value, size: Static, *, align_corners: int = 0) -> Value:
    """The function in ONNX's schema loses the batch axis when there is one sample."""
    space = size.tolist()[2:]
    limits.require_table_size(*space, len(space) + 1)
    lines = [np.linspace(-1, 1, n) * (1 if align_corners else (n - 1) / n) for n in space]
    points = np.stack([*np.meshgrid(*lines, indexing="ij")[::-1], np.ones(space)], -1).reshape(-1, len(space) + 1)
    return ops.matmul(points, theta.transpose(0, 2, 1)).reshape(theta.shape[0], *space, len(space))


@onnx_rule("DeformConv", since=19)
def deformable_conv(
    x: Value,
    weights: Value,
    offsets: Value,
    bias: Value | None = None,
    mask: Value | None = None,
    *,
    dilations: Ints = (),
    group: int = 1,
    kernel_shape: Ints = (),
    offset_group: int = 1,
    pads: Ints = (),
    strides: Ints = (),
) -> Value:
    """Each group of offsets is sampled as an image of its own. A 1x1 convolution then weighs what the taps saw."""
    window = window_over(x, weights.shape[2:], strides, dilations, pads, "NOTSET")
    (batch, channels, *space), rank, count = x.shape, x.ndim - 2, math.prod(window.size)
    points = window.slide(channels_last(x).shape, 1)[1:-1]
    moves = offsets.reshape(batch * offset_group, count, rank, *points)
    cells, places = np.indices(window.size).reshape(rank, count, *[1] * rank), np.indices(points)
    settings = enumerate(zip(window.strides, window.dilations, window.padding, strict=True))
    axes = [
        taps(moves[:, :, at] + (places[at] * s + cells[at] * d - low), "linear") for at, (s, d, (low, _)) in settings
    ]
    seen = interpolate(channels_last(x.reshape(batch * offset_group, channels // offset_group, *space)), axes)
    if mask is not None:
        seen = seen * mask.reshape(*seen.shape[:-1], 1)
    rows = seen.reshape(batch, offset_group, count, math.prod(points), -1).transpose(0, 3, 1, 4, 2)
    filters = weights.reshape(weights.shape[0], -1).transpose(1, 0)[None]
    y = ops.conv(rows.reshape(batch, math.prod(points), channels * count), filters, groups=group)
    return channels_first((y if bias is None else y + bias).reshape(batch, *points, -1))


@onnx_rule("RoiAlign", since=16)
def roi_align(
    x: Value,
    boxes: Value,
    samples: Value,
    *,
    coordinate_transformation_mode: Literal["half_pixel", "output_half_pixel"] = "half_pixel",
    mode: Literal["avg", "max"] = "avg",
    output_height: int = 1,
    output_width: int = 1,
    sampling_ratio: int = 0,
    spatial_scale: float = 1.0,
) -> Value:
    """The images are stacked into one tall one. Points are [1, boxes, rows, columns, in a row's bin, in a column's]."""
    batch, channels, height, width = x.shape
    if not boxes.size:
        return ops.full((0, channels, output_height, output_width), 0, x.dtype)
    centred = coordinate_transformation_mode == "half_pixel"
    corners = (boxes * spatial_scale - 0.5 * centred).reshape(1, -1, 1, 1, 1, 1, 4)
    axes, live, counted = [], ops.constant(True), ops.constant(1, x.dtype)
    for at, (bins, n) in enumerate([(output_height, height), (output_width, width)]):
        start, extent = corners[..., 1 - at], corners[..., 3 - at] - corners[..., 1 - at]
        size = (extent if centred else ops.maximum(extent, 1)) / bins
        count = ops.constant(sampling_ratio, x.dtype) if sampling_ratio > 0 else ops.ceil(size)
        most = max(int(contents(ops.max(count)).item()), 1)
        limits.require_table_size(bins, most)
        bin_, step = (
            ops.constant(np.arange(k), x.dtype).reshape(k, *[1] * after)
            for k, after in [(bins, 3 - at), (most, 1 - at)]
        )
        position = start + bin_ * size + (step + 0.5) * size / ops.maximum(count, 1)
        used = (step < count) & (position >= -1) & (position <= n)
        first = ops.take(ops.constant(np.arange(batch) * height, x.dtype), samples).reshape(*start.shape) * (1 - at)
        near = taps(ops.clip(position, 0, n - 1), "linear")
        axes.append([Tap(ops.minimum(cell, n - 1) + first, ops.where(used, weight, 0)) for cell, weight in near])
        live, counted = live & (step < ops.maximum(count, 1)), counted * ops.maximum(count, 1)
    parts = weighted_cells(channels_last(x).reshape(1, batch * height, width, channels), axes)
    if mode == "max":  # ONNX takes the largest weighted cell, not the largest sample
        y = ops.max(ops.where(live[..., None], functools.reduce(ops.maximum, parts), -math.inf), (4, 5))
    else:
        y = ops.sum(functools.reduce(ops.add, parts) / counted[..., None], (4, 5))
    return channels_first(y[0])


@onnx_rule("RoiAlign", since=10)
def roi_align_from_corner(
    x: Value,
    boxes: Value,
    samples: Value,
    *,
    mode: Literal["avg", "max"] = "avg",
    output_height: int = 1,
    output_width: int = 1,
    sampling_ratio: int = 0,
    spatial_scale: float = 1.0,
) -> Value:
    return roi_align(
        x,
        boxes,
        samples,
        coordinate_transformation_mode="output_half_pixel",
        mode=mode,
        output_height=output_height,
        output_width=output_width,
        sampling_ratio=sampling_ratio,
        spatial_scale=spatial_scale,
    )


def _choose_boxes(corners: Array, scores: Array, most: Array, overlap: Array, floor: Array) -> list[Array]:
    chosen = [
        (sample, kind, box)
        for sample, kind in np.ndindex(scores.shape[:2])
        for box in suppress(corners[sample], scores[sample, kind], most.item(), overlap.item(), floor.item())
    ]
    return [np.array(chosen, INT64).reshape(-1, 3)]


@onnx_rule("NonMaxSuppression", since=10, on_host=True)
def non_max_suppression(
    boxes: Value,
    scores: Value,
    most: Setting | None = None,
    overlap: Setting | None = None,
    floor: Setting | None = None,
    *,
    center_point_box: int = 0,
) -> Value:
    if scores.ndim != 3 or boxes.shape != (scores.shape[0], scores.shape[2], 4):
        raise ShapeError(f"The scores {scores.type} are not those of the boxes {boxes.type}.")
    if center_point_box:
        centre, size = ops.split(boxes, 2, -1)
        boxes = ops.concatenate([centre - size / 2, centre + size / 2], -1)
    given = [(most, 0), (overlap, 0.0), (floor, -math.inf)]
    settings = (ops.constant(default) if x is None else x.reshape() for x, default in given)
    return call_with_free_shapes("NonMaxSuppression", _choose_boxes, 1, boxes, scores, *settings)[0]
