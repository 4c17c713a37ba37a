"""Activation functions."""

import math
from collections.abc import Callable
from typing import Literal

from strop.formats.onnx.registry import Setting, onnx_rule
from strop.formats.onnx.rules.shapes import flatten
from strop.graph import activations, ops
from strop.graph.core import Value


@onnx_rule("Relu")
def relu(x: Value) -> Value:
    return ops.relu(x)


@onnx_rule("Sigmoid")
def sigmoid(x: Value) -> Value:
    return ops.sigmoid(x)


@onnx_rule("Tanh")
def tanh(x: Value) -> Value:
    return ops.tanh(x)


@onnx_rule("Clip", since=11)
def clip(x: Value, low: Setting | None = None, high: Setting | None = None) -> Value:
    bounds = (-math.inf if low is None else low.scalar, math.inf if high is None else high.scalar)
    if None not in bounds:
        return ops.clip(x, *bounds)
    x = x if low is None else ops.maximum(x, low)
    return x if high is None else ops.minimum(x, high)


@onnx_rule("Clip")
def clip_to_attributes(x: Value, *, min: float = -math.inf, max: float = math.inf) -> Value:
    return ops.clip(x, min, max)


@onnx_rule("LeakyRelu")
def leaky_relu(x: Value, *, alpha: float = 0.01) -> Value:
    return activations.leaky_relu(x, alpha)


@onnx_rule("PRelu", since=7)
def parametric_relu(x: Value, slope: Value) -> Value:
    return ops.where(x > 0, x, x * slope)


@onnx_rule("ThresholdedRelu", since=10)
def thresholded_relu(x: Value, *, alpha: float = 1.0) -> Value:
    return ops.where(x > alpha, x, 0)


@onnx_rule("Elu")
def elu(x: Value, *, alpha: float = 1.0) -> Value:
    return activations.elu(x, alpha)


@onnx_rule("Selu", since=6)
def selu(x: Value, *, alpha: float = activations.SELU_ALPHA, gamma: float = activations.SELU_GAMMA) -> Value:
    return activations.selu(x, alpha, gamma)


@onnx_rule("Celu", since=12)
def celu(x: Value, *, alpha: float = 1.0) -> Value:
    return ops.where(x > 0, x, alpha * (ops.exp(ops.where(x > 0, 0, x) / alpha) - 1))


@onnx_rule("Gelu", since=20)
def gelu(x: Value, *, approximate: Literal["none", "tanh"] = "none") -> Value:
    return ops.gelu(x, approximate == "tanh")


@onnx_rule("Swish", since=24)
def swish(x: Value, *, alpha: float = 1.0) -> Value:
    return ops.silu(x) if alpha == 1 else x * ops.sigmoid(alpha * x)


@onnx_rule("HardSigmoid")
def hard_sigmoid(x: Value, *, alpha: float = 0.2, beta: float = 0.5) -> Value:
    return ops.clip(x * alpha + beta, 0, 1)


@onnx_rule("HardSwish", since=14)
def hard_swish(x: Value) -> Value:
    return x * hard_sigmoid(x, alpha=1 / 6)


@onnx_rule("Softplus")
def softplus(x: Value) -> Value:
    return activations.softplus(x)


@onnx_rule("Softsign")
def softsign(x: Value) -> Value:
    return x / (1 + abs(x))


@onnx_rule("Mish", since=18)
def mish(x: Value) -> Value:
    return activations.mish(x)


@onnx_rule("Shrink", since=9)
def shrink(x: Value, *, bias: float = 0.0, lambd: float = 0.5) -> Value:
    return ops.where(x < -lambd, x + bias, ops.where(x > lambd, x - bias, 0))


def _hardmax(x: Value, axis: int) -> Value:
    return ops.equal(ops.argmax(x, axis, keepdims=True), ops.positions(x, axis)).astype(x.dtype)


def _define_distribution(op_type: str, function: Callable[[Value, int], Value]) -> None:
    @onnx_rule(op_type, since=13)
    def along_axis(x: Value, *, axis: int = -1) -> Value:
        return function(x, axis)

    @onnx_rule(op_type)
    def over_trailing_axes(x: Value, *, axis: int = 1) -> Value:
        """Before opset 13, `axis` and all the axes after it form one distribution."""
        if axis in (-1, x.ndim - 1):
            return function(x, axis)
        return function(flatten(x, axis=axis), 1).reshape(*x.shape)


_define_distribution("Softmax", ops.softmax)
_define_distribution("LogSoftmax", ops.log_softmax)
_define_distribution("Hardmax", _hardmax)
