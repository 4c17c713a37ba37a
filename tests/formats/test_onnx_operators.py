"""Each operator, in each version whose meaning differs, against ONNX Runtime."""

import itertools

import numpy as np
import pytest
from onnx import TensorProto
from onnx_models import (
    assert_agrees,
    assert_close,
    floats,
    ints,
    make_graph,
    make_model,
    node,
    normal,
    run_onnxruntime,
    run_strop,
    write,
)

from strop.formats import open_file

X, IMAGE, ROW = normal(2, 3, 4), normal(2, 4, 7, 6), normal(4)
WHOLE, MASK = (X * 5).astype(np.int32), X > 0
INDICES = np.random.default_rng(0).integers(-3, 3, (2, 2, 3))


class Fed:
    """An operand that is an input of the model. The first operand always is; the others are stored by default."""

    def __init__(self, array):
        self.array = array


def one_node(op_type, opset, operands, outputs, attributes):
    """A model and its feeds."""
    operands = [Fed(operands[0]), *operands[1:]]
    names = ["_" if each is None else f"x{at}" for at, each in enumerate(operands)]
    given = {name: each for name, each in zip(names, operands, strict=True) if each is not None}
    feeds = {name: each.array for name, each in given.items() if isinstance(each, Fed)}
    stored = {name: each for name, each in given.items() if name not in feeds}
    results = dict.fromkeys(f"y{at}" for at in range(outputs))
    nodes = [node(op_type, " ".join(names), " ".join(results), **attributes)]
    return make_model(nodes, feeds, results, stored, opset), feeds


def case(op_type, opset, *operands, outputs=1, **attributes):
    return pytest.param(op_type, opset, operands, outputs, attributes, id=f"{op_type}-{opset}")


def elementwise():
    anywhere = "Abs Asinh Ceil Cos Cosh Elu Erf Exp Floor HardSigmoid HardSwish Identity LeakyRelu Mish Neg Reciprocal"
    for op_type in f"{anywhere} Relu Round Selu Shrink Sigmoid Sign Sin Sinh Softplus Softsign Tan Tanh".split():
        yield case(op_type, 18, X)
    for op_type in ["Acosh", "Log", "Sqrt"]:
        yield case(op_type, 13, abs(X) + 1)
    for op_type in ["Add", "Sub", "Mul", "Div", "Min", "Max", "Equal", "Less", "Greater", "GreaterOrEqual"]:
        yield case(op_type, 16, X, ROW)
        yield case(op_type, 16, WHOLE, np.int32([2, -3, 1, 4]))
    for op_type in ["And", "Or", "Xor"]:
        yield case(op_type, 7, MASK, ROW > 0)
    for op_type in ["Softmax", "LogSoftmax", "Hardmax"]:
        yield from (case(op_type, opset, X, **axis) for opset in (11, 13) for axis in ({}, {"axis": 1}, {"axis": -1}))
    yield case("Atanh", 9, np.tanh(X))
    yield case("Celu", 12, X, alpha=2.0)
    yield case("ThresholdedRelu", 10, X, alpha=0.3)
    yield case("PRelu", 9, IMAGE, normal(4, 1, 1))
    yield from (case("Gelu", 20, X, approximate=kind) for kind in ("none", "tanh"))
    yield from (case(op_type, 13, X, ROW, X) for op_type in ("Sum", "Mean"))
    yield from (case(op_type, 13, floats(1, np.nan, np.inf, -np.inf)) for op_type in ("IsNaN", "IsInf"))
    yield case("IsInf", 13, floats(1, np.inf, -np.inf), detect_negative=0)
    yield case("Clip", 7, X, min=-0.5)
    yield case("Clip", 13, X, None, np.float32(0.5))
    yield case("Clip", 13, WHOLE, np.int32(-2), np.int32(3))
    yield case("Clip", 13, X, Fed(np.array(-0.2, np.float32)), np.float32(0.5))
    yield case("Pow", 13, X, ints(3))
    yield case("Pow", 13, abs(X), Fed(ROW))
    yield case("Pow", 13, WHOLE, np.int32(2))
    yield from (case("Mod", 13, WHOLE, np.int32([2, -3, 5, -4]), fmod=fmod) for fmod in (0, 1))
    yield from (case("Cast", 13, X * 3, to=to) for to in (TensorProto.INT64, TensorProto.BOOL, TensorProto.DOUBLE))
    yield case("CastLike", 15, WHOLE, ROW)
    yield case("Where", 16, MASK, X, ROW)
    yield case("Not", 13, MASK)
    yield case("Dropout", 7, X, ratio=0.3)
    yield case("Dropout", 13, X, np.float32(0.3), np.bool_(False), outputs=2)


def movement():
    yield case("Shape", 15, IMAGE, start=1, end=-1)
    yield case("Size", 13, IMAGE)
    yield case("Reshape", 7, X, ints(0, -1, 2))
    yield case("Reshape", 14, normal(0, 3), ints(3, 0), allowzero=1)
    yield from (case("Flatten", 13, X, axis=axis) for axis in (0, 2, 3, -1))
    yield case("Squeeze", 11, X[:1, :1])
    yield case("Squeeze", 11, X[:1, :1], axes=[-2])
    yield case("Squeeze", 13, X[:1, :1], ints(0))
    yield case("Unsqueeze", 11, X, axes=[-1, 1])
    yield case("Unsqueeze", 13, X, ints(3, 0))
    yield case("Transpose", 13, X)
    yield case("Transpose", 13, X, perm=[1, 2, 0])
    yield case("Expand", 13, X[:, :1], ints(2, 1, 5, 1))
    yield case("Tile", 13, X, ints(2, 1, 3))
    yield case("Concat", 13, X, X[:, :0], Fed(X[:, :2]), axis=-2)
    yield case("Split", 11, X, outputs=2, axis=2, split=[1, 3])
    yield case("Split", 13, X, outputs=3, axis=1)
    yield case("Split", 13, X, ints(3, 1), outputs=2, axis=-1)
    yield case("Split", 18, IMAGE, outputs=3, axis=2, num_outputs=3)
    yield case("Slice", 9, X, starts=[1, -3], ends=[1000, -1], axes=[0, 2])
    yield case("Slice", 13, X, ints(0, 1), ints(1, 2**63 - 1))
    yield case("Slice", 13, IMAGE, ints(-1, 1), ints(-(2**63), 99), ints(2, -1), ints(-2, 3))
    yield case("Slice", 13, X, ints(-9), ints(-99), ints(2), ints(-1))
    yield case("Slice", 13, X, ints(3), ints(1), ints(2))
    yield case("Pad", 7, X, pads=[0, 1, 2, 0, 0, 1], value=1.5)
    yield case("Pad", 13, X, ints(0, -1, 2, 1, 2, -1), floats(7))
    yield case("Pad", 13, X, ints(0, 1, 2, 1, 2, 0), Fed(np.array(3, np.float32)))
    yield from (case("Pad", 19, X, ints(2, 1, 0, 3), None, ints(1, -1), mode=m) for m in ("reflect", "edge", "wrap"))
    yield from (case("DepthToSpace", 13, normal(2, 8, 2, 3), blocksize=2, mode=mode) for mode in ("DCR", "CRD"))
    yield case("SpaceToDepth", 13, normal(2, 3, 4, 6), blocksize=2)
    yield case("EyeLike", 9, normal(3, 4), k=1)


def indexing():
    yield case("Gather", 13, X, Fed(INDICES), axis=1)
    yield case("Gather", 13, X, np.int64(-1), axis=2)
    yield case("GatherElements", 13, X, Fed(INDICES), axis=1)
    yield case("GatherND", 13, X, Fed(np.array([[1, -1], [0, 2], [-2, 0]])))
    yield case("GatherND", 13, X, Fed(INDICES[..., :2]), batch_dims=1)
    for reduction in ("none", "add"):
        yield case(
            "ScatterElements", 16, X, Fed(np.array([[[2, -1], [0, 1]]])), X[:1, :2, 2:], axis=2, reduction=reduction
        )
        yield case("ScatterND", 16, X, Fed(np.array([[1, -1], [0, 1]])), normal(2, 4), reduction=reduction)
    yield case("OneHot", 11, INDICES, np.int64(3), floats(-1, 2), axis=1)
    yield case("Trilu", 14, X)
    yield case("Trilu", 14, X, np.int64(-1), upper=0)
    yield case("ReverseSequence", 10, X, Fed(ints(2, 3)), batch_axis=0, time_axis=1)


def reductions():
    for kind in ["L1", "L2", "LogSum", "LogSumExp", "Max", "Mean", "Min", "Prod", "Sum", "SumSquare"]:
        x = abs(X) if kind == "LogSum" else X
        yield case(f"Reduce{kind}", 11, x, axes=[0, -1], keepdims=0)
        yield case(f"Reduce{kind}", 18, x, ints(1))
    yield case("ReduceMean", 13, WHOLE)
    yield case("ReduceSum", 13, X, noop_with_empty_axes=1)
    yield case("ArgMax", 13, WHOLE // 4, axis=2, keepdims=0, select_last_index=1)
    yield case("ArgMin", 7, X)
    for exclusive, reverse in itertools.product((0, 1), repeat=2):
        yield case("CumSum", 14, IMAGE, np.int64(-2), exclusive=exclusive, reverse=reverse)


def products():
    yield case("MatMul", 13, X, normal(4, 5))
    yield case("MatMul", 13, ROW, Fed(normal(2, 4, 5)))
    yield case("Gemm", 7, normal(4, 3), normal(5, 4), normal(1, 5), alpha=0.5, beta=2.0, transA=1, transB=1)
    yield case("Gemm", 13, normal(3, 4), normal(4, 5))
    yield case("Einsum", 12, normal(2, 3, 4, 5), normal(2, 6, 4, 5), equation="bqhd,bkhd->bhqk")
    yield case("Einsum", 12, X, normal(1, 4, 5), equation="...ij, ...jk")
    yield case("Einsum", 12, normal(2, 3, 3), equation="bii->ib")
    yield case("Einsum", 12, normal(3, 4), normal(4, 5), normal(5, 2), equation="ij,jk,kl->l")
    yield case("Einsum", 12, ROW, normal(3), equation="j,i")
    q, k, v = normal(2, 4, 3, 8), Fed(normal(2, 2, 5, 8)), Fed(normal(2, 2, 5, 6))
    yield case("Attention", 23, q, k, v, is_causal=1, scale=0.2)
    yield case("Attention", 23, q, k, v, Fed(normal(3, 5) > -1))
    yield case("Attention", 23, q, k, v, normal(3, 7), normal(2, 2, 2, 8), normal(2, 2, 2, 6), outputs=3)
    yield case("Attention", 23, normal(2, 3, 8), normal(2, 5, 8), normal(2, 5, 4), q_num_heads=2, kv_num_heads=2)
    tables = normal(9, 2), normal(9, 2, seed=1), Fed(np.array([[0, 1, 2], [8, 4, 5]]))
    yield case("RotaryEmbedding", 23, q, *tables, rotary_embedding_dim=4)
    yield case("RotaryEmbedding", 23, normal(2, 3, 8), *tables, interleaved=1, num_heads=2)


def norms():
    scale, bias, mean = (normal(4, seed=seed) for seed in range(3))
    yield from (case("BatchNormalization", 15, x, scale, bias, mean, abs(bias)) for x in (IMAGE, normal(3, 4)))
    yield case("BatchNormalization", 7, X, *[abs(normal(3, 4, seed=seed)) for seed in range(4)], spatial=0)
    yield case("InstanceNormalization", 7, IMAGE, scale, bias, epsilon=0.1)
    yield case("GroupNormalization", 21, IMAGE, scale, bias, num_groups=2)
    yield case("LayerNormalization", 17, X, normal(3, 4), bias, axis=1, outputs=3)
    yield case("LayerNormalization", 17, X, scale)
    yield case("RMSNormalization", 23, X, scale)
    yield case("MeanVarianceNormalization", 13, IMAGE)
    yield from (case("LpNormalization", 13, X * MASK, p=p, axis=0) for p in (1, 2))
    yield case("LRN", 13, IMAGE, size=3, alpha=0.5)


def windows():
    placements = [
        {},
        {"strides": [2, 1], "pads": [1, 0, 2, 1]},
        {"strides": [2, 2], "auto_pad": "SAME_UPPER"},
        {"strides": [1, 2], "auto_pad": "SAME_LOWER"},
        {"strides": [3, 2], "auto_pad": "VALID"},
        {"dilations": [2, 1], "pads": [1, 1, 0, 1]},
    ]
    for placement in placements:
        yield case("Conv", 11, IMAGE, normal(6, 2, 3, 2), normal(6), group=2, **placement)
        yield case("ConvTranspose", 11, IMAGE, normal(4, 3, 3, 2), normal(6), group=2, **placement)
        for op_type, ceil_mode in itertools.product(("MaxPool", "AveragePool", "LpPool"), (0, 1)):
            yield case(op_type, 19, IMAGE, kernel_shape=[3, 2], ceil_mode=ceil_mode, **placement)
    for ceil_mode in (0, 1):
        padded = {"kernel_shape": [3, 3], "strides": [2, 2], "pads": [1, 1, 1, 1], "ceil_mode": ceil_mode}
        yield case("AveragePool", 19, IMAGE, count_include_pad=1, **padded)
    yield case("MaxPool", 22, normal(1, 2, 5), kernel_shape=[2], strides=[2], pads=[1, 1], ceil_mode=1)
    yield case("Conv", 7, X, normal(5, 3, 2))
    yield case("Conv", 11, normal(1, 2, 3, 4, 5), normal(3, 2, 2, 2, 2), pads=[1] * 6)
    filters = normal(4, 2, 3, 3)
    yield case("ConvTranspose", 11, IMAGE, filters, strides=[2, 3], pads=[1, 0, 1, 0], output_padding=[1, 2])
    yield case("ConvTranspose", 11, IMAGE, filters, strides=[2, 2], output_shape=[14, 14])
    yield from (case(f"Global{kind}Pool", 13, IMAGE) for kind in ("Average", "Max", "Lp"))


def resizing():
    scales = floats(1, 1, 2, 0.6)
    transforms = ("half_pixel", "pytorch_half_pixel", "align_corners", "asymmetric", "half_pixel_symmetric")
    for mode, transform in itertools.product(("nearest", "linear", "cubic"), transforms):
        yield case("Resize", 19, IMAGE, None, scales, mode=mode, coordinate_transformation_mode=transform)
        yield case(
            "Resize", 19, IMAGE, None, None, ints(2, 4, 3, 9), mode=mode, coordinate_transformation_mode=transform
        )
    for rounding in ("round_prefer_ceil", "floor", "ceil"):
        yield case("Resize", 11, IMAGE, floats(), floats(), ints(2, 4, 14, 3), nearest_mode=rounding)
    yield case("Resize", 18, IMAGE, None, floats(0.5, 0.4), axes=[2, 3], mode="linear", antialias=1, exclude_outside=1)
    yield case("Resize", 18, IMAGE, None, scales, mode="cubic", cubic_coeff_a=-0.5, exclude_outside=1)
    yield case("Resize", 18, IMAGE, None, None, ints(9, 9), axes=[2, 3], keep_aspect_ratio_policy="not_larger")
    for mode in ("nearest", "linear"):
        yield case("Resize", 10, IMAGE, scales, mode=mode)
        yield case("Upsample", 9, IMAGE, floats(1, 1, 2, 1.5), mode=mode)
        yield case("Upsample", 7, IMAGE, scales=[1.0, 1.0, 3.0, 2.0], mode=mode)


def recurrent_operands(op_type, sides):
    """For 5 steps of 3 sequences, with 4 features and 6 hidden units."""
    width = 6 * {"RNN": 1, "GRU": 3, "LSTM": 4}[op_type]
    weights = [normal(sides, width, 4) / 2, normal(sides, width, 6) / 2, normal(sides, 2 * width)]
    states = [Fed(normal(sides, 3, 6, seed=seed)) for seed in range(2 if op_type == "LSTM" else 1)]
    return normal(5, 3, 4), *weights, Fed(np.int32([5, 2, 4])), *states


def recurrent():
    for op_type, direction in itertools.product(("RNN", "GRU", "LSTM"), ("forward", "reverse", "bidirectional")):
        operands = recurrent_operands(op_type, 2 if direction == "bidirectional" else 1)
        common = {"hidden_size": 6, "direction": direction, "outputs": len(operands) - 4}
        yield case(op_type, 7, *operands[:3], **common)
        yield case(op_type, 14, *operands, clip=0.8, **common)
    both = {"hidden_size": 6, "direction": "bidirectional", "outputs": 2}
    yield case("GRU", 14, *recurrent_operands("GRU", 2), linear_before_reset=1, **both)
    yield case("RNN", 14, *recurrent_operands("RNN", 2), activations=["Relu", "Softsign"], **both)
    lstm = recurrent_operands("LSTM", 2)
    yield case("LSTM", 14, *lstm, normal(2, 18), **both)
    yield case("LSTM", 14, *lstm, input_forget=1, **both)
    names = ["HardSigmoid", "Tanh", "LeakyRelu", "Sigmoid", "ScaledTanh", "Tanh"]
    parameters = {"activation_alpha": [0.3, 0.1, 0.7], "activation_beta": [0.4, 1.5]}
    yield case("LSTM", 14, *lstm, activations=names, **parameters, **both)


SUBJECTS = (elementwise, movement, indexing, reductions, products, norms, windows, resizing, recurrent)


@pytest.mark.parametrize(
    ("op_type", "opset", "operands", "outputs", "attributes"), [each for subject in SUBJECTS for each in subject()]
)
def test_operator_agrees_with_onnxruntime(tmp_path, op_type, opset, operands, outputs, attributes):
    model, feeds = one_node(op_type, opset, operands, outputs, attributes)
    assert_agrees(write(model, tmp_path), feeds)


def test_batch_first_layout_is_the_transposed_layer(tmp_path):
    """ONNX Runtime has no batch-first layout, so it judges the time-first layer."""
    x, *weights, lengths, h, c = recurrent_operands("LSTM", 2)
    attributes = {"hidden_size": 6, "direction": "bidirectional"}
    model, feeds = one_node("LSTM", 14, [x, *weights, lengths, h, c], 3, attributes)
    sequence, *states = run_onnxruntime(write(model, tmp_path), feeds)
    swapped = [x.swapaxes(0, 1), *weights, lengths, h.array.swapaxes(0, 1), c.array.swapaxes(0, 1)]
    model, feeds = one_node("LSTM", 14, swapped, 3, attributes | {"layout": 1})
    expected = [sequence.transpose(2, 0, 1, 3), *(each.swapaxes(0, 1) for each in states)]
    assert_close(run_strop(open_file(write(model, tmp_path)), feeds), expected)


@pytest.mark.parametrize("length", [3, 5])
def test_shape_arithmetic_follows_the_call_and_chooses_a_branch(tmp_path, length):
    def branch(op_type, seed):  # both use the same names, for different things
        return make_graph([node(op_type, "x w", "z")], {}, {"z": ["n"]}, {"w": normal(1, seed=seed)})

    nodes = [
        node("Shape", "x", "shape"),
        node("Squeeze", "shape", "length"),
        node("Constant", "", "three", value_int=3),
        node("Equal", "length three", "short"),
        node("If", "short", "chosen", then_branch=branch("Add", 0), else_branch=branch("Mul", 1)),
        node("Range", "length three minus_one", "countdown"),
        node("ConstantOfShape", "shape", "twos", value=floats(2)),
        node("Mul", "chosen twos", "y"),
    ]
    model = make_model(nodes, {"x": ["n"]}, {"y": None, "countdown": None}, {"minus_one": np.int64(-1)})
    assert_agrees(write(model, tmp_path), {"x": normal(length)})
