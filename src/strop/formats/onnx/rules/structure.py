"""Constants, noise, and Dropout, which only passes values on."""

import math
from collections.abc import Callable

import numpy as np
from onnx import SparseTensorProto

from strop.errors import StropError
from strop.formats import limits
from strop.formats.common.dynamic import OBJECT
from strop.formats.common.halves import is_half, widen
from strop.formats.onnx.registry import Floats, Ints, Setting, Static, Strings, onnx_rule
from strop.formats.onnx.tensors import dtype_of
from strop.graph import ops
from strop.graph.core import Value, Values
from strop.graph.host import Host
from strop.graph.types import BOOL, FLOAT32, INT64, Array, TensorType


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


def _noise(
    anchor: Value, draw: Callable[[np.random.Generator], Array], result: TensorType, seed: float | None
) -> Value:
    """Reading `anchor` makes it fresh on each call. A seed fixes the numbers that a newly built program starts with."""
    generator = np.random.default_rng(None if seed is None else np.float32(seed).view(np.uint32))
    limits.require_tensor_size(result.shape, 8)
    result = TensorType(FLOAT32, result.shape) if is_half(result.dtype) else result
    return Host("noise", lambda _: [draw(generator)], (result,), random=True)(
        anchor.reshape(anchor.size)[:1].astype(BOOL)
    )


def _type(like: TensorType | None, shape: Ints, dtype: int) -> TensorType:
    like = like or TensorType(FLOAT32, tuple(shape))
    return TensorType(dtype_of(dtype), like.shape) if dtype else like


@onnx_rule("RandomNormal", on_host=True)
@onnx_rule("RandomNormalLike", on_host=True)
def normal(
    like: TensorType | None = None,
    *,
    anchor: Value,
    shape: Ints = (),
    dtype: int = 0,
    mean: float = 0.0,
    scale: float = 1.0,
    seed: float | None = None,
) -> Value:
    result = _type(like, shape, dtype)
    return _noise(anchor, lambda generator: generator.standard_normal(result.shape) * scale + mean, result, seed)


@onnx_rule("RandomUniform", on_host=True)
@onnx_rule("RandomUniformLike", on_host=True)
def uniform(
    like: TensorType | None = None,
    *,
    anchor: Value,
    shape: Ints = (),
    dtype: int = 0,
    high: float = 1.0,
    low: float = 0.0,
    seed: float | None = None,
) -> Value:
    result = _type(like, shape, dtype)
    return _noise(anchor, lambda generator: generator.random(result.shape) * (high - low) + low, result, seed)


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
