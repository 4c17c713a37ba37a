"""Every primitive's shape rule, gradient and batching rule, judged by its NumPy meaning."""

import importlib
import itertools
import pkgutil

import numpy as np
import pytest
from cases import CASES, all_nodes, assert_close, each_case, generator

import strop.graph
from strop.graph import ops
from strop.graph.batching import vectorize
from strop.graph.core import Graph, Input, Primitive, trace
from strop.graph.elementwise import FUNCTIONS
from strop.graph.gradient import value_and_gradients
from strop.graph.parameters import Parameter
from strop.graph.quantization import FakeQuantize, Measured
from strop.graph.types import type_of

STEP = 1e-6
SMOOTH = [case for case in CASES if case.smooth and case.has_gradients]


def descendants(base):
    for each in base.__subclasses__():
        yield each
        yield from descendants(each)


def test_the_cases_cover_every_primitive_and_function():
    used = [node.primitive for case in CASES for node in all_nodes(case.graph())]
    for module in pkgutil.iter_modules(strop.graph.__path__, "strop.graph."):
        importlib.import_module(module.name)
    defined = {each for each in descendants(Primitive) if each.__module__.startswith("strop.graph")}
    assert {each for each in defined if not each.__subclasses__()} - {Input, Parameter} <= set(map(type, used))
    assert set(FUNCTIONS) <= {each.title for each in used}


def test_finite_differences_cover_every_gradient_rule():
    used = [node.primitive for case in SMOOTH for node in all_nodes(case.graph())]
    ruled = {each for each in descendants(Primitive) if {"gradient", "linearize"} & set(vars(each))}
    ruled -= {FakeQuantize, Measured}  # theirs are not derivatives; test_quantization.py judges them
    assert all(any(isinstance(found, each) for found in used) for each in ruled if "strop.graph" in each.__module__)
    assert {name for name, function in FUNCTIONS.items() if function.gradient} <= {each.title for each in used}


def test_case_names_are_unique():
    assert len({case.name for case in CASES}) == len(CASES)


@each_case(CASES)
def test_results_have_the_inferred_types(case):
    case = case.with_gradients() if case.has_gradients else case
    graph = case.graph()
    values = [value for node in graph.nodes for value in node.outputs]
    assert list(map(type_of, Graph(graph.inputs, values).evaluate(*case.inputs))) == [each.type for each in values]


@each_case(SMOOTH)
def test_gradients_match_finite_differences(case):
    case, random = case.widened(), generator("directions")
    graph, both = case.graph(), case.with_gradients()
    upstream = both.inputs[len(case.inputs) :]
    gradients = both.graph().evaluate(*both.inputs)[len(graph.outputs) :]

    def moved(at, by):
        outputs = graph.evaluate(*case.inputs[:at], np.asarray(case.inputs[at] + by), *case.inputs[at + 1 :])
        return [y for y in outputs if y.dtype.kind == "f"]

    floats = [at for at, x in enumerate(case.inputs) if x.dtype.kind == "f"]
    for at, gradient in zip(floats, gradients, strict=True):
        assert type_of(gradient) == type_of(case.inputs[at])
        for direction in random.standard_normal((3, *gradient.shape)):
            sides = zip(upstream, moved(at, STEP * direction), moved(at, -STEP * direction), strict=True)
            slope = sum(np.sum(g * (ahead - behind)) for g, ahead, behind in sides) / (2 * STEP)
            assert np.sum(gradient * direction) == pytest.approx(slope, rel=1e-6, abs=1e-6)


@each_case(CASES)
def test_batching_matches_a_loop(case):
    graph, random = case.graph(), generator("samples")
    # Shuffling keeps each operand within its domain.
    samples = [[random.permutation(x.ravel()).reshape(x.shape) for x in case.inputs] for _ in range(3)]
    for batched in itertools.product([False, True], repeat=len(case.inputs)):
        chosen = [[b if has else a for a, b, has in zip(case.inputs, each, batched, strict=True)] for each in samples]
        columns = zip(zip(*chosen, strict=True), batched, strict=True)
        inputs = [np.stack(column) if has else column[0] for column, has in columns]
        found = trace(lambda *values, flags=batched: vectorize(graph, 3, flags, values), map(type_of, inputs))
        expected = zip(*(graph.evaluate(*each) for each in chosen), strict=True)
        assert_close(found.evaluate(*inputs), [np.stack(each) for each in expected])


@pytest.mark.parametrize(
    ("function", "x", "expected"),
    [
        (lambda x: ops.maximum(x, 1), [0, 1, 2], [0, 0.5, 1]),
        (ops.max, [2, 1, 2], [0.5, 0, 0.5]),
        (ops.relu, [-1, 0, 1], [0, 0, 1]),
        (ops.abs, [-1, 0, 1], [-1, 0, 1]),
        (lambda x: ops.clip(x, 0, 6), [0, 3, 6], [0, 1, 0]),
        (lambda x: x**0 + x**2, [0, 0, 1], [0, 0, 2]),
        (lambda x: x * ops.stop_gradient(x), [1, 2, 3], [1, 2, 3]),
        (lambda x: ops.max_pool(x[None, :, None], ops.sliding_window([2])), [1, 1, 1], [1, 1, 0]),
    ],
)
def test_gradients_where_finite_differences_cannot_judge(function, x, expected):
    x = np.array(x, np.float32)
    graph = trace(lambda x: value_and_gradients(function(x), [x])[1], [type_of(x)])
    assert graph.evaluate(x)[0].tolist() == expected
