"""A tensor as the file declares it."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from strop.errors import StropError, UnsupportedError
from strop.formats.base import TensorInfo
from strop.formats.limits import AXES, require_tensor_size
from strop.formats.tflite.container import Place
from strop.formats.tflite.schema import Table, enum_names, numbers
from strop.graph.types import FLOAT32, INT32, Array, DType, Shape

# The element types of values in the graph. A complex tensor gains a last axis of two: real and imaginary parts.
_PLAIN = "FLOAT32 FLOAT64 INT8 INT16 INT32 INT64 UINT8 UINT16 UINT32 UINT64 BOOL"
DTYPES: dict[str, DType] = {name: np.dtype(name.lower()) for name in _PLAIN.split()} | {
    "FLOAT16": FLOAT32,
    "COMPLEX64": FLOAT32,
    "INT4": np.dtype(np.int8),
    "RESOURCE": INT32,
}


class Quantization(NamedTuple):
    """real = scale * (stored - zero_point), with one pair in all or one for each position along `axis`."""

    scale: Array
    zero_point: Array
    axis: int


@dataclass(frozen=True, eq=False)
class Tensor:
    place: Place
    name: str  # unique in the file
    kind: str  # the schema's name for its element type
    shape: Shape  # may be stale unless the tensor is stored, a variable or an input
    signature: tuple[int | None, ...]
    quantization: Quantization | None
    is_variable: bool
    is_stored: bool
    table: Table

    @property
    def dtype(self) -> DType:
        return element_type(self.kind)

    @property
    def info(self) -> TensorInfo:
        shape = (*self.signature, 2) if self.kind == "COMPLEX64" else self.signature
        return TensorInfo(self.name, np.dtype(np.float16) if self.kind == "FLOAT16" else self.dtype, shape)


def kind_of(number: int) -> str:
    return enum_names("TensorType").get(number, f"number {number}")


def element_type(kind: str) -> DType:
    if kind not in DTYPES:
        raise UnsupportedError(f"Strop does not support the element type {kind}.", remedy="Export it with numbers.")
    return DTYPES[kind]


def describe(table: Table, place: Place, name: str, has_data: bool) -> Tensor:
    shape, signature = (numbers(x if x is None else x[: AXES + 1]) for x in (table.shape, table.shapeSignature))
    kind = kind_of(table.type)
    require_tensor_size([1 if n == -1 else n for n in shape], DTYPES.get(kind, INT32).itemsize)
    if len(signature) != len(shape):
        signature = shape
    free = tuple(None if min(pair) < 0 else pair[0] for pair in zip(shape, signature, strict=True))
    quantization = _quantization(table.quantization) if "INT" in kind and kind in DTYPES else None
    return Tensor(place, name, kind, tuple(map(abs, shape)), free, quantization, table.isVariable, has_data, table)


def _quantization(table: Table) -> Quantization | None:
    if table is not None and table.detailsType:
        raise UnsupportedError("Strop does not read block-wise or custom quantisation.")
    if table is None or table.scale is None or not table.scale.view(np.uint32).any():
        return None
    scale = np.asarray(table.scale, FLOAT32)
    zero_point = np.array(numbers(table.zeroPoint) or [0], np.int64)
    if zero_point.size not in (1, scale.size):
        raise StropError(f"It has {scale.size} scales but {zero_point.size} zero points.")
    return Quantization(scale, np.broadcast_to(zero_point, scale.shape), table.quantizedDimension)
