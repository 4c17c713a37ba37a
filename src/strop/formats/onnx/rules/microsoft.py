"""The fused float operators that ONNX Runtime's optimisers write into a file."""

import math
from collections.abc import Callable
from typing import Literal

from strop.errors import ShapeError, UnsupportedError
from strop.formats.onnx.registry import Floats, Ints, Static, onnx_rule
from strop.formats.onnx.rules import activations, norms, products, windows
from strop.formats.onnx.rules.attention import attend, merge_heads, rotary_embedding, split_heads
from strop.graph import ops
from strop.graph.core import Value, Values
from strop.graph.types import INT32, INT64

MICROSOFT = "com.microsoft"

_ACTIVATIONS: dict[str, Callable[[Value, float, float], Value]] = {
    "": lambda x, a, b: x,
    "Clip": ops.clip,
    "Elu": lambda x, a, b: activations.elu(x, alpha=a),
    "HardSigmoid": lambda x, a, b: activations.hard_sigmoid(x, alpha=a, beta=b),
    "HardSwish": lambda x, a, b: activations.hard_swish(x),
    "LeakyRelu": lambda x, a, b: activations.leaky_relu(x, alpha=a),
    "Relu": lambda x, a, b: ops.relu(x),
    "ScaledTanh": lambda x, a, b: a * ops.tanh(b * x),
    "Selu": lambda x, a, b: activations.selu(x, alpha=a, gamma=b),
    "Sigmoid": lambda x, a, b: ops.sigmoid(x),
    "Softplus": lambda x, a, b: activations.softplus(x),
    "Softsign": lambda x, a, b: activations.softsign(x),
    "Tanh": lambda x, a, b: ops.tanh(x),
    "ThresholdedRelu": lambda x, a, b: activations.thresholded_relu(x, alpha=a),
}


def _activated(x: Value, name: str, a: float = 0.0, b: float = 0.0) -> Value:
    if name not in _ACTIVATIONS:
        raise UnsupportedError(f"Strop does not know the activation {name!r}.")
    return _ACTIVATIONS[name](x, a, b)


def _plus(x: Value, bias: Value | None) -> Value:
    return x if bias is None else x + bias


@onnx_rule("FusedConv", domain=MICROSOFT)
def fused_conv(
    x: Value,
    weights: Value,
    bias: Value | None = None,
    residual: Value | None = None,
    *,
    activation: str = "",
    activation_params: Floats = (),
    auto_pad: windows.AutoPad = "NOTSET",
    dilations: Ints = (),
    group: int = 1,
    kernel_shape: Ints = (),
    pads: Ints = (),
    strides: Ints = (),
) -> Value:
    y = windows.conv(
        x,
        weights,
        bias,
        auto_pad=auto_pad,
        dilations=dilations,
        group=group,
        kernel_shape=kernel_shape,
        pads=pads,
        strides=strides,
    )
    return _activated(_plus(y, residual), activation, *activation_params)


@onnx_rule("FusedGemm", domain=MICROSOFT)
def fused_gemm(
    a: Value,
    b: Value,
    c: Value | None = None,
    *,
    activation: str = "",
    activation_alpha: float = 0.0,
    activation_beta: float = 0.0,
    activation_gamma: float = 0.0,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Value:
    y = products.gemm(a, b, c, alpha=alpha, beta=beta, transA=transA, transB=transB)
    return _activated(y, activation, activation_alpha, activation_gamma if activation == "Selu" else activation_beta)


@onnx_rule("FusedMatMul", domain=MICROSOFT)
@onnx_rule("TransposeMatMul", domain=MICROSOFT)
def fused_matmul(
    a: Value,
    b: Value,
    *,
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
    transBatchA: int = 0,
    transBatchB: int = 0,
) -> Value:
    def arranged(x: Value, rows_first: int, flipped: int) -> Value:
        x = ops.moveaxis(x, 0, -2) if rows_first else x
        return ops.moveaxis(x, -1, -2) if flipped and x.ndim > 1 else x

    return arranged(a, transBatchA, transA) @ arranged(b, transBatchB, transB) * alpha


@onnx_rule("Gelu", domain=MICROSOFT)
@onnx_rule("BiasGelu", domain=MICROSOFT)
def bias_gelu(x: Value, bias: Value | None = None) -> Value:
    return ops.gelu(_plus(x, bias))


@onnx_rule("FastGelu", domain=MICROSOFT)
def fast_gelu(x: Value, bias: Value | None = None) -> Value:
    return ops.gelu(_plus(x, bias), approximate=True)


@onnx_rule("QuickGelu", domain=MICROSOFT)
def quick_gelu(x: Value, *, alpha: float = 1.702) -> Value:
    return activations.swish(x, alpha=alpha)


# The optimisers put these two in the standard domain, where the first came before ONNX's own.
onnx_rule("LayerNormalization")(norms.layer_norm)
onnx_rule("SimplifiedLayerNormalization")(norms.rms_norm)


@onnx_rule("SkipLayerNormalization", domain=MICROSOFT)
def skip_layer_norm(
    x: Value,
    skip: Value,
    scale: Value,
    shift: Value | None = None,
    bias: Value | None = None,
    *,
    epsilon: float = 1e-12,
) -> Values:
    total = _plus(x, bias) + skip
    return *norms.layer_norm(total, scale, shift, epsilon=epsilon), total


@onnx_rule("SkipSimplifiedLayerNormalization", domain=MICROSOFT)
def skip_rms_norm(x: Value, skip: Value, scale: Value, bias: Value | None = None, *, epsilon: float = 1e-12) -> Values:
    total = _plus(x, bias) + skip
    gain = 1 / ops.sqrt(ops.mean(total * total, -1, keepdims=True) + epsilon)
    return total * gain * scale, ops.zeros_like(gain), gain, total


@onnx_rule("EmbedLayerNormalization", domain=MICROSOFT)
def embed_layer_norm(
    ids: Value,
    segment_ids: Value | None = None,
    words: Value | None = None,
    places: Value | None = None,
    segments: Value | None = None,
    scale: Value | None = None,
    shift: Value | None = None,
    mask: Value | None = None,
    positions: Value | None = None,
    *,
    epsilon: float = 1e-12,
    mask_index_type: int = 1,
) -> Values:
    if words is None or places is None or scale is None:
        raise ShapeError("It lacks an embedding or its scale.")
    total = ops.take(words, ids) + ops.take(places, ops.positions(ids, 1) if positions is None else positions)
    if segments is not None and segment_ids is not None:
        total = total + ops.take(segments, segment_ids)
    lengths = ops.full(ids.shape[:1], 0, INT32) if mask is None else ops.sum(ops.equal(mask, 1).astype(INT32), 1)
    return norms.layer_norm(total, scale, shift, epsilon=epsilon)[0], lengths, total


def _visible_keys(mask: Value, batch: int, keys: Value) -> Value:
    """A mask in any of its forms, as booleans that broadcast against the scores."""
    if mask.ndim in (2, 3):
        return (mask > 0).reshape(batch, 1, -1, mask.shape[-1])
    if mask.shape not in ((batch,), (2 * batch,)):
        raise UnsupportedError(f"Strop does not read a mask of the form {mask.type}.")
    bounds = mask.astype(INT64).reshape(-1, batch, 1, 1, 1)  # where each sample's keys end, then where they start
    before_end = keys < bounds[0]
    return before_end & (keys >= bounds[1]) if mask.size > batch else before_end


def _attend(
    q: Value, k: Value, v: Value, mask: Value | None, bias: Value | None, causal: int, scale: float, hidden: float
) -> Value:
    """Hidden keys get a low score, not minus infinity, so a query that may see none sees them all."""

    def adjust(scores: Value) -> Value:
        keys = ops.positions(scores, -1)
        if mask is not None:
            scores = scores + ops.where(_visible_keys(mask, q.shape[0], keys), ops.constant(0, q.dtype), hidden)
        scores = _plus(scores, bias)
        if causal:
            scores = ops.where(keys <= ops.positions(scores, -2) + (k.shape[2] - q.shape[2]), scores, -math.inf)
        return ops.softmax(scores)

    return merge_heads(attend(q, k, v, scale or None, adjust))


@onnx_rule("Attention", domain=MICROSOFT)
def packed_attention(
    x: Value,
    weights: Value,
    bias: Value | None = None,
    mask: Value | None = None,
    past: Value | None = None,
    score_bias: Value | None = None,
    *,
    num_heads: int,
    do_rotary: Literal[0] = 0,
    mask_filter_value: float = -10000.0,
    past_present_share_buffer: Literal[0] = 0,
    qkv_hidden_sizes: Ints = (),
    rotary_embedding_dim: int = 0,
    scale: float = 0.0,
    unidirectional: int = 0,
    outputs: int,
) -> Values:
    q, k, v = (split_heads(part, num_heads) for part in ops.split(_plus(x @ weights, bias), qkv_hidden_sizes or 3, -1))
    if past is not None:
        k, v = ops.concatenate([past[0], k], 2), ops.concatenate([past[1], v], 2)
    y = _attend(q, k, v, mask, score_bias, unidirectional, scale, mask_filter_value)
    return (y, ops.stack([k, v])) if outputs > 1 else (y,)


@onnx_rule("MultiHeadAttention", domain=MICROSOFT)
def multi_head_attention(
    q: Value,
    k: Value | None = None,
    v: Value | None = None,
    bias: Value | None = None,
    mask: Value | None = None,
    score_bias: Value | None = None,
    past_keys: Value | None = None,
    past_values: Value | None = None,
    *,
    num_heads: int,
    mask_filter_value: float = -10000.0,
    scale: float = 0.0,
    unidirectional: int = 0,
) -> Values:
    if k is None:  # packed as [batch, time, heads, 3, depth]
        q, k, v = (q[:, :, :, at].reshape(*q.shape[:2], -1) for at in range(3))
    elif v is None:
        k, v = (k[:, :, :, at].reshape(*k.shape[:2], -1) for at in range(2))
    if bias is not None:
        width = q.shape[-1]
        q = q + bias[:width]
        if k.ndim == 3:  # keys that are split into heads come from a cache, and have had their bias
            k, v = k + bias[width : 2 * width], v + bias[2 * width :]
    q, k, v = (split_heads(each, num_heads) for each in (q, k, v))
    if past_keys is not None and past_values is not None:
        k, v = ops.concatenate([past_keys, k], 2), ops.concatenate([past_values, v], 2)
    return _attend(q, k, v, mask, score_bias, unidirectional, scale, mask_filter_value), k, v


@onnx_rule("RotaryEmbedding", domain=MICROSOFT)
def rotary_embedding_by_position(
    x: Value,
    positions: Value,
    cosines: Value,
    sines: Value,
    *,
    interleaved: int = 0,
    is_packed_batching: Literal[0] = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
    scale: float = 1.0,
) -> Value:
    if positions.size == 1:  # the first position, from which the others follow
        positions = positions.reshape(1, 1) + ops.positions(x, -2).reshape(1, -1)
    heads = num_heads or x.shape[-1] // (2 * cosines.shape[-1])
    return rotary_embedding(
        x,
        cosines,
        sines,
        positions,
        interleaved=interleaved,
        num_heads=heads,
        rotary_embedding_dim=rotary_embedding_dim,
    )


@onnx_rule("GroupQueryAttention", domain=MICROSOFT)
def grouped_query_attention(
    q: Value,
    k: Value | None = None,
    v: Value | None = None,
    past_keys: Value | None = None,
    past_values: Value | None = None,
    last: Value | None = None,
    total: Static | None = None,
    cosines: Value | None = None,
    sines: Value | None = None,
    *,
    num_heads: int,
    kv_num_heads: int,
    do_rotary: int = 0,
    local_window_size: int = -1,
    rotary_interleaved: int = 0,
    scale: float = 0.0,
    smooth_softmax: Literal[0, -1] = 0,
    softcap: float = 0.0,
) -> Values:
    """`last` is each sample's last position. The cache grows to `total` keys, unless it has room already."""
    if last is None or total is None:
        raise ShapeError("It lacks the lengths of its sequences.")
    if k is None or v is None:
        depth = q.shape[-1] // (num_heads + 2 * kv_num_heads)
        q, k, v = ops.split(q, [num_heads * depth, kv_num_heads * depth, kv_num_heads * depth], -1)
    q, k, v = split_heads(q, num_heads), split_heads(k, kv_num_heads), split_heads(v, kv_num_heads)
    batch, _, length, _ = q.shape
    ends = last.astype(INT64).reshape(batch, 1, 1, 1) + 1
    at = ops.maximum(ends - length, 0) + ops.positions(q, 2)
    if do_rotary and cosines is not None and sines is not None:
        turning = {"interleaved": rotary_interleaved, "rotary_embedding_dim": 2 * cosines.shape[-1]}
        q, k = (rotary_embedding(x, cosines, sines, at.reshape(batch, length), **turning) for x in (q, k))

    def cached(past: Value | None, new: Value) -> Value:
        past = new[:, :, :0] if past is None else past
        room = ops.pad(past, [(0, 0), (0, 0), (0, max(total.item() - past.shape[2], 0)), (0, 0)])
        return ops.scatter(room, ops.broadcast_to(at, new.shape), new, 2)

    def adjust(scores: Value) -> Value:
        keys = ops.positions(scores, -1)
        visible = (keys <= at) & (keys > at - local_window_size) if local_window_size >= 0 else keys <= at
        return ops.softmax(ops.where(visible, softcap * ops.tanh(scores / softcap) if softcap else scores, -math.inf))

    k, v = cached(past_keys, k), cached(past_values, v)
    return merge_heads(attend(q, k, v, scale or None, adjust)), k, v
