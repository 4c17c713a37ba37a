"""Dense layers, convolutions and pools, with the biases and activations that TFLite fuses into them."""

from __future__ import annotations

import dataclasses
import math
from typing import Any

from strop.formats.writing import lowerings
from strop.formats.writing.calls import along, call, called
from strop.formats.writing.idioms import AveragePool
from strop.formats.writing.passes import is_weight
from strop.graph import ops
from strop.graph.composites import Clip
from strop.graph.core import Node, Value, Values
from strop.graph.elementwise import Elementwise
from strop.graph.matmul import MatMul
from strop.graph.types import FLOAT32, INT32, Shape, TensorType
from strop.graph.window import Conv, ConvFilterGradient, ConvTranspose, Pool, Window

SAME, VALID = 0, 1
# Each range that an operator can clamp its result to: the option's number, and the operator that does only that.
CLAMPS: dict[tuple[float, float], tuple[int, str]] = {
    (0, math.inf): (1, "RELU"),
    (-1, 1): (2, "RELU_N1_TO_1"),
    (0, 6): (3, "RELU6"),
}
_BIASES = {"FULLY_CONNECTED": 2, "CONV_2D": 2, "DEPTHWISE_CONV_2D": 2, "TRANSPOSE_CONV": 3}


def layer_rule(node: Node, operands: Values) -> Value | None:
    primitive, result = node.primitive, node.outputs[0].type
    if result.dtype != FLOAT32:
        return None
    match primitive:
        case MatMul() if operands[1].ndim == 2 and (is_weight(operands[1]) or operands[1].known is not None):
            return call("FULLY_CONNECTED", result, operands[0], operands[1].transpose(1, 0))
        case Conv(window) | Pool(_, window) | AveragePool(window) if len(window.size) == 1:
            flat = dataclasses.replace(primitive, window=_as_row(window))
            x, *filters = operands
            return flat(x[:, None], *(w[None] for w in filters)).reshape(*result.shape)
        case Conv(window) if len(window.size) == 2:
            return _conv(primitive, result, *operands)
        case Conv():
            return lowerings.conv_by_taps(primitive, *operands)
        case ConvTranspose(window, 1) if window.dilations == (1, 1):
            return _conv_transpose(primitive, result, *operands)
        case ConvTranspose():
            return lowerings.conv_transpose_by_conv(primitive, *operands)
        case ConvFilterGradient():
            return lowerings.filter_gradient_by_conv(primitive, *operands)
        case AveragePool(window) if window.dilations == (1, 1) and _scheme(window, operands[0].shape) is not None:
            return _pool("AVERAGE_POOL_2D", result, operands[0], window)
        case AveragePool():
            return primitive.decompose(*operands)
        case Pool("maximum", window) if window.dilations == (1, 1):
            return _pool("MAX_POOL_2D", result, *_with_scheme(operands[0], window, -math.inf))
        case Pool("add", window) if window.dilations == (1, 1):
            padded = lowerings.padded_first(operands[0], window)
            return _pool("AVERAGE_POOL_2D", result, *padded) * math.prod(window.size)
        case Pool():
            return lowerings.pool_by_taps(primitive, *operands)
    return None


def fuse_rule(node: Node, x: Value, others: Values) -> Value | None:
    layer, primitive, inputs = called(x, *_BIASES), node.primitive, x.node.inputs
    if layer is None or "fusedActivationFunction" in layer.options:
        return None
    if isinstance(primitive, Clip) and (primitive.low, primitive.high) in CLAMPS and layer.operator != "TRANSPOSE_CONV":
        number, _ = CLAMPS[primitive.low, primitive.high]
        return call(layer.operator, x.type, *inputs, **layer.options, fusedActivationFunction=number)
    at = _BIASES[layer.operator]
    if primitive == Elementwise("add") and all(bias.scalar == 0 for bias in inputs[at:]):
        bias = along(others[0], [x.ndim - 1])
        return bias and layer(*inputs[:at], bias)
    return None


def _as_row(window: Window) -> Window:
    return Window((1, *window.size), (1, *window.strides), (1, *window.dilations), ((0, 0), *window.padding))


def _scheme(window: Window, data: Shape) -> int | None:
    """Which of TFLite's two paddings the window has over data of this shape, if either."""
    if not any(map(any, window.padding)):
        return VALID
    axes = zip(data[1:-1], window.size, window.strides, window.dilations, strict=True)
    totals = [max((n - 1) // s * s + (k - 1) * d + 1 - n, 0) for n, k, s, d in axes]
    return SAME if window.padding == tuple((total // 2, total - total // 2) for total in totals) else None


def _with_scheme(x: Value, window: Window, fill: float) -> tuple[Value, Window]:
    return lowerings.padded_first(x, window, fill) if _scheme(window, x.shape) is None else (x, window)


def _sliding(window: Window, data: Shape) -> dict[str, Any]:
    return {"padding": _scheme(window, data), "strideH": window.strides[0], "strideW": window.strides[1]}


def _conv(conv: Conv, result: TensorType, x: Value, filters: Value) -> Value:
    x, window = _with_scheme(x, conv.window, 0)
    options = _sliding(window, x.shape) | dict(
        zip(("dilationHFactor", "dilationWFactor"), window.dilations, strict=True)
    )
    bias = ops.full(result.shape[-1:], 0)  # the kernels need one
    if conv.groups == x.shape[-1] > 1:
        options["depthMultiplier"] = result.shape[-1] // conv.groups
        return call("DEPTHWISE_CONV_2D", result, x, filters.transpose(2, 0, 1, 3), bias, **options)
    return call("CONV_2D", result, x, filters.transpose(3, 0, 1, 2), bias, **options)


def _conv_transpose(adjoint: ConvTranspose, result: TensorType, y: Value, filters: Value) -> Value:
    window = adjoint.window
    if _scheme(window, result.shape) is None:
        space = [n + sum(pads) for n, pads in zip(adjoint.space, window.padding, strict=True)]
        whole = ops.conv_transpose(y, filters, ops.sliding_window(window.size, window.strides), space)
        return ops.pad(whole, [(0, 0), *((-low, -high) for low, high in window.padding), (0, 0)])
    operands = ops.constant(result.shape, INT32), filters.transpose(2, 0, 1, 3), y
    return call("TRANSPOSE_CONV", result, *operands, **_sliding(window, result.shape))


def _pool(operator: str, result: TensorType, x: Value, window: Window) -> Value:
    height, width = window.size
    return call(operator, result, x, **_sliding(window, x.shape), filterHeight=height, filterWidth=width)
