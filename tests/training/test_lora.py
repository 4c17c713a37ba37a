import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from onnx_models import corpus_model, normal
from text_models import classifier, judge, samples, write

import strop


def rank(array):
    return np.linalg.matrix_rank(array.reshape(len(array), -1), tol=1e-5)


@pytest.fixture
def path(tmp_path):
    graph = """(float[N, 2, 5, 5] x) => (float[N, 6] y) {
        c = Conv(x, k, b) r = Tanh(c) d = Conv<group = 4>(r, depthwise) f = Flatten(d)
        a = Gemm<transB = 1>(f, w1) h = Tanh(a) y = MatMul(h, w2) }"""
    shapes = {"k": (4, 2, 3, 3), "b": (4,), "depthwise": (4, 1, 2, 2), "w1": (7, 16), "w2": (7, 6)}
    return write(tmp_path, graph, **{name: normal(*shape) / 3 for name, shape in shapes.items()})


X, Y = normal(16, 2, 5, 5), np.arange(16) % 6


def test_the_saved_file_is_the_model_with_changes_of_low_rank_merged_in(path, tmp_path):
    model = strop.load(path)
    before, trainer = dict(model.weights), strop.Trainer(model, optimizer=strop.Adam(0.03), train="lora:2")
    first = trainer.evaluate((X, Y))["loss"]
    assert trainer.step(X, Y) == pytest.approx(first, 1e-5)
    last = trainer.fit((X, Y), 20, 16, (X, Y))[-1]["val_loss"]
    assert last < 0.7 * first

    model.save(tmp_path / "tuned.onnx")
    (z,) = judge(tmp_path / "tuned.onnx", X)
    assert np.mean(np.logaddexp.reduce(z, 1) - z[range(16), Y]) == pytest.approx(last, 1e-4)
    assert (tmp_path / "tuned.onnx").stat().st_size == path.stat().st_size
    ranks = {name: rank(model.weights[name] - old) for name, old in before.items()}
    assert ranks == {"k": 2, "b": 0, "depthwise": 0, "w1": 2, "w2": 2}


def test_using_the_model_between_steps_shows_them_and_changes_nothing(path):
    quiet, busy = strop.load(path), strop.load(path)
    trainers = [strop.Trainer(each, optimizer=strop.Adam(0.03), train="lora:2") for each in (quiet, busy)]
    for _ in range(4):
        z = busy(X)
        expected = np.mean(np.logaddexp.reduce(z, 1) - z[range(16), Y])
        assert strop.Trainer(busy).evaluate((X, Y))["loss"] == pytest.approx(expected, 1e-5)
        assert trainers[0].step(X, Y) == trainers[1].step(X, Y) == pytest.approx(expected, 1e-5)
    assert_array_equal(quiet.weights["w1"], busy.weights["w1"])


def test_a_weight_that_is_set_meanwhile_stays(path):
    model = strop.load(path)
    trainer = strop.Trainer(model, optimizer=strop.SGD(1), train="lora:2")
    trainer.step(X, Y)
    model.weights["w1"] = np.ones((7, 16))
    trainer.learning_rate = 0
    trainer.step(X, Y)
    assert_array_equal(model.weights["w1"], 1)


def test_a_new_head_is_trained_whole(tmp_path):
    model = strop.load(classifier(tmp_path))
    model.replace_head(3)
    before = dict(model.weights)
    strop.Trainer(model, train="lora:1").fit(samples(64))
    assert [rank(model.weights[name] - old) for name, old in before.items()] == [1, 0, 3, 1]


def test_a_tied_weight_gets_no_adapter(tmp_path):
    graph = "(float[1, 4] x) => (float[1, 4] y) { a = MatMul(x, tied) b = MatMul(a, own) y = MatMul(b, tied) }"
    model = strop.load(write(tmp_path, graph, tied=normal(4, 4), own=normal(4, 4, seed=1)))
    strop.Trainer(model, "mse", strop.Adam(), "lora:1").step(normal(8, 4), normal(8, 4))
    assert_array_equal(model.weights["tied"], normal(4, 4))
    assert rank(model.weights["own"] - normal(4, 4, seed=1)) == 1


def test_a_quantised_file_gets_new_integers(tmp_path):
    model, x = strop.load(corpus_model("hello_world_int8.tflite")), np.linspace(0, 6, 64, dtype=np.float32)[:, None]
    trainer, data = strop.Trainer(model, "mse", strop.Adam(0.01), "lora:2"), (x, np.sin(x) / 2)
    history = trainer.fit(data, 15, 16, data, keep_best=True)
    model.save(tmp_path / "tuned.tflite")
    saved = strop.Trainer(strop.load(tmp_path / "tuned.tflite"), "mse").evaluate(data, 16)["loss"]
    assert_allclose(saved, history[history.best - 1]["val_loss"])
    assert saved < history.before["loss"] / 4
