"""Graphs written as TFLite, judged by LiteRT."""

import re
from collections import Counter

import numpy as np
import pytest
from ai_edge_litert.interpreter import Interpreter
from cases import CASES, Case, assert_close, each_case
from onnx_models import normal
from tflite_models import LiteRT

import strop
from strop.errors import UnsupportedError
from strop.formats.tflite.export import save_graph
from strop.formats.writing.resizing import Resize
from strop.graph import ops
from strop.graph.core import Variable

# What float layers do not need, and TFLite has no operator for.
LACKING = r"erf|slopes|fmod|asin|acos|atan|shifts|bitcast|invert|scatter|dynamic update|unpool|host|float64|wrap"
LACKING += r"|of u?int8|divide of int|bitwise_\w+ of int|matmul of integers|quantize"
# LiteRT drops NaN from extremes, clamps infinite sums and quotients, and cannot hand out an empty tensor.
UNJUDGED = r"NaN|log1p at the edges|divide by zero|^empty|^split|slice by integers|scan of no steps"


def save(graph, path):
    names = ([f"{role}{at}" for at in range(len(end))] for role, end in (("x", graph.inputs), ("y", graph.outputs)))
    save_graph(graph, path / "model.tflite", *names)
    return path / "model.tflite"


def operators(case, folder):
    """How often each operator occurs, in a file that is first shown to be right with both sets of kernels."""
    graph = case.graph()
    path = save(graph, folder)
    for delegate in (False, True):
        assert_close(LiteRT(path, delegate)(*case.inputs), graph.evaluate(*case.inputs), 2e-5)
    return Counter(each["op_name"] for each in LiteRT(path).interpreter._get_ops_details())


def weight(name, *shape):
    return Variable(name, normal(*shape) / 4).value


@each_case([case for case in CASES if not re.search(f"{LACKING}|{UNJUDGED}", case.name)])
def test_values(case, tmp_path):
    operators(case, tmp_path)


def test_what_is_lacking_is_refused_by_name(tmp_path):
    with pytest.raises(UnsupportedError, match="node erf as TFLite"):
        save(Case("", ops.erf, (normal(3),)).graph(), tmp_path)
    assert not list(tmp_path.iterdir())


def test_a_network_with_channels_first_has_one_operator_for_each_layer(tmp_path):
    def conv(x, name, groups):
        filters = weight(name, 8, x.shape[1] // groups, 3, 3).transpose(2, 3, 1, 0)
        y = ops.conv(x.transpose(0, 2, 3, 1), filters, ops.sliding_window((3, 3), padding=[(1, 1)] * 2), groups)
        return ops.relu(y.transpose(0, 3, 1, 2) + weight(f"{name} bias", 8, 1, 1))

    def network(x):
        x = conv(x, "first", 1)
        x = ops.mean(x + conv(x, "second", 8), (2, 3))
        return ops.softmax(x @ weight("dense", 8, 5) + weight("bias", 5))

    layers = ["TRANSPOSE", "CONV_2D", "DEPTHWISE_CONV_2D", "ADD", "MEAN", "RESHAPE", "FULLY_CONNECTED", "SOFTMAX"]
    assert operators(Case("", network, (normal(2, 3, 6, 7),)), tmp_path) == dict.fromkeys(layers, 1)


@pytest.mark.parametrize("padding", [[(0, 0), (0, 0)], [(0, 1), (1, 1)], [(2, 0), (1, 2)]])
def test_transposed_convolution(padding, tmp_path):
    window, x = ops.sliding_window((3, 4), (2, 2), padding=padding), normal(2, 8, 10, 3)
    filters, bias = weight("filters", 3, 4, 3, 5), weight("bias", 3)
    y = normal(*window.slide(x.shape, 5))
    case = Case("", lambda y: ops.conv_transpose(y, filters, window, x.shape[1:3]) + bias, (y,))
    assert operators(case, tmp_path)["TRANSPOSE_CONV"] == 1


@pytest.mark.parametrize("sampling", ["repeat", "half_pixel", "align_corners", "asymmetric"])
def test_resizing(sampling, tmp_path):
    case = Case("", Resize(((1, 15), (2, 14)), sampling).decompose, (normal(2, 5, 7, 3),))
    assert operators(case, tmp_path).total() == 1


def test_a_text_model_opens_again_and_has_a_signature(tmp_path):
    table, inward, around = weight("table", 50, 8), weight("inward", 8, 6), weight("around", 6, 6)

    def network(words):
        x = ops.normalize(ops.take(table, words))
        x = ops.softmax(x @ x.transpose(0, 2, 1)) @ x

        def step(carried, sliced):
            hidden = ops.tanh(sliced[0] + carried[0] @ around)
            return ops.Results([hidden], [hidden])

        return ops.scan(step, [ops.full((2, 6), 0)], [(x @ inward).transpose(1, 0, 2)]).stacked[0].transpose(1, 0, 2)

    words = np.random.default_rng(0).integers(0, 50, (2, 9), np.int32)
    case, path = Case("", network, (words,)), tmp_path / "model.tflite"
    assert operators(case, tmp_path)["WHILE"] == 1
    expected = case.graph().evaluate(words)
    assert_close([Interpreter(str(path)).get_signature_runner()(x0=words)["y0"]], expected)
    model = strop.load(path, backends=["reference"])
    assert_close([model(words)], expected)
    assert {"table", "inward", "around"} <= set(model.weights)


def test_a_large_model_keeps_its_weights_after_the_flatbuffer(tmp_path, monkeypatch):
    monkeypatch.setattr("strop.formats.tflite.export.model.MOST_BYTES_INSIDE", 1000)
    matrix = weight("matrix", 64, 64)
    operators(Case("", lambda x: x @ matrix, (normal(2, 64),)), tmp_path)
    assert (tmp_path / "model.tflite").read_bytes().endswith(matrix.node.evaluate()[0].T.tobytes())
