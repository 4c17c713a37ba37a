"""Convolutions and pools, which ONNX has with the channels first."""

from __future__ import annotations

import math
from typing import Any

from strop.formats.writing import lowerings
from strop.formats.writing.calls import Call, call
from strop.formats.writing.idioms import AveragePool
from strop.graph import ops
from strop.graph.core import Node, Value, Values
from strop.graph.indexing import ScatterAdd
from strop.graph.reduction import neutral
from strop.graph.types import INT64, TensorType
from strop.graph.window import Conv, ConvFilterGradient, ConvTranspose, Pool, Unpool, Window


def window_rule(node: Node, operands: Values) -> Value | None:
    primitive, result = node.primitive, node.outputs[0].type
    has_kernels = result.dtype.kind == "f" and result.dtype.itemsize <= 4  # in ONNX Runtime
    match primitive:
        case Conv(window, groups) if has_kernels:
            return _layer("Conv", result, window, *operands, group=groups)
        case Conv():
            return lowerings.conv_by_taps(primitive, *operands)
        case ConvTranspose() if has_kernels:
            return _conv_transpose(primitive, result, *operands)
        case ConvTranspose():
            return lowerings.conv_transpose_by_conv(primitive, *operands)
        case ConvFilterGradient():
            return lowerings.filter_gradient_by_conv(primitive, *operands)
        case AveragePool(window) if has_kernels and not _overhangs(window):
            return _layer("AveragePool", result, window, *operands)
        case AveragePool():
            return primitive.decompose(*operands)
        case Pool("maximum", window) if has_kernels or result.dtype.name in ("int8", "uint8"):
            x, window = _within_reach(primitive, *operands)
            return _layer("MaxPool", result, window, x)
        case Pool("add", window) if has_kernels:
            x, window = _within_reach(primitive, *operands)
            return _layer("AveragePool", result, window, x, count_include_pad=1) * math.prod(window.size)
        case Pool():
            return lowerings.pool_by_taps(primitive, *operands)
        case Unpool(pool):
            return _unpool(pool, operands[0], operands[2])
    return None


def _channels_first(result: TensorType) -> TensorType:
    return result.with_shape((result.shape[0], result.shape[-1], *result.shape[1:-1]))


def _attributes(window: Window) -> dict[str, Any]:
    pads = [*(low for low, _ in window.padding), *(high for _, high in window.padding)]
    # ONNX Runtime's quantised AveragePool refuses the attribute, even where it is all ones.
    dilations = {"dilations": window.dilations} if max(window.dilations) > 1 else {}
    return {"kernel_shape": window.size, "strides": window.strides, "pads": pads, **dilations}


def _layer(operator: str, result: TensorType, window: Window, x: Value, *filters: Value, **options: Any) -> Value:
    operands = ops.moveaxis(x, -1, 1), *(w.transpose(-1, -2, *range(w.ndim - 2)) for w in filters)
    return ops.moveaxis(call(operator, _channels_first(result), *operands, **_attributes(window), **options), 1, -1)


def _conv_transpose(adjoint: ConvTranspose, result: TensorType, y: Value, filters: Value) -> Value:
    window = adjoint.window
    axes = zip(y.shape[1:-1], window.size, window.strides, window.dilations, window.padding, adjoint.space, strict=True)
    # How far the last window reaches past the end of the result. It may also stop short of it.
    beyond = [(low, (m - 1) * s + (k - 1) * d + 1 - low - n) for m, k, s, d, (low, _), n in axes]
    cropping = Window(window.size, window.strides, window.dilations, tuple((low, max(n, 0)) for low, n in beyond))
    missing = [max(-n, 0) for _, n in beyond]
    return _layer("ConvTranspose", result, cropping, y, filters, group=adjoint.groups, output_padding=missing)


def _overhangs(window: Window) -> bool:
    """ONNX Runtime refuses a pool whose padding is as wide as its window."""
    return any(max(pads) >= size for pads, size in zip(window.padding, window.size, strict=True))


def _within_reach(pool: Pool, x: Value) -> tuple[Value, Window]:
    if _overhangs(pool.window):
        return lowerings.padded_first(x, pool.window, neutral(pool.combine, x.dtype).item())
    return x, pool.window


def _unpool(pool: Pool, upstream: Value, x: Value) -> Value:
    if pool.combine == "add":
        ones = ops.full((*pool.window.size, 1, x.shape[-1]), 1, x.dtype)
        return ops.conv_transpose(upstream, ones, pool.window, x.shape[1:-1], x.shape[-1])
    padded, window = _within_reach(pool, x)
    data, pooled = ops.moveaxis(padded, -1, 1), _channels_first(upstream.type)
    _, winners = Call("MaxPool", (pooled, TensorType(INT64, pooled.shape)), _attributes(window)).apply(data)
    flat = ScatterAdd(0, (data.size,))(ops.moveaxis(upstream, -1, 1).reshape(-1), winners.reshape(-1))
    total = ops.moveaxis(flat.reshape(*data.shape), 1, -1)
    if padded is x:
        return total
    return ops.pad(total, [(0, 0), *((-low, -high) for low, high in pool.window.padding), (0, 0)])
