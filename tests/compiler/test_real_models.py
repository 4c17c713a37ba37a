"""The passes on files as exporters wrote them."""

import os
from collections import Counter
from pathlib import Path

import numpy as np
import onnx
import pytest
from cases import generator, normal

from strop.compiler.arrange import arrange_weights
from strop.compiler.independence import samples_are_independent
from strop.compiler.recognise import recognise
from strop.compiler.roles import weight_layers
from strop.compiler.simplify import simplify
from strop.formats import open_file
from strop.graph.types import TensorType

MODELS = Path(os.environ.get("STROP_CORPUS", Path(__file__).parents[3] / "shared" / "data")) / "models"


def opened(name):
    if name == "minilm":
        hub = pytest.importorskip("huggingface_hub")
        cached = hub.try_to_load_from_cache("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
        if not isinstance(cached, str):
            pytest.skip("Xenova/all-MiniLM-L6-v2 is not in the Hugging Face cache")
        return open_file(Path(cached))
    if not (path := MODELS / f"{name}.onnx").exists():
        pytest.skip(f"{path} is missing; STROP_CORPUS names the folder that holds models/")
    return open_file(path)


def graph_of(file, samples=1):
    shapes = [(each.shape[0] or samples, *(length or 64 for length in each.shape[1:])) for each in file.inputs]
    return file.graph([TensorType(each.dtype, shape) for each, shape in zip(file.inputs, shapes, strict=True)])


@pytest.mark.parametrize(
    ("name", "kinds", "others"),
    [
        ("mnist_cntk", {"convolution": 2, "dense": 1}, 0),
        ("dtln_1", {"recurrent": 2, "dense": 1}, 0),
        ("ppocr_cls", {"convolution": 53, "normalisation": 35, "dense": 1}, 0),
        ("ultraface_slim_320", {"convolution": 42, "normalisation": 25}, 3),  # its anchors
        ("yunet_s_dynamic", {"convolution": 53}, 0),
        ("minilm", {"embedding": 3, "normalisation": 13, "dense": 36}, 0),
    ],
)
def test_all_is_trained_but_statistics_and_anchors(name, kinds, others):
    file = opened(name)
    layers = weight_layers(graph_of(file))
    trained = [variable.name for layer in layers for variable in layer.weights + layer.biases]
    statistics = {each for each in file.weights if each.endswith(("mean", "var", "variance"))}
    assert Counter(layer.kind for layer in layers) == kinds
    assert statistics.isdisjoint(trained)
    assert len(trained) == len(set(trained)) == len(file.weights) - len(statistics) - others


def test_a_filterbank_is_frozen_and_the_norm_after_it_is_not():
    layers = weight_layers(graph_of(opened("basic_pitch")))
    assert [layer.kind for layer in layers] == ["normalisation", *["convolution"] * 6]
    assert [each.value.shape for each in layers[0].weights + layers[0].biases] == [(1,), (1,)]


def test_a_transformer_is_put_back_together():
    found = Counter(node.primitive.title for node in recognise(simplify(graph_of(opened("minilm")))).nodes)
    assert [found[title] for title in ("Normalize", "Gelu", "Softmax", "sqrt", "erf")] == [13, 6, 6, 0, 0]


@pytest.mark.parametrize("name", ["minilm", "ppocr_cls", "yunet_s_dynamic"])
def test_samples_are_independent(name):
    file = opened(name)
    assert samples_are_independent(graph_of(file, 2), graph_of(file, 3))


@pytest.mark.parametrize(("operator", "gates"), [("RNN", 1), ("GRU", 3), ("LSTM", 4)])
def test_a_recurrent_layer_in_both_directions(operator, gates, tmp_path):
    helper, shapes = onnx.helper, {"W": (2, gates * 3, 4), "R": (2, gates * 3, 3), "B": (2, gates * 6)}
    nodes = [
        helper.make_node("Transpose", ["x"], ["steps"], perm=[1, 0, 2]),
        helper.make_node(operator, ["steps", *shapes], ["states"], hidden_size=3, direction="bidirectional"),
        helper.make_node("Transpose", ["states"], ["y"], perm=[2, 0, 1, 3]),
    ]
    x = helper.make_tensor_value_info("x", onnx.TensorProto.FLOAT, ["N", 6, 4])
    y = helper.make_tensor_value_info("y", onnx.TensorProto.FLOAT, ["N", 6, 2, 3])
    stored = [onnx.numpy_helper.from_array(normal(*shape)(generator(name)), name) for name, shape in shapes.items()]
    graph = helper.make_graph(nodes, "recurrent", [x], [y], stored)
    onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)]), tmp_path / "model.onnx")
    file = open_file(tmp_path / "model.onnx")

    assert samples_are_independent(graph_of(file, 2), graph_of(file, 3))
    (layer,) = weight_layers(graph_of(file))
    assert layer.kind == "recurrent"
    assert [[each.name for each in role] for role in (layer.weights, layer.biases)] == [["W", "R"], ["B"]]
    arrange_weights(simplify(graph_of(file)))
    assert all(np.swapaxes(each.array, 1, 2).flags.c_contiguous for each in layer.weights)
