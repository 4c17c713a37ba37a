"""What every backend must do, as checks that need no test framework: `CHECKS[name](backend)` raises if it does not.

A check passes over what the backend says that it does not support, and then returns False.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import numpy as np
from numpy.testing import assert_allclose, assert_array_equal, assert_equal, assert_raises

from strop.compiler.backend import Backend, Executable, Program
from strop.compiler.partition import can_run
from strop.errors import DeadlineError, StropError
from strop.graph import ops
from strop.graph.core import Graph, Value, Variable, trace
from strop.graph.gradient import value_and_gradients
from strop.graph.quantization import Dequantize, Quantize
from strop.graph.scan import Results, flat
from strop.graph.types import Array, type_of
from strop.system.deadline import time_limit

Function = Callable[..., Value | Sequence[Value]]
CHECKS: dict[str, Callable[[Backend], bool]] = {}


class _Unsupported(Exception):
    pass


def _check(name: str, function: Callable[[Backend], None]) -> None:
    def check(backend: Backend) -> bool:
        try:
            function(backend)
        except _Unsupported:
            return False
        return True

    CHECKS[name] = check


def _duty(function: Callable[[Backend], None]) -> None:
    _check(function.__name__.strip("_").replace("_", " "), function)


def _normal(*shape: int) -> Array:
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def _supports(backend: Backend, graph: Graph) -> bool:
    return all(can_run(backend.config, node) for node in graph.nodes if node.inputs)


def _compiled(backend: Backend, function: Function, *arrays: Array, updated: tuple[Variable, ...] = ()) -> Executable:
    graph = trace(function, map(type_of, arrays))
    if not _supports(backend, graph):
        raise _Unsupported
    return backend.compile(Program(graph, updated))


def _convolved(a: Any, b: Any) -> Any:
    """A matrix product, which in a graph is a 1x1 convolution."""
    if not isinstance(a, Value):
        return a @ b
    return ops.conv(a.reshape(1, 1, 4, 4), b.reshape(1, 1, 4, 4), ops.sliding_window((1, 1))).reshape(4, 4)


def _product(backend: Backend) -> Callable[[Any, Any], Any]:
    """Some product of two 4x4 values or arrays that the backend has. Its duties hold whatever it computes."""
    for product in (operator.matmul, _convolved, operator.mul):
        if _supports(backend, trace(product, [type_of(_normal(4, 4))] * 2)):
            return product
    raise _Unsupported


def _assert_close(found: Sequence[Array], expected: Sequence[Array]) -> None:
    assert_equal([str(type_of(x)) for x in found], [str(type_of(x)) for x in expected])
    for a, b in zip(found, expected, strict=True):
        if b.dtype.kind == "f":
            assert_allclose(a, b, rtol=0, atol=2e-5 * np.abs(b[np.isfinite(b)]).max(initial=1))
        else:
            assert_array_equal(a, b)


def _values(name: str, function: Function, *inputs: Array | tuple[int, ...]) -> None:
    def check(backend: Backend) -> None:
        arrays = [_normal(*x) if isinstance(x, tuple) else x for x in inputs]
        expected, program = (
            trace(function, map(type_of, arrays)).evaluate(*arrays),
            _compiled(backend, function, *arrays),
        )
        for _ in range(2):  # the second run finds what the first left behind
            _assert_close(program(*arrays), expected)

    _check(name, check)


def _values_and_gradients(name: str, function: Callable[..., Value], *inputs: Array | tuple[int, ...]) -> None:
    def gradients(*values: Value) -> Sequence[Value]:
        y = function(*values)
        return value_and_gradients(ops.sum(y * y), [x for x in values if x.dtype.kind == "f"])[1]

    _values(name, function, *inputs)
    _values(f"gradient of {name}", gradients, *inputs)


def _recurrence(start: Value, sequence: Value, weights: Value) -> Sequence[Value]:
    def step(carried: Sequence[Value], sliced: Sequence[Value]) -> Results[Value]:
        state = ops.tanh(carried[0] @ weights + sliced[0])
        return Results([state], [state], [state * state])

    return flat(ops.scan(step, [start], [sequence], reverse=True))


_WINDOW = ops.sliding_window((3, 3), (2, 1), padding=[(1, 1), (0, 1)])
_EDGES = np.array([-np.inf, -200, -1, 0, 200, np.inf, np.nan], np.float32)
_DIVIDENDS, _DIVISORS = np.array([[7, -7, 5, -(2**31)], [2, 2, 0, -1]], np.int32)
_GRID = np.array([0.25], np.float32), np.array([-3], np.float32)

_values_and_gradients("matmul", ops.matmul, (7, 17), (17, 33))
_values_and_gradients("convolution", lambda x, w: ops.conv(x, w, _WINDOW), (2, 5, 6, 3), (3, 3, 3, 17))
_values_and_gradients("depthwise", lambda x, w: ops.conv(x, w, _WINDOW, 8), (2, 5, 6, 8), (3, 3, 1, 8))
_values_and_gradients("max pool", lambda x: ops.max_pool(x, _WINDOW), (1, 5, 6, 3))
_values_and_gradients("softmax", ops.softmax, (3, 17))
_values_and_gradients("gather", ops.take, (5, 4), np.array([4, -1, 0, 4]))
_values("arithmetic", lambda a, b: (a + b) * a - b / 3, (3, 1, 17), (5, 1))
_values("infinities and NaN", lambda x: [f(x) for f in (ops.exp, ops.log, ops.tanh, ops.relu, ops.max)], _EDGES)
_values("integer division", lambda a, b: [a / b, ops.fmod(a, b), a < b], _DIVIDENDS, _DIVISORS)
_values("views", lambda x: ops.pad(x[::-1, 1::2].transpose(1, 0), [(1, 0), (0, 2)], 1.5).reshape(-1), (3, 9))
_values("long sum", lambda x: ops.sum(x, 0), (4096, 20))
_values("scalars and empty tensors", lambda a, b: [a * 2, b + 1, ops.sum(b, 0)], (), (0, 3))
_values(
    "quantisation",
    lambda x, *grid: Dequantize()(Quantize(np.dtype(np.int8), -128, 127, False)(x * 20, *grid), *grid),
    (33,),
    *_GRID,
)
_values("scan", _recurrence, (2, 5), (3, 2, 5), (5, 5))
_values("branch", lambda x: ops.cond(x[0] > 9, lambda: [x * 2], lambda: [x + 1]), (5,))
_values("while", lambda x: ops.while_loop(lambda c: [ops.max(c[1]) < 99, c[1] * 2], [ops.max(x) > 0, x]), (17,))


@_duty
def _results_belong_to_the_caller(backend: Backend) -> None:
    x, times = _normal(4, 4), _product(backend)
    program = _compiled(backend, lambda x: [x, times(x, x)], x)
    first = program(x)
    program(x * 2)
    _assert_close(first, [x, times(x, x)])
    first[0][...] = 0
    assert_array_equal(x, _normal(4, 4))


@_duty
def _a_changed_weight_is_seen(backend: Backend) -> None:
    x, weight, times = _normal(4, 4) + 1, Variable("weight", _normal(4, 4)), _product(backend)
    weight.arrange((1, 0))
    program = _compiled(backend, lambda x: times(x, weight.value), x)
    for scale in (1, 2, 3):
        weight.assign(_normal(4, 4) * scale)
        _assert_close(program(x), [times(x, _normal(4, 4) * scale)])


@_duty
def _updates_read_the_old_contents(backend: Backend) -> None:
    x, times = _normal(4, 4) / 2, _product(backend)
    a, b = Variable("a", x.copy()), Variable("b", np.eye(4, dtype=np.float32))
    a.arrange((1, 0))
    step = _compiled(backend, lambda x: [a.value, times(b.value, x), times(a.value, a.value)], x, updated=(a, b))
    reader, old = _compiled(backend, lambda x: times(x, a.value), x), [a.read(), b.read()]
    for _ in range(2):
        version = a.version
        _assert_close(step(x), old[:1])
        old = [times(old[1], x), times(old[0], old[0])]
        _assert_close([*reader(x), a.read(), b.read()], [times(x, old[0]), *old])
        assert_equal(a.version > version, True, "An update must call graph.core.changed.")


@_duty
def _an_index_out_of_range_changes_nothing(backend: Backend) -> None:
    x, total = _normal(5), Variable("total", np.zeros(1, np.float32))
    step = _compiled(backend, lambda x, at: total.value + ops.take(x, at), x, np.array([0]), updated=(total,))
    for index in (5, -6):
        assert_raises(StropError, step, x, np.array([index]))
    step(x, np.array([2]))
    assert_array_equal(total.read(), x[2:3])


@_duty
def _a_time_limit_changes_nothing(backend: Backend) -> None:
    x, total = np.ones((), np.float32), Variable("total", np.zeros((), np.float32))

    def endless(x: Value) -> Value:
        return total.value + ops.while_loop(lambda carried: [carried[1] > 0, carried[1] + 1], [x > 0, x])[1]

    step = _compiled(backend, endless, x, updated=(total,))
    with time_limit(0.02):
        assert_raises(DeadlineError, step, x)
    assert_equal(total.read(), 0)


@_duty
def _threads_can_share_a_program(backend: Backend) -> None:
    inputs, times = [_normal(4, 4) * n for n in range(16)], _product(backend)
    program = _compiled(backend, lambda x: times(times(x, x), x), inputs[0])
    with ThreadPoolExecutor(4) as pool:
        _assert_close([y for (y,) in pool.map(program, inputs)], [times(times(x, x), x) for x in inputs])


@_duty
def _stages_pass_tensors(backend: Backend) -> None:
    x, times = _normal(4, 4), _product(backend)
    program = _compiled(backend, lambda x: times(x, x), x)
    results = program.on_tensors(program.on_tensors([backend.upload(x)]))
    _assert_close(list(map(partial(backend.download, type=type_of(x)), results)), [times(times(x, x), times(x, x))])
