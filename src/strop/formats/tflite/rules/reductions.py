"""Reductions, and the normalisations that are built on them."""

from collections.abc import Callable, Sequence

from strop.formats.tflite.registry import Static, tflite_rule
from strop.formats.tflite.rules.activations import fused
from strop.formats.tflite.tensors import Tensor
from strop.graph import ops
from strop.graph.core import Value

_REDUCERS: dict[str, Callable[[Value, Sequence[int], bool], Value]] = {
    "MEAN": ops.mean,
    "SUM": ops.sum,
    "REDUCE_PROD": ops.prod,
    "REDUCE_MAX": ops.max,
    "REDUCE_ANY": ops.max,
    "REDUCE_MIN": ops.min,
    "REDUCE_ALL": ops.min,
}


def _reducer_rule(reduce: Callable[[Value, Sequence[int], bool], Value]) -> Callable[..., Value]:
    def rule(x: Value, axes: Static, *, keep_dims: bool = False) -> Value:
        return reduce(x, axes.ravel().tolist() if x.ndim else [], keep_dims)

    return rule


for _name, _reduce in _REDUCERS.items():
    tflite_rule(_name)(_reducer_rule(_reduce))


@tflite_rule("ARG_MAX")
def arg_max(x: Value, axis: Static, *, outputs: Sequence[Tensor], output_type: int = 0) -> Value:
    return ops.argmax(x, axis.item()).astype(outputs[0].dtype)


@tflite_rule("ARG_MIN")
def arg_min(x: Value, axis: Static, *, outputs: Sequence[Tensor], output_type: int = 0) -> Value:
    return ops.argmin(x, axis.item()).astype(outputs[0].dtype)


@tflite_rule("CUMSUM")
def cumsum(x: Value, axis: Static, *, exclusive: bool = False, reverse: bool = False) -> Value:
    return ops.cumsum(x, axis.item(), exclusive, reverse)


@tflite_rule("L2_NORMALIZATION")
def l2_normalization(x: Value) -> Value:
    """The norm is at least 1e-6. Bounding its square keeps the gradient finite at zero."""
    return x / ops.sqrt(ops.maximum(ops.sum(x * x, -1, keepdims=True), 1e-12))


@tflite_rule("LOCAL_RESPONSE_NORMALIZATION")
def local_response_normalization(x: Value, *, radius: int, bias: float, alpha: float, beta: float) -> Value:
    reach = min(radius, x.shape[-1])
    window = ops.sliding_window([2 * reach + 1], padding=[(reach, reach)])
    energy = ops.sum_pool((x * x).reshape(-1, x.shape[-1], 1), window).reshape(*x.shape)
    return x * (bias + alpha * energy) ** -beta


@tflite_rule("INSTANCE_NORM")
def instance_norm(x: Value, gamma: Value, beta: Value, *, epsilon: float, fused_activation_function: int) -> Value:
    """Images are channels-last, but a tensor of three axes is [batch, channels, length]."""
    axes, shape = ((2,), (-1, 1)) if x.ndim == 3 else ((1, 2), (-1,))
    y = ops.normalize(x, axes, epsilon) * gamma.reshape(*shape) + beta.reshape(*shape)
    return fused(y, fused_activation_function)


@tflite_rule("RMS_NORM")
def rms_norm(x: Value, gamma: Value, *, epsilon: float) -> Value:
    return x / ops.sqrt(ops.mean(x * x, -1, keepdims=True) + epsilon) * gamma
