import numpy as np
import pytest
from cases import CASES, all_nodes, assert_close, each_case, recurrence
from random_graphs import random_case

from strop.compiler.recognise import recognise
from strop.compiler.simplify import simplify
from strop.graph import ops
from strop.graph.core import Graph, Input, trace
from strop.graph.types import FLOAT32, TensorType


def floats(*shapes):
    return [TensorType(FLOAT32, shape) for shape in shapes]


def titles(graph):
    return [node.primitive.title for node in all_nodes(graph) if node.inputs]


def assert_passes_keep_values(case):
    graph = case.graph()
    expected, simple = graph.evaluate(*case.inputs), simplify(graph)
    assert simple.inputs == graph.inputs
    assert_close(simple.evaluate(*case.inputs), expected)
    assert_close(recognise(simple).evaluate(*case.inputs), expected)


@each_case(CASES)
def test_values_are_kept(case):
    assert_passes_keep_values(case.with_gradients() if case.has_gradients else case)


@pytest.mark.parametrize("seed", range(100))
def test_values_of_a_random_graph_are_kept(seed):
    assert_passes_keep_values(random_case(seed).with_gradients())


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (lambda x: x.reshape(12).reshape(3, 4), []),
        (lambda x: x.transpose(1, 0).transpose(1, 0), []),
        (lambda x: x[1:][:, ::2][1:], ["Slice"]),
        (lambda x: (x * 1 + 0) ** 1, []),
        (lambda x: x**2 + x * x, ["multiply", "add"]),
        (lambda x: ops.exp(x + 2) * ops.exp(x + 2), ["add", "exp", "multiply"]),
    ],
)
def test_work_is_dropped(function, expected):
    assert titles(simplify(trace(function, floats((3, 4))))) == expected


def test_a_scan_loses_the_results_that_nobody_reads():
    graph = simplify(trace(lambda *values: recurrence(*values)[0], floats((2, 3), (4, 2, 3), (3, 3))))
    assert len(graph.outputs[0].node.outputs) == 1
    assert "Reduce" not in titles(graph)


@pytest.mark.parametrize("rewrite", [simplify, recognise])
def test_passes_do_not_look_behind_a_cut(rewrite):
    x = Input(*floats((3, 4)))()
    flat, positive = x.reshape(12), ops.relu(x)
    graph = rewrite(Graph([flat, positive], [flat.reshape(4, 3), ops.clip(positive, high=6)]))
    found = graph.evaluate(np.ones(12, FLOAT32), np.full((3, 4), -1, FLOAT32))
    assert_close(found, [np.ones((4, 3), FLOAT32), np.full((3, 4), -1, FLOAT32)])
