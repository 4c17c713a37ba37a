import gc
import threading
import weakref

import numpy as np
import pytest
from onnx_models import corpus_model, make_graph, make_model, node, normal, write

import strop
from strop.runtime.background import MOST_PENDING


@pytest.fixture
def path(tmp_path):
    nodes = [node("MatMul", "x w", "h"), node("Softmax", "h", "p"), node("MatMul", "p v", "y")]
    stored = {"w": normal(4, 8), "v": normal(8, 3)}
    return write(make_model(nodes, {"x": ["n", "t", 4]}, {"y": ["n", "t", 3]}, stored), tmp_path)


def test_asynchronous_open_and_call(path):
    model, x = strop.load_async(path, threads=1).result(), normal(1, 2, 4)
    expected, buffer = model(x), x.copy()
    futures = [model.run_async({"x": buffer}) for _ in range(20)]
    buffer[...] = 0
    assert all(np.array_equal(future.result()["y"], expected) for future in futures)
    assert model.invoke(strop.TensorsData(x)) == strop.TensorsData(expected)
    with pytest.raises(strop.StropError, match="no file"):
        strop.load_async(path.with_name("absent.onnx")).result()
    with pytest.raises(strop.StropError, match="shape"):
        model.run_async({"x": normal(5)}).result()


def test_a_timeout_leaves_the_model_usable(path):
    model, x = strop.load(path), normal(1, 2, 4)
    expected = model(x)
    with pytest.raises(TimeoutError):
        model.run({"x": x}, timeout=0)
    with pytest.raises(TimeoutError):
        model.run_async({"x": x}, timeout=0).result()
    assert np.array_equal(model.run({"x": x}, timeout=60)["y"], expected)


def test_a_timeout_stops_a_run_that_would_not_end(tmp_path):
    state = {"i": np.array(0), "go": np.array(True), "a": [4]}
    body = make_graph([node("Identity", "go", "on"), node("Cos", "a", "b")], state, {"on": np.array(True), "b": [4]})
    loop = node("Loop", "count _ x", "y", body=body)
    model = strop.load(write(make_model([loop], {"x": [4], "count": np.array(0)}, {"y": [4]}), tmp_path))
    x = normal(4)
    model(x, 1)
    with pytest.raises(TimeoutError):
        model.run((x, 2**60), timeout=0.05)
    np.testing.assert_allclose(model(x, 1), np.cos(x), atol=1e-6)


def test_preparing_leaves_a_models_state_alone():
    prepared, plain = (strop.load(corpus_model("wakeword_okay_nabu_int8.tflite"), backends=["reference"]) for _ in "ab")
    assert prepared.prepare().equals(plain.outputs)
    x = np.full(plain.inputs[0].shape, 50, np.int8)
    assert all(np.array_equal(prepared(x), plain(x)) for _ in range(3))


def test_preparing_other_shapes(path):
    model = strop.load(path)
    assert model.prepare({"x": (2, 5, 4)}) == (("y", np.float32, (2, 5, 3)),)
    assert model.prepare(model.inputs.replace(0, shape=(1, 2, 4))).shapes == [(1, 2, 3)]
    model(normal(2, 5, 4))
    assert len(model.network.programs) == 2
    with pytest.raises(strop.StropError, match="free axis"):
        model.prepare()


def test_closing_waits_then_frees(path):
    with strop.load(path) as model:
        network = weakref.ref(model.network)
        futures = [model.run_async({"x": normal(1, 2, 4)}) for _ in range(5)]
    gc.collect()
    assert network() is None and all(future.result(0)["y"].shape == (1, 2, 3) for future in futures)
    model.close()
    for use in (lambda: model(1), lambda: model.run_async({}), lambda: model.weights["w"], lambda: model.inputs):
        with pytest.raises(strop.StropError, match="is closed"):
            use()


def test_waiting_calls_are_bounded(path):
    model, gate, x = strop.load(path), threading.Event(), {"x": normal(1, 2, 4)}
    model._background.submit(gate.wait)
    with pytest.raises(strop.StropError, match="waiting already"):
        for _ in range(MOST_PENDING):
            model.run_async(x)
    gate.set()
    model.close()
