"""ONNX's own quantised operators, as what they mean: dequantise, compute, quantise.

`compiler.integers` then moves the products onto integers, for these and for QDQ groups alike.
"""

from typing import Any

import numpy as np

from strop.errors import ShapeError
from strop.formats.onnx.registry import Ints, Setting, onnx_rule
from strop.formats.onnx.rules import windows
from strop.formats.onnx.tensors import dtype_of
from strop.graph import ops
from strop.graph.core import Value, Values
from strop.graph.quantization import Dequantize, Measured, Quantize
from strop.graph.types import FLOAT32, INT32, DType, replace_axis, resolve_axis

MICROSOFT = "com.microsoft"
UINT8 = np.dtype(np.uint8)
# The types of fewer than 8 bits: the type that holds each for arithmetic, and its width.
NARROW = {f"{sign}int{bits}": (np.dtype(f"{sign}int8"), bits) for sign in ("", "u") for bits in (2, 4)}


def integer_type(dtype: DType) -> tuple[DType, int] | None:
    """The NumPy integer type that holds `dtype`, and how many of its bits are used. None for floats."""
    return (dtype, 8 * dtype.itemsize) if dtype.kind in "iu" else NARROW.get(dtype.name)


def along(setting: Value, x: Value, axis: int, block: int = 0) -> Value:
    """A scale or a zero point, shaped to broadcast against `x`."""
    if setting.size == 1:
        return setting.reshape()
    axis = resolve_axis(axis, x.ndim)
    if block:
        if setting.shape != replace_axis(x.shape, axis, -(-x.shape[axis] // block)):
            raise ShapeError(f"{setting.type} is not one number for each {block} along axis {axis} of {x.type}.")
        repeated = ops.broadcast_to(ops.expand_dims(setting, axis + 1), _inserted(setting.shape, axis + 1, block))
        return ops.reshape(repeated, replace_axis(x.shape, axis, -1))[(slice(None),) * axis + (slice(x.shape[axis]),)]
    return setting.reshape(-1, *[1] * (x.ndim - axis - 1)) if setting.ndim == 1 else setting


def _inserted(shape: tuple[int, ...], axis: int, length: int) -> tuple[int, ...]:
    return (*shape[:axis], length, *shape[axis:])


def _settings(x: Value, scale: Value, zero: Value | None, dtype: DType, axis: int, block: int) -> Values:
    zero = ops.constant(0, dtype) if zero is None else zero
    return tuple(along(each.astype(dtype), x, axis, block) for each in (scale, zero))


def real(codes: Value, scale: Value, zero: Value | None, axis: int = 1, block: int = 0) -> Value:
    held = integer_type(codes.dtype)
    return Dequantize()(
        codes.astype(held[0] if held else FLOAT32), *_settings(codes, scale, zero, FLOAT32, axis, block)
    )


def coded(x: Value, scale: Value, zero: Value | None, dtype: DType, axis: int = 1, block: int = 0) -> Value:
    """`dtype` is the type of the result if there is no zero point to take it from."""
    dtype = dtype if zero is None else zero.dtype
    held = integer_type(dtype)
    if held is None:
        raise ShapeError(f"Its result would be {dtype}, where integers are needed.")
    limits = np.iinfo(held[0])
    low, high = (limit >> (limits.bits - held[1]) for limit in (limits.min, limits.max))
    return Quantize(held[0], low, high)(x.astype(FLOAT32), *_settings(x, scale, zero, FLOAT32, axis, block)).astype(
        dtype
    )


def steps(codes: Value, zero: Value | None, axis: int) -> Value:
    """Codes less their zero point, as int32."""
    return Dequantize()(codes, *_settings(codes, ops.constant(1, INT32), zero, INT32, axis, 0))


@onnx_rule("QuantizeLinear", since=10)
@onnx_rule("QuantizeLinear", domain=MICROSOFT)
def quantize_linear(
    x: Value,
    scale: Setting,
    zero: Setting | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
    precision: int = 0,
    saturate: int = 1,
) -> Value:
    dtype = zero.dtype if zero is not None else dtype_of(output_dtype) if output_dtype else UINT8
    if precision and dtype_of(precision) != FLOAT32:  # the division itself rounds to that type
        x = x.astype(dtype_of(precision)) / along(scale, x, axis, block_size).astype(dtype_of(precision))
        scale = ops.constant(1.0)
    if integer_type(dtype):
        return coded(x, scale, zero, dtype, axis, block_size)
    scale, zero = _settings(x, scale, zero, FLOAT32, axis, block_size)
    return narrowed(x.astype(FLOAT32) / scale + zero, dtype, bool(saturate))


def narrowed(x: Value, dtype: DType, saturate: bool) -> Value:
    import ml_dtypes  # onnx brings it, in every version that has these types

    top = float(ml_dtypes.finfo(dtype).max)  # type: ignore[no-untyped-call]
    return (ops.clip(x, -top, top) if saturate else x).astype(dtype)


@onnx_rule("DequantizeLinear", since=10)
@onnx_rule("DequantizeLinear", domain=MICROSOFT)
def dequantize_linear(
    codes: Value,
    scale: Setting,
    zero: Setting | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
) -> Value:
    return real(codes, scale, zero, axis, block_size).astype(dtype_of(output_dtype) if output_dtype else scale.dtype)


@onnx_rule("DynamicQuantizeLinear", since=11)
def dynamic_quantize_linear(x: Value) -> Values:
    least, most = ops.minimum(ops.min(x), 0), ops.maximum(ops.max(x), 0)
    scale = Measured()(ops.where(most > least, (most - least) / 255, 1))
    zero = Measured()(ops.round(ops.clip(-least / scale, 0, 255)))
    return Quantize(UINT8, 0, 255)(x, scale, zero), scale, zero.astype(UINT8)


@onnx_rule("MatMulInteger", since=10)
def matmul_integer(a: Value, b: Value, a_zero: Setting | None = None, b_zero: Setting | None = None) -> Value:
    return steps(a, a_zero, -2) @ steps(b, b_zero, -1)


@onnx_rule("QLinearMatMul", since=10)
def qlinear_matmul(
    a: Value,
    a_scale: Setting,
    a_zero: Setting,
    b: Value,
    b_scale: Setting,
    b_zero: Setting,
    y_scale: Setting,
    y_zero: Setting,
) -> Value:
    return coded(real(a, a_scale, a_zero, -2) @ real(b, b_scale, b_zero, -1), y_scale, y_zero, a.dtype, -2)


@onnx_rule("ConvInteger", since=10)
def conv_integer(
    x: Value,
    w: Value,
    x_zero: Setting | None = None,
    w_zero: Setting | None = None,
    *,
    auto_pad: windows.AutoPad = "NOTSET",
    dilations: Ints = (),
    group: int = 1,
    kernel_shape: Ints = (),
    pads: Ints = (),
    strides: Ints = (),
) -> Value:
    window: dict[str, Any] = {"dilations": dilations, "kernel_shape": kernel_shape, "pads": pads, "strides": strides}
    return windows.conv(steps(x, x_zero, 1), steps(w, w_zero, 0), auto_pad=auto_pad, group=group, **window)


@onnx_rule("QLinearConv", since=10)
@onnx_rule("QLinearConv", domain=MICROSOFT)
def qlinear_conv(
    x: Value,
    x_scale: Setting,
    x_zero: Setting,
    w: Value,
    w_scale: Setting,
    w_zero: Setting,
    y_scale: Setting,
    y_zero: Setting,
    bias: Value | None = None,
    *,
    auto_pad: windows.AutoPad = "NOTSET",
    channels_last: int = 0,
    dilations: Ints = (),
    group: int = 1,
    kernel_shape: Ints = (),
    pads: Ints = (),
    strides: Ints = (),
) -> Value:
    window: dict[str, Any] = {"dilations": dilations, "kernel_shape": kernel_shape, "pads": pads, "strides": strides}
    x = real(windows.channels_first(x) if channels_last else x, x_scale, x_zero)
    bias = None if bias is None else real(bias, x_scale * w_scale, None, 0)
    y = windows.conv(x, real(w, w_scale, w_zero, 0), bias, auto_pad=auto_pad, group=group, **window)
    return coded(windows.channels_last(y) if channels_last else y, y_scale, y_zero, UINT8)
