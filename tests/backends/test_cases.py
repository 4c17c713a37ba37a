"""The cpu backend gives what the reference gives. STROP_RANDOM_GRAPHS sets how many random graphs are tried."""

import os

import pytest
from cases import CASES, assert_close, each_case
from random_graphs import random_case

from strop.backends import create_backend
from strop.compiler.backend import Program
from strop.compiler.simplify import simplify

RANDOM_GRAPHS = int(os.environ.get("STROP_RANDOM_GRAPHS", "100"))


def assert_matches_reference(case, threads, tolerance=2e-5):
    graph = case.graph()
    expected = create_backend("reference", 1).compile(Program(graph))(*case.inputs)
    executable = create_backend("cpu", threads).compile(Program(simplify(graph)))
    inputs = [x.copy() for x in case.inputs]
    for _ in range(2):  # the second run finds what the first left in the arena
        assert_close(executable(*inputs), expected, tolerance)
    assert [x.tobytes() for x in inputs] == [x.tobytes() for x in case.inputs]


@pytest.mark.parametrize("threads", [1, 2])
@each_case(CASES)
def test_values(case, threads):
    assert_matches_reference(case, threads)


@pytest.mark.parametrize("threads", [1, 2])
@each_case([case for case in CASES if case.has_gradients])
def test_gradients(case, threads):
    assert_matches_reference(case.with_gradients(), threads)


@pytest.mark.parametrize("seed", range(RANDOM_GRAPHS))
def test_values_of_a_random_graph(seed):
    assert_matches_reference(random_case(seed), threads=1 + seed % 2, tolerance=1e-4)


@pytest.mark.parametrize("seed", range(RANDOM_GRAPHS))
def test_gradients_of_a_random_graph(seed):
    assert_matches_reference(random_case(seed).with_gradients(), threads=2 - seed % 2, tolerance=1e-4)
