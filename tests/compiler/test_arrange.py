import numpy as np
import pytest
from cases import generator, normal

from strop.compiler.arrange import arrange_weights
from strop.graph import ops
from strop.graph.core import Variable, trace
from strop.graph.scan import Results
from strop.graph.types import FLOAT32, INT64, TensorType


def arranged(shape, function, *inputs):
    """The weight's array after the pass, which must keep its contents."""
    array = normal(*shape)(generator("weight"))
    variable = Variable("w", array.copy())
    types = [each if isinstance(each, TensorType) else TensorType(FLOAT32, each) for each in inputs]
    arrange_weights(trace(lambda *values: function(variable.value, *values), types))
    np.testing.assert_array_equal(variable.array, array)
    return variable.array


@pytest.mark.parametrize(
    ("shape", "view", "reader", "data"),
    [
        ((8, 3, 2, 4), lambda w: w.transpose(2, 3, 1, 0), ops.conv, (1, 5, 5, 3)),
        ((8, 3, 1, 1), lambda w: w.transpose(2, 3, 1, 0), ops.conv, (1, 5, 5, 3)),
        ((8, 1, 3, 3), lambda w: w.transpose(2, 3, 1, 0), lambda x, w: ops.conv(x, w, groups=8), (1, 5, 5, 8)),
        ((7, 5), lambda w: w.transpose(1, 0), ops.matmul, (2, 5)),
        ((5, 7), lambda w: w, ops.matmul, (2, 3, 5)),
        ((1, 12, 5), lambda w: w[0].transpose(1, 0), ops.matmul, (2, 5)),
        ((2, 12, 5), lambda w: w[1].transpose(1, 0), ops.matmul, (2, 5)),
        ((2, 3, 4, 5), lambda w: w.reshape(24, 5), ops.matmul, (2, 24)),
        ((5, 3, 4), lambda w: w.reshape(5, 12).transpose(1, 0), ops.matmul, (2, 12)),
        ((3, 5, 4), lambda w: w.transpose(1, 0, 2).reshape(5, 12), ops.matmul, (2, 5)),
    ],
)
def test_the_operand_becomes_row_major(shape, view, reader, data):
    array = arranged(shape, lambda w, x: reader(x, view(w)), data)
    assert view(array).flags.c_contiguous
    assert np.shares_memory(view(array), array)


def test_a_use_inside_a_loop_counts():
    def function(w, start):
        return ops.scan(lambda state, _: Results([state[0] @ w[0, 3:6].transpose(1, 0)]), [start], [], 4).carried

    assert arranged((1, 12, 3), function, (2, 3))[0].T.flags.c_contiguous


def test_a_loop_over_a_stack_of_weights_keeps_each_in_one_piece():
    def function(w, start):
        return ops.scan(lambda state, each: Results([state[0] @ each[0].transpose(1, 0)]), [start], [w]).carried

    assert arranged((4, 3, 3), function, (2, 3)).transpose(0, 2, 1).flags.c_contiguous


def test_a_table_keeps_its_rows_even_when_tied_to_a_product():
    def function(w, x, words):
        return x @ w.transpose(1, 0), ops.take(w, words)

    assert arranged((9, 4), function, (2, 4), TensorType(INT64, (3,))).flags.c_contiguous


def test_a_weight_that_is_computed_on_is_left_alone():
    assert arranged((7, 5), lambda w, x: x @ (w * 2).transpose(1, 0), (2, 5)).flags.c_contiguous
