"""Batch and layer normalisation."""

from dataclasses import dataclass

from strop.graph import ops
from strop.graph.composites import Composite
from strop.graph.core import Gradients, Value
from strop.layers.context import Layer
from strop.layers.initializers import Initializer
from strop.layers.properties import Amount, Axes, Axis, Fraction
from strop.layers.registry import DecayKeys, register_layer


@dataclass(frozen=True)
class BatchNormalize(Composite):
    """(x - mean) * scale * gamma + beta along the last axis, where `mean` and `scale` are the statistics of `x`.

    The gradient of `x` includes the way through its statistics. It reads no large tensor but `x` and the upstream one.
    """

    def decompose(self, x: Value, mean: Value, scale: Value, gamma: Value, beta: Value) -> Value:
        return (x - mean) * (scale * gamma) + beta

    def gradient(
        self, upstream: Value, result: Value, x: Value, mean: Value, scale: Value, gamma: Value, beta: Value
    ) -> Gradients:
        axes, share = range(x.ndim - 1), x.shape[-1] / x.size
        # Spelt unlike the forward pass's difference, so that it is worked out again instead of being kept.
        shortfall = mean - x
        of_beta, of_gamma = ops.sum(upstream, axes), -ops.sum(upstream * shortfall, axes) * scale
        of_x = (upstream - of_beta * share + shortfall * (of_gamma * scale * share)) * (scale * gamma)
        return of_x, None, None, of_gamma, of_beta


@register_layer("batch_normalization", keys=[DecayKeys])
def batch_normalization(
    layer: Layer,
    x: Value,
    *,
    epsilon: Amount = 0.001,
    momentum: Fraction = 0.99,
    axis: Axis | None = None,
    moving_mean_initializer: Initializer = "zeros",
    moving_variance_initializer: Initializer = "ones",
    gamma_initializer: Initializer = "ones",
    beta_initializer: Initializer = "zeros",
) -> Value:
    """Training uses the batch's statistics and moves the stored ones, even where the layer is not trainable."""
    axis = axis or (1 if x.shape[1] > 1 else 3)
    shape = [n if at == axis else 1 for at, n in enumerate(x.shape)]
    moving_mean = layer.state("moving_mean", shape, moving_mean_initializer).reshape(-1)
    moving_variance = layer.state("moving_variance", shape, moving_variance_initializer).reshape(-1)
    gamma = layer.weight("gamma", shape, gamma_initializer).reshape(-1)
    beta = layer.parameter("beta", shape, beta_initializer, "bias").reshape(-1)
    x = ops.moveaxis(x, axis, 3)
    if not layer.training:
        gain = gamma / ops.sqrt(moving_variance + epsilon)
        return ops.moveaxis(x * gain + (beta - moving_mean * gain), 3, axis)
    mean = ops.stop_gradient(ops.mean(x, (0, 1, 2)))
    offsets = x + -mean
    variance = ops.stop_gradient(ops.mean(offsets * offsets, (0, 1, 2)))
    layer.update("moving_mean", momentum * moving_mean + (1 - momentum) * mean)
    layer.update("moving_variance", momentum * moving_variance + (1 - momentum) * variance)
    return ops.moveaxis(BatchNormalize()(x, mean, 1 / ops.sqrt(variance + epsilon), gamma, beta), 3, axis)


@register_layer("layer_normalization", keys=[DecayKeys])
def layer_normalization(
    layer: Layer,
    x: Value,
    *,
    axis: Axes,
    epsilon: Amount = 0.001,
    gamma_initializer: Initializer = "ones",
    beta_initializer: Initializer = "zeros",
) -> Value:
    shape = [n if at in axis else 1 for at, n in enumerate(x.shape)]
    gamma = layer.weight("gamma", shape, gamma_initializer)
    return ops.normalize(x, sorted({*axis}), epsilon) * gamma + layer.parameter("beta", shape, beta_initializer, "bias")
