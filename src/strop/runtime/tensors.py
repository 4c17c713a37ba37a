"""Sets of tensors and their descriptions, and how a caller's arrays are made to fit a model."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from numbers import Integral
from types import MappingProxyType
from typing import Any, overload

import numpy as np

from strop.errors import ShapeError, StropError
from strop.formats.base import TensorInfo
from strop.formats.common.arrays import as_numbers
from strop.formats.quantized import Grid
from strop.graph.types import Array, DType

RAW_BYTES = (bytes, bytearray)


class TensorsInfo(tuple[TensorInfo, ...]):
    """Tensors in order, each a named tuple (name, dtype, shape). A free axis is None. It never changes."""

    grids: Mapping[int, Grid] = MappingProxyType({})  # of the quantised ones, by position

    def __new__(cls, tensors: Iterable[Sequence[Any]] = ()) -> TensorsInfo:
        return super().__new__(cls, map(_as_info, tensors))

    @property
    def names(self) -> list[str]:
        return [each.name for each in self]

    @property
    def dtypes(self) -> list[DType]:
        return [each.dtype for each in self]

    @property
    def shapes(self) -> list[tuple[int | None, ...]]:
        return [each.shape for each in self]

    @property
    def sizes(self) -> list[int]:
        """Each tensor's size in bytes."""
        return [math.prod(_fixed(each)) * each.dtype.itemsize for each in self]

    def position(self, key: int | str) -> int:
        """Where the tensor with this name or index is."""
        if isinstance(key, str) and key in self.names:
            return self.names.index(key)
        if isinstance(key, Integral) and -len(self) <= int(key) < len(self):
            return int(key) % len(self)
        raise StropError(f"There is no tensor {key!r} among the {len(self)} here: {self.names}.")

    def equals(self, other: TensorsInfo) -> bool:
        """Whether the types and shapes agree. Unlike `==`, this ignores names."""
        return self.dtypes == other.dtypes and self.shapes == other.shapes

    def clone(self) -> TensorsInfo:
        return self._like(self)

    def add(self, name: str, dtype: Any, shape: Sequence[int | None]) -> TensorsInfo:
        """A copy with one more tensor at the end."""
        return self._like([*self, (name, dtype, shape)])

    def replace(self, key: int | str, **changes: Any) -> TensorsInfo:
        """A copy in which one tensor has another `name`, `dtype` or `shape`."""
        if unknown := changes.keys() - set(TensorInfo._fields):
            raise StropError(f"A tensor has a name, a dtype and a shape, but no {min(unknown)!r}.")
        at = self.position(key)
        return self._like([*self[:at], self[at]._replace(**changes), *self[at + 1 :]])

    def _like(self, tensors: Iterable[Sequence[Any]]) -> TensorsInfo:
        made = TensorsInfo(tensors)
        made.grids = {at: grid for at, grid in self.grids.items() if made[at].dtype == self[at].dtype}
        return made

    def zeros(self) -> TensorsData:
        return TensorsData([np.zeros(_fixed(each), each.dtype) for each in self], self)

    def conform(self, values: Sequence[Any]) -> list[Array]:
        """`values` as arrays that a program can read. Their shapes are checked later, when it is built."""
        if len(values) != len(self):
            raise ShapeError(f"The model's inputs are {self.names}, but {len(values)} were given.")
        if self.grids:
            values = [self._quantized(at, value) for at, value in enumerate(values)]
        return [as_array(value, info.dtype, info.name) for value, info in zip(values, self, strict=True)]

    def _quantized(self, at: int, value: Any) -> Array:
        """Floats given to a quantised input are real values; integers are its codes."""
        array = as_numbers(value, self[at].name)
        if at not in self.grids or array.dtype.kind != "f":
            return array
        if np.isnan(array.max(initial=0)):
            raise ShapeError(f"{self[at].name!r} is quantised, so it cannot hold NaN.")
        return self.grids[at].encode(array)


class TensorsData(Sequence[Array]):
    """Arrays in order, with their info. Index it by position or by name.

    `tensors` is a list, a dict by name, or one array. Each may be anything with the buffer protocol or DLPack, and is
    not copied if it has the type that `info` gives. With an `info`, plain bytes are read as that type and shape.
    """

    __slots__ = ("_info", "arrays")

    def __init__(self, tensors: Any, info: TensorsInfo | None = None) -> None:
        self._info = info  # whatever it says of shapes, only the arrays count
        if info is not None:
            lone = len(info) == 1 and isinstance(tensors, list) and len(tensors) == 1 and _is_array(tensors[0])
            values = tensors if lone else in_order(tensors, info.names, "tensors")
            self.arrays = tuple([_fitted(value, each) for value, each in zip(values, info, strict=True)])
        elif isinstance(tensors, Mapping):
            self.arrays = tuple([_view(value, name) for name, value in tensors.items()])
            self._info = TensorsInfo((name, x.dtype, x.shape) for name, x in zip(tensors, self.arrays, strict=True))
        else:
            values = tensors if isinstance(tensors, list | tuple | TensorsData) else [tensors]
            self.arrays = tuple([_view(value, f"tensor {at}") for at, value in enumerate(values)])
            self._info = tensors._info if isinstance(tensors, TensorsData) else None

    @property
    def info(self) -> TensorsInfo:
        """The arrays' names, types and shapes. An array without a name has the name ""."""
        names = [""] * len(self) if self._info is None else self._info.names
        return TensorsInfo((name, x.dtype, x.shape) for name, x in zip(names, self.arrays, strict=True))

    def __len__(self) -> int:
        return len(self.arrays)

    def __iter__(self) -> Iterator[Array]:
        return iter(self.arrays)

    @overload
    def __getitem__(self, key: int | str) -> Array: ...
    @overload
    def __getitem__(self, key: slice) -> Sequence[Array]: ...
    def __getitem__(self, key: int | str | slice) -> Array | Sequence[Array]:
        return self.arrays[self.info.position(key) if isinstance(key, str) else key]

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, TensorsData):
            return NotImplemented
        return self.info.equals(other.info) and all(map(np.array_equal, self, other))

    def clone(self) -> TensorsData:
        """A writable copy of the info and the data, which shares nothing with this one."""
        try:
            return TensorsData(tuple([array.copy() for array in self.arrays]), self.info)
        except MemoryError:
            pass  # Raised from out here, the error has no traceback that keeps the first copies alive.
        raise StropError(f"There is not enough memory to clone {sum(self.info.sizes)} bytes of tensors.")

    def read(self, key: int | str, location: Sequence[int] = (), size: Sequence[int] = ()) -> Array:
        """A copy of a box. Missing entries of `location` are 0. Those of `size` are -1, which runs to the end."""
        return self._region(key, location, size).copy()

    def write(self, key: int | str, values: Any, location: Sequence[int] = (), size: Sequence[int] = ()) -> None:
        """Fill a box with `values`, which have its shape or are flat."""
        region = self._region(key, location, size)
        if not region.flags.writeable:
            raise StropError(f"Tensor {key!r} is read-only.", remedy="Write to a clone().")
        name = key if isinstance(key, str) else f"tensor {key}"
        flat = not isinstance(values, RAW_BYTES) and _view(values, name).ndim <= 1
        wanted = TensorInfo(name, region.dtype, (region.size,) if flat else region.shape)
        region[...] = _fitted(np.ravel(values) if flat else values, wanted).reshape(region.shape)

    def _region(self, key: int | str, location: Sequence[int], size: Sequence[int]) -> Array:
        array = self.arrays[self.info.position(key)]
        outside = ShapeError(
            f"The box at {list(location)} of size {list(size)} is not inside tensor {key!r}, {list(array.shape)}."
        )
        if max(len(location), len(size)) > array.ndim or not all(isinstance(n, Integral) for n in (*location, *size)):
            raise outside
        box: list[Any] = []
        for axis, length in enumerate(array.shape):
            start = location[axis] if axis < len(location) else 0
            stop = start + size[axis] if axis < len(size) and size[axis] != -1 else length
            if not 0 <= start <= stop <= length:
                raise outside
            box.append(slice(start, stop))
        return array[tuple(box)] if box else array

    def __repr__(self) -> str:
        return f"<strop.TensorsData {', '.join(f'{x.dtype}{list(x.shape)}' for x in self.arrays)}>"


def _as_info(tensor: Sequence[Any]) -> TensorInfo:
    try:
        name, dtype, shape = tensor
        info = TensorInfo(name or "", np.dtype(dtype), tuple(shape))
    except (TypeError, ValueError) as error:
        raise StropError(f"{tensor!r} is not a tensor's (name, dtype, shape): {error}.") from error
    if not all(n is None or (isinstance(n, Integral) and int(n) >= 0) for n in info.shape):
        raise ShapeError(f"{info.name!r} cannot have the shape {list(info.shape)}.", remedy="A free axis is None.")
    return info


def _fixed(info: TensorInfo) -> tuple[int, ...]:
    if None in info.shape:
        raise ShapeError(
            f"{info.name!r} has a free axis, {show_shape(info.shape)}.", remedy="Fix it with replace(name, shape=...)."
        )
    return tuple(n for n in info.shape if n is not None)


def _is_array(value: Any) -> bool:
    return isinstance(value, (*RAW_BYTES, memoryview)) or hasattr(value, "__dlpack__") or hasattr(value, "typecode")


def _view(value: Any, name: str) -> Array:
    """`value` as an array over the same memory."""
    if isinstance(value, np.ndarray):
        return np.asarray(value)
    return np.frombuffer(value, np.uint8) if isinstance(value, RAW_BYTES) else as_numbers(value, name)


def _fitted(value: Any, info: TensorInfo) -> Array:
    array, shape = _view(value, info.name), info.shape
    raw = isinstance(value, RAW_BYTES) or (isinstance(value, memoryview) and value.format == "B" and value.ndim == 1)
    if raw:
        try:
            return array.view(info.dtype).reshape([-1 if n is None else n for n in shape])
        except (TypeError, ValueError):
            problem = f"{array.size} bytes do not make {info.name!r}, which is {info.dtype}{show_shape(shape)}."
            raise ShapeError(problem) from None
    if array.shape != shape and not fits(array.shape, shape):
        raise ShapeError(f"{info.name!r} has the shape {list(array.shape)}, but must have {show_shape(shape)}.")
    return array if array.dtype == info.dtype else as_array(array, info.dtype, info.name)


def fits(shape: Sequence[int], declared: Sequence[int | None]) -> bool:
    return len(shape) == len(declared) and all(wanted in (None, n) for n, wanted in zip(shape, declared, strict=True))


def in_order(given: Any, names: Sequence[str], what: str) -> Sequence[Any]:
    """One value for each of `names`, out of a dict, a tuple, or a lone array."""
    if type(given) is np.ndarray and len(names) == 1:
        return (given,)
    if isinstance(given, Mapping):
        if given.keys() != set(names):
            raise StropError(f"Expected the {what} {list(names)}, but got {list(given)}.")
        return [given[name] for name in names]
    if isinstance(given, TensorsData):
        given = given.arrays
    # A list is one array's rows unless several arrays are due.
    values = given if isinstance(given, tuple) or (isinstance(given, list) and len(names) > 1) else (given,)
    if len(values) != len(names):
        raise ShapeError(f"Expected the {what} {list(names)}, but got {len(values)}.", remedy="Pass a tuple or a dict.")
    return values


def as_array(value: Any, dtype: DType, name: str) -> Array:
    """A contiguous, aligned array of `dtype`. Floats may be rounded, but an integer type must hold every value."""
    if type(value) is np.ndarray and value.dtype == dtype:
        flags = value.flags
        return value if flags.c_contiguous and flags.aligned else value.copy()
    array = as_numbers(value, name)
    if np.can_cast(array.dtype, dtype):
        return array.astype(dtype, order="C")
    with np.errstate(all="ignore"):
        converted = array.astype(dtype, order="C")
    if dtype.kind != "f" and (lost := array[converted != array]).size:
        raise ShapeError(f"{name!r} takes {dtype} values, which cannot hold {lost[0]}.")
    return converted


def show_shape(shape: Sequence[int | str | None]) -> str:
    return f"[{', '.join('?' if length is None else str(length) for length in shape)}]"
