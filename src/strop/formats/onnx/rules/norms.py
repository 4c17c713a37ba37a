"""Normalisation layers."""

from typing import Literal

from strop.errors import ShapeError
from strop.formats import limits
from strop.formats.onnx.registry import Ints, onnx_rule
from strop.formats.onnx.rules.reductions import euclidean_norm
from strop.formats.onnx.rules.windows import channels_first, channels_last
from strop.formats.onnx.tensors import dtype_of
from strop.graph import ops
from strop.graph.core import Value, Values
from strop.graph.types import resolve_axis


def stashed(x: Value, stash_type: int = 1) -> Value:
    """`x` in the type in which statistics are taken, unless its own is wider."""
    return x.astype(max(x.dtype, dtype_of(stash_type), key=lambda dtype: dtype.itemsize))


def _axes_from(axis: int, x: Value) -> range:
    return range(resolve_axis(axis, x.ndim), x.ndim)


@onnx_rule("BatchNormalization", since=7)
def batch_norm(
    x: Value,
    scale: Value,
    bias: Value,
    mean: Value,
    variance: Value,
    *,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    spatial: int = 1,
    training_mode: int = 0,
) -> Values:
    """The statistics are frozen, so the layer is one multiply and one add. Without `spatial`, each cell has its own."""
    shape = x.shape[1:2] if spatial else x.shape[1:]
    if any(each.shape != shape for each in (scale, bias, mean, variance)):
        raise ShapeError(f"The weights and statistics for {x.type} must all have the shape {list(shape)}.")
    mean, variance = ops.stop_gradient(mean), ops.stop_gradient(variance)
    running: Values = ()
    if training_mode:  # this stays on only where the model reads the new statistics
        cells = channels_last(x).reshape(-1, x.shape[1]).astype(mean.dtype)
        centre = ops.mean(cells, 0)
        spread = ops.mean((cells - centre) ** 2, 0)
        running = mean * momentum + centre * (1 - momentum), variance * momentum + spread * (1 - momentum)
        mean, variance = centre, spread
    gain = scale / ops.sqrt(variance.astype(scale.dtype) + epsilon)
    shift = bias - mean.astype(scale.dtype) * gain
    gain, shift = gain.astype(x.dtype), shift.astype(x.dtype)
    return channels_first(channels_last(x) * gain + shift) if spatial else x * gain + shift, *running


@onnx_rule("InstanceNormalization")
def instance_norm(x: Value, scale: Value, bias: Value, *, epsilon: float = 1e-5) -> Value:
    per_channel = (x.shape[1], *[1] * (x.ndim - 2))
    y = ops.normalize(stashed(x), range(2, x.ndim), epsilon).astype(x.dtype)
    return y * scale.reshape(*per_channel) + bias.reshape(*per_channel)


@onnx_rule("GroupNormalization", since=21)
def group_norm(
    x: Value, scale: Value, bias: Value, *, num_groups: int, epsilon: float = 1e-5, stash_type: int = 1
) -> Value:
    cells = channels_last(x)
    groups = cells.reshape(x.shape[0], -1, num_groups, x.shape[1] // num_groups)
    y = ops.normalize(stashed(groups, stash_type), (1, 3), epsilon).astype(x.dtype)
    return channels_first(y.reshape(*cells.shape) * scale + bias)


@onnx_rule("GroupNormalization", since=18)
def group_norm_with_shared_weights(
    x: Value, scale: Value, bias: Value, *, num_groups: int, epsilon: float = 1e-5
) -> Value:
    """Before opset 21, there is one scale and one bias for each group."""
    return instance_norm(x.reshape(x.shape[0], num_groups, -1), scale, bias, epsilon=epsilon).reshape(*x.shape)


@onnx_rule("LayerNormalization", since=17)
def layer_norm(
    x: Value, scale: Value, bias: Value | None = None, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> Values:
    axes, wide, stash = _axes_from(axis, x), stashed(x, stash_type), dtype_of(stash_type)
    y = ops.normalize(wide, axes, epsilon).astype(x.dtype) * scale
    mean = ops.mean(wide, axes, keepdims=True)
    inverse_deviation = 1 / ops.sqrt(ops.mean((wide - mean) ** 2, axes, keepdims=True) + epsilon)
    return y if bias is None else y + bias, mean.astype(stash), inverse_deviation.astype(stash)


@onnx_rule("RMSNormalization", since=23)
def rms_norm(x: Value, scale: Value, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1) -> Value:
    wide = stashed(x, stash_type)
    gain = 1 / ops.sqrt(ops.mean(wide * wide, _axes_from(axis, x), keepdims=True) + epsilon)
    return (wide * gain).astype(scale.dtype) * scale


@onnx_rule("MeanVarianceNormalization", since=9)
def standardize(x: Value, *, axes: Ints = (0, 2, 3), epsilon: float = 1e-9) -> Value:
    centred = x - ops.mean(x, axes, keepdims=True)
    return centred / (ops.sqrt(ops.mean(centred * centred, axes, keepdims=True)) + epsilon)


@onnx_rule("LpNormalization")
def unit_norm(x: Value, *, axis: int = -1, p: Literal[1, 2] = 2) -> Value:
    norm = ops.sum(abs(x), axis, keepdims=True) if p == 1 else euclidean_norm(x, axis, keepdims=True)
    return x / ops.where(ops.equal(norm, 0), 1, norm)


@onnx_rule("LRN")
def local_response_norm(x: Value, *, size: int, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1.0) -> Value:
    limits.require_table_size(size)
    across_channels = ops.sliding_window([size], padding=[((size - 1) // 2, size // 2)])
    wide = stashed(x)
    energy = ops.sum_pool((wide * wide).reshape(*x.shape[:2], -1), across_channels).reshape(*x.shape)
    return (wide * (bias + alpha / size * energy) ** -beta).astype(x.dtype)
