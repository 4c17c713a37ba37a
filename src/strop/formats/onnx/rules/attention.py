"""The fused transformer operators that PyTorch exports from opset 23."""

import math
from collections.abc import Callable
from typing import Literal

from strop.errors import ShapeError
from strop.formats.onnx.registry import onnx_rule
from strop.formats.onnx.rules.norms import stashed
from strop.graph import ops
from strop.graph.core import Value, Values


def split_heads(x: Value, heads: int) -> Value:
    """[batch, time, heads * depth] as [batch, heads, time, depth], unless it is that already."""
    if x.ndim == 4:
        return x
    if x.ndim != 3 or heads < 1:
        raise ShapeError(f"{x.type} needs four axes, or three and a number of heads.")
    return x.reshape(*x.shape[:2], heads, x.shape[2] // heads).transpose(0, 2, 1, 3)


def merge_heads(x: Value) -> Value:
    return x.transpose(0, 2, 1, 3).reshape(x.shape[0], x.shape[2], x.shape[1] * x.shape[3])


def attend(q: Value, k: Value, v: Value, scale: float | None, shares_of: Callable[[Value], Value]) -> Value:
    """All are [batch, heads, time, depth]. `shares_of` makes a distribution of each query's scores."""
    batch, heads, length, depth = q.shape
    # Heads that share their keys go through the products together, as more rows.
    grouped = (batch, k.shape[1], heads // k.shape[1] * length)
    scores = (q.reshape(*grouped, depth) @ k.transpose(0, 1, 3, 2)).reshape(batch, heads, length, k.shape[2])
    shares = shares_of(scores * (depth**-0.5 if scale is None else scale)).astype(v.dtype)
    return (shares.reshape(*grouped, k.shape[2]) @ v).reshape(batch, heads, length, v.shape[3])


def _masked(scores: Value, mask: Value) -> Value:
    """A mask that is too short hides the keys that it leaves out."""
    is_boolean = mask.dtype.kind == "b"
    widths = [*[(0, 0)] * (mask.ndim - 1), (0, scores.shape[-1] - mask.shape[-1])]
    mask = ops.pad(mask, widths, False if is_boolean else -math.inf)
    return ops.where(mask, scores, -math.inf) if is_boolean else scores + mask.astype(scores.dtype)


@onnx_rule("Attention", since=23)
def attention(
    q: Value,
    k: Value,
    v: Value,
    mask: Value | None = None,
    past_keys: Value | None = None,
    past_values: Value | None = None,
    lengths: Value | None = None,
    *,
    is_causal: int = 0,
    kv_num_heads: int = 0,
    left_window_size: int = -1,
    q_num_heads: int = 0,
    qk_matmul_output_mode: Literal[0, 1, 2, 3] = 0,
    right_window_size: int = -1,
    scale: float | None = None,
    softcap: float = 0.0,
    softmax_precision: int | None = None,
) -> Values:
    """`lengths` counts the keys in use in a cache of fixed size. The last output is the scores at a chosen stage."""
    queries, keys, values = split_heads(q, q_num_heads), split_heads(k, kv_num_heads), split_heads(v, kv_num_heads)
    ends = None if lengths is None else lengths.reshape(-1, 1, 1, 1)
    before = 0 if ends is None else ends - queries.shape[2]
    if past_keys is not None and past_values is not None:
        before = past_keys.shape[2]
        keys, values = ops.concatenate([past_keys, keys], 2), ops.concatenate([past_values, values], 2)
    stages = []

    def shares_of(scores: Value) -> Value:
        capped = softcap * ops.tanh(scores / softcap) if softcap else scores
        masked = capped if mask is None else _masked(capped, mask)
        ahead = ops.positions(scores, -1) - (ops.positions(scores, -2) + before)
        if is_causal or right_window_size >= 0:
            masked = ops.where(ahead <= (0 if is_causal else right_window_size), masked, -math.inf)
        if left_window_size >= 0:
            masked = ops.where(ahead >= -left_window_size, masked, -math.inf)
        if ends is not None:
            masked = ops.where(ops.positions(scores, -1) < ends, masked, -math.inf)
        wide = masked if softmax_precision is None else stashed(masked, softmax_precision)
        if mask is None and ends is None and left_window_size < 0:
            shares = ops.softmax(wide)
        else:  # a query that may see no key gives zeros, not NaN
            blind = ops.equal(ops.max(wide, -1, keepdims=True), -math.inf)
            shares = ops.where(blind, 0, ops.softmax(ops.where(blind, 0, wide)))
        stages.extend([scores, capped, masked, shares.astype(q.dtype)])
        return shares

    y = attend(queries, keys, values, scale, shares_of)
    return y if q.ndim == 4 else merge_heads(y), keys, values, stages[qk_matmul_output_mode]


@onnx_rule("RotaryEmbedding", since=23)
def rotary_embedding(
    x: Value,
    cosines: Value,
    sines: Value,
    positions: Value | None = None,
    *,
    interleaved: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
) -> Value:
    heads = split_heads(x, num_heads)
    width = rotary_embedding_dim or heads.shape[-1]
    tables = (ops.stop_gradient(table) for table in (cosines, sines))  # stored like weights, but fixed by design
    cos, sin = ((table if positions is None else ops.take(table, positions))[:, None] for table in tables)
    turning, rest = heads[..., :width], heads[..., width:]
    a, b = (turning[..., 0::2], turning[..., 1::2]) if interleaved else ops.split(turning, 2, axis=-1)
    turned = ops.stack([a * cos - b * sin, a * sin + b * cos], -1 if interleaved else -2).reshape(*turning.shape)
    y = ops.concatenate([turned, rest], -1) if rest.size else turned
    return y if x.ndim == 4 else merge_heads(y)
