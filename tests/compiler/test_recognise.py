import itertools
import math
from functools import reduce

import pytest
from cases import all_nodes, assert_close, generator, normal

from strop.compiler.recognise import recognise
from strop.compiler.simplify import simplify
from strop.graph import ops
from strop.graph.composites import Clip, Composite, Gelu, LogSoftmax, Normalize, Silu, Softmax
from strop.graph.core import trace
from strop.graph.scan import Results
from strop.graph.types import type_of

EPSILON = 2.0**-10
ROOT_TWO = math.sqrt(2)


def recognised(function):
    """The nodes that compute something after the pass, which must keep the values. The input is square on purpose."""
    inputs = [normal(*shape)(generator(str(at))) for at, shape in enumerate([(2, 5, 5), (5,), (5,)])]
    graph = trace(function, map(type_of, inputs))
    result = recognise(simplify(graph))
    assert_close(result.evaluate(*inputs), graph.evaluate(*inputs))
    return [node.primitive for node in all_nodes(result) if node.inputs and not node.primitive.is_view]


def moments(x, axes=-1):
    mean = ops.mean(x, axes, keepdims=True)
    return mean, ops.mean((x - mean) ** 2, axes, keepdims=True)


def pytorch(x, scale, shift):
    mean, variance = moments(x)
    return (x - mean) / ops.sqrt(variance + EPSILON) * scale + shift


def keras(x, scale, shift):
    mean, variance = moments(x)
    k = 1 / ops.sqrt(variance + EPSILON) * scale
    return x * k + (shift - mean * k)


def keras_3(x, scale, shift):
    mean, variance = moments(x)
    k = 1 / ops.sqrt(variance + EPSILON) * scale
    return x * k + (-mean * k + shift)


def by_power(x, scale, shift):
    mean, variance = moments(x)
    return shift + (x - mean) * (scale * (EPSILON + variance) ** -0.5)


def without_keepdims(x, scale, shift):
    centred = x - ops.mean(x, -1)[..., None]
    return scale * centred / ops.sqrt(ops.mean(centred * centred, -1)[..., None] + EPSILON) + shift


@pytest.mark.parametrize("spelling", [pytorch, keras, keras_3, by_power, without_keepdims])
@pytest.mark.parametrize("before", [lambda x: x, lambda x: x * ops.sin(x), lambda x: x - ops.sin(x)])
def test_normalize(spelling, before):
    *_, core, scaled, shifted = recognised(lambda x, *affine: spelling(before(x), *affine))
    assert (core, scaled.title, shifted.title) == (Normalize((2,), EPSILON), "multiply", "add")


def test_normalize_over_several_axes():
    def function(x, *_):
        mean, variance = moments(x, (1, 2))
        return (x - mean) / ops.sqrt(variance + EPSILON)

    assert recognised(function) == [Normalize((1, 2), EPSILON)]


@pytest.mark.parametrize("order", list(itertools.permutations(range(3))))
@pytest.mark.parametrize("argument", [lambda x: x / ROOT_TWO, lambda x: math.sqrt(0.5) * x])
def test_gelu_in_any_order(order, argument):
    def function(x, *_):
        factors = [x, 0.5, 1 + ops.erf(argument(x))]
        return reduce(ops.multiply, [factors[at] for at in order])

    assert recognised(function) == [Gelu()]


def softmax(x, axis=-1):
    weights = ops.exp(x - ops.max(x, axis, keepdims=True))
    return weights / ops.sum(weights, axis, keepdims=True)


def log_softmax(x):
    shifted = x - ops.max(x, 1, keepdims=True)
    return shifted - ops.log(ops.sum(ops.exp(shifted), 1, keepdims=True))


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (lambda x: x * (0.5 + ops.erf(x / ROOT_TWO) * 0.5), Gelu()),
        (lambda x: x * (ops.erf(x / ROOT_TWO) + 1) / 2, Gelu()),
        (lambda x: x * ops.sigmoid(x), Silu()),
        (lambda x: ops.sigmoid(x) * x, Silu()),
        (softmax, Softmax((2,))),
        (lambda x: ops.exp(x) * (1 / ops.sum(ops.exp(x), 0)), Softmax((0,))),
        (lambda x: ops.log(softmax(x, 1)), LogSoftmax((1,))),
        (log_softmax, LogSoftmax((1,))),
        (lambda x: ops.maximum(0, x), Clip(0, math.inf)),
        (lambda x: ops.maximum(ops.minimum(x, 1), -1), Clip(-1, 1)),
        (lambda x: ops.minimum(ops.relu(x), 6), Clip(0, 6)),
        (lambda x: ops.clip(ops.clip(x, -1, 0), 1, 2), Clip(1, 1)),
        (lambda x: ops.clip(ops.clip(x, -1, 3), -2, 2), Clip(-1, 2)),
    ],
)
def test_one_composite_is_all_that_is_left(function, expected):
    (found,) = recognised(lambda x, *_: function(x))
    assert found == expected


def test_loop_bodies_are_searched():
    def function(x, *_):
        return ops.scan(lambda _, rows: Results(stacked=[softmax(rows[0])]), [], [x]).stacked

    assert recognised(function)[1:] == [Softmax((1,))]


@pytest.mark.parametrize(
    "function",
    [
        lambda x: (x - moments(x)[0]) / ops.sqrt(moments(x)[1] * 1.25 + EPSILON),  # unbiased
        lambda x: (x - moments(x)[0]) / (ops.sqrt(moments(x)[1]) + EPSILON),
        lambda x: (x - moments(x, 1)[0]) / ops.sqrt(moments(x)[1] + EPSILON),
        lambda x: x / ops.sqrt(moments(x)[1] + EPSILON),
        lambda x: x / ops.sqrt(ops.mean(x * x, -1, keepdims=True) + EPSILON),
        lambda x: x * 0.5 * (1 + ops.erf(x / 1.4142)),
        lambda x: x * 0.5 * (1 - ops.erf(x / ROOT_TWO)),
        lambda x: x * 0.5 * (2 + ops.erf(x / ROOT_TWO)),
        lambda x: x * ops.sigmoid(1.702 * x),
        lambda x: x / ops.sigmoid(x),
        lambda x: ops.exp(x) / ops.sum(ops.exp(x), -1)[:, None],  # broadcasts along the wrong axis
        lambda x: ops.exp(x) / ops.max(ops.exp(x), -1, keepdims=True),
        lambda x: ops.maximum(x, math.nan),
        lambda x: ops.maximum(x.astype(int), 0),
    ],
)
def test_near_misses_are_left_alone(function):
    assert not any(isinstance(each, Composite) for each in recognised(lambda x, *_: function(x)))
