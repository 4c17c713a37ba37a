"""Inputs, and the layers that change them at random in training."""

import math
from typing import Literal

from strop.graph import ops
from strop.graph.core import Value
from strop.graph.types import INT32
from strop.layers.context import Layer
from strop.layers.properties import Amount, Fraction
from strop.layers.registry import register_layer

SAMPLE = (1, 2, 3)


def _norm(x: Value) -> Value:
    """Of each sample. The slope at zero is zero, where a plain root would give NaN."""
    squares = ops.sum(x * x, SAMPLE, keepdims=True)
    return ops.where(squares > 0, ops.sqrt(ops.where(squares > 0, squares, 1)), 0)


def _over(x: Value, divisor: Value) -> Value:
    """Where the divisor is zero, so is `x`."""
    return x / ops.where(divisor > 0, divisor, 1)


@register_layer("input", keys=())
def model_input(layer: Layer, x: Value, *, normalization: bool = False, standardization: bool = False) -> Value:
    if normalization:  # over the whole batch
        least = ops.min(x, keepdims=True)
        x = _over(x - least, ops.max(x, keepdims=True) - least)
    if standardization:  # NNTrainer divides the norm by the count, not by its root
        centred = x - ops.mean(x, SAMPLE, keepdims=True)
        x = _over(centred, _norm(centred) / math.prod(x.shape[1:]))
    return x


@register_layer("preprocess_l2norm", keys=())
def preprocess_l2norm(layer: Layer, x: Value, *, epsilon: Amount = 0.001) -> Value:
    return _over(x, _norm(x) + epsilon)


@register_layer("dropout", keys=())
def dropout(layer: Layer, x: Value, *, dropout_rate: Fraction = 0) -> Value:
    return x * layer.dropout_mask(x.shape, dropout_rate)


@register_layer("preprocess_flip", keys=())
def preprocess_flip(
    layer: Layer,
    x: Value,
    *,
    flip_direction: Literal["horizontal", "vertical", "horizontal_and_vertical"] = "horizontal_and_vertical",
) -> Value:
    if layer.training and "horizontal" in flip_direction:
        x = ops.where(layer.uniform((x.shape[0], 1, 1, 1)) < 0.5, x[..., ::-1], x)
    if layer.training and "vertical" in flip_direction:
        x = ops.where(layer.uniform((x.shape[0], 1, 1, 1)) < 0.5, x[:, :, ::-1], x)
    return x


@register_layer("preprocess_translate", keys=())
def preprocess_translate(layer: Layer, x: Value, *, random_translate: Fraction = 0) -> Value:
    """Shifts each sample by whole cells, up to this share of its height and width. Zeros come in."""
    for axis in (2, 3) if random_translate and layer.training else ():
        length = x.shape[axis]
        shift = ops.round((2 * layer.uniform((x.shape[0], 1, 1, 1)) - 1) * (random_translate * length))
        sources = ops.broadcast_to(ops.positions(x, axis, INT32) - shift.astype(INT32), x.shape)
        moved = ops.take_along_axis(x, ops.clip(sources, 0, length - 1), axis)
        x = ops.where((sources >= 0) & (sources < length), moved, 0)
    return x
