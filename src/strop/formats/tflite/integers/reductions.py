"""Integer kernels that combine neighbours: means, pooling, resizing and softmax."""

from collections.abc import Sequence

import numpy as np

from strop.formats.base import contents
from strop.formats.tflite.integers.call import Call, kernel
from strop.formats.tflite.integers.fixed import (
    ONE,
    divide_rounding,
    interpolated,
    multiplier_of,
    saturated,
    scaled,
)
from strop.formats.tflite.rules.signals import require_lengths
from strop.formats.tflite.rules.windows import window_over
from strop.graph import ops
from strop.graph.core import Value
from strop.graph.quantization import Requantize
from strop.graph.types import INT32, INT64
from strop.graph.window import Pool

_CELL = 1 << 10  # positions in a resize are counted in these parts of a cell


def _static(call: Call, at: int) -> list[int]:
    x = call.inputs[at]
    assert x is not None
    return [int(n) for n in contents(x).ravel()]


@kernel("MEAN", "SUM")
def mean(call: Call) -> Sequence[Value]:
    """The count is divided out of the multiplier, so there is one rounding step."""
    x = call.steps(0)
    total = ops.sum(x, _static(call, 1), call.options.get("keep_dims", False))
    count = max(x.size // total.size, 1) if call.name == "MEAN" else 1
    multiplier, shift = map(int, multiplier_of(np.float64(call.scale(0)) / call.out.scale))
    gained = min(count.bit_length() - 1, 62 - shift)
    factor = (ops.constant(each, INT32) for each in ((multiplier << gained) // count, shift + gained))
    return call.finish(Requantize(twice=True)(total, *factor))


@kernel("AVERAGE_POOL_2D")
def average_pool(call: Call) -> Sequence[Value]:
    x, options = call.operand(0)[0], call.options
    size, strides = (options["filter_height"], options["filter_width"]), (options["stride_h"], options["stride_w"])
    total = Pool("add", window_over(x.shape[1:3], size, options["padding"], strides))
    counts = total(ops.full((1, *x.shape[1:3], 1), 1, INT32))
    return [call.clamped(divide_rounding(total(x.astype(INT32)), counts))]


@kernel("RESIZE_BILINEAR")
def resize_bilinear(call: Call) -> Sequence[Value]:
    """Signed codes are blended with weights of ten bits, and uint8 in float32."""
    x = call.operand(0)[0]
    if x.dtype == np.uint8:
        return call.apply(call.inputs)
    size = _static(call, 1)
    require_lengths(size)
    y = x.astype(INT32 if x.dtype.itemsize == 1 else INT64)
    for axis, (old, new) in enumerate(zip(x.shape[1:3], size, strict=True), 1):
        corners = call.options.get("align_corners", False) and new > 1
        stride = (_CELL * (old - corners) + (new - corners) // 2) // (new - corners)
        cells = np.arange(new) * stride + (stride // 2 - _CELL // 2) * call.options.get("half_pixel_centers", False)
        before, after = (
            ops.take(y, ops.constant((each // _CELL).clip(0, old - 1)), axis) for each in (cells, cells + _CELL - 1)
        )
        share = (cells % _CELL).reshape(-1, *[1] * (3 - axis))
        y = before * (_CELL - share) + after * share
    return [divide_rounding(y, _CELL * _CELL).astype(x.dtype)]


@kernel("SOFTMAX")
def softmax(call: Call) -> Sequence[Value] | None:
    """The 16-bit kernel takes the exponential and the reciprocal from tables, whose errors span many steps."""
    if call.operand(0)[0].dtype != np.int16:
        return None
    x = call.steps(0)
    factor = np.float64(call.scale(0) * np.float32(call.options["beta"])) / (10 / 65535)
    weights = interpolated(np.exp, -10, 0, saturated(scaled(x - ops.max(x, -1, keepdims=True), factor) + ONE))
    total = ops.sum(weights, -1, keepdims=True)
    bits = ops.sum((total >= 1 << np.arange(31)).astype(INT32), -1, keepdims=True)
    mantissa = ops.shift_right(ops.shift_left(total.astype(INT64), 31 - bits.astype(INT64)) + (1 << 13), 14)
    inverse = interpolated(lambda t: 1 / (1 + t), 0, 1, saturated(mantissa.astype(INT32) - (3 << 15)))
    return [ops.clip(Requantize(twice=False)(weights, inverse, bits - 1), 0, ONE).astype(call.out.dtype)]
