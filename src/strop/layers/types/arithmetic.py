"""Arithmetic with no weights. The `inplace` keys are hints about memory, which the compiler plans by itself."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

import numpy as np

from strop.graph import ops
from strop.graph.core import Value
from strop.layers.context import Layer
from strop.layers.properties import Axis
from strop.layers.registry import register_layer


@dataclass(frozen=True, kw_only=True)
class InPlaceKeys:
    inplace: bool = False
    inplace_direction: Literal["left", "right", "none"] = "none"


def _define_unary(name: str, function: Callable[[Value], Value]) -> None:
    register_layer(name, keys=[InPlaceKeys])(lambda layer, x: function(x))


def _define_binary(name: str, function: Callable[[Value, Value], Value]) -> None:
    register_layer(name, keys=[InPlaceKeys])(lambda layer, a, b: function(a, b))


_define_binary("add", ops.add)
_define_binary("subtract", ops.subtract)
_define_binary("multiply", ops.multiply)
_define_binary("divide", ops.divide)
_define_binary("matmul", ops.matmul)
_define_unary("sqrt", ops.sqrt)
_define_unary("sin", ops.sin)
_define_unary("cos", ops.cos)
_define_unary("tan", lambda x: ops.sin(x) / ops.cos(x))
_define_unary("negative", ops.negative)


@register_layer("addition", keys=[InPlaceKeys])
def addition(layer: Layer, x: Value, *others: Value) -> Value:
    return functools.reduce(ops.add, others, x)


@register_layer("pow", keys=[InPlaceKeys])
def power(layer: Layer, x: Value, *, exponent: float = 1) -> Value:
    return x**exponent


@register_layer("cast", keys=[InPlaceKeys])
def cast(layer: Layer, x: Value, *, tensor_dtype: Literal["fp32", "fp16", "uint8", "uint16", "uint32"]) -> Value:
    """Tensors stay float32, and hold the values that the type would."""
    if tensor_dtype.startswith("uint"):
        return ops.floor(ops.clip(x, 0, np.iinfo(tensor_dtype).max))
    return x.astype(tensor_dtype.replace("fp", "float")).astype(x.dtype)


@register_layer("reduce_mean", keys=())
def reduce_mean(layer: Layer, x: Value, *, axis: Axis | None = None) -> Value:
    return ops.mean(x, axis or (1, 2, 3), keepdims=True)


@register_layer("reduce_sum", keys=())
def reduce_sum(layer: Layer, x: Value, *, axis: Axis | None = None) -> Value:
    return ops.sum(x, axis or (1, 2, 3), keepdims=True)
