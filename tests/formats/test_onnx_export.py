"""Graphs written as ONNX, judged by ONNX's checker and ONNX Runtime."""

import onnx
import onnxruntime
import pytest
from cases import CASES, assert_close, each_case
from random_graphs import random_case

from strop.formats.onnx.export import to_model

WRITABLE = [case for case in CASES if case.name != "host call"]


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


@each_case(WRITABLE)
def test_values(case):
    assert_runs_alike(case)


@each_case([case for case in WRITABLE if case.has_gradients])
def test_gradients(case):
    assert_runs_alike(case.with_gradients())


@pytest.mark.parametrize("seed", range(60))
def test_random_graph_with_its_gradients(seed):
    assert_runs_alike(random_case(seed).with_gradients(), 1e-4)
