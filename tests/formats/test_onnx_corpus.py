"""Files from real exporters, against ONNX Runtime."""

import wave

import numpy as np
import onnx
import pytest
from onnx_models import assert_agrees, assert_close, corpus_model, normal, run_onnxruntime, run_strop
from PIL import Image

import strop
from strop.formats import open_file
from strop.graph.types import type_of

FEEDS = {
    "mnist_cntk.onnx": {"Input3": normal(1, 1, 28, 28)},
    "ultraface_slim_320.onnx": {"input": normal(1, 3, 240, 320)},
    "yunet_s_dynamic.onnx": {"input": normal(2, 3, 64, 96) * 50},
    "silero_vad_16k.onnx": {"input": normal(2, 576), "state": normal(2, 2, 128), "sr": np.array(16000)},
    "ppocr_cls.onnx": {"x": normal(2, 3, 48, 96)},
    "basic_pitch.onnx": {"serving_default_input_2:0": normal(1, 43844, 1)},
    "dtln_1.onnx": {"input_2": normal(1, 1, 257), "input_3": normal(1, 2, 128, 2)},
}


@pytest.mark.parametrize("name", FEEDS)
def test_agrees_with_onnxruntime(name):
    assert_agrees(corpus_model(name), FEEDS[name], tolerance=1e-4)


@pytest.mark.parametrize("name", FEEDS)
def test_untrained_file_saves_byte_for_byte(name, tmp_path):
    open_file(corpus_model(name)).save(tmp_path / name)
    assert (tmp_path / name).read_bytes() == corpus_model(name).read_bytes()


@pytest.mark.parametrize("name", ["mnist_cntk.onnx", "ppocr_cls.onnx", "dtln_1.onnx"])
def test_new_head_runs_in_onnxruntime(name, tmp_path):
    file, feeds = open_file(corpus_model(name)), FEEDS[name]
    file.replace_head(7, None, [type_of(each) for each in feeds.values()])
    file.save(tmp_path / name)
    onnx.shape_inference.infer_shapes(onnx.load(tmp_path / name), strict_mode=True)
    results = run_strop(file, feeds)
    assert results[0].shape[-1] == file.outputs[0].shape[-1] == 7
    assert_close(results, run_onnxruntime(tmp_path / name, feeds))


def test_initializers_listed_as_inputs_are_weights():
    file = open_file(corpus_model("mnist_cntk.onnx"))
    assert file.inputs == [("Input3", np.float32, (1, 1, 28, 28))]
    assert file.weights["Parameter193"].read().shape == (16, 4, 4, 10)


@pytest.mark.parametrize(("name", "features"), [("sklearn_trees.onnx", 20), ("sklearn_logreg_iris.onnx", 2)])
def test_scikit_learn_classifiers(name, features):
    model, x = strop.load(corpus_model(name)), normal(3, features)
    labels, scores = model(x)
    wanted = run_onnxruntime(corpus_model(name), {model.inputs[0].name: x})
    np.testing.assert_array_equal(labels, wanted[0])
    for row, expected in zip(scores, wanted[1], strict=True):
        assert row == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize("digit", [3, 7])
def test_digits_are_read(digit):
    picture = np.asarray(Image.open(corpus_model(f"digit_{digit}.png")).convert("L"))
    assert strop.load(corpus_model("mnist_cntk.onnx"))(picture[None, None]).argmax() == digit


def test_speech_is_told_from_silence():
    model = strop.load(corpus_model("silero_vad_16k.onnx"))
    for name, peak in {"yes": 0.999, "no": 0.986, "silence": 0.035}.items():
        with wave.open(str(corpus_model(f"{name}.wav"))) as sound:
            samples = np.pad(np.frombuffer(sound.readframes(16000), np.int16) / 32768, (64, 0))
        state, scores = np.zeros((2, 1, 128)), []
        for start in range(0, len(samples) - 575, 512):
            score, state = model(samples[None, start : start + 576], state, 16000)
            scores.append(score.item())
        assert max(scores) == pytest.approx(peak, abs=1e-3)
