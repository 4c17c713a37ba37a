"""Between FlatArrays and NumPy's arrays."""

import math
from itertools import accumulate, pairwise

import ml_dtypes
import numpy as np

from strop.errors import ShapeError, UnsupportedError
from strop.formats.limits import require_tensor_size
from strop.formats.samediff.messages import FlatArray
from strop.graph.types import Array, DType, Shape

_BIG_ENDIAN = 1
_EMPTY, _UNSIGNED = 1 << 3, 1 << 23

# Each type's number, its NumPy type, and the bits that repeat it in a shape's flags.
_TYPES = [
    (1, np.dtype(np.bool_), 1 << 19),
    (3, np.dtype(np.float16), 1 << 12),
    (5, np.dtype(np.float32), 1 << 13),
    (6, np.dtype(np.float64), 1 << 14),
    *((7 + n, np.dtype(f"i{1 << n}"), 1 << 15 + n) for n in range(4)),
    *((11 + n, np.dtype(f"u{1 << n}"), 1 << 15 + n | _UNSIGNED) for n in range(4)),
    (17, np.dtype(ml_dtypes.bfloat16), 1 << 11),
    (50, np.dtype(object), 1 << 20),  # UTF-8 text
]
_DTYPES = {code: dtype for code, dtype, _ in _TYPES}
_CODES = {dtype: (code, flags) for code, dtype, flags in _TYPES}


def dtype_of(code: int) -> DType:
    if code not in _DTYPES:
        raise UnsupportedError(f"Strop does not support the element type with the number {code}.")
    return _DTYPES[code]


def code_of(dtype: DType) -> int:
    if dtype not in _CODES:
        raise UnsupportedError(f"A FlatArray cannot hold {dtype} values.")
    return _CODES[dtype][0]


def _layout(flat: FlatArray) -> tuple[Shape, bool]:
    """The shape, and whether its first axis is the one that varies fastest."""
    info = [] if flat.shape is None else flat.shape[:100].tolist()
    if not info or info[0] < 0 or len(info) != 2 * info[0] + 4 or info[-1] not in map(ord, "cf"):
        raise ShapeError(f"{info} is not a shapeInfo: rank, lengths, strides, flags, element stride, 99 or 102.")
    shape = tuple(info[1 : 1 + info[0]])
    return (0,) if info[-3] & _EMPTY and 0 not in shape else shape, info[-1] == ord("f")


def decode(flat: FlatArray) -> Array:
    """In this machine's byte order and in C order. It may be a read-only view of the message."""
    dtype, (shape, fortran) = dtype_of(flat.dtype), _layout(flat)
    require_tensor_size(shape, dtype.itemsize)
    raw, count = np.empty(0, np.uint8) if flat.buffer is None else flat.buffer, math.prod(shape)
    if dtype.hasobject:
        array = np.array(_strings(raw.tobytes(), count) if count else [], object)
    elif raw.size != count * dtype.itemsize:
        raise ShapeError(f"{dtype}{list(shape)} takes {count * dtype.itemsize} bytes, but there are {raw.size}.")
    else:
        bits = raw.view(f"{'>' if flat.byte_order == _BIG_ENDIAN else '<'}u{dtype.itemsize}")
        array = bits != 0 if dtype.kind == "b" else bits.astype(f"u{dtype.itemsize}", copy=False).view(dtype)
    return np.require(array.reshape(shape, order="F" if fortran else "C"), requirements=["C", "A"])


def _strings(raw: bytes, count: int) -> list[str]:
    """Offsets, then characters. Real files have the offsets in either byte order, whatever they declare.

    Some have the count before them. Only the true layout has offsets that rise from 0 to the number of characters.
    """
    for order, skipped in (("<", 0), (">", 0), (">", 1), ("<", 1)):
        start = 8 * (skipped + count + 1)
        if start <= len(raw):
            offsets = np.frombuffer(raw, f"{order}i8", count + 1, 8 * skipped).tolist()
            if offsets[0] == 0 and offsets[-1] == len(raw) - start and offsets == sorted(offsets):
                return [raw[start + low : start + high].decode(errors="replace") for low, high in pairwise(offsets)]
    raise ShapeError(f"Its {len(raw)} bytes are not the offsets and characters of {count} strings.")


def encode(array: Array) -> FlatArray:
    """Little-endian and in C order. The array is not copied if it is both already."""
    dtype = np.dtype(object) if array.dtype.kind in "US" else array.dtype.newbyteorder("=")
    code, shape = code_of(dtype), array.shape
    strides = [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
    flags = _CODES[dtype][1] | (0 if array.size else _EMPTY)
    if dtype.hasobject:
        texts = [each if isinstance(each, bytes) else str(each).encode() for each in array.flat]
        offsets = np.array([0, *accumulate(map(len, texts))], "<i8")
        raw = np.frombuffer(offsets.tobytes() + b"".join(texts), np.uint8)
    else:
        raw = np.ascontiguousarray(array, dtype).reshape(-1).view(np.uint8)
    return FlatArray(np.array([len(shape), *shape, *strides, flags, 1, ord("c")]), raw, code)


def stored_bytes(array: Array, like: FlatArray) -> bytes:
    """An array of numbers as the buffer of `like` would hold it."""
    bits = array.astype(dtype_of(like.dtype)).ravel("F" if _layout(like)[1] else "C")
    order = ">" if like.byte_order == _BIG_ENDIAN else "<"
    return bits.view(f"u{bits.itemsize}").astype(f"{order}u{bits.itemsize}").tobytes()
