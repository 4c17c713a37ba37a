"""Attention and position encoding."""

import math
from typing import Literal

import numpy as np

from strop.errors import ShapeError
from strop.graph import ops
from strop.graph.core import Value
from strop.graph.types import FLOAT32
from strop.layers.context import Layer
from strop.layers.properties import Count, Fraction
from strop.layers.registry import register_layer


def _scores(query: Value, key: Value) -> Value:
    return query @ key.transpose(0, 1, 3, 2)


@register_layer("attention", keys=())
def attention(
    layer: Layer,
    query: Value,
    value: Value,
    key: Value | None = None,
    *,
    scaled_dot_product: bool = False,
    causal_mask: bool = False,
) -> Value:
    scores = _scores(query, value if key is None else key)
    if scaled_dot_product:
        scores = scores * (1 / math.sqrt(query.shape[3]))
    if causal_mask:
        scores = scores + ops.where(ops.positions(scores, 3) > ops.positions(scores, 2), -1e10, 0.0)
    return ops.softmax(scores) @ value


@register_layer("multi_head_attention")
def multi_head_attention(
    layer: Layer,
    query: Value,
    key: Value,
    value: Value,
    mask: Value | None = None,
    *,
    num_heads: Count = 1,
    projected_key_dim: Count | None = None,
    projected_value_dim: Count | None = None,
    output_shape: Count | None = None,
    dropout_rate: Fraction = 0,
    return_attention_weight: Literal["none", "before", "after"] = "none",
    average_attention_weight: bool = True,
) -> list[Value]:
    """The attention weights, from before or after their dropout, can be a second output."""
    samples, _, steps, width = query.shape
    if any(each.shape[1] != 1 for each in (query, key, value)):
        raise ShapeError("Its query, key and value must each be 1:T:W.")
    if projected_key_dim is None and width % num_heads:
        raise ShapeError(f"Key 'num_heads': {num_heads} must divide the query's width, {width}.")
    key_width = projected_key_dim or width // num_heads

    def projected(name: str, x: Value, columns: int) -> Value:
        y = x @ layer.weight(f"{name}fc_weight", (x.shape[3], columns))
        if layer.keys.disable_bias:
            return y
        return y + layer.weight(f"{name}fc_bias", (columns,))  # NNTrainer starts and decays it as a weight

    def heads(name: str, x: Value, each: int) -> Value:
        return projected(name, x, num_heads * each).reshape(samples, -1, num_heads, each).transpose(0, 2, 1, 3)

    scores = _scores(heads("query_", query, key_width), heads("key_", key, key_width)) * (1 / math.sqrt(key_width))
    before = ops.softmax(scores if mask is None else scores + mask)
    after = before * layer.dropout_mask(before.shape, dropout_rate)
    mixed = after @ heads("value_", value, projected_value_dim or key_width)
    y = projected("", mixed.transpose(0, 2, 1, 3).reshape(samples, 1, steps, -1), output_shape or width)
    if return_attention_weight == "none":
        return [y]
    weights = before if return_attention_weight == "before" else after
    return [y, ops.mean(weights, 1, keepdims=True) if average_attention_weight else weights]


@register_layer("mol_attention")
def mol_attention(
    layer: Layer, query: Value, value: Value, state: Value, length: Value | None = None, *, unit: Count, mol_k: Count
) -> list[Value]:
    """A mixture of logistics over the value's rows, counted from 1. Their centres are the state, and move forward."""
    if query.shape[1:3] != (1, 1) or value.shape[1] != 1 or state.shape[1:] != (1, 1, mol_k):
        raise ShapeError(f"It takes a query of 1:1:I, a value of 1:T:W and a state of 1:1:{mol_k}.")
    hidden = query @ layer.weight("fc_w", (query.shape[3], unit))
    hidden = ops.tanh(hidden + layer.parameter("fc_bias", (unit,), layer.keys.bias_initializer, "bias"))
    stride, spread, share = ops.split(hidden @ layer.weight("fc_proj_w", (unit, 3 * mol_k)), 3, axis=3)
    centres, scale = state + ops.exp(stride), ops.exp(spread) + 1e-8
    rows = ops.positions(value, 2, FLOAT32)
    mass = ops.sigmoid((rows + 1.5 - centres) / scale) - ops.sigmoid((rows + 0.5 - centres) / scale)
    scores = ops.sum(mass * ops.softmax(share), 3, keepdims=True)
    if length is not None:
        scores = ops.where(rows + 1 <= length, scores, 0)
    return [scores.transpose(0, 1, 3, 2) @ value, centres][: layer.wanted]


@register_layer("positional_encoding", keys=())
def positional_encoding(layer: Layer, x: Value, *, max_timestep: Count | None = None) -> Value:
    steps, width = x.shape[2:]
    if steps > (max_timestep or steps):
        raise ShapeError(f"Key 'max_timestep': It is {max_timestep}, but the input has {steps} steps.")
    columns = np.arange(width)
    angles = np.arange(steps)[:, None] / 10000 ** (columns // 2 * 2 / width)
    return x + np.where(columns % 2, np.cos(angles), np.sin(angles)).astype(FLOAT32)
