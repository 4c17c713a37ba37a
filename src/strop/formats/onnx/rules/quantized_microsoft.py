"""The quantised operators that ONNX Runtime's quantiser and optimiser add."""

import math
from collections.abc import Callable
from typing import Any, Literal

from strop.errors import ShapeError
from strop.formats.onnx.packed import block_zeros, unpacked
from strop.formats.onnx.registry import Floats, Ints, Setting, Strings, find_rule, onnx_rule
from strop.formats.onnx.rules import activations, products, recurrent, windows
from strop.formats.onnx.rules.quantized import MICROSOFT, UINT8, along, coded, dynamic_quantize_linear, real
from strop.graph import ops
from strop.graph.core import Value, Values


def _binary(name: str, function: Callable[[Value, Value], Value]) -> None:
    @onnx_rule(name, domain=MICROSOFT)
    def rule(
        a: Value,
        a_scale: Setting,
        a_zero: Setting | None = None,
        b: Value | None = None,
        b_scale: Setting | None = None,
        b_zero: Setting | None = None,
        y_scale: Setting | None = None,
        y_zero: Setting | None = None,
    ) -> Value:
        y = function(real(a, a_scale, a_zero), real(_given(b), _given(b_scale), b_zero))
        return coded(y, _given(y_scale), y_zero, a.dtype)


def _given(x: Value | None) -> Value:
    """For a required input that follows an optional one."""
    if x is None:
        raise ShapeError("One of its tensors or scales is missing.")
    return x


_binary("QLinearAdd", ops.add)
_binary("QLinearMul", ops.multiply)


def _through(function: Callable[[Value], Value], x: Value, *settings: Value | None, channels_last: int = 0) -> Value:
    """`function` between the scale and zero point of `x` and those of the result."""
    x_scale, x_zero, y_scale, y_zero = settings
    y = function(real(windows.channels_first(x) if channels_last else x, _given(x_scale), x_zero))
    return coded(windows.channels_last(y) if channels_last else y, _given(y_scale), y_zero, x.dtype)


@onnx_rule("QLinearSigmoid", domain=MICROSOFT)
def sigmoid(
    x: Value, scale: Setting, zero: Setting | None = None, y_scale: Setting | None = None, y_zero: Setting | None = None
) -> Value:
    return _through(ops.sigmoid, x, scale, zero, y_scale, y_zero)


@onnx_rule("QLinearLeakyRelu", domain=MICROSOFT)
def leaky_relu(
    x: Value,
    scale: Setting,
    zero: Setting | None = None,
    y_scale: Setting | None = None,
    y_zero: Setting | None = None,
    *,
    alpha: float = 0.01,
) -> Value:
    return _through(lambda x: activations.leaky_relu(x, alpha=alpha), x, scale, zero, y_scale, y_zero)


@onnx_rule("QLinearSoftmax", domain=MICROSOFT)
def softmax(
    x: Value,
    scale: Setting,
    zero: Setting | None = None,
    y_scale: Setting | None = None,
    y_zero: Setting | None = None,
    *,
    opset: int,
    axis: int = -1,
) -> Value:
    rule = find_rule("", "Softmax", max(opset, 1))
    assert rule is not None
    return _through(lambda x: rule.function(x, axis=axis), x, scale, zero, y_scale, y_zero)  # type: ignore[arg-type,return-value]


@onnx_rule("QLinearGlobalAveragePool", domain=MICROSOFT)
def global_average_pool(
    x: Value, scale: Setting, zero: Setting, y_scale: Setting, y_zero: Setting, *, channels_last: int = 0
) -> Value:
    return _through(windows.global_average_pool, x, scale, zero, y_scale, y_zero, channels_last=channels_last)


@onnx_rule("QLinearAveragePool", domain=MICROSOFT)
def average_pool(
    x: Value,
    scale: Setting,
    zero: Setting | None = None,
    y_scale: Setting | None = None,
    y_zero: Setting | None = None,
    *,
    kernel_shape: Ints,
    auto_pad: windows.AutoPad = "NOTSET",
    ceil_mode: int = 0,
    channels_last: int = 0,
    count_include_pad: int = 0,
    pads: Ints = (),
    strides: Ints = (),
) -> Value:
    window: dict[str, Any] = {"kernel_shape": kernel_shape, "auto_pad": auto_pad, "pads": pads, "strides": strides}

    def pool(x: Value) -> Value:
        return windows.average_pool(x, ceil_mode=ceil_mode, count_include_pad=count_include_pad, **window)

    return _through(pool, x, scale, zero, y_scale, y_zero, channels_last=channels_last)


@onnx_rule("QLinearConcat", domain=MICROSOFT)
def concatenate(y_scale: Setting, y_zero: Setting, *triples: Value, axis: int) -> Value:
    parts = [real(*triple) for triple in zip(triples[::3], triples[1::3], triples[2::3], strict=True)]
    return ops.concatenate([coded(x, y_scale, y_zero, UINT8) for x in parts], axis)


@onnx_rule("QLinearWhere", domain=MICROSOFT)
def where(
    condition: Value,
    a: Value,
    a_scale: Setting,
    a_zero: Setting,
    b: Value,
    b_scale: Setting,
    b_zero: Setting,
    y_scale: Setting,
    y_zero: Setting,
) -> Value:
    return coded(ops.where(condition, real(a, a_scale, a_zero), real(b, b_scale, b_zero)), y_scale, y_zero, UINT8)


@onnx_rule("QGemm", domain=MICROSOFT)
def gemm(
    a: Value,
    a_scale: Setting,
    a_zero: Setting,
    b: Value,
    b_scale: Setting,
    b_zero: Setting,
    bias: Value | None = None,
    y_scale: Setting | None = None,
    y_zero: Setting | None = None,
    *,
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Value:
    """With no scale for it, the result is in floats."""
    a_scale = a_scale if alpha == 1 else a_scale * alpha
    bias = None if bias is None else real(bias, a_scale * b_scale, None, -1)
    a, b = real(a, a_scale, a_zero), real(b, b_scale, b_zero, 0 if transB else 1)
    y = products.gemm(a, b, bias, transA=transA, transB=transB)
    return y if y_scale is None else coded(y, y_scale, y_zero, UINT8)


@onnx_rule("MatMulIntegerToFloat", domain=MICROSOFT)
def matmul_to_float(
    a: Value,
    b: Value,
    a_scale: Setting,
    b_scale: Setting,
    a_zero: Setting | None = None,
    b_zero: Setting | None = None,
    bias: Value | None = None,
) -> Value:
    y = (real(a, a_scale, a_zero, -2) @ real(b, b_scale, b_zero, -1)).astype(a_scale.dtype)
    return y if bias is None else y + bias


@onnx_rule("DynamicQuantizeMatMul", domain=MICROSOFT)
def dynamic_matmul(
    a: Value, b: Value, b_scale: Setting, b_zero: Setting | None = None, bias: Value | None = None
) -> Value:
    a, a_scale, a_zero = dynamic_quantize_linear(a)
    return matmul_to_float(a, b, a_scale, b_scale, a_zero, b_zero, bias)


@onnx_rule("DynamicQuantizeLSTM", domain=MICROSOFT)
def dynamic_lstm(
    x: Value,
    weights: Value,
    recurrence: Value,
    bias: Value | None = None,
    lengths: Value | None = None,
    initial_h: Value | None = None,
    initial_c: Value | None = None,
    peepholes: Value | None = None,
    w_scale: Setting | None = None,
    w_zero: Setting | None = None,
    r_scale: Setting | None = None,
    r_zero: Setting | None = None,
    *,
    activation_alpha: Floats = (),
    activation_beta: Floats = (),
    activations: Strings = (),
    clip: float = math.inf,
    direction: recurrent.Direction = "forward",
    hidden_size: int | None = None,
    input_forget: int = 0,
) -> Values:
    """The input is quantised as ONNX Runtime does it. The hidden state stays in floats, which is more exact."""

    def matrices(codes: Value, scale: Value | None, zero: Value | None) -> Value:
        scale, zero = (_given(each).reshape(codes.shape[0], 1, -1) for each in (scale, zero))
        return real(codes, scale, zero).transpose(0, 2, 1)

    codes, scale, zero = dynamic_quantize_linear(x)
    return recurrent.lstm(
        real(codes, scale, zero),
        matrices(weights, w_scale, w_zero),
        matrices(recurrence, r_scale, r_zero),
        *(bias, lengths, initial_h, initial_c, peepholes),
        activation_alpha=activation_alpha,
        activation_beta=activation_beta,
        activations=activations,
        clip=clip,
        direction=direction,
        hidden_size=hidden_size,
        input_forget=input_forget,
    )


@onnx_rule("MatMulNBits", domain=MICROSOFT)
def matmul_blocks(
    a: Value,
    packed: Value,
    scales: Setting,
    zeros: Setting | None = None,
    groups: Setting | None = None,
    bias: Value | None = None,
    *,
    K: int,
    N: int,
    block_size: int,
    bits: Literal[2, 4, 8] = 4,
    accuracy_level: int = 0,  # the least precision that the file allows
    weight_prepacked: Literal[0] = 0,
) -> Value:
    codes, scales = packed.reshape(N, -1), scales.reshape(N, -1)
    if codes.size < scales.size * block_size:  # training hands its codes over one to a byte
        codes = unpacked(codes, bits)
    codes, zeros = codes[:, :K], block_zeros(zeros, scales, bits)
    if groups is None:
        weights = real(codes, scales, zeros, 1, block_size)
    else:
        weights = real(codes, ops.take(scales, groups[:K], 1), ops.take(zeros, groups[:K], 1))
    y = a @ weights.astype(a.dtype).transpose(1, 0)
    return y if bias is None else y + bias


@onnx_rule("GatherBlockQuantized", domain=MICROSOFT)
def gather_blocks(
    table: Value,
    indices: Value,
    scales: Setting,
    zeros: Setting | None = None,
    *,
    bits: Literal[2, 4, 8] = 4,
    block_size: int = 128,
    gather_axis: int = 0,
    quantize_axis: int = 1,
) -> Value:
    if table.dtype == UINT8:
        table, zeros = unpacked(table, bits), block_zeros(zeros, scales, bits)
    zeros = ops.zeros_like(scales) if zeros is None else zeros
    spread = (ops.broadcast_to(along(each, table, quantize_axis, block_size), table.shape) for each in (scales, zeros))
    codes, scale, zero = (ops.take(each, indices, gather_axis) for each in (table, *spread))
    return real(codes, scale, zero, -1).astype(scales.dtype)
