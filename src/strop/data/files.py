"""Producers over files of arrays: NumPy's, IDX, and raw floats. Large ones are mapped, not read."""

from __future__ import annotations

import gzip
import math
import os
import re
import struct
import zipfile
from collections.abc import Iterator, Mapping
from functools import cached_property
from pathlib import Path
from typing import IO

import numpy as np

from strop.data.arrays import Arrays, Axes, Tabular
from strop.data.examples import Examples
from strop.data.npz import pick
from strop.data.shapes import Dims, fixed_shapes
from strop.data.storage import SPOOL_IN_MEMORY, mapped, reading, unpacked
from strop.errors import StropError
from strop.graph.types import Array, DType, Shape

_IDX_TYPES = {0x08: "u1", 0x09: "i1", 0x0B: ">i2", 0x0C: ">i4", 0x0D: ">f4", 0x0E: ">f8"}
IDX_NAME = re.compile(r"[-._]idx\d?([-._](u?byte|short|int|float|double))?(\.gz)?$|-ubyte(\.gz)?$", re.IGNORECASE)


class NumpyFile(Tabular):
    """A .npz file with arrays `x` and `y`, or with one named for each input and label; or a .npy file of inputs.

    The labels of a .npy file are in `label_path`, or by default in y.npy for x.npy, train_y.npy for train_x.npy, and
    so on. The axes are as for `Arrays`.
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        label_path: str | os.PathLike[str] | None = None,
        *,
        input_axes: Axes = None,
        label_axes: Axes = None,
    ) -> None:
        self.path, self.input_axes, self.label_axes = Path(path), input_axes, label_axes
        self.arrays = dict(_numpy_arrays(self.path))
        if label_path is None and "y" not in self.arrays and self.path.suffix.lower() == ".npy":
            stem = re.sub(r"(?<![^\W_])[xX](?![^\W_])", "y", self.path.stem, count=1)
            beside = self.path.with_stem(stem)
            label_path = beside if beside != self.path and beside.exists() else None
        if label_path is not None:
            (self.arrays["y"],) = pick(dict(_numpy_arrays(Path(label_path))), ["x"], "y", Path(label_path))

    def pair(self, input_dims: Dims, label_dims: Dims) -> tuple[tuple[Array, ...], tuple[Array, ...]]:
        """The inputs and the targets as stored, in the model's order."""

        def side(dims: Dims, usual: str) -> tuple[Array, ...]:
            if dims is None:
                names = [usual] if usual == "x" or usual in self.arrays else []
            elif isinstance(dims, Mapping):
                names = list(dims)
            else:
                names = [usual] if len(dims) == 1 else [f"{usual}{at}" for at in range(len(dims))]
            return pick(self.arrays, names, usual, self.path)

        return side(input_dims, "x"), side(label_dims, "y")

    def examples(self, input_dims: Dims, label_dims: Dims) -> Examples:
        arrays = Arrays(*self.pair(input_dims, label_dims), input_axes=self.input_axes, label_axes=self.label_axes)
        with reading(self.path):
            return arrays.examples(input_dims, label_dims)

    def name(self, index: int) -> str:
        return f"sample {index} of {self.path}"


class Idx(Tabular):
    """MNIST's format, gzipped or not. By default the labels' file is named as in MNIST, beside the first."""

    def __init__(self, path: str | os.PathLike[str], label_path: str | os.PathLike[str] | None = None) -> None:
        self.path = Path(path)
        beside = self.path.with_name(re.sub(r"idx\d", "idx1", self.path.name.replace("images", "labels")))
        if label_path is None and beside == self.path:
            raise StropError(f"Cannot tell which labels go with {path}.", remedy="Give the file of images.")
        self.x, self.y = _idx_array(self.path), _idx_array(Path(label_path or beside))

    def examples(self, input_dims: Dims, label_dims: Dims) -> Examples:
        with reading(self.path):
            return Arrays(self.x, self.y).examples(input_dims, label_dims)

    def name(self, index: int) -> str:
        return f"sample {index} of {self.path}"


class RawFile(Tabular):
    """Records of little-endian float32 with no header: each input, then each label. The dims must be exact."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path)

    @cached_property
    def _bytes(self) -> Array:
        with reading(self.path), self.path.open("rb") as file:
            return mapped(file, np.dtype(np.uint8), (self.path.stat().st_size,))

    def examples(self, input_dims: Dims, label_dims: Dims) -> Examples:
        inputs, labels = fixed_shapes(input_dims, "input", self.path), fixed_shapes(label_dims, "label", self.path)
        record = np.dtype([("", "<f4", shape) for shape in (*inputs, *labels)])
        if spare := len(self._bytes) % record.itemsize:
            raise StropError(
                f"{self.path} ends with {spare} bytes that are not a whole sample of {record.itemsize}.",
                remedy=f"Check that its samples have the shapes {inputs} and {labels}, or cut the file.",
            )
        fields = tuple(self._bytes.view(record)[name] for name in record.names or ())
        return Arrays(fields[: len(inputs)], fields[len(inputs) :]).examples(input_dims, label_dims)

    def name(self, index: int) -> str:
        return f"sample {index} of {self.path}"


def _numpy_arrays(path: Path) -> Iterator[tuple[str, Array]]:
    with reading(path), path.open("rb") as file:
        start = file.read(6)
        file.seek(0)
        if start == b"\x93NUMPY":
            dtype, shape, fortran = _npy_header(file)
            array = _whole(file, dtype, shape)
            yield "x", array.T if fortran else array
            return
        if not start.startswith(b"PK"):
            raise StropError(f"{path} is not a .npz or .npy file.", remedy="Make one with numpy.savez(path, x=x, y=y).")
        with zipfile.ZipFile(file) as archive:
            for entry in archive.infolist():
                if entry.filename.endswith(".npy"):
                    yield entry.filename.removesuffix(".npy"), _member(file, archive, entry)


def _member(file: IO[bytes], archive: zipfile.ZipFile, entry: zipfile.ZipInfo) -> Array:
    with archive.open(entry) as member:
        dtype, shape, fortran = _npy_header(member)
        start, size = member.tell(), math.prod(shape) * dtype.itemsize
        if entry.compress_type != zipfile.ZIP_STORED or size <= SPOOL_IN_MEMORY or start + size > entry.file_size:
            array = unpacked(member, dtype, shape)
        else:
            while member.read(1 << 20):  # checks the sum
                pass
            # The data follows a header of 30 bytes, which ends with the lengths of two more fields.
            lengths = struct.unpack("<HH", os.pread(file.fileno(), 4, entry.header_offset + 26))
            array = mapped(file, dtype, shape, entry.header_offset + 30 + sum(lengths) + start)
    return array.T if fortran else array


def _npy_header(file: IO[bytes]) -> tuple[DType, Shape, bool]:
    """The element type, the shape in the order stored, and whether that is the reverse of the array's."""
    npy = np.lib.format
    read = npy.read_array_header_1_0 if npy.read_magic(file) == (1, 0) else npy.read_array_header_2_0
    shape, fortran, dtype = read(file)
    if dtype.hasobject:
        raise StropError("It holds Python objects, which are never unpickled.", remedy="Save arrays of numbers.")
    return dtype, shape[::-1] if fortran else shape, fortran


def _whole(file: IO[bytes], dtype: DType, shape: Shape) -> Array:
    if math.prod(shape) * dtype.itemsize <= SPOOL_IN_MEMORY:
        return unpacked(file, dtype, shape)
    return mapped(file, dtype, shape, file.tell())


def _idx_array(path: Path) -> Array:
    with reading(path), path.open("rb") as stored:
        packed = stored.peek(2).startswith(b"\x1f\x8b")
        file: IO[bytes] = gzip.GzipFile(fileobj=stored) if packed else stored  # type: ignore[assignment]
        zero, code, rank = struct.unpack(">HBB", file.read(4).ljust(4, b"\xff"))
        if zero or code not in _IDX_TYPES:
            raise StropError("It is not an IDX file.")
        shape = struct.unpack(f">{rank}I", file.read(4 * rank))
        return (unpacked if packed else _whole)(file, np.dtype(_IDX_TYPES[code]), shape)
