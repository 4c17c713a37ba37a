"""The fused transformer operators that PyTorch exports from opset 23."""

import math

from strop.errors import ShapeError
from strop.formats.onnx.registry import onnx_rule
from strop.formats.onnx.tensors import dtype_of
from strop.graph import ops
from strop.graph.core import Value, Values


def _split_heads(x: Value, heads: int) -> Value:
    """[batch, time, heads * depth] as [batch, heads, time, depth], unless it is that already."""
    if x.ndim == 4:
        return x
    if x.ndim != 3 or heads < 1:
        raise ShapeError(f"{x.type} needs four axes, or three and a number of heads.")
    return x.reshape(*x.shape[:2], heads, -1).transpose(0, 2, 1, 3)


def _merge_heads(x: Value, like: Value) -> Value:
    return x if like.ndim == 4 else x.transpose(0, 2, 1, 3).reshape(*like.shape[:2], -1)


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
    *,
    is_causal: int = 0,
    kv_num_heads: int = 0,
    q_num_heads: int = 0,
    qk_matmul_output_mode: int = 0,  # concerns only the fourth output, which is for debugging
    scale: float | None = None,
    softcap: float = 0.0,
    softmax_precision: int | None = None,
) -> Values:
    queries, keys, values = _split_heads(q, q_num_heads), _split_heads(k, kv_num_heads), _split_heads(v, kv_num_heads)
    past = 0
    if past_keys is not None and past_values is not None:
        past = past_keys.shape[2]
        keys, values = ops.concatenate([past_keys, keys], 2), ops.concatenate([past_values, values], 2)
    batch, heads, length, depth = queries.shape
    # Heads that share their keys go through the products together, as more rows.
    grouped = (batch, keys.shape[1], heads // keys.shape[1] * length, -1)
    scores = (queries.reshape(*grouped) @ keys.transpose(0, 1, 3, 2)).reshape(batch, heads, length, -1)
    scores = scores * (depth**-0.5 if scale is None else scale)
    if softcap:
        scores = softcap * ops.tanh(scores / softcap)
    if softmax_precision is not None:
        scores = scores.astype(dtype_of(softmax_precision))
    if is_causal:
        scores = _masked(scores, ops.positions(scores, -1) <= ops.positions(scores, -2) + past)
    if mask is None:
        shares = ops.softmax(scores)
    else:  # a query that may see no key gives zeros, not NaN
        scores = _masked(scores, mask)
        blind = ops.equal(ops.max(scores, -1, keepdims=True), -math.inf)
        shares = ops.where(blind, 0, ops.softmax(ops.where(blind, 0, scores)))
    y = (shares.astype(v.dtype).reshape(*grouped) @ values).reshape(batch, heads, length, -1)
    return _merge_heads(y, q), keys, values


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
    heads = _split_heads(x, num_heads)
    width = rotary_embedding_dim or heads.shape[-1]
    tables = (ops.stop_gradient(table) for table in (cosines, sines))  # stored like weights, but fixed by design
    cos, sin = ((table if positions is None else ops.take(table, positions))[:, None] for table in tables)
    turning, rest = heads[..., :width], heads[..., width:]
    a, b = (turning[..., 0::2], turning[..., 1::2]) if interleaved else ops.split(turning, 2, axis=-1)
    turned = ops.stack([a * cos - b * sin, a * sin + b * cos], -1 if interleaved else -2).reshape(*turning.shape)
    return _merge_heads(ops.concatenate([turned, rest], -1) if rest.size else turned, x)
