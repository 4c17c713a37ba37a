"""`strop quantize` writes files that their own runtimes run, close to the float ones."""

import json

import numpy as np
import onnx
import pytest
from click.testing import CliRunner
from onnx_models import corpus_model, ints, make_model, node, normal, run_onnxruntime, write
from PIL import Image
from quantized_models import convolutional, optimized, pictures
from tflite_models import Builder, LiteRT, Spec

import strop
from strop import demo
from strop.cli import main
from strop.data import Arrays, Loader

X, Y = pictures(32)
LOADING = {"backends": ["reference"]}


def error(found, expected):
    return np.linalg.norm(found - expected) / np.linalg.norm(expected)


def operators(path):
    return [each.op_type for each in onnx.load(path).graph.node]


def small_tflite(folder, suffix=".tflite"):
    """Layers, movers, rescalers and a fixed grid, with a float operator in the middle."""
    b, picture = Builder(), Spec(shape=(1, 8, 8, 16))
    unit = {"stride_w": 1, "stride_h": 1}
    x = b.input((1, 8, 8, 3), name="x")
    first = b.op("CONV_2D", x, normal(16, 3, 3, 3) / 5, normal(16), out=picture, fused_activation_function=1, **unit)
    deep = b.op(
        "DEPTHWISE_CONV_2D", first, normal(1, 3, 3, 16) / 3, normal(16), out=picture, depth_multiplier=1, **unit
    )
    gate = b.op("LOGISTIC", deep, out=picture)
    gated = b.op("MUL", b.op("ADD", first, deep, out=picture, fused_activation_function=0), gate, out=picture)
    both = b.op("CONCATENATION", gated, first, out=Spec(shape=(1, 8, 8, 32)), axis=3)
    window = {"stride_w": 4, "stride_h": 4, "filter_width": 4, "filter_height": 4}
    flat = b.op("RESHAPE", b.op("MAX_POOL_2D", both, out=Spec(shape=(1, 2, 2, 32)), **window), [1, 128])
    hidden = b.op("FULLY_CONNECTED", flat, normal(16, 128) / 30, normal(16), fused_activation_function=0)
    logits = b.op("FULLY_CONNECTED", b.op("SIN", hidden), normal(4, 16) / 4, None, fused_activation_function=0)
    return b.returns(b.op("SOFTMAX", logits, out=Spec(shape=(1, 4)), beta=1.0)).save(folder / f"float{suffix}")


@pytest.mark.parametrize("gemm", [True, False])
@pytest.mark.parametrize("weights_only", [True, False])
def test_onnx(tmp_path, weights_only, gemm):
    source, path = convolutional(tmp_path, gemm=gemm), tmp_path / "int8.onnx"
    report = strop.quantize(source, path, (X, Y), weights_only=weights_only, **LOADING)
    onnx.checker.check_model(path, full_check=True)
    assert onnx.load(path).graph.input == onnx.load(source).graph.input
    before, after = (run_onnxruntime(each, {"x": X})[0] for each in (source, path))
    assert error(after, before) < 0.02
    assert report["error"] == pytest.approx(error(after, before), rel=0.1)
    assert report["after"]["accuracy"] == pytest.approx((after.argmax(1) == Y).mean(), abs=1 / len(Y))
    assert report["after"]["bytes"] == path.stat().st_size
    if weights_only:
        assert "QuantizeLinear" not in operators(path)
    else:  # ONNX Runtime finds the groups that it has integer kernels for
        assert report["integer_layers"] == 3
        assert not {"Conv", "FusedConv", "Gemm", "MatMul", "Mul"} & set(operators(optimized(path)))


@pytest.mark.parametrize("weights_only", [True, False])
def test_tflite(tmp_path, weights_only):
    source, path, x = small_tflite(tmp_path), tmp_path / "int8.tflite", X.transpose(0, 2, 3, 1).copy()
    report = strop.quantize(source, path, x, weights_only=weights_only, **LOADING)
    runs = LiteRT(source), LiteRT(path), LiteRT(path, delegate=True)
    before, after, fast = (np.concatenate([run(each[None])[0] for each in x]) for run in runs)
    assert max(error(after, before), error(fast, before)) < 0.03
    np.testing.assert_allclose(strop.load(path, **LOADING)(x), after, atol=1e-5)
    assert report["integer_layers"] == (0 if weights_only else 4)
    names = [each["op_name"] for each in runs[1].interpreter._get_ops_details()]
    assert names.count("QUANTIZE") == (0 if weights_only else 2)  # at the input, and after the sine


@pytest.mark.parametrize("weights_only", [True, False])
@pytest.mark.parametrize("make", [convolutional, small_tflite, lambda folder: small_tflite(folder, ".circle")])
def test_the_result_trains(tmp_path, make, weights_only):
    source = make(tmp_path)
    path, x = source.with_stem("int8"), X if source.suffix == ".onnx" else X.transpose(0, 2, 3, 1)
    strop.quantize(source, path, x, weights_only=weights_only, **LOADING)
    trainer = strop.Trainer(strop.load(path, **LOADING), optimizer=strop.Adam(3e-3))
    before = trainer.evaluate((x, Y))["loss"]
    trainer.fit((x, Y), epochs=8)
    trainer.model.save(path)
    assert strop.Trainer(strop.load(path, **LOADING)).evaluate((x, Y))["loss"] < 0.8 * before


@pytest.mark.parametrize(
    ("name", "share"), [("mlperf_resnet8_float.tflite", 0.32), ("face_detection_short_fp16.tflite", 0.85)]
)
def test_real_tflite_files(tmp_path, name, share):
    source, path = corpus_model(name), tmp_path / name
    x = np.random.default_rng(0).uniform(0, 1, (1, *strop.load(source).inputs[0].shape[1:])).astype(np.float32)
    report = strop.quantize(source, path, x, **LOADING)
    assert report["after"]["bytes"] < share * report["before"]["bytes"]
    judge = LiteRT(path)
    for found, expected in zip(
        strop.load(path, **LOADING).run({strop.load(path).inputs.names[0]: x}).values(), judge(x), strict=True
    ):
        np.testing.assert_allclose(found, expected, atol=1e-5)
    assert judge.interpreter.get_signature_list() == LiteRT(source).interpreter.get_signature_list()


def test_an_old_onnx_file_with_a_batchnorm_a_dead_channel_and_external_data(tmp_path):
    sizes = np.float32([1e-12, 1e-2, 1, 1e2])
    stored = {"w": normal(4, 3, 3, 3) * sizes.reshape(4, 1, 1, 1), "scale": normal(4), "shift": normal(4, seed=1)}
    stored |= {"mean": normal(4) * sizes, "variance": 27 * sizes**2, "d": normal(144, 4, 2) / 12, "shape": ints(0, 8)}
    nodes = [
        node("Conv", "x w", "c"),
        node("BatchNormalization", "c scale shift mean variance", "n"),
        node("Flatten", "n", "flat"),
        node("Reshape", "d shape", "dense"),
        node("MatMul", "flat dense", "y"),
    ]
    source, path = tmp_path / "float.onnx", tmp_path / "int8.onnx"
    model = make_model(nodes, {"x": ["n", 3, 8, 8]}, {"y": ["n", 8]}, stored, opset=9)
    onnx.save(model, source, save_as_external_data=True, location="weights")
    report = strop.quantize(source, path, X, **LOADING)
    assert error(run_onnxruntime(optimized(path), {"x": X})[0], run_onnxruntime(source, {"x": X})[0]) < 0.02
    assert report["integer_layers"] == 2
    assert report["before"]["bytes"] == source.stat().st_size + (tmp_path / "weights").stat().st_size


def test_sorted_data_is_sampled_throughout_and_a_fixed_batch_is_filled(tmp_path):
    model = make_model([node("MatMul", "x w", "y")], {"x": [3, 4]}, {"y": [3, 4]}, {"w": normal(4, 4)})
    x = np.repeat(np.float32([[0.01], [9]]), 50, 0) * np.ones(4, np.float32)
    source, path = write(model, tmp_path), tmp_path / "int8.onnx"
    strop.quantize(source, path, x, samples=20, **LOADING)
    assert error(*(run_onnxruntime(each, {"x": x[-3:]})[0] for each in (path, source))) < 0.02


def test_the_command(tmp_path):
    source, path, data = convolutional(tmp_path), tmp_path / "int8.onnx", tmp_path / "data.npz"
    np.savez(data, x=X, y=Y)
    np.save(tmp_path / "inputs.npy", X)

    def run(*arguments):
        result = CliRunner().invoke(main, ["quantize", str(source), "-o", str(path), *map(str, arguments)])
        assert result.exit_code == 0, result.output
        return result.output

    assert "float arithmetic" in run()
    assert "points" in run(tmp_path / "inputs.npy", "--validation", data)
    report = json.loads(run(data, "--json"))
    assert report["mode"] == "calibrated"
    assert report["after"]["accuracy"] == pytest.approx(report["before"]["accuracy"], abs=2 / len(Y))


def test_mistakes_are_named_and_write_nothing(tmp_path):
    source, path = convolutional(tmp_path), tmp_path / "int8.onnx"
    bare = write(make_model([node("Relu", "x", "y")], {"x": [1]}, {"y": [1]}), tmp_path)
    spoiled = X.copy()
    spoiled[5, 0, 0, 0] = np.nan
    strop.quantize(source, tmp_path / "done.onnx", **LOADING)
    for arguments, message in [
        ((source, source), "would overwrite"),
        ((source, tmp_path / "int8.tflite"), "must end as"),
        ((tmp_path / "done.onnx", path), "quantised already"),
        ((bare, path), "None of its layers"),
        ((source, path, spoiled), "Sample 5 has NaN"),
        ((source, path, X[:, :2]), "shape"),
        ((source, path, X[:0]), "no samples"),
        ((source, path, (X, Y + 9)), "label"),
    ]:
        with pytest.raises(strop.StropError, match=message):
            strop.quantize(*arguments, **LOADING)
    assert not path.exists()


@pytest.mark.parametrize("suffix", [".onnx", ".tflite"])
def test_the_preprocessing_is_recorded(tmp_path, suffix):
    (tmp_path / "pictures" / "any").mkdir(parents=True)
    Image.fromarray(np.load(demo.PICTURES)["x"][0, 0]).save(tmp_path / "pictures" / "any" / "0.png")
    source, result = tmp_path / f"float{suffix}", tmp_path / f"int8{suffix}"
    strop.load(demo.MODEL).save(source)
    strop.quantize(source, result, tmp_path / "pictures", preprocessing="0..1", **LOADING)
    model = strop.load(result)
    assert (model.preprocessing.std, model.labels) == ((255,), strop.load(source).labels)


def test_a_folder_of_pictures_and_a_loader(tmp_path):
    arrays = np.load(demo.PICTURES)
    x, y, labels = arrays["x"][:40], arrays["y"][:40], strop.load(demo.MODEL).labels
    for at, (picture, label) in enumerate(zip(x, y, strict=True)):
        (folder := tmp_path / "pictures" / labels[label]).mkdir(parents=True, exist_ok=True)
        Image.fromarray(picture[0]).save(folder / f"{at}.png")
    for data, setting in ((tmp_path / "pictures", "0..255"), (Loader(Arrays(x, y)), None)):
        report = strop.quantize(demo.MODEL, tmp_path / "int8.onnx", data, preprocessing=setting, **LOADING)
        assert report["after"]["accuracy"] > 0.8
        assert 0 < report["error"] < 0.05
    (tmp_path / "unsorted").mkdir()
    folder.rename(tmp_path / "unsorted" / "any")
    report = strop.quantize(
        demo.MODEL, tmp_path / "int8.onnx", tmp_path / "unsorted", preprocessing="0..255", **LOADING
    )
    assert (report["mode"], list(report["after"])) == ("calibrated", ["bytes"])
