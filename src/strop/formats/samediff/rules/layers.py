"""Dense layers, convolution, pooling and normalisation."""

import functools
from collections.abc import Sequence

from strop.errors import UnsupportedError
from strop.formats.limits import require_tensor_size
from strop.formats.samediff.rules.table import AFTER_FIRST, Call, numbers, rule
from strop.formats.tflite.rules import products, reductions, windows
from strop.graph import ops
from strop.graph.core import Value, Values
from strop.graph.reduction import resolve_axes
from strop.graph.window import Window

_VALID, _SAME, _CAUSAL = 0, 1, 2
# libnd4j divides by the bare deviation and turns the NaN of a constant row into 0. So does this, with no branch.
_TINY = 1e-30


@rule("matmul mmul")
def matmul(call: Call, a: Value, b: Value) -> Value:
    flip_a, flip_b, flip_result = (bool(call.integer(at)) for at in range(3))
    y = products.batch_matmul(a, b, adjoint_lhs=flip_a and a.ndim > 1, adjoint_rhs=flip_b and b.ndim > 1)
    y = ops.moveaxis(y, -1, -2) if flip_result and y.ndim > 1 else y
    return y if call.real(0, 1) == 1 else y * call.floats[0]


@rule("xw_plus_b")
def dense(call: Call, x: Value, weights: Value, bias: Value) -> Value:
    if any(call.ints):  # the first transposes the weights in some versions of libnd4j, and the input in others
        raise UnsupportedError("Its transposed forms are not supported.", remedy="Use mmul and add.")
    return x @ weights + bias.reshape(-1)


@rule("relu_layer")
def dense_relu(call: Call, x: Value, weights: Value, bias: Value) -> Value:
    y, cutoff = dense(call._replace(ints=[]), x, weights, bias), call.real(0, 0)
    return ops.relu(y) if cutoff == 0 else ops.maximum(y, cutoff)


def _along(axes: Sequence[int], x: Value, numbers: Value) -> Value:
    """`numbers`, shaped to broadcast along these axes of `x`."""
    chosen = resolve_axes(axes, x.ndim)
    return numbers.reshape(*(n if axis in chosen else 1 for axis, n in enumerate(x.shape)))


@rule("biasadd bias_add")
def bias_add(call: Call, x: Value, bias: Value) -> Value:
    return x + _along([1 if call.flag(0) else -1], x, bias)


def _window(call: Call, x: Value, rank: int, size: Sequence[int] = ()) -> Window:
    """The integers are the size, stride, padding and dilation of each axis, and then the padding mode."""
    declared, strides, pads, dilations = (call.ints[at * rank : (at + 1) * rank] for at in range(4))
    size, mode = size or declared, call.ints[4 * rank]
    if mode == _SAME:
        return windows.window_over(x.shape[1:-1], size, windows.SAME, strides, dilations)
    if mode not in (_VALID, _CAUSAL):
        raise UnsupportedError(f"There is no padding mode {mode}.")
    causal = [((k - 1) * dilation, 0) for k, dilation in zip(size, dilations, strict=True)]
    padding = causal if mode == _CAUSAL else [(n, n) for n in pads]
    require_tensor_size([n + sum(pair) for n, pair in zip(x.shape[1:-1], padding, strict=True)], 4)
    return ops.sliding_window(size, strides, dilations, padding)


def _filters(weights: Value, layout: int) -> Value:
    """As [*taps, inputs, outputs], from that (0), [outputs, inputs, *taps] (1) or [outputs, *taps, inputs] (2)."""
    return [weights, weights.transpose(*range(2, weights.ndim), 1, 0), ops.moveaxis(weights, 0, -1)][layout]


def _convolution(rank: int, depthwise: bool, call: Call, x: Value, weights: Value, bias: Value | None = None) -> Value:
    channels_last, filters = call.integer(4 * rank + 1), _filters(weights, call.integer(4 * rank + 2))
    x = x if channels_last else ops.moveaxis(x, 1, -1)
    if depthwise:
        filters = filters.reshape(*filters.shape[:rank], 1, -1)
    y = ops.conv(x, filters, _window(call, x, rank, filters.shape[:rank]), groups=x.shape[-1] if depthwise else 1)
    y = y if bias is None else y + bias.reshape(-1)
    return y if channels_last else ops.moveaxis(y, -1, 1)


rule("conv1d")(functools.partial(_convolution, 1, False))
rule("conv2d")(functools.partial(_convolution, 2, False))
rule("conv3dnew")(functools.partial(_convolution, 3, False))
rule("depthwise_conv2d")(functools.partial(_convolution, 2, True))


@rule("sconv2d")
def separable_convolution(call: Call, x: Value, depthwise: Value, *others: Value) -> Value:
    if not others or others[0].ndim != 4:
        return _convolution(2, True, call, x, depthwise, *others)
    pointwise = call._replace(ints=[1, 1, 1, 1, 0, 0, 1, 1, _VALID, *call.ints[9:]])
    return _convolution(2, False, pointwise, _convolution(2, True, call, x, depthwise), *others)


def _pool(rank: int, average: bool, call: Call, x: Value) -> Value:
    counts_padding, channels_last = call.integer(4 * rank + 1), call.integer(4 * rank + 2)
    x = x if channels_last else ops.moveaxis(x, 1, -1)
    window = _window(call, x, rank)
    if not average:
        y = ops.max_pool(x, window)
    elif counts_padding:
        y = ops.average_pool(ops.pad(x, [(0, 0), *window.padding, (0, 0)]), _unpadded(window))
    else:
        y = ops.average_pool(x, window)
    return y if channels_last else ops.moveaxis(y, -1, 1)


def _unpadded(window: Window) -> Window:
    return ops.sliding_window(window.size, window.strides, window.dilations)


rule("maxpool2d")(functools.partial(_pool, 2, False))
rule("avgpool2d")(functools.partial(_pool, 2, True))
rule("maxpool3dnew")(functools.partial(_pool, 3, False))
rule("avgpool3dnew")(functools.partial(_pool, 3, True))


def _centred(axes: Sequence[int], x: Value, mean: Value, variance: Value, epsilon: float) -> Value:
    mean, variance = (_along(axes, x, ops.stop_gradient(each)) for each in (mean, variance))
    return (x - mean) * (1 / ops.sqrt(variance + epsilon))


@rule("batchnorm")
def batch_norm(call: Call, x: Value, mean: Value, variance: Value, *others: Value) -> Value:
    scales, shifts, axes = call.ints[0], call.ints[1], call.ints[2:] or [-1]
    y = _centred(axes, x, mean, variance, call.floats[0])
    y = y * _along(axes, x, others[0]) if scales else y
    return y + _along(axes, x, others[bool(scales)]) if shifts else y


@rule("fused_batch_norm")
def fused_batch_norm(call: Call, x: Value, scale: Value, offset: Value, *statistics: Value) -> Values:
    """The second and third results are a training batch's statistics, and zero otherwise."""
    if call.ints[1]:
        raise UnsupportedError("It is in training mode.", remedy="Freeze the graph for inference.")
    axes, (mean, variance) = [1 if call.ints[0] else -1], statistics
    y = _centred(axes, x, mean, variance, max(call.real(0, 1e-3), 1.001e-5))
    return y * _along(axes, x, scale) + _along(axes, x, offset), ops.zeros_like(scale), ops.zeros_like(scale)


@rule("standardize", AFTER_FIRST)
def standardize(call: Call, x: Value, axes: Value | None = None) -> Value:
    return ops.normalize(x, numbers(axes, call.ints), _TINY)


@rule("layer_norm")
def layer_norm(call: Call, x: Value, gain: Value, bias: Value | None = None) -> Value:
    channels = [1 if call.flag(0, True) else -1]
    y = standardize(call, x) * _along(channels, x, gain)
    return y if bias is None else y + _along(channels, x, bias)


@rule("lrn")
def local_response_normalization(call: Call, x: Value) -> Value:
    bias, alpha, beta = call.floats[:3]
    return reductions.local_response_normalization(x, radius=call.ints[0], bias=bias, alpha=alpha, beta=beta)
