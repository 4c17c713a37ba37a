"""Tensors whose data is in the file: from bytes to a value, and back."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from strop.errors import StropError, UnsupportedError
from strop.formats.quantized import Grid, QuantizedWeight
from strop.formats.tflite.grids import Grids
from strop.formats.tflite.schema import reading
from strop.formats.tflite.sparse import stored_positions
from strop.formats.tflite.tensors import Tensor
from strop.graph import ops
from strop.graph.core import Value, Variable
from strop.graph.types import Array


@dataclass(frozen=True)
class Encoding:
    """How a tensor's elements lie in its buffer. Both directions are exact; neither knows about scales."""

    tensor: Tensor
    positions: Array | None  # of the stored elements, if the tensor is sparse

    @staticmethod
    def decode(tensor: Tensor, raw: Array) -> tuple[Encoding, Array]:
        """A dense array of the tensor's `dtype`, and the way back."""
        shape = (*tensor.shape, 2) if tensor.kind == "COMPLEX64" else tensor.shape
        if tensor.table.compressionType:
            raise UnsupportedError("Its data is compressed or in another file.", remedy="Export it with plain buffers.")
        if tensor.kind == "INT4":  # two to a byte, the low half first
            flat = (np.stack([raw << 4, raw], -1).view(np.int8) >> 4).ravel()
            flat = flat[: -1 if flat.size == math.prod(shape) + 1 else None]
        else:
            element = tensor.info.dtype
            flat = raw[: raw.size - raw.size % element.itemsize].view(element).astype(tensor.dtype, copy=False)
        if tensor.table.sparsity is None:
            if flat.size != math.prod(shape):
                raise StropError(f"Its buffer holds {flat.size} elements, but its shape is {list(shape)}.")
            return Encoding(tensor, None), flat.reshape(shape)
        with reading("Its data"):
            positions = stored_positions(tensor.table.sparsity, shape, flat.size)
        dense = np.zeros(shape, flat.dtype)
        dense.reshape(-1)[positions] = flat
        return Encoding(tensor, positions.astype(np.uint32)), dense

    def encode(self, array: Array) -> Array:
        flat = array.ravel() if self.positions is None else array.ravel()[self.positions]
        if self.tensor.kind == "INT4":
            halves = np.pad(flat, (0, flat.size % 2)).astype(np.uint8) & 15
            return halves[::2] | halves[1::2] << 4
        if self.tensor.kind == "FLOAT16":  # a weight that has outgrown the type must not become infinite
            largest = np.finfo(np.float16).max
            flat = np.where(np.isfinite(flat), flat.clip(-largest, largest), flat)
        return flat.astype(self.tensor.info.dtype, copy=False).view(np.uint8)

    def masked(self, x: Value) -> Value:
        """`x` with zeros wherever nothing is stored, so that training keeps a sparse tensor's pattern."""
        if self.positions is None:
            return x
        mask = np.zeros(x.size, bool)
        mask[self.positions] = True
        return ops.where(ops.constant(mask.reshape(x.shape)), x, 0)


class Stored:
    """A constant."""

    variable: Variable | None = None

    def __init__(self, encoding: Encoding, array: Array, grid: Grid | None) -> None:
        self.encoding = encoding
        self._array, self._grid = array, grid

    def value(self, real: bool) -> Value:
        """What operators read: if it is quantised, its codes or its `real` values."""
        return ops.constant(self._grid.decode(self._array) if real and self._grid else self._array)

    def to_bytes(self) -> Array:
        """The buffer as it would be saved now."""
        return self.encoding.encode(self._array)


class Weight(Stored):
    """A parameter. One stored as float16 is held as float32, where small updates are not lost."""

    variable: Variable

    def __init__(self, encoding: Encoding, array: Array) -> None:
        self.encoding = encoding
        self.variable = Variable(encoding.tensor.name, array)

    def value(self, real: bool) -> Value:
        return self.encoding.masked(self.variable.value)

    def to_bytes(self) -> Array:
        return self.encoding.encode(self.variable.evaluate())


class Codes(Stored):
    """A quantised parameter. Its variable is the float master."""

    def __init__(self, encoding: Encoding, weight: QuantizedWeight) -> None:
        self.encoding, self._weight = encoding, weight
        self.variable = weight.master

    def value(self, real: bool) -> Value:
        return self.encoding.masked(self._weight.real() if real else self._weight.codes.value)

    def to_bytes(self) -> Array:
        return self.encoding.encode(self._weight.codes.evaluate())


def store(encoding: Encoding, array: Array, may_be_weight: bool, grids: Grids) -> Stored:
    """Decide what a stored tensor is to the graph."""
    tensor = encoding.tensor
    if tensor in grids.weights:
        return Codes(encoding, grids.weights[tensor])
    if may_be_weight and tensor.kind.startswith("FLOAT"):
        return Weight(encoding, array)
    return Stored(encoding, array, grids[tensor])
