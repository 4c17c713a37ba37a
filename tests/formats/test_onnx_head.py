"""Replacing the last layer, in each form that exporters give it."""

import numpy as np
import onnx
import pytest
from onnx_models import assert_close, ints, make_model, node, normal, run_onnxruntime, run_strop, write

from strop.errors import StropError
from strop.formats import open_file
from strop.graph.types import type_of

FEEDS = {"x": normal(2, 4)}
TYPES = [type_of(FEEDS["x"])]


def heads(n):
    """Nodes, initializers, and the new weights' shapes for 3 classes, of heads with `n` classes."""
    yield "gemm", [node("Gemm", "x w b", "y", transB=1, beta=2.0)], {"w": normal(n, 4), "b": normal(n)}, [(3, 4), (3,)]
    nodes = [
        node("Transpose", "w", "turned"),
        node("MatMul", "x turned", "product"),
        node("Add", "b product", "logits"),
        node("Softmax", "logits", "y"),
    ]
    yield "transposed", nodes, {"w": normal(n, 4), "b": normal(1, n)}, [(3, 4), (1, 3)]
    nodes = [
        node("Constant", "", "shape", value_ints=[4, n]),
        node("Reshape", "w shape", "matrix"),
        node("MatMul", "x matrix", "y"),
    ]
    yield "reshaped", nodes, {"w": normal(2, 2, n)}, [(2, 2, 3)]
    nodes = [
        node("Reshape", "x image_shape", "image"),
        node("Conv", "image w b", "maps"),
        node("Relu", "maps", "active"),
        node("GlobalAveragePool", "active", "pooled"),
        node("Reshape", "pooled shape", "y"),
    ]
    stored = {"w": normal(n, 2, 1, 1), "b": normal(n), "image_shape": ints(-1, 2, 2, 1), "shape": ints(-1, n)}
    yield "convolution", nodes, stored, [(3, 2, 1, 1), (3,)]
    nodes = [
        node("MatMul", "x w", "logits"),
        node("Shape", "x", "batch", end=1),
        node("Unsqueeze", "count zero", "width"),
        node("Concat", "batch width", "shape", axis=0),
        node("Reshape", "logits shape", "y"),
    ]
    yield "computed shape", nodes, {"w": normal(4, n), "count": np.int64(n), "zero": ints(0)}, [(4, 3)]


def replaced(model, folder):
    """The file with a head of 3 classes, once its saved form is seen to be valid and to compute the same."""
    file = open_file(write(onnx.shape_inference.infer_shapes(model), folder))
    file.replace_head(3, ["cat", "dog", "émeu"], TYPES)
    file.save(folder / "new.onnx")
    onnx.checker.check_model(folder / "new.onnx", full_check=True)
    assert_close(run_strop(file, FEEDS), run_onnxruntime(folder / "new.onnx", FEEDS))
    return file


@pytest.mark.parametrize(
    ("old", "nodes", "stored", "shapes"),
    [pytest.param(old, *head, id=f"{name}-{old}") for old in (1, 5) for name, *head in heads(old)],
)
def test_each_form_of_head(tmp_path, old, nodes, stored, shapes):
    file = replaced(make_model(nodes, {"x": ["batch", 4]}, {"y": ["batch", old]}, stored), tmp_path)
    assert [weight.read().shape for weight in file.weights.values()] == shapes
    assert file.outputs[0].shape == (None, 3)
    assert run_strop(file, {"x": normal(7, 4)})[0].shape == (7, 3)
    assert open_file(tmp_path / "new.onnx").labels == file.labels == ["cat", "dog", "émeu"]


@pytest.mark.parametrize(("sizes", "axes"), [((2, 5, 5, 5), {}), ((5, 5), {"axes": [2, 3]})])
def test_a_segmenters_resize_follows(tmp_path, sizes, axes):
    resize = onnx.helper.make_node("Resize", ["maps", "", "", "sizes"], ["y"], mode="linear", **axes)
    nodes = [node("Reshape", "x shape", "image"), node("Conv", "image w", "maps"), resize]
    stored = {"w": normal(5, 1, 1, 1), "shape": ints(2, 1, 2, 2), "sizes": ints(*sizes)}
    file = replaced(make_model(nodes, {"x": [2, 4]}, {"y": [2, 5, 5, 5]}, stored, opset=18), tmp_path)
    assert file.outputs[0].shape == (2, 3, 5, 5)


def test_the_body_stays_and_the_new_weights_are_always_the_same(tmp_path):
    nodes = [node("MatMul", "x body", "h"), node("Gemm", "h w b", "y")]
    stored = {"body": normal(4, 4), "w": normal(4, 5), "b": normal(5)}
    file = replaced(make_model(nodes, FEEDS, {"y": [2, 5]}, stored), tmp_path)
    body, first = file.weights["body"], file.weights["w"].read()
    body.assign(np.eye(4))
    file.replace_head(3, None, TYPES)
    assert file.weights["body"] is body
    assert file.labels is None
    assert 0.1 < first.std() < 0.5
    assert_close(run_strop(file, FEEDS), [FEEDS["x"] @ first])


def test_a_tied_head_and_a_shared_shape_are_untied(tmp_path):
    nodes = [
        node("Transpose", "w", "turned"),
        node("MatMul", "x turned", "product"),
        node("Reshape", "product shape", "h"),
        node("MatMul", "h turned", "logits"),
        node("Reshape", "logits shape", "y"),
    ]
    stored = {"w": normal(4, 4), "shape": ints(2, 4)}
    file = replaced(make_model(nodes, FEEDS, {"y": [2, 4]}, stored), tmp_path)
    assert_close(run_strop(file, FEEDS), [FEEDS["x"] @ stored["w"].T @ file.weights["w_head"].read().T])


def test_weights_merged_with_the_heads_keep_their_names_and_values(tmp_path):
    nodes = [
        node("Identity", "zeros", "shift"),
        node("Identity", "zeros", "b"),
        node("Add", "x shift", "h"),
        node("Gemm", "h w b", "y"),
    ]
    stored = {"zeros": np.zeros(4, np.float32), "w": normal(4, 4)}
    file = open_file(write(make_model(nodes, FEEDS, {"y": [2, 4]}, stored), tmp_path))
    file.weights["shift"].assign(np.ones(4))
    file.replace_head(3, None, TYPES)
    file.save(tmp_path / "new.onnx")
    assert_close(run_onnxruntime(tmp_path / "new.onnx", FEEDS), [(FEEDS["x"] + 1) @ file.weights["w"].read()])


@pytest.mark.parametrize(
    ("nodes", "message"),
    [
        ([node("Relu", "x", "y")], "no dense or convolution layer"),
        ([node("MatMul", "x w", "h"), node("Add", "h x", "y")], r"y_node \(Add\) depends on the width"),
        ([node("MatMul", "x w", "h"), node("Flatten", "h", "y", axis=0)], r"y_node \(Flatten\) depends on the width"),
        ([node("MatMul", "x w", "h"), node("Shape", "x", "s"), node("Reshape", "h s", "y")], "Cannot reshape"),
    ],
)
def test_a_failure_changes_nothing(tmp_path, nodes, message):
    model = make_model(nodes, FEEDS, {"y": None}, {"w": normal(4, 4)})
    file = open_file(write(model, tmp_path))
    with pytest.raises(StropError, match=rf"Cannot replace the head of .*model\.onnx: .*{message}"):
        file.replace_head(3, ["a", "b", "c"], TYPES)
    file.save(tmp_path / "same.onnx")
    assert file.labels is None
    assert onnx.load(tmp_path / "same.onnx") == model
