"""Activations that several formats have, and that need no name of their own in a graph."""

from strop.graph.core import Value
from strop.graph.elementwise import exp, log1p, maximum, tanh, where

SELU_ALPHA, SELU_GAMMA = 1.6732632423543772, 1.0507009873554805


def leaky_relu(x: Value, alpha: float = 0.01) -> Value:
    return where(x > 0, x, x * alpha)


def elu(x: Value, alpha: float = 1.0) -> Value:
    # The exponential must not overflow on the side that is not taken, or its gradient would be NaN.
    return where(x > 0, x, alpha * (exp(where(x > 0, 0, x)) - 1))


def selu(x: Value, alpha: float = SELU_ALPHA, gamma: float = SELU_GAMMA) -> Value:
    return gamma * elu(x, alpha)


def softplus(x: Value) -> Value:
    return maximum(x, 0) + log1p(exp(-abs(x)))


def mish(x: Value) -> Value:
    return x * tanh(softplus(x))
