"""Converted files, in ONNX Runtime or LiteRT, against the originals in their own runtimes."""

import json

import numpy as np
import onnx
import onnxruntime
import pytest
from click.testing import CliRunner
from flatbuffers import flexbuffers
from onnx_models import assert_close, corpus_model, normal
from PIL import Image
from tflite_models import Builder, LiteRT

import strop
from strop import demo
from strop.cli import main
from strop.errors import StropError
from strop.runtime.convert import save_onnx

FLOAT = """add deeplabv3_257_float face_detection_short_fp16 face_detection_full_sparse hand_recrop mlperf_ad_float
mlperf_resnet8_float mlperf_vww_float mnist_lstm_float movie_review_text selfie_segmentation_fp16 simple_32_in_32_out"""
INTEGER = """hello_world_int8 micro_speech_int8 mlperf_ad_int8 mlperf_kws_int8 mlperf_resnet8_int8 mlperf_vww_int8
mnist_lstm_int8 mobilenet_v1_025_uint8"""


def load(path, **options):
    return strop.load(path, backends=["reference"], **options)


def converted(source, folder, **options):
    load(source).save(folder / "converted.onnx", **options)
    onnx.checker.check_model(folder / "converted.onnx", full_check=True)
    return folder / "converted.onnx"


def runner(path, optimised=""):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level, options.optimized_model_filepath = 1, 3, str(optimised)
    options.add_session_config_entry("session.x64quantprecision", "1")  # without VNNI, sums would saturate
    session = onnxruntime.InferenceSession(path, options)
    return lambda *arrays: session.run(None, {x.name: a for x, a in zip(session.get_inputs(), arrays, strict=True)})


def picture(name, shape, dtype):
    pixels = np.array(Image.open(corpus_model(name)).resize(shape[2:0:-1]))[None]
    return (pixels / 255 if dtype.kind == "f" else pixels.astype(int) + np.iinfo(dtype).min).astype(dtype)


def sample(model, seed):
    def one(at, dtype, shape):
        shape, random = [n or 1 for n in shape], np.random.default_rng([seed, at])
        if shape[3:] == [3]:
            return picture(["grace_hopper.jpg", "burger.jpg"][seed % 2], shape, dtype)
        return (random.uniform(0, 1, shape) if dtype.kind == "f" else random.integers(0, 100, shape)).astype(dtype)

    return [one(at, *info[1:]) for at, info in enumerate(model.inputs)]


def on_samples(name, delegate):
    source = corpus_model(f"{name}.tflite")
    results = [LiteRT(source, delegate)(*sample(load(source), seed)) for seed in range(2)]
    return list(map(np.concatenate, zip(*results, strict=True)))


def both_on_a_batch(name, folder, delegate):
    """Two samples at once through the converted file, and one by one through the original."""
    source = corpus_model(f"{name}.tflite")
    model, path = load(source), converted(source, folder)
    reopened = load(path)
    for ends, originals in ((reopened.inputs, model.inputs), (reopened.outputs, model.outputs)):
        assert [(x.name, x.dtype, x.shape[0]) for x in ends] == [(x.name, x.dtype, None) for x in originals]
    assert reopened.labels == model.labels
    samples = [sample(model, seed) for seed in range(2)]
    found = runner(path, folder / "optimised.onnx")(*map(np.concatenate, zip(*samples, strict=True)))
    return found, on_samples(name, delegate)


@pytest.mark.parametrize("name", FLOAT.split())
def test_float_models(name, tmp_path):
    assert_close(*both_on_a_batch(name, tmp_path, delegate=True), 1e-4)


@pytest.mark.parametrize("name", INTEGER.split())
def test_integer_models_stay_small_and_close_and_run_on_integers(name, tmp_path):
    (found,), (expected,) = both_on_a_batch(name, tmp_path, delegate=False)
    spread = np.abs(on_samples(name, delegate=True)[0].astype(int) - expected).max()  # among LiteRT's own kernels
    assert np.abs(found.astype(int) - expected).max() <= spread + 4
    assert (tmp_path / "converted.onnx").stat().st_size < 1.1 * corpus_model(f"{name}.tflite").stat().st_size + 8000
    assert not {"Conv", "FusedConv"} & {node.op_type for node in onnx.load(tmp_path / "optimised.onnx").graph.node}


@pytest.mark.parametrize("name", ["dtln_1_dynamic_range", "mlperf_kws_float"])
def test_models_with_integer_weights(name, tmp_path):
    assert_close(*both_on_a_batch(name, tmp_path, delegate=False), 0.03)


def test_circle(tmp_path):
    model = load(corpus_model("one_from_onnx.circle"))
    inputs = sample(model, 0)
    assert_close(runner(converted(model.network.file.path, tmp_path))(*inputs), [model(*inputs)])


@pytest.mark.parametrize("name", ["mnist_cntk", "ultraface_slim_320", "dtln_1", "basic_pitch", "mobilenet_v2_quant"])
def test_onnx_models_written_afresh(name, tmp_path):
    source = corpus_model(f"{name}.onnx")
    model = load(source)
    save_onnx(model.network, tmp_path / "fresh.onnx", {})
    assert_close(runner(tmp_path / "fresh.onnx")(*sample(model, 0)), runner(source)(*sample(model, 0)), 1e-4)


def test_metadata_carries_over(tmp_path):
    source = corpus_model("mobilenet_v1_025_uint8.tflite")
    model, reopened = load(source), load(converted(source, tmp_path))
    assert model.labels and model.normalization
    np.testing.assert_equal((reopened.labels, reopened.normalization), (model.labels, model.normalization))


def test_a_detector_finds_the_same_things(tmp_path):
    source = corpus_model("ssd_mobilenet_v1_uint8.tflite")
    x = picture("cats_and_dogs.jpg", (1, 300, 300, 3), np.dtype(np.uint8))
    found, expected = runner(converted(source, tmp_path))(x), LiteRT(source)(x)
    sure = expected[2][0] > 0.55
    assert sure.any()
    assert_close([y[:, sure] for y in found[:3]], [y[:, sure] for y in expected[:3]], 0.03)


@pytest.mark.parametrize("threshold", [0.1, 0.97, 2.0])
@pytest.mark.parametrize("regular", [False, True])
def test_detection_post_processing(regular, threshold, tmp_path):
    random, builder = np.random.default_rng(0), Builder()
    options = {"max_detections": 6, "num_classes": 3, "max_classes_per_detection": 1, "detections_per_class": 4}
    options |= {"use_regular_nms": regular, "nms_score_threshold": threshold, "nms_iou_threshold": 0.3}
    options |= {"y_scale": 10.0, "x_scale": 10.0, "h_scale": 5.0, "w_scale": 5.0}
    inputs = builder.input((1, 40, 4)), builder.input((1, 40, 4)), random.uniform(0.2, 0.8, (40, 4)).astype(np.float32)
    custom = bytes(flexbuffers.Dumps(options))
    builder.returns(*builder.op("TFLite_Detection_PostProcess", *inputs, out=["float32"] * 4, custom=custom))
    source, x = builder.save(tmp_path / "d.tflite"), [normal(1, 40, 4), random.random((1, 40, 4), np.float32)]
    path, expected = converted(source, tmp_path), LiteRT(source)(*x)
    for y in expected[:3]:  # LiteRT leaves the unused rows as it found them
        y[:, int(expected[3][0]) :] = 0
    assert_close(runner(path)(*x), expected)
    assert_close(load(path)(*x), expected)


@pytest.mark.parametrize(("overlap", "floor"), [(0.3, 0.1), (0.5, -9.0), (0.0, 0.1), (1.0, 0.1), (0.3, 9.0)])
def test_suppression(overlap, floor, tmp_path):
    def source(sigma):
        b = Builder()
        inputs = b.input((20, 4)), b.input((20,)), np.int32(12), overlap, floor
        hard = b.op("NON_MAX_SUPPRESSION_V4", *inputs, out=["int32", "int32"])
        soft = b.op("NON_MAX_SUPPRESSION_V5", *inputs, sigma, out=["int32", "float32", "int32"])
        return b.returns(*hard, *soft).save(tmp_path / "boxes.tflite")

    corners, scores = np.random.default_rng(0).random((20, 2), np.float32), normal(20)
    corners = np.hstack([corners, corners + 0.5])
    corners[:2], scores[:2] = [[0, 0, 1, 1], [0, 0, 1, 0.5]], [5, 4]  # they overlap by exactly a half
    assert_close(runner(converted(source(0.0), tmp_path))(corners, scores), LiteRT(source(0.0))(corners, scores))
    with pytest.raises(StropError, match="no soft suppression"):
        converted(source(0.5), tmp_path)


@pytest.mark.parametrize(("name", "stateful"), [("wakeword_okay_nabu_int8", None), ("mnist_lstm_float", True)])
def test_state_is_handed_from_call_to_call(name, stateful, tmp_path):
    source, path = corpus_model(f"{name}.tflite"), tmp_path / "stream.onnx"
    model = load(source, stateful=stateful)
    model.save(path)
    run, judge, ends = runner(path), LiteRT(source), load(path).inputs
    assert ends.names[1] == "state_0"
    state = [np.zeros(info.shape, info.dtype) for info in list(ends)[1:]]
    for seed in range(20):
        y, *state = run(*sample(model, seed), *state)
        np.testing.assert_allclose(y.astype(float), judge(*sample(model, seed))[0], atol=1e-4 if stateful else 2)


def convolutional(folder, shape):
    builder = Builder()
    options = {"padding": 0, "stride_h": 2, "stride_w": 2, "fused_activation_function": 1}
    y = builder.op("CONV_2D", builder.input(shape, name="x"), normal(4, 3, 3, 3), normal(4), **options)
    y = builder.op("RESHAPE", y, builder.op("SHAPE", y, out="int32", out_type=2))
    return builder.returns(y, builder.op("MEAN", y, [1, 2], keep_dims=False)).save(folder / "source.tflite")


def test_free_axes_stay_free(tmp_path):
    source = convolutional(tmp_path, (-1, -1, -1, 3))
    run = runner(converted(source, tmp_path))
    for shape in [(1, 1, 2, 3), (3, 9, 14, 3), (2, 20, 7, 3)]:
        assert_close(run(normal(*shape)), LiteRT(source)(normal(*shape)))


def test_samples_that_mix_keep_mixing(tmp_path):
    builder = Builder()
    x = builder.input((-1, 3))
    source = builder.returns(builder.op("SUB", x, builder.op("MEAN", x, [0]))).save(tmp_path / "source.tflite")
    assert_close(runner(converted(source, tmp_path))(normal(5, 3)), [normal(5, 3) - normal(5, 3).mean(0)])


def test_a_constant_that_grows_with_the_batch_makes_a_loop_over_samples(tmp_path):
    builder = Builder()
    x = builder.input((-1, 3))
    samples = builder.op("SLICE", builder.op("SHAPE", x, out="int32", out_type=2), [0], [1], out="int32")
    offsets = builder.op("CAST", builder.op("TILE", [1, 2, 3], samples, out="int32"))
    y = builder.op("RESHAPE", builder.op("ADD", builder.op("RESHAPE", x, [-1]), offsets), [-1, 3])
    path = converted(builder.returns(y).save(tmp_path / "source.tflite"), tmp_path)
    assert "Scan" in {node.op_type for node in onnx.load(path).graph.node}
    assert_close(runner(path)(normal(5, 3)), [normal(5, 3) + np.float32([1, 2, 3])])


def test_a_convolution_through_space_to_batch_takes_any_size(tmp_path):
    source = corpus_model("dilated_conv.tflite")
    run = runner(converted(source, tmp_path))
    for shape in [(1, 1, 1, 3), (2, 9, 12, 3), (3, 16, 7, 3)]:
        assert_close(run(normal(*shape)), LiteRT(source)(normal(*shape)))


def test_an_axis_that_cannot_stay_free_is_named_and_can_be_fixed(tmp_path):
    builder, x = Builder(), normal(1, 9, 3)
    y = builder.op("ARG_MAX", builder.input((1, -1, 3), name="x"), np.int32(1), out="int32", output_type=2)
    source = builder.returns(y).save(tmp_path / "source.tflite")
    with pytest.raises(StropError, match=r"ARG_MAX.*--shape"):
        converted(source, tmp_path)
    assert list(tmp_path.iterdir()) == [source]
    assert_close(runner(converted(source, tmp_path, shapes={"x": x.shape}))(x), LiteRT(source)(x))


@pytest.mark.parametrize(
    ("shapes", "message"), [({"y": (1,)}, "no input 'y'"), ({"x": (1, 0, 4, 3)}, "positive"), ({"x": (4, 4)}, "takes")]
)
def test_wrong_shapes_are_refused(shapes, message, tmp_path):
    with pytest.raises(StropError, match=message):
        converted(convolutional(tmp_path, (1, -1, -1, 3)), tmp_path, shapes=shapes)


@pytest.mark.parametrize("name", ["mlperf_resnet8_float", "mlperf_kws_int8", "mnist_lstm_float"])
def test_a_converted_file_trains(name, tmp_path):
    model = load(converted(corpus_model(f"{name}.tflite"), tmp_path))
    model.replace_head(2)
    x, y = np.concatenate([sample(model, seed)[0] for seed in range(2)]), np.arange(2)
    trainer = strop.Trainer(model, optimizer=strop.Adam(1e-3))
    losses = [trainer.step(x, y) for _ in range(6)]
    assert losses[-1] < losses[0]
    model.save(tmp_path / "tuned.onnx")
    (found,) = runner(tmp_path / "tuned.onnx")(x)
    np.testing.assert_allclose(found.astype(float), model(x), atol=1e-4 if found.dtype.kind == "f" else 2)


def test_the_command_goes_there_and_back(tmp_path):
    def convert(*arguments):
        return CliRunner().invoke(main, ["convert", *map(str, arguments)], catch_exceptions=False)

    model, small, back = load(demo.MODEL), tmp_path / "small.tflite", tmp_path / "back.onnx"
    assert f"Wrote {small}" in convert(demo.MODEL, "-o", small).output
    report = json.loads(convert(small, "-o", back, "--json").output)
    assert (report["bytes"], report["inputs"][0]["name"]) == (back.stat().st_size, model.inputs[0].name)
    (x,) = sample(model, 0)
    assert_close([*LiteRT(small)(x), *runner(back)(x)], [model(x)] * 2)
    assert "overwrite" in convert(small, "-o", small).output
    assert convert(small, "-o", back, "--shape", "x=1,a").exit_code == 2
    assert convert(small, "-o", tmp_path / "model.txt").exit_code == 1
