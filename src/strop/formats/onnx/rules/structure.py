"""Constants, and nodes that only pass values on."""

import math

import numpy as np

from strop.errors import StropError
from strop.formats.onnx.registry import Floats, Ints, Setting, Static, Subgraph, onnx_rule
from strop.formats.onnx.tensors import dtype_of
from strop.graph import ops
from strop.graph.core import Value, Values
from strop.graph.types import BOOL, FLOAT32, INT64, Array, TensorType


@onnx_rule("Constant")
def listed_constant(
    *,
    value_float: float | None = None,
    value_floats: Floats | None = None,
    value_int: int | None = None,
    value_ints: Ints | None = None,
) -> Value:
    """A Constant that holds a tensor never gets here: it counts as an initializer."""
    options = ((value_float, FLOAT32), (value_floats, FLOAT32), (value_int, INT64), (value_ints, INT64))
    given = [ops.constant(numbers, dtype) for numbers, dtype in options if numbers is not None]
    if len(given) != 1:
        raise StropError(f"It has {len(given)} values, not one.")
    return given[0]


@onnx_rule("ConstantOfShape", since=9)
def constant_of_shape(shape: Static, *, value: Array | None = None) -> Value:
    return ops.broadcast_to(ops.constant(0.0 if value is None else value.reshape(())), shape.tolist())


@onnx_rule("EyeLike", since=9)
def eye_like(x: TensorType, *, dtype: int | None = None, k: int = 0) -> Value:
    rows, columns = x.shape
    return ops.constant(np.eye(rows, columns, k, x.dtype if dtype is None else dtype_of(dtype)))


@onnx_rule("Range", since=11)
def arithmetic_sequence(start: Static, limit: Static, delta: Static) -> Value:
    count = math.ceil((limit.item() - start.item()) / delta.item())
    return ops.constant(start.item() + np.arange(count) * delta.item(), start.dtype)


@onnx_rule("Identity")
def identity(x: Value) -> Value:
    return x


@onnx_rule("Dropout", since=12)
def dropout(x: Value, ratio: Setting | None = None, training_mode: Setting | None = None, *, seed: int = 0) -> Values:
    """Files leave training mode as they are opened, so nothing is dropped."""
    return x, ops.full(x.shape, True, BOOL)


@onnx_rule("Dropout", since=10)
def dropout_with_fixed_ratio(x: Value, *, ratio: float = 0.5) -> Values:
    return dropout(x)


@onnx_rule("Dropout", since=7)
def dropout_with_float_mask(x: Value, *, ratio: float = 0.5) -> Values:
    return x, ops.full(x.shape, 1, x.dtype)


@onnx_rule("If")
def if_on_constant(condition: Static, *, then_branch: Subgraph, else_branch: Subgraph) -> Values:
    return then_branch() if condition.item() else else_branch()
