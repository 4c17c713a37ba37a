"""Constants, noise, and Dropout, which only passes values on."""

import math
from collections.abc import Callable

import numpy as np
from onnx import SparseTensorProto
from onnx.helper import np_dtype_to_tensor_dtype

from strop.errors import StropError
from strop.formats import limits
from strop.formats.common.dynamic import OBJECT
from strop.formats.common.halves import is_half, widen
from strop.formats.onnx.registry import Floats, Ints, Setting, Static, Strings, onnx_rule
from strop.formats.onnx.tensors import dtype_of
from strop.graph import ops
from strop.graph.core import Value, Values
from strop.graph.host import Host
from strop.graph.types import BOOL, FLOAT32, INT64, Array, DType, TensorType


def stored_constant(*, value: Array) -> Value:
    return ops.constant(value)


@onnx_rule("Constant")
def listed_constant(
    *,
    sparse_value: SparseTensorProto | None = None,  # it arrives as a dense array
    value_float: float | None = None,
    value_floats: Floats | None = None,
    value_int: int | None = None,
    value_ints: Ints | None = None,
    value_string: str | None = None,
    value_strings: Strings | None = None,
) -> Value:
    """A Constant that holds a dense tensor never gets here: it counts as an initializer."""
    options = [(value_float, FLOAT32), (value_floats, FLOAT32), (value_int, INT64), (value_ints, INT64)]
    others = [(value_string, OBJECT), (value_strings, OBJECT), (sparse_value, None)]
    given = [ops.constant(np.asarray(each, dtype)) for each, dtype in (*options, *others) if each is not None]
    if len(given) != 1:
        raise StropError(f"It has {len(given)} values, not one.")
    return given[0]


@onnx_rule("ConstantOfShape", since=9)
def constant_of_shape(shape: Static, *, value: Array | None = None) -> Value:
    fill = ops.constant(0.0 if value is None else value.reshape(()))
    return ops.broadcast_to(widen(fill), shape.tolist())


@onnx_rule("EyeLike", since=9)
def eye_like(x: TensorType, *, dtype: int | None = None, k: int = 0) -> Value:
    rows, columns = x.shape
    limits.require_table_size(rows, columns)
    return ops.constant(np.eye(rows, columns, k, x.dtype if dtype is None else dtype_of(dtype)))


@onnx_rule("Range", since=11)
def arithmetic_sequence(start: Static, limit: Static, delta: Static, *, stash_type: int = 1) -> Value:
    count = math.ceil((limit.item() - start.item()) / delta.item())
    limits.require_table_size(count)
    return ops.constant(start.item() + np.arange(count) * delta.item(), start.dtype)


def _noise(draw: Callable[[np.random.Generator], Array], dtype: DType, shape: Ints, seed: float | None) -> Value:
    """Fresh on each call. A seed fixes the numbers that a newly built program starts with."""
    generator = np.random.default_rng(None if seed is None else np.float32(seed).view(np.uint32))
    result = TensorType(FLOAT32 if is_half(dtype) else dtype, tuple(shape))
    return Host("noise", lambda: [draw(generator)], (result,))()


@onnx_rule("RandomNormal", on_host=True)
def normal(*, shape: Ints, dtype: int = 1, mean: float = 0.0, scale: float = 1.0, seed: float | None = None) -> Value:
    return _noise(lambda generator: generator.standard_normal(shape) * scale + mean, dtype_of(dtype), shape, seed)


@onnx_rule("RandomUniform", on_host=True)
def uniform(*, shape: Ints, dtype: int = 1, high: float = 1.0, low: float = 0.0, seed: float | None = None) -> Value:
    return _noise(lambda generator: generator.random(shape) * (high - low) + low, dtype_of(dtype), shape, seed)


@onnx_rule("RandomNormalLike", on_host=True)
def normal_like(
    x: TensorType, *, dtype: int = 0, mean: float = 0.0, scale: float = 1.0, seed: float | None = None
) -> Value:
    return normal(shape=x.shape, dtype=dtype or np_dtype_to_tensor_dtype(x.dtype), mean=mean, scale=scale, seed=seed)


@onnx_rule("RandomUniformLike", on_host=True)
def uniform_like(
    x: TensorType, *, dtype: int = 0, high: float = 1.0, low: float = 0.0, seed: float | None = None
) -> Value:
    return uniform(shape=x.shape, dtype=dtype or np_dtype_to_tensor_dtype(x.dtype), high=high, low=low, seed=seed)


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
