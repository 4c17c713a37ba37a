import numpy as np
import pytest

from strop.errors import ShapeError, StropError
from strop.graph import ops
from strop.graph.composites import GeluSlope
from strop.graph.core import Graph, Input, Variable, origin, trace
from strop.graph.gradient import value_and_gradients
from strop.graph.types import FLOAT32, INT64, TensorType, type_of


def tensor(*shape, dtype=FLOAT32):
    return Input(TensorType(dtype, shape))()


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x[-1, ::-2, None],
        lambda x: x[..., 3:0:-1][1:, 5:],
        lambda x: x.transpose(2, 0, 1).reshape(-1, 6),
        lambda x: x[0, 0] @ x.transpose(0, 2, 1),
        lambda x: x[:1, None] @ x.transpose(0, 2, 1),
        lambda x: (2 - x) / (x**2 + 1) >= 0.5,
    ],
)
def test_operators_mean_what_they_do_in_numpy(function):
    x = np.arange(24, dtype=FLOAT32).reshape(2, 3, 4)
    np.testing.assert_array_equal(trace(function, [type_of(x)]).evaluate(x)[0], function(x), strict=True)


def test_integer_division_rounds_towards_zero_and_is_total():
    a, b = ops.constant([7, -7, 7, 5]), ops.constant([2, 2, -2, 0])
    assert (a / b).known.tolist() == [3, -3, -3, 0]
    assert ops.fmod(a, b).known.tolist() == [1, -1, 1, 0]


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: tensor(3) + tensor(4), r"\[3\] and \[4\]"),
        (lambda: tensor(3) + tensor(3, dtype=INT64), "float32.*int64"),
        (lambda: tensor(3, dtype=INT64) * 0.5, "Cast"),
        (lambda: tensor(3, 4).reshape(5, -1), "12 elements"),
        (lambda: tensor(3, 4) @ tensor(3, 4), r"\[3, 4\]"),
        (lambda: tensor(3)[3], "inside"),
        (lambda: ops.sum(tensor(3), 1), "Axis 1"),
        (lambda: ops.concatenate([tensor(3, 4), tensor(2, 4)], 1), "join"),
        (lambda: ops.pad(tensor(3), [(0, -5)]), "remove"),
        (lambda: ops.conv(tensor(1, 5, 3), tensor(2, 4, 8)), "convolve"),
        (lambda: ops.conv(tensor(1, 5, 3), tensor(6, 3, 8)), "does not fit"),
        (lambda: ops.conv(tensor(5, 3), tensor(3, 8)), "axis"),
        (lambda: ops.take(ops.constant([1, 2]), ops.constant([5, 0])), "index 5"),
    ],
)
def test_what_does_not_fit_is_a_shape_error(build, message):
    with pytest.raises(ShapeError, match=message):
        build()


def test_an_index_out_of_range_names_its_node():
    table, at = tensor(3), tensor(1, dtype=INT64)
    with origin("lookup"):
        graph = Graph([table, at], [ops.take(table, at)])
    with pytest.raises(StropError, match="lookup: the index 3"):
        graph.evaluate(np.zeros(3, FLOAT32), np.array([3]))


def test_the_pieces_of_a_composite_take_the_name_of_each_use():
    for name in ("first", "second"):
        x = tensor(13, 11)
        with origin(name):
            y = GeluSlope()(x)
        outputs, _ = value_and_gradients(y, [x])
        assert outputs[0].node.origin == name


def test_arranging_a_variable_keeps_its_contents():
    array = np.arange(24, dtype=FLOAT32).reshape(2, 3, 4)
    variable = Variable("w", array.copy())
    variable.arrange((2, 0, 1))
    variable.arrange((0, 1, 2))  # too late
    np.testing.assert_array_equal(variable.read(), array)
    assert variable.array.transpose(2, 0, 1).flags.c_contiguous
