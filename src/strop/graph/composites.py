"""Operations that keep their names but are defined by simpler ones.

The decomposition gives a composite its shape rule, its meaning and, unless it has a better one, its gradient.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np

from strop.graph import reduction
from strop.graph.batching import vectorize
from strop.graph.core import Gradients, Graph, Primitive, Pullback, Value, Values, origin, trace
from strop.graph.elementwise import Pointwise, equal, erf, exp, log1p, maximum, minimum, sigmoid, sqrt, tanh, where
from strop.graph.gradient import linearize
from strop.graph.movement import Reshape, broadcast_to, reshape
from strop.graph.reduction import Axes, mean, resolve_axes
from strop.graph.types import Array, TensorType, type_of


class Composite(Primitive):
    def decompose(self, *inputs: Any, **_: Any) -> Value:
        raise NotImplementedError

    def infer(self, *types: TensorType) -> TensorType:
        return _definition(self, types).outputs[0].type

    def evaluate(self, *arrays: Array) -> Array:
        return _definition(self, tuple(map(type_of, arrays))).evaluate(*arrays)[0]

    def linearize(self, wanted: Sequence[bool], *inputs: Value) -> tuple[Values, Pullback]:
        if type(self).gradient is not Primitive.gradient:
            return super().linearize(wanted, *inputs)
        return linearize(_definition(self, tuple(each.type for each in inputs)), inputs, wanted)

    def batch(self, size: int, batched: Sequence[bool], *inputs: Value) -> Value:
        types = [x.type.with_shape(x.shape[has:]) for x, has in zip(inputs, batched, strict=True)]
        return vectorize(_definition(self, tuple(types)), size, batched, inputs)[0]


@lru_cache(maxsize=1024)
def _definition(composite: Composite, types: tuple[TensorType, ...]) -> Graph:
    with origin(""):  # every use shares this graph, so it must not keep the name of the first
        return trace(composite.decompose, types)


class Activation(Pointwise, Composite):
    """A composite on each element alone."""


@dataclass(frozen=True)
class Clip(Activation):
    """ReLU is this too. The gradient looks only at the result, so the operand need not be kept."""

    low: float
    high: float

    def decompose(self, x: Value) -> Value:
        x = maximum(x, self.low) if self.low > -math.inf else x
        return minimum(x, self.high) if self.high < math.inf else x

    def gradient(self, upstream: Value, result: Value, x: Value) -> Gradients:
        inside = result > self.low
        return (where(inside & (result < self.high) if self.high < math.inf else inside, upstream, 0),)


@dataclass(frozen=True)
class Silu(Activation):
    def decompose(self, x: Value) -> Value:
        return x * sigmoid(x)

    def gradient(self, upstream: Value, result: Value, x: Value) -> Gradients:
        return (upstream * SiluSlope()(x),)


@dataclass(frozen=True)
class SiluSlope(Activation):
    """Slopes have names so that they are recomputed from x, instead of sharing stored terms with the forward pass."""

    def decompose(self, x: Value) -> Value:
        gate = sigmoid(x)
        return gate * (1 + x * (1 - gate))


def _normal_cdf(x: Value) -> Value:
    return 0.5 + 0.5 * erf(x * math.sqrt(0.5))


@dataclass(frozen=True)
class Gelu(Activation):
    def decompose(self, x: Value) -> Value:
        return x * _normal_cdf(x)

    def gradient(self, upstream: Value, result: Value, x: Value) -> Gradients:
        return (upstream * GeluSlope()(x),)


@dataclass(frozen=True)
class GeluSlope(Activation):
    def decompose(self, x: Value) -> Value:
        return _normal_cdf(x) + x * exp(-0.5 * x * x) * (1 / math.sqrt(2 * math.pi))


@dataclass(frozen=True)
class AlongAxes(Composite):
    """A composite that keeps its operand's shape and mixes elements only along `axes`."""

    axes: tuple[int, ...]

    def batch(self, size: int, batched: Sequence[bool], x: Value) -> Value:  # type: ignore[override]
        return dataclasses.replace(self, axes=tuple(axis + 1 for axis in self.axes))(x)

    def carry_axis(self, operand: int, axis: int, types: Sequence[TensorType]) -> int | None:
        return None if axis in self.axes else axis

    def total(self, x: Value) -> Value:
        return reduction.sum(x, self.axes, keepdims=True)

    def average(self, x: Value) -> Value:
        return mean(x, self.axes, keepdims=True)


@dataclass(frozen=True)
class Softmax(AlongAxes):
    def decompose(self, x: Value) -> Value:
        weights = exp(x - reduction.max(x, self.axes, keepdims=True))
        return weights * (1 / self.total(weights))

    def gradient(self, upstream: Value, result: Value, x: Value) -> Gradients:
        return (result * (upstream - self.total(upstream * result)),)


@dataclass(frozen=True)
class LogSoftmax(AlongAxes):
    def decompose(self, x: Value) -> Value:
        shifted = x - reduction.max(x, self.axes, keepdims=True)
        # The peak's own 1 stays out of the sum, or a probability near 1 would get a logarithm of exactly 0.
        peak = equal(shifted, 0)
        others = self.total(where(peak, 0, exp(shifted))) + (self.total(peak.astype(x.dtype)) - 1)
        return shifted - log1p(others)

    def gradient(self, upstream: Value, result: Value, x: Value) -> Gradients:
        return (upstream - exp(result) * self.total(upstream),)


@dataclass(frozen=True)
class Normalize(AlongAxes):
    """Zero mean and unit variance: the core of layer, group and instance normalisation."""

    epsilon: float

    def decompose(self, x: Value) -> Value:
        return self.linearize([False], x)[0][0]

    def linearize(self, wanted: Sequence[bool], x: Value) -> tuple[Values, Pullback]:  # type: ignore[override]
        # The gradient needs the scale, which is not a result, so the two are built together.
        channels = _grouped_channels(x) if self.axes == (x.ndim - 1,) else None
        shape = (*x.shape[:-1], channels, x.shape[-1] // channels) if channels else x.shape
        average = _group_average if channels else self.average
        centred = reshape(x, shape) - average(reshape(x, shape))
        scale = 1 / sqrt(average(centred * centred) + self.epsilon)
        y = centred * scale

        def pullback(upstream: Gradients) -> Gradients:
            assert upstream[0] is not None
            g = reshape(upstream[0], shape)
            return (reshape((g - average(g) - y * average(g * y)) * scale, x.shape),)

        return (reshape(y, x.shape),), pullback


def _grouped_channels(x: Value) -> int | None:
    """If `x` is a picture reshaped into groups of channels, as for group normalisation: how many are in a group."""
    if not isinstance(x.node.primitive, Reshape) or not x.size:
        return None
    source = x.node.inputs[0].shape
    cuts = [math.prod(source[at:]) for at in range(len(source) + 1)]
    space = max(cut for cut in cuts if cut <= x.shape[-1])
    return x.shape[-1] // space if 1 < space < x.shape[-1] and x.shape[-1] % space == 0 else None


def _group_average(x: Value) -> Value:
    """The mean over the last two axes, repeated for each channel. Sums by channel fill vectors; a group may not."""
    sums = reduction.sum(x, -1, keepdims=True)
    return broadcast_to(reduction.sum(sums, -2, keepdims=True), sums.shape) / math.prod(x.shape[-2:])


def clip(x: Value, low: float = -math.inf, high: float = math.inf) -> Value:
    return Clip(float(low), float(high))(x) if x.dtype.kind == "f" else _clip_integers(x, low, high)


def _clip_integers(x: Value, low: float, high: float) -> Value:
    limits = np.iinfo(x.dtype)
    return minimum(maximum(x, max(low, limits.min)), min(high, limits.max))


def relu(x: Value) -> Value:
    return clip(x, 0)


def silu(x: Value) -> Value:
    return Silu()(x)


def gelu(x: Value, approximate: bool = False) -> Value:
    if approximate:
        return 0.5 * x * (1 + tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x)))
    return Gelu()(x)


def softmax(x: Value, axes: Axes = -1) -> Value:
    return Softmax(resolve_axes(axes, x.ndim))(x)


def log_softmax(x: Value, axes: Axes = -1) -> Value:
    return LogSoftmax(resolve_axes(axes, x.ndim))(x)


def normalize(x: Value, axes: Axes = -1, epsilon: float = 1e-5) -> Value:
    return Normalize(resolve_axes(axes, x.ndim), float(epsilon))(x)
