"""Tensors as the Open Inference Protocol writes them: a datatype's name, a shape, and raw bytes or a list."""

import array
import math
import struct
from collections.abc import Sequence
from itertools import chain
from typing import Any

import ml_dtypes
import numpy as np
import orjson

from strop.errors import ShapeError, UnsupportedError
from strop.formats.limits import require_tensor_size
from strop.graph.types import Array, DType
from strop.runtime.tensors import as_array

DTYPES: dict[str, DType] = {
    "BOOL": np.dtype(np.bool_),
    **{f"{kind}{bits}": np.dtype(f"{kind.lower()}{bits}") for kind in ("UINT", "INT") for bits in (8, 16, 32, 64)},
    **{f"FP{bits}": np.dtype(f"float{bits}") for bits in (16, 32, 64)},
    "BYTES": np.dtype(object),
    "BF16": np.dtype(ml_dtypes.bfloat16),
}
_DATATYPES = {dtype: name for name, dtype in DTYPES.items()}
_LENGTH = struct.Struct("<I")

Buffer = bytes | memoryview


def datatype_of(dtype: DType) -> str:
    if dtype not in _DATATYPES:
        raise UnsupportedError(f"The protocol has no datatype for {dtype} values.")
    return _DATATYPES[dtype]


def _dtype(name: str, datatype: object, shape: object) -> DType:
    if not isinstance(datatype, str) or datatype not in DTYPES:
        raise ShapeError(f"{name!r} has the datatype {datatype!r}.", remedy=f"Choose one of {', '.join(DTYPES)}.")
    if not isinstance(shape, list) or not all(type(n) is int for n in shape):
        raise ShapeError(f"The shape of {name!r} must be a list of whole numbers.")
    require_tensor_size(shape, DTYPES[datatype].itemsize)
    return DTYPES[datatype]


def from_raw(name: str, datatype: str, shape: list[int], raw: Buffer) -> Array:
    """It may be a view of `raw`."""
    dtype = _dtype(name, datatype, shape)
    if dtype.hasobject:
        return from_list(name, datatype, shape, _split(name, raw))
    if len(raw) != (size := math.prod(shape) * dtype.itemsize):
        raise ShapeError(f"{name!r} is {datatype}{shape}, which takes {size} bytes, but has {len(raw)}.")
    return np.asarray(np.ndarray(shape, np.uint8, raw) != 0) if datatype == "BOOL" else np.ndarray(shape, dtype, raw)


def _split(name: str, raw: Buffer) -> list[bytes]:
    items, at = [], 0
    while at + 4 <= len(raw):
        start = at + 4
        at = start + _LENGTH.unpack_from(raw, at)[0]
        items.append(bytes(raw[start:at]))
    if at != len(raw):
        raise ShapeError(f"The last element of {name!r} is cut short.")
    return items


def from_list(name: str, datatype: str, shape: list[int], items: Any) -> Array:
    """From a flat or nested list. BYTES are UTF-8 text."""
    dtype = _dtype(name, datatype, shape)
    if not isinstance(items, list):
        raise ShapeError(f"The data of {name!r} must be a list.")
    while items and isinstance(items[0], list) and all(isinstance(each, list) for each in items):
        items = list(chain.from_iterable(items))
    if len(items) != math.prod(shape):
        raise ShapeError(f"{name!r} has the shape {shape}, which holds {math.prod(shape)} elements, not {len(items)}.")
    try:
        if dtype.hasobject:
            texts = [each if isinstance(each, str) else bytes.decode(each) for each in items]
            return np.array(texts, object).reshape(shape)
        numbers = array.array({"b": "q", "i": "q", "u": "Q"}.get(dtype.kind, "d"), items)  # NumPy would take strings
    except (TypeError, OverflowError, UnicodeDecodeError) as error:
        raise ShapeError(f"The data of {name!r} is not all {datatype}: {error}.") from error
    typed = np.asarray(numbers).astype(dtype) if datatype == "BF16" else as_array(np.asarray(numbers), dtype, name)
    return typed.reshape(shape)


def to_raw(x: Array) -> bytes:
    if not x.dtype.hasobject:
        return x.tobytes()
    return b"".join(_LENGTH.pack(len(each)) + each for each in map(_encoded, x.flat))


def to_list(x: Array) -> Sequence[Any] | Array:
    """Flat, and in a form that orjson writes."""
    if x.dtype.hasobject:
        return [_encoded(each).decode(errors="replace") for each in x.flat]
    flat = (x.astype(np.float32) if x.dtype == DTYPES["BF16"] else x).ravel()
    if flat.dtype.kind != "f" or np.isfinite(flat).all():
        return flat
    # JSON has no words for these, and orjson would write null. Python's and Triton's parsers read them.
    words = {math.inf: "Infinity", -math.inf: "-Infinity"}
    return [n if math.isfinite(n) else orjson.Fragment(words.get(n, "NaN")) for n in flat.tolist()]


def _encoded(item: object) -> bytes:
    """The lists and maps that some ONNX models give become JSON text."""
    if isinstance(item, bytes | str):
        return item.encode() if isinstance(item, str) else item
    return orjson.dumps(item, default=lambda each: each.tolist(), option=orjson.OPT_NON_STR_KEYS)
