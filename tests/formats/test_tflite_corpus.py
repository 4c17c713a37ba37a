"""TFLite and circle files from real converters, against LiteRT."""

import shutil
import zipfile

import numpy as np
import pytest
from onnx_models import corpus_model
from PIL import Image
from tflite_models import LiteRT, assert_agrees, assert_same, normal, random_inputs, results

import strop
from strop.formats import open_file
from strop.formats.tflite.container import write_model

SMALL = ["hello_world_int8", "micro_speech_int8", "mlperf_ad_int8", "mnist_lstm_int8", "wakeword_okay_nabu_int8"]
NAMES = """deeplabv3_257_float dilated_conv dtln_1_dynamic_range face_detection_full_sparse face_detection_short_fp16
    hand_recrop hello_world_int8 micro_speech_int8 mlperf_ad_float mlperf_ad_int8 mlperf_kws_float mlperf_kws_int8
    mlperf_resnet8_float mlperf_resnet8_int8 mlperf_vww_float mlperf_vww_int8 mnist_lstm_float mnist_lstm_int8
    mobilenet_v1_025_uint8 movie_review_text selfie_segmentation_fp16 simple_32_in_32_out ssd_mobilenet_v1_uint8
    wakeword_okay_nabu_int8 add"""
FILES = NAMES.split()
STATEFUL = ["mnist_lstm_float", "mnist_lstm_int8", "wakeword_okay_nabu_int8"]
# A rounding of the activations may fall the other way, which moves a layer's result by about this much.
DYNAMIC_RANGE = {"dtln_1_dynamic_range": 5e-3, "mlperf_kws_float": 5e-3}


def tflite(name):
    return corpus_model(f"{name}.tflite")


def load(name, **keywords):
    return strop.load(tflite(name), backends=["reference"], **keywords)


def picture(name, size, mode="RGB"):
    return np.asarray(Image.open(corpus_model(name)).convert(mode).resize((size, size), Image.BILINEAR))[None]


def feeds(name):
    if name == "selfie_segmentation_fp16":
        return [picture("grace_hopper.jpg", 256) / np.float32(255)]
    if name == "dilated_conv":
        return [normal(2, 11, 14, 3)]
    return [abs(x) if "text" in name else x for x in random_inputs(tflite(name))]


@pytest.mark.parametrize(("name", "backend"), [*((n, "reference") for n in FILES), *((n, "cpu") for n in SMALL)])
def test_agrees_with_litert(name, backend):
    inputs, calls = ([], 20) if name in STATEFUL else (feeds(name), 1)
    tolerance = DYNAMIC_RANGE.get(name, 1e-4)
    assert_agrees(tflite(name), *inputs, backend=backend, calls=calls, delegate="selfie" in name, tolerance=tolerance)


def test_circle_agrees_with_litert(tmp_path):
    path, x = corpus_model("one_from_onnx.circle"), normal(1, 3, 224, 224)
    draft = open_file(path).draft()
    draft.model.version = 3
    with (tmp_path / "repacked.tflite").open("wb") as file:
        write_model(file, draft.model, {draft.table(at).buffer: x for at, x in draft.contents.items()}, b"TFL3")
    assert_same(results(strop.load(path, backends=["reference"]), x), LiteRT(tmp_path / "repacked.tflite")(x))


@pytest.mark.parametrize("name", [*(f"{n}.tflite" for n in FILES), "one_from_onnx.circle", "one_while.circle"])
def test_untrained_file_saves_byte_for_byte(name, tmp_path):
    model = strop.load(corpus_model(name))
    for key, weight in model.weights.items():
        model.weights[key] = weight
    model.save(tmp_path / name)
    assert (tmp_path / name).read_bytes() == corpus_model(name).read_bytes()


def test_samples_give_their_known_results():
    model = load("mobilenet_v1_025_uint8")
    assert model.labels[model(picture("burger.jpg", 224)).argmax()] == "cheeseburger"
    _, classes, scores, _ = load("ssd_mobilenet_v1_uint8")(picture("cats_and_dogs.jpg", 300))
    assert sorted(classes[0, :5]) == [16, 16, 16, 17, 17]
    # LiteRT's default kernels give 0.67; these are its reference kernels.
    assert scores.max() == LiteRT(tflite("ssd_mobilenet_v1_uint8"))(picture("cats_and_dogs.jpg", 300))[2].max()
    people = np.concatenate([picture(name, 96) for name in ("burger.jpg", "grace_hopper.jpg")])
    assert load("mlperf_vww_float")(people / 255)[:, 1] == pytest.approx([0.04, 0.89], abs=0.01)
    assert load("mlperf_vww_int8")((people ^ 128).view(np.int8)).argmax(1).tolist() == [0, 1]
    digits = np.concatenate([picture(f"digit_{n}.png", 28, "L") for n in (3, 7)]) / 255
    assert [load(name)(digits).argmax(1).tolist() for name in STATEFUL[:2]] == [[3, 7]] * 2
    model = load("deeplabv3_257_float")
    ((mean, deviation),) = model.normalization.values()
    marked = model((picture("grace_hopper.jpg", 257) - mean) / deviation).argmax(-1)
    assert (marked == model.labels.index("person")).mean() == pytest.approx(0.62, abs=0.01)
    logits = load("face_detection_short_fp16")(picture("grace_hopper.jpg", 128) / 127.5 - 1)[1]
    assert logits.max() == pytest.approx(2.2, abs=0.05)


HEADS = "mobilenet_v1_025_uint8 mlperf_kws_int8 mlperf_kws_float mnist_lstm_int8 deeplabv3_257_float movie_review_text"


@pytest.mark.parametrize("name", HEADS.split())
def test_new_head_runs_in_litert(name, tmp_path):
    model, labels, saved = load(name), ["cat", "dog", "émeu"], tmp_path / "head.tflite"
    model.replace_head(labels)
    model.save(saved)
    assert model.outputs[0].shape[-1] == 3
    assert model.labels == strop.load(saved).labels == labels
    assert zipfile.ZipFile(saved).testzip() is None
    assert_same(results(model, *feeds(name)), LiteRT(saved)(*feeds(name)), DYNAMIC_RANGE.get(name, 1e-4))


TRAINED = "mlperf_kws_int8 mlperf_kws_float mnist_lstm_float mnist_lstm_int8 wakeword_okay_nabu_int8"


@pytest.mark.parametrize("name", TRAINED.split())
def test_trained_file_runs_in_litert(name, tmp_path):
    model, saved = load(name, stateful=False), tmp_path / "tuned.tflite"
    x = np.concatenate([random_inputs(tflite(name), seed)[0] for seed in range(2)])
    before, trainer = model(x), strop.Trainer(model, optimizer=strop.Adam(1e-3))
    losses = [
        trainer.step(x, np.ones((2, 1), np.float32) if "wakeword" in name else np.array([0, 1])) for _ in range(6)
    ]
    assert losses[-1] < losses[0]
    model.save(saved)
    assert saved.read_bytes() != tflite(name).read_bytes() and model(x).dtype == before.dtype
    assert_same([model(x)], [np.concatenate([LiteRT(saved)(one[None])[0] for one in x])], DYNAMIC_RANGE.get(name, 1e-4))
    old, new = (LiteRT(path).interpreter for path in (tflite(name), saved))
    assert new.get_signature_list() == old.get_signature_list()
    for side in ("get_input_details", "get_output_details"):
        assert getattr(new, side)()[0]["quantization"] == getattr(old, side)()[0]["quantization"]


def test_real_nnpackage(tmp_path):
    (tmp_path / "metadata").mkdir()
    shutil.copy(corpus_model("add.MANIFEST.json"), tmp_path / "metadata/MANIFEST")
    shutil.copy(tflite("add"), tmp_path)
    assert_same(results(strop.load(tmp_path), normal(1)), LiteRT(tflite("add"))(normal(1)))
