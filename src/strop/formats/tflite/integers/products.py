"""Convolutions and matrix products on integers. The float rule says which product; the operands stay codes."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from strop.compiler.integers import centred, sum_type
from strop.errors import ShapeError
from strop.formats.tflite.integers.call import Call, kernel
from strop.formats.tflite.integers.fixed import scaled
from strop.formats.tflite.rules.activations import fused
from strop.graph import ops
from strop.graph.core import Graph, Input, Value, behind_views
from strop.graph.matmul import MatMul
from strop.graph.quantization import Dequantize, round_away
from strop.graph.types import FLOAT32, FLOAT64, INT32, INT64, DType, TensorType
from strop.graph.window import Conv, ConvTranspose


class Layer(NamedTuple):
    """Where an operator takes these inputs."""

    data: int = 0
    weights: int = 1
    bias: int = 2


LAYERS = {
    "BATCH_MATMUL": Layer(),
    "CONV_2D": Layer(),
    "DEPTHWISE_CONV_2D": Layer(),
    "FULLY_CONNECTED": Layer(),
    "TRANSPOSE_CONV": Layer(2, 1, 3),
}


def _sum_of_products(call: Call, x: tuple[Value, int], w: tuple[Value, int]) -> Value:
    """The layer without its bias and activation, on codes and their zero points.

    The codes are widened after the rule's reshapes and transposes, right at the product, where a backend looks for it.
    """
    layer = LAYERS[call.name]
    stand_ins = {Input(TensorType(FLOAT32, each[0].shape))(): each for each in (x, w)}
    inputs = dict(enumerate(call.inputs)) | dict(zip(layer, stand_ins, strict=False))
    (y,) = call.apply([each for at, each in inputs.items() if at != layer.bias], fused_activation_function=0)
    (node,) = (n for n in Graph(stand_ins, [y]).nodes if isinstance(n.primitive, MatMul | Conv | ConvTranspose))
    depth = node.inputs[0].shape[-1] if isinstance(node.primitive, MatMul) else w[0].size // y.shape[-1]
    dtype = sum_type(x[0].dtype, w[0].dtype, depth)
    views = Graph(stand_ins, node.inputs)(x[0], w[0])
    zeros = [stand_ins[behind_views(each)][1] for each in node.inputs]
    total = node.primitive(*(centred(view, zero, dtype) for view, zero in zip(views, zeros, strict=True)))
    return Graph(node.outputs, [y])(total)[0]


def _codes(call: Call, at: int) -> tuple[Value, int]:
    x, grid = call.operand(at)
    if grid.zero.min() != grid.zero.max():
        raise ShapeError(f"The channels of its input {at} have different zero points.")
    return x, int(grid.zero.flat[0])


@kernel(*LAYERS)
def layer_on_codes(call: Call) -> Sequence[Value]:
    layer = LAYERS[call.name]
    x, bias = _codes(call, layer.data), call.given(layer.bias)
    total = _sum_of_products(call, x, _codes(call, layer.weights))
    # With 16-bit data the bias says how wide LiteRT's sum is, and that decides how it is rounded.
    total = total.astype(INT32 if x[0].dtype.itemsize == 1 or (bias and bias.dtype == INT32) else INT64)
    total = total if bias is None else total + bias.astype(total.dtype)
    scales = call.scale(layer.data), call.scale(layer.weights)
    in_float32 = call.name == "BATCH_MATMUL"
    factor = (scales[0] * scales[1] if in_float32 else np.float64(scales[0]) * scales[1]) / np.float64(call.out.scale)
    if call.name == "FULLY_CONNECTED":
        return call.finish(ops.clip(round_away(total.astype(FLOAT64) * factor), -(1 << 30), 1 << 30))
    return call.finish(scaled(total, factor))


def measured_codes(x: Value, axes: Sequence[int], asymmetric: bool) -> tuple[Value, Value, Value | None]:
    """A dynamic-range layer quantises each row or sample on each call. These are its codes, scale and zero point."""
    if not asymmetric:
        reach = ops.max(abs(x), axes, keepdims=True)
        reach = ops.where(reach > 0, reach, 127)
        return ops.clip(round_away(x * (127 / reach)), -127, 127).astype(np.int8), reach / 127, None
    least, most = ops.minimum(ops.min(x, axes, keepdims=True), 0), ops.maximum(ops.max(x, axes, keepdims=True), 0)
    scale = ops.where(most > least, (most - least) / 255, 1)
    zero = round_away(-128 - least / scale)
    return ops.clip(round_away(zero + x * (1 / scale)), -128, 127).astype(np.int8), scale, zero.astype(INT32)


@kernel(*LAYERS, hybrid=True)
def dynamic_range_layer(call: Call) -> Sequence[Value] | None:
    layer = LAYERS[call.name]
    x, (w, grid) = call.inputs[layer.data], call.operand(layer.weights)
    if x is None or x.dtype != FLOAT32 or w.dtype != np.int8 or grid.zero.any() or call.options.get("adjoint_lhs"):
        return None
    if "CONV" in call.name:
        plain = call.name == "CONV_2D" and x.shape[-1] == w.shape[-1] and grid.scale.min() == grid.scale.max()
        codes, scale, zero = measured_codes(x, (1, 2, 3), asymmetric=not plain)
        ones = ops.full((1, *x.shape[1:]), 1, np.int8)
    else:
        flat = call.name == "FULLY_CONNECTED" and not call.options.get("keep_num_dims")
        rows = x.reshape(-1, w.shape[-1]) if flat else x
        asymmetric = call.options.get("asymmetric_quantize_inputs", False)
        codes, scale, zero = measured_codes(rows, (-1,), asymmetric)
        ones = ops.full((*[1] * (rows.ndim - 1), rows.shape[-1]), 1, np.int8)
    total = _sum_of_products(call, (codes, 0), (w, 0))
    if zero is not None:
        total = total - zero * _sum_of_products(call, (ones, 0), (w, 0))
    y, bias = total.astype(FLOAT32) * (scale * grid.scale.ravel()), call.given(layer.bias)
    return [fused(y if bias is None else y + bias, call.activation)]


def dense_on_codes(x: Value, zero: int, weights: Sequence[Value], dtype: DType = INT32) -> Value:
    """The integer product with several matrices of [outputs, inputs], whose results lie side by side."""
    rows, columns = x.reshape(-1, x.shape[-1]), ops.concatenate(weights).transpose(1, 0)
    return MatMul()(centred(rows, zero, dtype), columns.astype(dtype)).reshape(*x.shape[:-1], -1)


@kernel("RNN", "SVDF", "LSTM", hybrid=True)
@kernel(*(f"{way}DIRECTIONAL_SEQUENCE_{cell}" for way in ("UNI", "BI") for cell in ("RNN", "LSTM")), hybrid=True)
def dynamic_range_recurrent(call: Call) -> Sequence[Value] | None:
    if any(grid and (grid.dtype != np.int8 or grid.zero.any()) for grid in call.grids):
        return None

    def product(x: Value, weights: Sequence[Value]) -> Value:
        if not all(isinstance(each.node.primitive, Dequantize) for each in weights):
            raise ShapeError("Only some of its weights are quantised.")
        matrices, scales = ([each.node.inputs[at] for each in weights] for at in (0, 1))
        codes, scale, zero = measured_codes(x, (-1,), call.options.get("asymmetric_quantize_inputs", False))
        total = dense_on_codes(codes, 0, matrices)
        if zero is not None:
            total = total - zero * ops.sum(ops.concatenate(matrices).astype(INT32), 1)
        columns = [ops.broadcast_to(s.reshape(-1), w.shape[:1]) for s, w in zip(scales, matrices, strict=True)]
        return total.astype(FLOAT32) * (scale * ops.concatenate(columns))

    return call.apply(call.reals, product=product)


@kernel("GATHER", "EMBEDDING_LOOKUP", hybrid=True)
def look_up_rows(call: Call) -> Sequence[Value]:
    """Only the rows that are asked for are dequantised."""
    at = int(call.name == "EMBEDDING_LOOKUP")
    table, grid = call.operand(at)

    def rows(x: Value) -> Value:
        whole = ops.broadcast_to(x, table.shape)
        return x if x.size == 1 else call.apply([*call.inputs[:at], whole, *call.inputs[at + 1 :]])[0]

    (codes,) = call.apply(call.inputs)
    scale, zero = map(rows, grid.operands())
    return [(codes.astype(FLOAT32) - zero) * scale]
