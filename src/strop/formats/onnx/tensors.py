"""Tensors and types, between their protobuf form and NumPy.

A tensor is *hollow* once its data has been taken out. It keeps its name, its shape and how it was encoded, so that
filling it with the same numbers gives the same bytes.
"""

import math
from typing import Any

import numpy as np
from onnx import TensorProto, ValueInfoProto

from strop.errors import StropError, UnsupportedError
from strop.formats.base import TensorInfo
from strop.formats.onnx.external import ExternalData, is_external
from strop.graph.types import Array, DType

# Each element type, and the field that holds it where raw_data is not used.
_ELEMENT_TYPES: dict[int, tuple[DType, str]] = {
    code: (np.dtype(name), field)
    for code, name, field in [
        (TensorProto.FLOAT, "float32", "float_data"),
        (TensorProto.DOUBLE, "float64", "double_data"),
        (TensorProto.FLOAT16, "float16", "int32_data"),
        (TensorProto.BOOL, "bool", "int32_data"),
        (TensorProto.INT8, "int8", "int32_data"),
        (TensorProto.INT16, "int16", "int32_data"),
        (TensorProto.INT32, "int32", "int32_data"),
        (TensorProto.INT64, "int64", "int64_data"),
        (TensorProto.UINT8, "uint8", "int32_data"),
        (TensorProto.UINT16, "uint16", "int32_data"),
        (TensorProto.UINT32, "uint32", "uint64_data"),
        (TensorProto.UINT64, "uint64", "uint64_data"),
    ]
}


def dtype_of(code: int) -> DType:
    if code not in _ELEMENT_TYPES:
        name = TensorProto.DataType.Name(code) if code in TensorProto.DataType.values() else code
        raise UnsupportedError(
            f"Strop does not support the element type {name}.", remedy="Export the model in float32."
        )
    return _ELEMENT_TYPES[code][0]


def describe(value: ValueInfoProto) -> TensorInfo:
    if value.type.WhichOneof("value") not in ("tensor_type", None):
        raise UnsupportedError("It is not a tensor.", remedy="Export the model with plain tensors only.")
    tensor = value.type.tensor_type
    # Some exporters write a free axis as -1.
    shape = (dim.dim_value if dim.HasField("dim_value") and dim.dim_value >= 0 else None for dim in tensor.shape.dim)
    # Graph editors leave the outputs that they add without a type.
    return TensorInfo(value.name, dtype_of(tensor.elem_type or TensorProto.FLOAT), tuple(shape))


def _field(tensor: TensorProto) -> Any:
    return getattr(tensor, _ELEMENT_TYPES[tensor.data_type][1])


def _listed_as(dtype: DType) -> DType:
    return np.dtype(np.uint16) if dtype == np.float16 else dtype  # half floats are listed as their bits


def decode(tensor: TensorProto, external: ExternalData) -> Array:
    dtype, shape = dtype_of(tensor.data_type), tuple(tensor.dims)
    if min(shape, default=0) < 0:
        raise StropError(f"Its shape {list(shape)} has a negative length.")
    needed = math.prod(shape) * dtype.itemsize
    if is_external(tensor):
        data = external.read(tensor, needed)
    elif tensor.HasField("raw_data"):
        data = np.frombuffer(tensor.raw_data, np.uint8)
    else:
        data = np.array(_field(tensor)).astype(_listed_as(dtype)).view(np.uint8)
    if data.size != needed:
        raise StropError(f"It holds {data.size} bytes, but {dtype}{list(shape)} needs {needed}.")
    return (data != 0 if dtype.kind == "b" else data.view(dtype)).reshape(shape)


def hollow(tensor: TensorProto) -> None:
    if tensor.HasField("raw_data"):
        tensor.raw_data = b""
    del _field(tensor)[:]


def fill(tensor: TensorProto, array: Array) -> None:
    """Put the numbers back into a hollow tensor."""
    if tensor.HasField("raw_data"):
        tensor.raw_data = array.tobytes()
    else:
        listed = array.astype(np.uint8) if array.dtype.kind == "b" else array.view(_listed_as(array.dtype))
        _field(tensor).extend(listed.ravel().tolist())
