"""What counts as a weight, and what saving changes."""

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper
from onnx_models import (
    assert_agrees,
    assert_close,
    floats,
    ints,
    make_model,
    node,
    normal,
    run_onnxruntime,
    run_strop,
    write,
)

from strop.errors import StropError
from strop.formats import open_file
from strop.graph.elementwise import Elementwise
from strop.graph.types import type_of

FEEDS = {"x": normal(2, 4)}


def dense_model():
    nodes = [node("Gemm", "x w b", "y", transB=1)]
    return make_model(nodes, {"x": ["batch", 4]}, {"y": ["batch", 3]}, {"w": normal(3, 4), "b": normal(3)})


def frozen(file, feeds):
    """The weights that reach the outputs only through stop_gradient."""
    graph = file.graph([type_of(each) for each in feeds.values()])
    live = set(graph.outputs)
    for each in reversed(graph.nodes):
        if each.primitive != Elementwise("stop_gradient") and not live.isdisjoint(each.outputs):
            live.update(each.inputs)
    return {name for name, weight in file.weights.items() if weight.value not in live}


def assert_saves_what_it_runs(file, path, feeds=FEEDS):
    file.save(path)
    onnx.checker.check_model(path, full_check=True)
    assert_close(run_strop(file, feeds), run_onnxruntime(path, feeds))


def test_settings_are_constants_and_the_rest_are_weights(tmp_path):
    nodes = [
        node("Constant", "", "gain", value=normal(1, 1, 2, 1)),
        node("Constant", "", "number", value=floats(3)),
        node("Mul", "x gain", "raised"),
        node("Div", "raised number", "scaled"),
        node("Concat", "ones twos", "scales", axis=0),
        node("Resize", "scaled _ scales", "large"),
        node("Pow", "large exponent", "squared"),
        node("Add", "squared offset", "shifted"),
        node("Shape", "template", "shape"),
        node("Reshape", "shifted shape", "flat"),
        node("ReduceMax", "template", "peak", keepdims=0),
        node("Add", "flat peak", "y"),
    ]
    stored = {"ones": floats(1, 1), "twos": floats(2, 2), "exponent": floats(2), "offset": np.float32(1)}
    feeds = {"x": normal(1, 1, 2, 2)}
    path = write(make_model(nodes, feeds, {"y": None}, stored | {"template": normal(16)}), tmp_path)
    assert set(open_file(path).weights) == {"gain", "template"}
    assert_agrees(path, feeds)


def test_statistics_and_zero_states_have_no_gradient(tmp_path):
    nodes = [
        node("BatchNormalization", "x scale shift mean variance", "normed"),
        node("Expand", "h0 state_shape", "h"),
        node("LSTM", "normed w r _ _ h c0", "y", hidden_size=2),
    ]
    stored = {name: abs(normal(3, seed=seed)) for seed, name in enumerate(["scale", "shift", "mean", "variance"])}
    stored |= {"w": normal(1, 8, 4), "r": normal(1, 8, 2), "state_shape": ints(1, 3, 2)}
    stored |= {"h0": np.zeros((1, 1, 2), np.float32), "c0": normal(1, 3, 2)}
    feeds = {"x": normal(5, 3, 4)}
    file = open_file(write(make_model(nodes, feeds, {"y": None}, stored), tmp_path))
    assert frozen(file, feeds) == {"mean", "variance", "h0"}


@pytest.mark.parametrize("trained", ["a", "b", "c"])
@pytest.mark.parametrize("ir_version", [3, 10])
def test_merged_tensors_are_separate_weights(tmp_path, trained, ir_version):
    nodes = [
        node("Constant", "", "a", value=normal(4)),
        node("Identity", "a", "b"),
        node("Identity", "b", "c"),
        node("Add", "x a", "first"),
        node("Mul", "first b", "second"),
        node("Sub", "second c", "y"),
    ]
    model = make_model(nodes, FEEDS, {"y": [2, 4]}, opset=8)
    model.ir_version = ir_version
    file = open_file(write(model, tmp_path))
    file.save(tmp_path / "same.onnx")
    assert onnx.load(tmp_path / "same.onnx") == model
    file.weights[trained].assign(floats(1, 2, 3, 4))
    a, b, c = (floats(1, 2, 3, 4) if name == trained else normal(4) for name in "abc")
    assert_close(run_strop(file, FEEDS), [(FEEDS["x"] + a) * b - c])
    assert_saves_what_it_runs(file, tmp_path / "tuned.onnx")


def test_a_tensor_read_twice_is_tied_and_a_lone_identity_is_no_copy(tmp_path):
    nodes = [node("Identity", "w", "read"), node("MatMul", "x read", "h"), node("MatMul", "h read", "y")]
    file = open_file(write(make_model(nodes, FEEDS, {"y": [2, 4]}, {"w": normal(4, 4)}), tmp_path))
    assert list(file.weights) == ["w"]
    file.weights["w"].assign(2 * np.eye(4))
    assert_close(run_strop(file, FEEDS), [4 * FEEDS["x"]])
    assert_saves_what_it_runs(file, tmp_path / "tuned.onnx")


@pytest.mark.parametrize("raw", [True, False])
def test_only_the_trained_tensor_changes(tmp_path, raw):
    def with_weight(array):
        model = dense_model()
        helper.set_model_props(model, {"author": "someone"})
        data = array.tobytes() if raw else array
        model.graph.initializer[0].CopyFrom(helper.make_tensor("w", TensorProto.FLOAT, (3, 4), data, raw))
        return model

    path = write(with_weight(normal(3, 4)), tmp_path)
    file = open_file(path)
    file.weights["w"].arrange((1, 0))  # a backend's layout must not reach the file
    file.weights["w"].assign(normal(3, 4, seed=1))
    file.save(path)
    assert onnx.load(path) == with_weight(normal(3, 4, seed=1))
    assert list(tmp_path.iterdir()) == [path]


def test_a_file_exported_in_training_mode_runs_and_saves_as_inference(tmp_path):
    nodes = [
        node("BatchNormalization", "x scale shift mean variance", "normed new_mean new_variance", training_mode=1),
        node("Dropout", "normed ratio training", "y"),
    ]
    stored = {name: abs(normal(4, seed=seed)) for seed, name in enumerate(["scale", "shift", "mean", "variance"])}
    model = make_model(nodes, FEEDS, {"y": [2, 4]}, stored | {"ratio": np.float32(0.5), "training": np.True_})
    file = open_file(write(model, tmp_path))
    expected = (FEEDS["x"] - stored["mean"]) / np.sqrt(stored["variance"] + 1e-5) * stored["scale"] + stored["shift"]
    assert_close(run_strop(file, FEEDS), [expected])
    assert_saves_what_it_runs(file, tmp_path / "saved.onnx")


def test_unsorted_nodes_are_put_in_order(tmp_path):
    nodes = [node("Add", "a b", "y"), node("Neg", "a", "b"), node("Exp", "x", "a")]
    assert_agrees(write(make_model(nodes, FEEDS, {"y": None}), tmp_path), FEEDS)


def write_external(folder, location="model.onnx.data"):
    onnx.save(dense_model(), folder / "model.onnx", save_as_external_data=True, location=location, size_threshold=0)
    return folder / "model.onnx"


def test_saving_elsewhere_leaves_the_originals_data_alone(tmp_path):
    path = write_external(tmp_path, location="tuned.onnx.data")  # the very name that saving would like to use
    before = run_onnxruntime(path, FEEDS)
    file = open_file(path)
    for seed in (1, 2):
        file.weights["w"].assign(normal(3, 4, seed=seed))
        assert_saves_what_it_runs(file, tmp_path / "tuned.onnx")
    assert_close(run_onnxruntime(path, FEEDS), before)
    assert len(list(tmp_path.iterdir())) == 4


def test_saving_in_place_leaves_no_stale_data(tmp_path):
    path = write_external(tmp_path)
    file = open_file(path)
    for seed in (1, 2, 3):
        file.weights["b"].assign(normal(3, seed=seed))
        assert_saves_what_it_runs(file, path)
        assert len(list(tmp_path.iterdir())) == 2


def test_external_data_must_be_whole_and_inside_the_folder(tmp_path):
    model = onnx.load(write_external(tmp_path), load_external_data=False)
    inner = tmp_path / "inner"
    inner.mkdir()
    with pytest.raises(StropError, match=r"tensor 'w'.*'model\.onnx\.data' cannot be read"):
        open_file(write(model, inner))
    (inner / "model.onnx.data").write_bytes(bytes(10))
    with pytest.raises(StropError, match="needs 48 bytes"):
        open_file(inner / "model.onnx")
    (inner / "link").symlink_to(tmp_path / "model.onnx.data")
    for location in ("../model.onnx.data", str(tmp_path / "model.onnx.data"), "link"):
        model.graph.initializer[0].external_data[0].value = location
        with pytest.raises(StropError, match="outside the model's folder"):
            open_file(write(model, inner))


def test_saving_refuses_another_format_and_a_missing_folder(tmp_path):
    file = open_file(write(dense_model(), tmp_path))
    with pytest.raises(StropError, match=r"ends in \.onnx"):
        file.save(tmp_path / "model.tflite")
    with pytest.raises(StropError, match=r"Cannot write .*nowhere"):
        file.save(tmp_path / "nowhere" / "model.onnx")
