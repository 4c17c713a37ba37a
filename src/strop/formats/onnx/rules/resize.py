"""Resizing, one axis at a time. Positions and weights depend only on shapes, so they are worked out here."""

from typing import Literal

import numpy as np

from strop.errors import ShapeError
from strop.formats import limits
from strop.formats.common.resize import Filter, Rounding, pick_nearest
from strop.formats.onnx.registry import Floats, Ints, Static, onnx_rule
from strop.graph import ops
from strop.graph.core import Value
from strop.graph.types import FLOAT32, Array, resolve_axis

Mode = Literal["nearest", "linear", "cubic"]
Coordinates = Literal[
    "half_pixel",
    "half_pixel_symmetric",
    "pytorch_half_pixel",
    "align_corners",
    "asymmetric",
    "tf_half_pixel_for_nn",
    "tf_crop_and_resize",
]


def _sources(coordinates: Coordinates, old: int, new: int, scale: float) -> Array:
    """Where each new cell lies among the old ones. In float32, so that ties fall as they do in other runtimes."""
    at: Array = np.arange(new, dtype=FLOAT32)
    match coordinates:
        case "asymmetric":
            at /= scale
        case "align_corners":
            at = at * (old - 1) / max(new - 1, 1)
        case "tf_half_pixel_for_nn":
            at = (at + 0.5) / scale
        case "half_pixel_symmetric":
            at = old / 2 * (1 - new / (scale * old)) + (at + 0.5) / scale - 0.5
        case _ if coordinates == "half_pixel" or new > 1:  # PyTorch's variant takes a lone cell from the corner
            at = (at + 0.5) / scale - 0.5
    return at


def _targets(old: Ints, scales: Array | None, sizes: Array | None, policy: str) -> list[tuple[int, float]]:
    """The new length and the scale of each axis."""
    if sizes is not None and sizes.size:
        ratios = [size / n for size, n in zip(sizes.tolist(), old, strict=True)]
        if policy == "stretch":
            return list(zip(sizes.tolist(), ratios, strict=True))
        ratio = min(ratios) if policy == "not_larger" else max(ratios)
        return [(int(ratio * n + 0.5), ratio) for n in old]
    if scales is None or not scales.size:
        raise ShapeError("It has neither scales nor sizes.")
    return [(int(np.float32(scale) * n), float(scale)) for scale, n in zip(scales, old, strict=True)]


@onnx_rule("Resize", since=11)
def resize(
    x: Value,
    roi: Static | None = None,
    scales: Static | None = None,
    sizes: Static | None = None,
    *,
    antialias: int = 0,
    axes: Ints = (),
    coordinate_transformation_mode: Coordinates = "half_pixel",
    cubic_coeff_a: float = -0.75,
    exclude_outside: int = 0,
    extrapolation_value: float = 0.0,
    keep_aspect_ratio_policy: Literal["stretch", "not_larger", "not_smaller"] = "stretch",
    mode: Mode = "nearest",
    nearest_mode: Rounding = "round_prefer_floor",
) -> Value:
    axes = [resolve_axis(axis, x.ndim) for axis in axes or range(x.ndim)]
    targets = _targets([x.shape[axis] for axis in axes], scales, sizes, keep_aspect_ratio_policy)
    if any(new < 1 for new, _ in targets):
        raise ShapeError(f"Cannot resize {x.type} to the lengths {[new for new, _ in targets]}.")
    smooth = Filter(cubic_coeff_a if mode == "cubic" else None, bool(antialias), bool(exclude_outside))
    y = x if mode == "nearest" or x.dtype.kind == "f" else x.astype(FLOAT32)
    inside = ops.constant(True)
    for at, (axis, (new, scale)) in enumerate(zip(axes, targets, strict=True)):
        old = x.shape[axis]
        limits.require_table_size(max(new, old), 4)
        if coordinate_transformation_mode == "tf_crop_and_resize" and roi is not None:
            start, end = roi.reshape(2, -1)[:, at] * (old - 1)
            sources = start + np.arange(new) * (end - start) / (new - 1) if new > 1 else np.array([(start + end) / 2])
            valid = (sources >= 0) & (sources <= old - 1)
            inside = inside & ops.constant(valid.reshape(new, *[1] * (x.ndim - axis - 1)))
        elif scale != 1:
            sources = _sources(coordinate_transformation_mode, old, new, scale)
        else:
            continue
        y = pick_nearest(y, axis, sources, nearest_mode) if mode == "nearest" else smooth.apply(y, axis, sources, scale)
    if inside.ndim:
        y = ops.where(inside, y, ops.constant(extrapolation_value).astype(y.dtype))
    return y.astype(x.dtype)


@onnx_rule("Upsample", since=9)
@onnx_rule("Resize", since=10)
def resize_from_corner(x: Value, scales: Static, *, mode: Literal["nearest", "linear"] = "nearest") -> Value:
    """The first version left the coordinates unstated. This is what ONNX Runtime does."""
    for axis, scale in zip(range(x.ndim), scales, strict=True):
        x = resize(
            x,
            scales=np.array([scale]),
            axes=[axis],
            mode=mode,
            coordinate_transformation_mode="asymmetric",
            nearest_mode="floor" if scale >= 1 else "ceil",
        )
    return x


@onnx_rule("Upsample", since=7)
def upsample_by_attribute(x: Value, *, scales: Floats, mode: Literal["nearest", "linear"] = "nearest") -> Value:
    return resize_from_corner(x, np.array(scales), mode=mode)
