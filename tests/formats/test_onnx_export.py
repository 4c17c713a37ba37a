"""Graphs written as ONNX, judged by ONNX's checker and ONNX Runtime."""

from collections import Counter

import numpy as np
import onnx
import onnxruntime
import pytest
from cases import CASES, Case, all_nodes, assert_close, each_case
from onnx_models import normal
from random_graphs import random_case

import strop
from strop.errors import UnsupportedError
from strop.formats.onnx.export import draft, to_model
from strop.formats.writing.resizing import Resize
from strop.graph import ops
from strop.graph.batching import vectorize
from strop.graph.core import Graph, Variable, origin, trace
from strop.graph.gradient import linearize
from strop.graph.host import Host
from strop.graph.quantization import Dequantize, FakeQuantize, Quantize, Requantize
from strop.graph.types import type_of

WRITABLE = [case for case in CASES if not any(isinstance(each.primitive, Host) for each in all_nodes(case.graph()))]


def run(model, *arrays):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    session = onnxruntime.InferenceSession(model.SerializeToString(), options)
    return session.run(None, {each.name: x for each, x in zip(model.graph.input, arrays, strict=True)})


def assert_runs_alike(case, tolerance=2e-5):
    graph = case.graph()
    model = to_model(graph)
    onnx.checker.check_model(model, full_check=True)
    assert_close(run(model, *case.inputs), graph.evaluate(*case.inputs), tolerance)
    return model


def operators(function, *inputs):
    """How often each operator occurs, in a model that is first shown to be right."""
    return Counter(node.op_type for node in assert_runs_alike(Case("", function, inputs)).graph.node)


def weight(name, *shape):
    return Variable(name, normal(*shape) / 4).value


@each_case(WRITABLE)
def test_values(case):
    assert_runs_alike(case)


@each_case([case for case in WRITABLE if case.has_gradients])
def test_gradients(case):
    assert_runs_alike(case.with_gradients())


@pytest.mark.parametrize("seed", range(60))
def test_random_graph_with_its_gradients(seed):
    assert_runs_alike(random_case(seed).with_gradients(), 1e-4)


FILTERS, DEPTHWISE, BIAS = weight("filters", 8, 3, 3, 3), weight("depthwise", 1, 3, 3, 8), weight("bias", 8)
DENSE, DENSE_BIAS = weight("dense", 5, 16), weight("dense bias", 5)


def network(x):
    """Channels last, with its weights in TFLite's layouts."""
    same = ops.sliding_window((3, 3), padding=[(1, 1)] * 2)
    x = ops.relu(ops.conv(x, FILTERS.transpose(1, 2, 3, 0), same) + BIAS)
    y = ops.clip(ops.conv(x, DEPTHWISE.transpose(1, 2, 0, 3), same, groups=8), 0, 6)
    x = ops.concatenate([x + y, y * ops.sigmoid(ops.mean(y, (1, 2), keepdims=True))], -1)
    x = ops.average_pool(ops.max_pool(x, ops.sliding_window((2, 2), (2, 2))), same)
    return ops.softmax(ops.mean(x, (1, 2)) @ DENSE.transpose(1, 0) + DENSE_BIAS)


LAYERS = {"Conv": 2, "Relu": 1, "Clip": 1, "Add": 1, "Sigmoid": 1, "Mul": 1, "Concat": 1, "GlobalAveragePool": 2}
LAYERS |= {"MaxPool": 1, "AveragePool": 1, "Gemm": 1, "Softmax": 1, "Transpose": 1, "Reshape": 1}


def test_a_network_has_one_operator_for_each_layer():
    assert operators(network, normal(2, 6, 6, 3)) == LAYERS


def test_the_batching_transform_leaves_no_trace():
    one = trace(network, [type_of(normal(1, 6, 6, 3))])
    assert operators(lambda x: vectorize(one, 4, [True], [x[:, None]])[0][:, 0], normal(4, 6, 6, 3)) == LAYERS


def test_weights_keep_their_names_and_are_stored_as_they_are_read():
    model = to_model(trace(network, [type_of(normal(1, 6, 6, 3))]))
    shapes = {each.name: list(each.dims) for each in model.graph.initializer}
    assert [shapes[name] for name in ("filters", "depthwise", "dense")] == [[8, 3, 3, 3], [8, 1, 3, 3], [16, 5]]


def test_a_tied_weight_is_stored_once():
    model = assert_runs_alike(Case("", lambda x: ops.tanh(x @ DENSE.transpose(1, 0)) @ DENSE, (normal(2, 16),)))
    assert [each.name for each in model.graph.initializer] == ["dense"]


def test_composites_become_their_operators():
    scale, shift = weight("scale", 8), weight("shift", 8)

    def function(x):
        x = ops.gelu(ops.normalize(x) * scale + shift)
        x = ops.where(x > 0, x, x * BIAS)
        return ops.log_softmax(x * ops.clip(x + 3, 0, 6) / 6), ops.top_k(x, 2)[1]

    found = operators(function, normal(2, 3, 8))
    assert found == dict.fromkeys(["LayerNormalization", "Gelu", "PRelu", "HardSwish", "LogSoftmax", "TopK"], 1)


@pytest.mark.parametrize("lengths", [(10, 21), (13, 5)])
@pytest.mark.parametrize("sampling", ["repeat", "half_pixel", "align_corners", "asymmetric"])
def test_resizing_is_found_again(sampling, lengths):
    lengths = (10, 21) if sampling == "repeat" else lengths
    resize = Resize(tuple(enumerate(lengths, 2)), sampling)
    assert operators(resize.decompose, normal(2, 3, 5, 7)) == {"Resize": 1}


@pytest.mark.parametrize("dtype", [np.dtype(each) for each in ("int8", "uint8", "int16")])
@pytest.mark.parametrize("scale", [np.float32(0.25), np.float32([[0.5], [0.25], [0.125]])])
@pytest.mark.parametrize(("ties_away", "spare"), [(False, 0), (False, 100), (True, 0)])
def test_quantisation(dtype, scale, ties_away, spare):
    def function(x):
        settings, low, high = (ops.constant(scale), ops.constant(3.0)), np.iinfo(dtype).min, np.iinfo(dtype).max - spare
        codes = Quantize(dtype, low, high, ties_away)(x, *settings)
        return codes, Dequantize()(codes, *settings), FakeQuantize(low, high)(x, *settings)

    found = operators(function, np.round(normal(3, 99) * 200) / 8)
    assert (found["QuantizeLinear"], found["DequantizeLinear"]) == (not ties_away, 1)


@pytest.mark.parametrize("twice", [False, True])
def test_requantisation(twice):
    settings = [ops.constant(each, np.int32) for each in ([1518500250, 1 << 30], [38, 29])]
    operators(lambda total: Requantize(twice)(total, *settings), (normal(99, 2) * 9999).astype(np.int32))


def test_the_widest_unsigned_integers():
    x, n = np.array([2**64 - 1, 2**63, 7], np.uint64), np.array([3, 0, 2], np.uint64)
    operators(lambda x, n: (x / n, ops.shift_right(x, n)), x, n)


def test_convolution_of_integers():
    x, filters = ((normal(*shape) * 50).astype(np.int32) for shape in [(2, 5, 5, 4), (3, 3, 2, 6)])
    assert "Conv" not in operators(lambda x, w: ops.conv(x, w, groups=2), x, filters)


def test_a_training_step_can_take_its_variables_as_inputs():
    x, weights = normal(2, 6, 6, 3), [FILTERS, DEPTHWISE, BIAS, DENSE, DENSE_BIAS]

    def step(x):
        loss = -ops.sum(ops.log(network(x)[:, 0]))
        _, pull = linearize(Graph([x, *weights], [loss]), [x, *weights], [False, *[True] * 5])
        return [w - 0.1 * g for w, g in zip(weights, pull([ops.constant(1.0)])[1:], strict=True)]

    graph = trace(step, [type_of(x)])
    model = to_model(graph, ["x"], variables="inputs")
    assert [each.name for each in model.graph.input] == ["x", *(each.name for each in graph.variables)]
    assert_close(run(model, x, *(each.read() for each in graph.variables)), graph.evaluate(x))


def test_a_host_call_is_refused_by_name():
    def function(x):
        with origin("my_layer"):
            return Host("median", list, (x.type,))(x)

    with pytest.raises(UnsupportedError, match=r"node my_layer as ONNX.*median"):
        to_model(trace(function, [type_of(normal(3))]))


def test_a_large_model_keeps_its_weights_beside_it(tmp_path, monkeypatch):
    monkeypatch.setattr("strop.formats.onnx.export.drafts.MOST_BYTES_INSIDE", 1000)
    x, matrix = normal(2, 64), weight("matrix", 64, 64)
    graph = trace(lambda x: x @ matrix.transpose(1, 0), [type_of(x)])
    draft(graph, ["x"]).save(tmp_path / "large.onnx")
    assert (tmp_path / "large.onnx").stat().st_size < 1000 < (tmp_path / "large.onnx.data").stat().st_size
    assert_close(onnxruntime.InferenceSession(tmp_path / "large.onnx").run(None, {"x": x}), graph.evaluate(x))
    assert_close([strop.load(tmp_path / "large.onnx", backends=["reference"])(x)], graph.evaluate(x))
