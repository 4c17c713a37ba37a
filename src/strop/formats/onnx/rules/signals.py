"""Fourier transforms. A complex number is a last axis of length 2."""

import numpy as np

from strop.errors import ShapeError
from strop.formats import limits
from strop.formats.common.fourier import dft, fit_length, inverse_real_dft
from strop.formats.onnx.registry import Static, onnx_rule
from strop.graph import ops
from strop.graph.core import Value
from strop.graph.types import resolve_axis


def _transform(x: Value, length: int | None, axis: int, inverse: int, onesided: int) -> Value:
    axis = resolve_axis(axis, x.ndim)
    if x.shape[-1] not in (1, 2) or axis == x.ndim - 1:
        raise ShapeError(f"Axis {axis} of {x.type} does not hold a real or a complex signal.")
    parts = [ops.moveaxis(x[..., at], axis, -1) for at in range(x.shape[-1])]
    from_half = inverse and onesided
    if length is None:
        length = 2 * (x.shape[axis] - 1) if from_half else x.shape[axis]
    if length < 1:
        raise ShapeError(f"It cannot transform {length} samples.")
    limits.require_table_size(length)
    if from_half:
        results = [inverse_real_dft(parts[0], parts[1] if parts[1:] else ops.zeros_like(parts[0]), length)]
    else:
        bins = length // 2 + 1 if onesided else length
        results = list(dft(*(fit_length(part, length) for part in parts), inverse=bool(inverse), bins=bins))
    return ops.stack([ops.moveaxis(each, -1, axis) for each in results], -1)


@onnx_rule("DFT", since=17)
def transform(x: Value, length: Static | None = None, *, axis: int = 1, inverse: int = 0, onesided: int = 0) -> Value:
    return _transform(x, None if length is None else length.item(), axis, inverse, onesided)


@onnx_rule("DFT", since=20)
def transform_by_input(
    x: Value, length: Static | None = None, axis: Static | None = None, *, inverse: int = 0, onesided: int = 0
) -> Value:
    return transform(x, length, axis=-2 if axis is None else axis.item(), inverse=inverse, onesided=onesided)


@onnx_rule("STFT", since=17)
def short_time_transform(
    x: Value, step: Static, window: Value | None = None, length: Static | None = None, *, onesided: int = 1
) -> Value:
    x = x[..., None] if x.ndim == 2 else x
    size = length.item() if length is not None else x.shape[1] if window is None else window.size
    starts = range(0, x.shape[1] - size + 1, step.item())
    limits.require_table_size(len(starts), size)
    frames = ops.take(x, ops.constant(np.add.outer(np.array(starts, int), np.arange(size))), 1)
    if window is not None:
        frames = frames * ops.stop_gradient(window)[:, None]
    return _transform(frames, size, 2, 0, onesided)
