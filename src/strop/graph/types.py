"""The static type of a value in a graph."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from strop.errors import ShapeError

Array: TypeAlias = NDArray[Any]
DType: TypeAlias = np.dtype[Any]
Shape: TypeAlias = tuple[int, ...]

CACHE_LINE = 64

BOOL: DType = np.dtype(np.bool_)
INT32: DType = np.dtype(np.int32)
INT64: DType = np.dtype(np.int64)
FLOAT32: DType = np.dtype(np.float32)
FLOAT64: DType = np.dtype(np.float64)


class TensorType(NamedTuple):
    dtype: DType
    shape: Shape

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    def with_shape(self, shape: Sequence[int]) -> "TensorType":
        return TensorType(self.dtype, tuple(shape))

    def __str__(self) -> str:
        return f"{self.dtype}{list(self.shape)}"


def type_of(array: Array) -> TensorType:
    return TensorType(array.dtype, array.shape)


def resolve_axis(axis: int, rank: int) -> int:
    """`axis` counted from the front."""
    if not -rank <= axis < rank:
        raise ShapeError(f"Axis {axis} does not exist in a tensor with {rank} axes.")
    return int(axis) % rank


def replace_axis(shape: Shape, axis: int, size: int) -> Shape:
    return (*shape[:axis], size, *shape[axis + 1 :])


def compact(array: Array) -> Array:
    """A view with each broadcast axis shrunk back to length 1."""
    return array[(*(slice(0, 1) if stride == 0 else slice(None) for stride in array.strides), ...)]


def aligned_empty(size: int) -> Array:
    """Bytes that start on a cache line. A vector that straddles two lines costs two loads."""
    memory = np.empty(size + CACHE_LINE, np.uint8)
    return memory[-memory.ctypes.data % CACHE_LINE :][:size]
