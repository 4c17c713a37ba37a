"""Tensors and types, between their protobuf form and NumPy.

A tensor is *hollow* once its data has been taken out. It keeps its name, its shape and how it was encoded, so that
filling it with the same numbers gives the same bytes.
"""

import math
from typing import Any

import numpy as np
from onnx import SparseTensorProto, TensorProto, TypeProto, helper, numpy_helper

from strop.errors import StropError, UnsupportedError
from strop.formats import limits
from strop.formats.onnx.external import ExternalData, is_external
from strop.graph.types import Array, DType, TensorType

_BITS = {"int2": 2, "uint2": 2, "int4": 4, "uint4": 4, "float4_e2m1fn": 4, "float6_e2m3fn": 6, "float6_e3m2fn": 6}


def dtype_of(code: int) -> DType:
    if code not in helper.get_all_tensor_dtypes() or helper.tensor_dtype_to_np_dtype(code).kind == "c":
        name = TensorProto.DataType.Name(code) if code in TensorProto.DataType.values() else code
        raise UnsupportedError(
            f"Strop does not support the element type {name}.", remedy="Export the model in float32."
        )
    return np.dtype(helper.tensor_dtype_to_np_dtype(code))


def type_proto(tensor: TensorType) -> TypeProto:
    return helper.make_tensor_type_proto(helper.np_dtype_to_tensor_dtype(tensor.dtype), tensor.shape)


def _field(tensor: TensorProto) -> Any:
    """Where the data is if not in raw_data."""
    return getattr(tensor, helper.tensor_dtype_to_field(tensor.data_type))


def _listed_as(dtype: DType) -> DType:
    """Floats that protobuf lacks are listed as their bits, and packed types as their bytes."""
    return dtype if dtype.kind in "iu" or dtype.itemsize > 2 else np.dtype(f"u{dtype.itemsize}")


def decode(tensor: TensorProto, external: ExternalData) -> Array:
    dtype, shape = dtype_of(tensor.data_type), tuple(tensor.dims)
    limits.require_tensor_size(shape, dtype.itemsize)
    if dtype.hasobject:
        if len(tensor.string_data) != math.prod(shape):
            raise StropError(f"It holds {len(tensor.string_data)} strings, but has the shape {list(shape)}.")
        return np.array([each.decode(errors="surrogateescape") for each in tensor.string_data], dtype).reshape(shape)
    needed = -(-math.prod(shape) * _BITS.get(dtype.name, 8 * dtype.itemsize) // 8)
    if is_external(tensor):
        data = external.read(tensor, needed)
    elif tensor.HasField("raw_data"):
        data = np.frombuffer(tensor.raw_data, np.uint8)
    else:
        with np.errstate(invalid="ignore"):
            data = np.array(_field(tensor)).astype(_listed_as(dtype)).view(np.uint8)
    if data.size != needed:
        raise StropError(f"It holds {data.size} bytes, but {dtype}{list(shape)} needs {needed}.")
    if dtype.name in _BITS:
        return numpy_helper.to_array(TensorProto(dims=shape, data_type=tensor.data_type, raw_data=data.tobytes()))
    return (data != 0 if dtype.kind == "b" else data.view(dtype)).reshape(shape)


def densify(sparse: SparseTensorProto, external: ExternalData) -> Array:
    values, indices = decode(sparse.values, external), decode(sparse.indices, external)
    limits.require_tensor_size(sparse.dims, values.itemsize)
    dense = np.zeros(tuple(sparse.dims), values.dtype)
    try:
        if indices.ndim == 1:
            dense.reshape(-1)[indices] = values
        else:
            dense[tuple(indices.T)] = values
    except (IndexError, TypeError, ValueError) as error:
        raise StropError(f"Its sparse values do not fit the shape {list(sparse.dims)}: {error}.") from error
    return dense


def encode(tensor: TensorProto, array: Array) -> bytes:
    """The bytes of `array` in the tensor's own element type."""
    dtype = dtype_of(tensor.data_type)
    with np.errstate(all="ignore"):
        stored = array.astype(dtype, copy=False)
        if stored is not array and (np.isinf(stored) & np.isfinite(array)).any():
            raise StropError(
                f"The weight {tensor.name!r} has grown too large for {dtype}.", remedy="Lower the learning rate."
            )
    return numpy_helper.from_array(stored).raw_data if dtype.name in _BITS else stored.tobytes()


def hollow(tensor: TensorProto) -> None:
    if tensor.data_type == TensorProto.STRING:  # never a weight
        return
    if tensor.HasField("raw_data"):
        tensor.raw_data = b""
    del _field(tensor)[:]


def fill(tensor: TensorProto, array: Array) -> None:
    """Put the numbers back into a hollow tensor."""
    if tensor.data_type == TensorProto.STRING:
        return
    data = encode(tensor, array)
    if tensor.HasField("raw_data"):
        tensor.raw_data = data
    else:
        _field(tensor).extend(np.frombuffer(data, _listed_as(dtype_of(tensor.data_type))).tolist())
