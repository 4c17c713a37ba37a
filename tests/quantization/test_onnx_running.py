"""Quantised ONNX files give what ONNX Runtime gives, within the bounds in docs/quantization.md."""

import itertools

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper
from onnx_models import corpus_model, make_model, node, normal, run_onnxruntime, write
from PIL import Image
from quantized_models import FORMS, convolutional, dynamically, optimized, pictures, quantized

import strop
from strop.graph.matmul import MatMul
from strop.graph.window import Conv

X = pictures(64)[0]


def run(path, *inputs, backend="reference"):
    return strop.load(path, backends=[backend])(*inputs)


def codes(dtype, *shape):
    limits = np.iinfo(dtype)
    return np.random.default_rng(shape).integers(limits.min, limits.max + 1, shape).astype(dtype)


def contrib(folder, op_type, x, stored, **attributes):
    """One com.microsoft node whose first input is `x`. A name that starts with _ is an input that is left out."""
    names = " ".join("_" if name.startswith("_") else name for name in stored)
    nodes = [node(op_type, names if "x" in stored else f"x {names}", "y", domain="com.microsoft", **attributes)]
    model = make_model(nodes, {"x": x}, {"y": None}, {k: v for k, v in stored.items() if v is not None}, opset=21)
    model.opset_import.append(helper.make_opsetid("com.microsoft", 1))
    path = write(model, folder)
    return run(path, x), run_onnxruntime(path, {"x": x})[0]


@pytest.mark.parametrize("gemm", [True, False])
@pytest.mark.parametrize("form", FORMS)
def test_the_quantisers_files_agree_and_save_unchanged(tmp_path, form, gemm):
    path = quantized(convolutional(tmp_path, gemm=gemm), form)
    model = strop.load(path, backends=["reference"])
    step = 1e-5 if form.startswith("dynamic") else 1 / (65535 if "16" in form else 255)
    assert abs(model(X) - run_onnxruntime(path, {"x": X})[0]).max() <= 1.01 * step
    model.save(tmp_path / "again.onnx")
    assert onnx.load(tmp_path / "again.onnx") == onnx.load(path)


@pytest.mark.parametrize("form", ["qdq channels", "operators", "dynamic"])
def test_products_run_on_integers_in_generated_code(tmp_path, form):
    path = quantized(convolutional(tmp_path), form)
    network = strop.load(path).network
    products = [x for x in network.graph(network.example_types).nodes if isinstance(x.primitive, Conv | MatMul)]
    assert {x.outputs[0].dtype.name for x in products} == {"int32"}
    assert abs(run(path, X, backend="cpu") - run_onnxruntime(path, {"x": X})[0]).max() <= 1.01 / 255


@pytest.mark.parametrize("form", ["qdq channels", "operators", "dynamic"])
def test_files_that_the_optimiser_has_fused(tmp_path, form):
    path = optimized(quantized(convolutional(tmp_path, gemm=False), form))
    assert any(each.domain == "com.microsoft" for each in onnx.load(path).graph.node)
    assert abs(run(path, X) - run_onnxruntime(path, {"x": X})[0]).max() <= 1.01 / 255


def test_a_batch_for_a_dynamic_file_of_one_sample_is_quantised_sample_by_sample(tmp_path):
    path = quantized(convolutional(tmp_path, batch=1), "dynamic")
    x = X[:4] * np.float32([1, 10, 0.1, 1]).reshape(4, 1, 1, 1)
    expected = [run_onnxruntime(path, {"x": each[None]})[0][0] for each in x]
    np.testing.assert_allclose(run(path, x), expected, atol=1e-5)


def test_mobilenet_is_exact():
    path = corpus_model("mobilenet_v2_quant.onnx")
    pixels = np.asarray(Image.open(path.with_name("burger.jpg")).convert("RGB").resize((224, 224))) / 255
    x = ((pixels - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]).transpose(2, 0, 1)[None].astype(np.float32)
    y = run(path, x, backend="cpu")
    assert y.argmax() == 933
    np.testing.assert_array_equal(y, run_onnxruntime(path, {"input": x.copy()})[0])


@pytest.mark.parametrize(
    ("bits", "depth", "zeros"),
    [*itertools.product([2, 4, 8], [64, 40], [None, "packed"]), (4, 64, "floats")],
)
def test_matmul_of_blocks(tmp_path, bits, depth, zeros):
    blocks = -(-depth // 16)
    points = {None: None, "packed": codes(np.uint8, 5, -(-blocks * bits // 8)), "floats": normal(5, blocks) + 8}[zeros]
    stored = {"w": codes(np.uint8, 5, blocks, 2 * bits), "scales": normal(5, blocks) / 50}
    stored |= {"zeros" if zeros else "_zeros": points, "_groups": None, "bias": normal(5)}
    found, expected = contrib(
        tmp_path, "MatMulNBits", normal(2, 3, depth), stored, K=depth, N=5, bits=bits, block_size=16
    )
    np.testing.assert_allclose(found, expected, atol=1e-5 * abs(expected).max())


@pytest.mark.parametrize("kind", [TensorProto.INT4, TensorProto.UINT4, TensorProto.UINT8])
def test_lookup_in_a_table_of_blocks(tmp_path, kind):
    dtype = helper.tensor_dtype_to_np_dtype(kind)
    table = codes(np.uint8, 9, 16) if kind == TensorProto.UINT8 else (codes(np.uint8, 9, 32) % 8).astype(dtype)
    stored = {"table": table, "x": None, "scales": normal(9, 2)}
    found, expected = contrib(tmp_path, "GatherBlockQuantized", np.array([[0, 8, -1, 3]]), stored, block_size=16)
    np.testing.assert_allclose(found, expected, atol=1e-6)


def test_where(tmp_path):
    stored = {}
    for name, scale, zero in (("a", 0.1, 9), ("b", 0.03, 200)):
        stored |= {name: codes(np.uint8, 4, 7), f"{name}_scale": np.float32(scale), f"{name}_zero": np.uint8(zero)}
    stored |= {"scale": np.float32(0.11), "zero": np.uint8(50)}
    found, expected = contrib(tmp_path, "QLinearWhere", normal(4, 7) > 0, stored)
    assert abs(found.astype(int) - expected).max() <= 1


@pytest.mark.parametrize("per_channel", [False, True])
def test_a_dynamic_lstm(tmp_path, per_channel):
    stored = {"w": normal(2, 32, 6) / 3, "r": normal(2, 32, 8) / 3, "b": normal(2, 64) / 3}
    nodes = [node("LSTM", "x w r b", "y", hidden_size=8, direction="bidirectional")]
    model = make_model(nodes, {"x": [9, 2, 6]}, {"y": [9, 2, 2, 8]}, stored)
    path, x = dynamically(write(model, tmp_path), "QInt8", per_channel=per_channel, reduce_range=True), normal(9, 2, 6)
    assert [each.op_type for each in onnx.load(path).graph.node] == ["DynamicQuantizeLSTM"]
    assert abs(run(path, x) - run_onnxruntime(path, {"x": x})[0]).max() <= 0.01


def test_floats_given_to_a_quantised_input_are_real_values(tmp_path):
    stored = {"scale": np.float32(0.5), "zero": np.int8(-3)}
    x = np.int8([[-128, -3, 1, 127]])
    path = write(make_model([node("DequantizeLinear", "x scale zero", "y")], {"x": x}, {"y": [1, 4]}, stored), tmp_path)
    assert run(path, x).tolist() == run(path, [[-999, 0.1, 2.2, 65]]).tolist() == [[-62.5, 0, 2, 65]]
    with pytest.raises(strop.StropError, match="cannot hold NaN"):
        run(path, np.full((1, 4), np.nan))


def test_a_mask_that_was_quantised_is_named(tmp_path):
    nodes = [node("QuantizeLinear", "x mask_scale", "q"), node("DequantizeLinear", "q mask_scale", "y")]
    path = write(make_model(nodes, {"x": [2]}, {"y": [2]}, {"mask_scale": np.float32("inf")}), tmp_path)
    with pytest.raises(strop.StropError, match="'mask_scale' is infinite"):
        strop.load(path)
