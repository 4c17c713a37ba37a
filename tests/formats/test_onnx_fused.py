"""ONNX Runtime's fused operators, and the options of sampling operators, against ONNX Runtime."""

import itertools

import numpy as np
import pytest
from onnx import helper
from onnx_models import assert_agrees, floats, ints, make_model, node, normal, write

X, ROW, IMAGE = normal(2, 5, 8), normal(8), normal(2, 3, 6, 7)
MASK = np.int32([[1, 1, 1, 0, 0], [1, 1, 1, 1, 1]])
IDS, TABLE = np.int32([[0, 3, 2, 1, 1], [4, 4, 0, 1, 2]]), normal(6, 8)
KEYS, PAST, ANGLES = normal(2, 5, 8, seed=1), normal(2, 2, 3, 4), normal(9, 8)


def case(op_type, *operands, outputs="y", domain="com.microsoft", **attributes):
    return pytest.param(op_type, domain, operands, outputs, attributes, id=op_type)


def fused():
    filters = normal(4, 3, 3, 3)
    for name, numbers in {"Relu": [], "Clip": [0.0, 1.5], "HardSigmoid": [0.2, 0.4], "LeakyRelu": [0.1]}.items():
        settings = {"activation_params": numbers} if numbers else {}
        yield case("FusedConv", IMAGE, filters, normal(4), normal(2, 4, 4, 5), activation=name, **settings)
    yield case("FusedGemm", X[0], TABLE, normal(6), transB=1, activation="LeakyRelu", activation_alpha=0.3)
    yield case("FusedMatMul", X, KEYS, transB=1, alpha=0.5)
    yield case("FusedMatMul", normal(5, 2, 3), normal(5, 2, 4), transA=1, transBatchA=1, transBatchB=1)
    yield from (case(name, X) for name in ("Gelu", "FastGelu", "QuickGelu"))
    yield from (case(name, X, ROW) for name in ("BiasGelu", "FastGelu"))
    yield case("SimplifiedLayerNormalization", X, ROW, domain="", epsilon=1e-3)
    yield case("SkipLayerNormalization", X, KEYS, ROW, -ROW, ROW * 2, outputs="y _ _ total", epsilon=1e-3)
    yield case("SkipSimplifiedLayerNormalization", X, KEYS, ROW, outputs="y _ _ total", epsilon=1e-3)
    yield case("EmbedLayerNormalization", IDS, MASK, TABLE, -TABLE, TABLE[:2], ROW, ROW, MASK, outputs="y lengths sum")
    yield case("EmbedLayerNormalization", IDS, None, TABLE, -TABLE, None, ROW, ROW, MASK, outputs="y lengths")


def attention():
    packed = X, normal(8, 24), normal(24)
    for mask in (None, MASK, np.int32([3, 5]), np.int32([4, 5, 1, 2]), (normal(2, 5, 5) > -1).astype(np.int32)):
        yield case("Attention", *packed, mask, num_heads=2)
    yield case("Attention", *packed, None, None, normal(1, 2, 5, 5), num_heads=2, scale=0.3)
    yield case("Attention", *packed, None, np.stack([PAST, -PAST]), outputs="y now", num_heads=2, unidirectional=1)
    yield case("Attention", *packed, num_heads=2, qkv_hidden_sizes=[6, 6, 12])
    yield case("MultiHeadAttention", X, KEYS, -KEYS, normal(24), MASK, normal(2, 2, 5, 5), num_heads=2)
    yield case("MultiHeadAttention", X, PAST, -PAST, num_heads=2)
    both = X, KEYS, -KEYS, None, None, None, PAST, -PAST
    yield case("MultiHeadAttention", *both, outputs="y keys values", num_heads=2, unidirectional=1)
    for at, interleaved in itertools.product([IDS.astype(np.int64), ints(2)], [0, 1]):
        yield case("RotaryEmbedding", X, at, np.cos(ANGLES[:, :2]), np.sin(ANGLES[:, :2]), interleaved=interleaved)
    q, k, cache = normal(1, 3, 64), normal(1, 3, 32), normal(1, 2, 4, 16)
    grouped = q, k, -k, cache, -cache, np.int32([6]), np.array(7, np.int32)
    heads = {"num_heads": 4, "kv_num_heads": 2, "outputs": "y keys values"}
    yield case("GroupQueryAttention", *grouped, **heads, local_window_size=3, softcap=2.0)
    yield case("GroupQueryAttention", *grouped, np.cos(ANGLES), np.sin(ANGLES), **heads, do_rotary=1)


def sampling():
    for mode, padding, corners in itertools.product(
        ["linear", "nearest", "cubic"], ["zeros", "border", "reflection"], [0, 1]
    ):
        grid = normal(2, 4, 5, 2) if mode != "cubic" else np.tanh(normal(2, 4, 5, 2))
        yield case("GridSample", IMAGE, grid, domain="", mode=mode, padding_mode=padding, align_corners=corners)
    boxes = floats(0.5, 1, 9, 8, -3, 2, 4, 3, 5, 5, 20, 14).reshape(3, 4)
    for mode, ratio in itertools.product(["avg", "max"], [0, 2]):
        settings = {"mode": mode, "sampling_ratio": ratio, "output_height": 2, "output_width": 3, "spatial_scale": 0.5}
        yield case("RoiAlign", IMAGE, boxes, ints(1, 0, 1), domain="", **settings)
    yield case("Resize", normal(1, 1, 3, 120), None, None, ints(1, 1, 3, 4), domain="", mode="linear", antialias=1)
    yield case("AffineGrid", normal(1, 2, 3), ints(1, 2, 4, 5), domain="")
    yield case("MaxPool", IMAGE, outputs="y at", domain="", kernel_shape=[3, 2], strides=[2, 2], pads=[1, 0, 1, 1])
    yield case("STFT", normal(2, 1500, 1), np.array(160), np.hanning(512).astype(np.float32), domain="")
    for transform, rows in itertools.product(["NONE", "LOGISTIC", "SOFTMAX"], [1, 2]):
        line = {"coefficients": normal(rows * 8).tolist(), "intercepts": [0.5, -0.5][:rows], "classlabels_ints": [4, 7]}
        yield case("LinearClassifier", X[0], outputs="y p", domain="ai.onnx.ml", post_transform=transform, **line)
    yield from (case("Normalizer", X[0], domain="ai.onnx.ml", norm=norm) for norm in ("MAX", "L1", "L2"))
    yield case("Scaler", X[0], domain="ai.onnx.ml", offset=ROW.tolist(), scale=(ROW * 2).tolist())


@pytest.mark.parametrize(
    ("op_type", "domain", "operands", "outputs", "attributes"), [*fused(), *attention(), *sampling()]
)
def test_agrees_with_onnxruntime(op_type, domain, operands, outputs, attributes, tmp_path):
    names = ["_" if each is None else f"x{at}" for at, each in enumerate(operands)]
    stored = {name: each for name, each in zip(names[1:], operands[1:], strict=True) if each is not None}
    feeds, results = {"x0": operands[0].copy()}, dict.fromkeys(name for name in outputs.split() if name != "_")
    model = make_model(
        [node(op_type, " ".join(names), outputs, domain=domain, **attributes)], feeds, results, stored, 20
    )
    model.opset_import.extend(helper.make_opsetid(name, 1) for name in ("com.microsoft", "ai.onnx.ml"))
    assert_agrees(write(model, tmp_path), feeds, 1e-4)
