"""Activations, on their own and fused into other operators."""

from collections.abc import Callable

from strop.errors import UnsupportedError
from strop.formats.tflite.registry import tflite_rule
from strop.graph import ops
from strop.graph.core import Value

_FUSED: dict[int, Callable[[Value], Value]] = {
    0: lambda x: x,
    1: ops.relu,
    2: lambda x: ops.clip(x, -1, 1),
    3: lambda x: ops.clip(x, 0, 6),
    4: ops.tanh,
}


def fused(x: Value, function: int) -> Value:
    if function not in _FUSED:
        raise UnsupportedError(f"Strop does not support the fused activation function {function}.")
    return _FUSED[function](x)


@tflite_rule("RELU")
def relu(x: Value) -> Value:
    return ops.relu(x)


@tflite_rule("RELU6")
def relu6(x: Value) -> Value:
    return ops.clip(x, 0, 6)


@tflite_rule("RELU_N1_TO_1")
def relu_n1_to_1(x: Value) -> Value:
    return ops.clip(x, -1, 1)


@tflite_rule("RELU_0_TO_1")
def relu_0_to_1(x: Value) -> Value:
    return ops.clip(x, 0, 1)


@tflite_rule("LEAKY_RELU")
def leaky_relu(x: Value, *, alpha: float = 0.0) -> Value:
    return ops.where(x > 0, x, x * alpha)


@tflite_rule("PRELU")
def prelu(x: Value, slope: Value) -> Value:
    return ops.where(x > 0, x, x * slope)


@tflite_rule("ELU")
def elu(x: Value) -> Value:
    return ops.where(x > 0, x, ops.exp(ops.minimum(x, 0)) - 1)


@tflite_rule("GELU")
def gelu(x: Value, *, approximate: bool = False) -> Value:
    return ops.gelu(x, approximate)


@tflite_rule("HARD_SWISH")
def hard_swish(x: Value) -> Value:
    return x * ops.clip(x * (1 / 6) + 0.5, 0, 1)


@tflite_rule("SOFTMAX")
def softmax(x: Value, *, beta: float = 0.0) -> Value:
    return ops.softmax(x if beta == 1 else x * beta)


@tflite_rule("LOG_SOFTMAX")
def log_softmax(x: Value) -> Value:
    return ops.log_softmax(x)
