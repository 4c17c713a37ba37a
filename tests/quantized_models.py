"""Small float ONNX models, and what ONNX Runtime's own quantiser makes of them."""

import logging

import numpy as np
import onnxruntime
from onnx_models import floats, ints, make_model, node, normal, write
from onnxruntime import quantization as ort

CLASSES = 4
# On x86 without VNNI, ONNX Runtime's products of uint8 and int8 overflow unless the weights have 7 bits.
FORMS = {
    "qdq": ("QDQ", "QUInt8", "QUInt8", {}),
    "qdq channels": ("QDQ", "QInt8", "QInt8", {"per_channel": True, "reduce_range": True}),
    "qdq 16 bits": ("QDQ", "QInt16", "QInt16", {}),
    "qdq 4-bit weights": ("QDQ", "QUInt8", "QInt4", {}),
    "qdq float weights": ("QDQ", "QUInt8", "QUInt8", {"extra_options": {"AddQDQPairToWeight": True}}),
    "operators": ("QOperator", "QUInt8", "QUInt8", {}),
    "operators channels": ("QOperator", "QInt8", "QInt8", {"per_channel": True, "reduce_range": True}),
    "dynamic": (None, None, "QUInt8", {}),
    "dynamic channels": (None, None, "QInt8", {"per_channel": True, "reduce_range": True}),
}


def pictures(count, seed=0):
    """Noise, with one quarter of the picture brighter. The label says which."""
    random = np.random.default_rng(seed)
    x, y = random.normal(0, 0.5, (count, 3, 8, 8)).astype(np.float32), random.integers(0, CLASSES, count)
    for picture, label in zip(x, y, strict=True):
        picture[:, label // 2 * 4 :, label % 2 * 4 :][:, :4, :4] += 1
    return x, y


def convolutional(folder, batch="n", gemm=True):
    """Every operator that the quantiser has an integer form for."""
    head = [node("Gemm", "flat wd bd", "logits", transB=1)]
    if not gemm:
        head = [node("MatMul", "flat wd", "product"), node("Add", "product bd", "logits")]
    nodes = [
        node("Conv", "x w1 b1", "c1", pads=[1] * 4),
        node("Relu", "c1", "r1"),
        node("Conv", "r1 w2 b2", "c2", pads=[1] * 4, group=8),
        node("LeakyRelu", "c2", "r2", alpha=0.2),
        node("Add", "r1 r2", "sum"),
        node("GlobalAveragePool", "sum", "squeezed"),
        node("Sigmoid", "squeezed", "gate"),
        node("Mul", "sum gate", "gated"),
        node("MaxPool", "gated", "most", kernel_shape=[2, 2], strides=[2, 2]),
        node("AveragePool", "gated", "mean", kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4),
        node("Concat", "most mean", "both", axis=1),
        node("Reshape", "both shape", "flat"),
        *head,
        node("Softmax", "logits", "y"),
    ]
    dense = normal(CLASSES, 256) / 16
    stored = {"w1": normal(8, 3, 3, 3) / 5, "b1": normal(8) / 5, "w2": normal(8, 1, 3, 3) / 3, "b2": normal(8, seed=1)}
    stored |= {"wd": dense if gemm else dense.T.copy(), "bd": floats(0.1, 0, -0.1, 0.2), "shape": ints(-1, 256)}
    return write(make_model(nodes, {"x": [batch, 3, 8, 8]}, {"y": [batch, CLASSES]}, stored), folder, "float.onnx")


class _Samples(ort.CalibrationDataReader):
    def __init__(self, x):
        self._feeds = iter([{"x": each[None]} for each in x])

    def get_next(self):
        return next(self._feeds, None)


def statically(path, form, activations="QUInt8", weights="QInt8", **options):
    logging.disable(logging.WARNING)
    types = {"activation_type": ort.QuantType[activations], "weight_type": ort.QuantType[weights]}
    result = path.with_name("static.onnx")
    ort.quantize_static(path, result, _Samples(pictures(32, seed=9)[0]), ort.QuantFormat[form], **types, **options)
    logging.disable(logging.NOTSET)
    return result


def dynamically(path, weights="QUInt8", **options):
    logging.disable(logging.WARNING)
    ort.quantize_dynamic(path, path.with_name("dynamic.onnx"), weight_type=ort.QuantType[weights], **options)
    logging.disable(logging.NOTSET)
    return path.with_name("dynamic.onnx")


def quantized(path, name):
    form, activations, weights, options = FORMS[name]
    return statically(path, form, activations, weights, **options) if form else dynamically(path, weights, **options)


def optimized(path):
    """The file that ONNX Runtime saves after fusing its nodes."""
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.optimized_model_filepath = str(path.with_name("optimized.onnx"))
    options.log_severity_level = 4
    onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
    return path.with_name("optimized.onnx")


def in_blocks(model, folder, symmetric):
    """With each MatMul as a MatMulNBits."""
    from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

    quantizer = MatMulNBitsQuantizer(model, block_size=16, is_symmetric=symmetric)
    quantizer.process()
    return write(quantizer.model.model, folder, "blocks.onnx")
