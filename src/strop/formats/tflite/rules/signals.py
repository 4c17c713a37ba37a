"""Resizing, Fourier transforms and rotations. A complex tensor has a last axis of two: real and imaginary parts."""

from collections.abc import Sequence

import numpy as np

from strop.errors import ShapeError
from strop.formats.common.fourier import dft, fit_length
from strop.formats.common.resize import Filter, pick_nearest
from strop.formats.tflite.registry import Setting, Static, tflite_rule
from strop.graph import ops
from strop.graph.core import Value
from strop.graph.quantization import round_away
from strop.graph.types import FLOAT32, Array

LONGEST = 1 << 20
_LINEAR = Filter(cubic=None, antialias=False, exclude_outside=False)


def require_lengths(lengths: Sequence[int]) -> None:
    """Several tables are worked out along each axis of a resize or a transform."""
    if min(lengths) < 1 or max(lengths) > LONGEST:
        raise ShapeError(f"It asks for the lengths {list(lengths)}, and the limits are 1 and {LONGEST:,}.")


def _cells(x: Value, size: Array, align_corners: bool, offset: float) -> list[Array]:
    """Where each new row and column lies among the old, in LiteRT's float32 arithmetic, which decides the ties."""
    require_lengths(size.tolist())
    cells = []
    for old, new in zip(x.shape[1:3], size.tolist(), strict=True):
        corners = align_corners and new > 1
        cells.append((np.arange(new, dtype=FLOAT32) + offset) * (np.float32(old - corners) / (new - corners)))
    return cells


@tflite_rule("RESIZE_BILINEAR")
def resize_bilinear(x: Value, size: Static, *, align_corners: bool = False, half_pixel_centers: bool = False) -> Value:
    offset, y = 0.5 * half_pixel_centers, x.astype(FLOAT32)
    for axis, cells in enumerate(_cells(x, size, align_corners, offset), 1):
        y = _LINEAR.apply(y, axis, cells - offset, 1)
    return y if x.dtype.kind == "f" else round_away(y).astype(x.dtype)


@tflite_rule("RESIZE_NEAREST_NEIGHBOR")
def resize_nearest(x: Value, size: Static, *, align_corners: bool = False, half_pixel_centers: bool = False) -> Value:
    for axis, cells in enumerate(_cells(x, size, align_corners, 0.5 * half_pixel_centers), 1):
        x = pick_nearest(x, axis, cells, "round_prefer_ceil" if align_corners else "floor")
    return x


@tflite_rule("RFFT2D")
def real_fft_2d(x: Value, lengths: Static) -> Value:
    height, width = lengths.tolist()
    require_lengths([height, width])
    parts = dft(fit_length(x, width), bins=width // 2 + 1)
    columns = [fit_length(ops.moveaxis(each, -2, -1), height) for each in parts]
    return ops.stack([ops.moveaxis(each, -1, -2) for each in (dft(*columns) if height > 1 else columns)], -1)


@tflite_rule("REAL")
def real(z: Value) -> Value:
    return z[..., 0]


@tflite_rule("IMAG")
def imaginary(z: Value) -> Value:
    return z[..., 1]


@tflite_rule("COMPLEX_ABS")
def magnitude(z: Value) -> Value:
    """The gradient at zero is taken as zero: silence is common."""
    power = real(z) * real(z) + imaginary(z) * imaginary(z)
    silent = ops.equal(power, 0)
    return ops.where(silent, 0, ops.sqrt(ops.where(silent, 1, power)))


@tflite_rule("ROPE")
def rotary_embedding(x: Value, sin: Setting, cos: Setting) -> Value:
    """GPT-NeoX's form, the only one that circle's runtimes have: the two halves of the last axis turn together."""
    first, second = ops.split(x, 2, -1)
    return x * cos + ops.concatenate([-second, first], -1) * sin
