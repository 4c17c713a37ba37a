"""Activations by name."""

from collections.abc import Callable
from functools import partial
from typing import Annotated, TypeAlias

from strop.graph import activations, ops
from strop.graph.core import Value
from strop.layers.properties import choice

ACTIVATIONS: dict[str, Callable[[Value], Value]] = {
    "none": lambda x: x,
    "tanh": ops.tanh,
    "sigmoid": ops.sigmoid,
    "relu": ops.relu,
    "leaky_relu": activations.leaky_relu,
    "softmax": ops.softmax,
    "swish": ops.silu,
    "gelu": ops.gelu,
    "tanh_gelu": partial(ops.gelu, approximate=True),
    "sigmoid_gelu": lambda x: x * ops.sigmoid(1.702 * x),
    "softplus": activations.softplus,
    "elu": activations.elu,
    "selu": activations.selu,
    "mish": activations.mish,
}

Activation: TypeAlias = Annotated[str, partial(choice, choices=ACTIVATIONS)]
