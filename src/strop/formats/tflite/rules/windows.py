"""Convolution and pooling. Data is channels-last already; only filters need their axes moved."""

from collections.abc import Callable, Sequence

from strop.errors import ShapeError, StropError
from strop.formats.limits import require_tensor_size
from strop.formats.tflite.registry import Static, tflite_rule
from strop.formats.tflite.rules.activations import fused
from strop.graph import ops
from strop.graph.core import Value
from strop.graph.window import Window

SAME, VALID = 0, 1


def window_over(
    space: Sequence[int], size: Sequence[int], padding: int, strides: Sequence[int], dilations: Sequence[int] = (1, 1)
) -> Window:
    """With SAME padding the result has ceil(length / stride) cells, and an odd cell of padding goes at the end."""
    if padding not in (SAME, VALID):
        raise StropError(f"There is no padding mode {padding}.")
    totals = [
        max(0, (-(-n // stride) - 1) * stride + (k - 1) * dilation + 1 - n) if padding == SAME else 0
        for n, k, stride, dilation in zip(space, size, strides, dilations, strict=True)
    ]
    # A window pads its data, so an absurd one would make an absurd copy.
    require_tensor_size([n + total for n, total in zip(space, totals, strict=True)], 4)
    return ops.sliding_window(size, strides, dilations, [(total // 2, total - total // 2) for total in totals])


def _finish(y: Value, bias: Value | None, activation: int) -> Value:
    return fused(y if bias is None else y + bias, activation)


@tflite_rule("CONV_2D")
def conv_2d(
    x: Value,
    filters: Value,
    bias: Value | None,
    *,
    padding: int,
    stride_h: int,
    stride_w: int,
    dilation_h_factor: int,
    dilation_w_factor: int,
    fused_activation_function: int,
) -> Value:
    """Filters are [outputs, height, width, inputs of one group]."""
    strides, dilations = (stride_h, stride_w), (dilation_h_factor, dilation_w_factor)
    window = window_over(x.shape[1:-1], filters.shape[1:3], padding, strides, dilations)
    y = ops.conv(x, filters.transpose(1, 2, 3, 0), window, groups=max(1, x.shape[-1] // filters.shape[-1]))
    return _finish(y, bias, fused_activation_function)


@tflite_rule("DEPTHWISE_CONV_2D")
def depthwise_conv_2d(
    x: Value,
    filters: Value,
    bias: Value | None,
    *,
    padding: int,
    stride_h: int,
    stride_w: int,
    dilation_h_factor: int,
    dilation_w_factor: int,
    fused_activation_function: int,
    depth_multiplier: int,
) -> Value:
    """Filters are [1, height, width, outputs]. They decide the multiplier, as in LiteRT: the option is often wrong."""
    strides, dilations = (stride_h, stride_w), (dilation_h_factor, dilation_w_factor)
    window = window_over(x.shape[1:-1], filters.shape[1:3], padding, strides, dilations)
    y = ops.conv(x, filters.transpose(1, 2, 0, 3), window, groups=x.shape[-1])
    return _finish(y, bias, fused_activation_function)


@tflite_rule("CONV_3D")
def conv_3d(
    x: Value,
    filters: Value,
    bias: Value | None,
    *,
    padding: int,
    stride_d: int,
    stride_h: int,
    stride_w: int,
    dilation_d_factor: int,
    dilation_h_factor: int,
    dilation_w_factor: int,
    fused_activation_function: int,
) -> Value:
    """Filters are [depth, height, width, inputs, outputs]."""
    strides, dilations = (stride_d, stride_h, stride_w), (dilation_d_factor, dilation_h_factor, dilation_w_factor)
    window = window_over(x.shape[1:-1], filters.shape[:3], padding, strides, dilations)
    return _finish(ops.conv(x, filters, window), bias, fused_activation_function)


@tflite_rule("TRANSPOSE_CONV")
def transpose_conv(
    shape: Static,
    filters: Value,
    x: Value,
    bias: Value | None,
    *,
    padding: int,
    stride_h: int,
    stride_w: int,
    fused_activation_function: int,
) -> Value:
    """Filters are [outputs, height, width, inputs]."""
    space = shape[1:3].tolist()
    window = window_over(space, filters.shape[1:3], padding, (stride_h, stride_w))
    return _finish(ops.conv_transpose(x, filters.transpose(1, 2, 0, 3), window, space), bias, fused_activation_function)


@tflite_rule("custom:Convolution2DTransposeBias")
def transpose_conv_bias(x: Value, filters: Value, bias: Value, *, padding: int, stride_h: int, stride_w: int) -> Value:
    """MediaPipe's form works the size of the result out for itself."""
    size, strides = filters.shape[1:3], (stride_h, stride_w)
    axes = zip(x.shape[1:3], size, strides, strict=True)
    space = [n * s if padding == SAME else (n - 1) * s + k for n, k, s in axes]
    window = window_over(space, size, padding, strides)
    return ops.conv_transpose(x, filters.transpose(1, 2, 0, 3), window, space) + bias


@tflite_rule("CONV_3D_TRANSPOSE")
def conv_3d_transpose(
    shape: Static,
    filters: Value,
    x: Value,
    bias: Value | None,
    *,
    padding: int,
    stride_d: int,
    stride_h: int,
    stride_w: int,
    dilation_d_factor: int,
    dilation_h_factor: int,
    dilation_w_factor: int,
    fused_activation_function: int,
) -> Value:
    """Filters are [depth, height, width, outputs, inputs]."""
    strides, dilations = (stride_d, stride_h, stride_w), (dilation_d_factor, dilation_h_factor, dilation_w_factor)
    space = shape[1:4].tolist()
    window = window_over(space, filters.shape[:3], padding, strides, dilations)
    return _finish(ops.conv_transpose(x, filters, window, space), bias, fused_activation_function)


def _pool_rule(pool: Callable[[Value, Window], Value]) -> Callable[..., Value]:
    def rule(
        x: Value,
        *,
        padding: int,
        stride_h: int,
        stride_w: int,
        filter_height: int,
        filter_width: int,
        fused_activation_function: int,
    ) -> Value:
        if x.ndim != 4:
            raise ShapeError(f"Cannot pool {x.type}, which is not a batch of images.")
        window = window_over(x.shape[1:3], (filter_height, filter_width), padding, (stride_h, stride_w))
        return fused(pool(x, window), fused_activation_function)

    return rule


tflite_rule("MAX_POOL_2D")(_pool_rule(ops.max_pool))
tflite_rule("AVERAGE_POOL_2D")(_pool_rule(ops.average_pool))
tflite_rule("L2_POOL_2D")(_pool_rule(lambda x, window: ops.sqrt(ops.average_pool(x * x, window))))
