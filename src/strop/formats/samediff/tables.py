"""Dataclasses as FlatBuffers tables. A field's position is its slot, and its annotation says how it is stored.

A field is a number (`I8`, `I32`, `I64`, `Flag`), a `str`, a vector of numbers, a list of strings or tables, or a table.
"""

from __future__ import annotations

import struct
from functools import cache
from typing import Annotated, Any, NamedTuple, TypeAlias, TypeVar, get_args, get_origin, get_type_hints

import flatbuffers
import numpy as np

from strop.errors import StropError
from strop.graph.types import Array

T = TypeVar("T")

MAX_TABLES = 500_000  # and strings, in one message


class Number(NamedTuple):
    code: str  # struct's letter
    name: str  # the builder's


class Vector(NamedTuple):
    dtype: str


I8: TypeAlias = Annotated[int, Number("b", "Int8")]
I32: TypeAlias = Annotated[int, Number("i", "Int32")]
I64: TypeAlias = Annotated[int, Number("q", "Int64")]
Flag: TypeAlias = Annotated[bool, Number("?", "Bool")]
# A vector that was read is a view of the message. One that is absent is None.
Bytes: TypeAlias = Annotated[Array | None, Vector("u1")]
Flags: TypeAlias = Annotated[Array | None, Vector("?")]
Ints: TypeAlias = Annotated[Array | None, Vector("<i4")]
Longs: TypeAlias = Annotated[Array | None, Vector("<i8")]
Doubles: TypeAlias = Annotated[Array | None, Vector("<f8")]
Unread: TypeAlias = Annotated[None, None]  # holds a slot's place


@cache
def _slots(table: type) -> list[tuple[int, str, Any]]:
    """Each field's slot, name and kind: a Number, a Vector, `str`, a table's class, or a list of the last two."""

    def kind(hint: Any) -> Any:
        if get_origin(hint) is Annotated:
            return hint.__metadata__[0]
        if get_origin(hint) is list:
            return [get_args(hint)[0]]
        return get_args(hint)[0] if get_args(hint) else hint

    hints = get_type_hints(table, include_extras=True).items()
    return [(slot, name, kind(hint)) for slot, (name, hint) in enumerate(hints) if kind(hint) is not None]


def read(table: type[T], message: bytes) -> T:
    reader = _Reader(message)
    try:
        result: T = reader.follow(table, 0)
    except (struct.error, ValueError) as error:
        raise StropError(f"It is not a {table.__name__}, or is damaged or cut short ({error}).") from error
    return result


class _Reader:
    def __init__(self, message: bytes) -> None:
        self._message = message
        # Tables may share their parts, so a small message could describe far more than it holds.
        self._bytes_left, self._tables_left = 4 * len(message), MAX_TABLES

    def _number(self, code: str, at: int) -> Any:
        if at < 0:
            raise ValueError("an offset points before its start")
        return struct.unpack_from("<" + code, self._message, at)[0]

    def _spend(self, size: int) -> None:
        self._bytes_left -= size
        self._tables_left -= 1
        if self._bytes_left < 0:
            raise ValueError("its tables describe far more than it holds")
        if self._tables_left < 0:
            raise ValueError(f"it has more than {MAX_TABLES:,} parts, which is the limit")

    def _vector(self, dtype: str, at: int) -> Array:
        vector = np.frombuffer(self._message, dtype, self._number("I", at), at + 4)
        self._spend(vector.nbytes)
        return vector

    def follow(self, kind: Any, at: int) -> Any:
        """What the offset at `at` points to."""
        at += self._number("I", at)
        if isinstance(kind, Vector):
            return self._vector(kind.dtype, at)
        if kind is str:
            return self._vector("u1", at).tobytes().decode(errors="replace")
        if isinstance(kind, list):
            return [self.follow(kind[0], at + 4 + 4 * n) for n in range(self._vector("<u4", at).size)]
        self._spend(4)
        vtable = at - self._number("i", at)
        size, fields = self._number("H", vtable), {}
        for slot, name, part in _slots(kind):
            if 4 + 2 * slot < size and (offset := self._number("H", vtable + 4 + 2 * slot)):
                is_number = isinstance(part, Number)
                fields[name] = self._number(part.code, at + offset) if is_number else self.follow(part, at + offset)
        return kind(**fields)


def write(table: object) -> bytes:
    builder = flatbuffers.Builder()
    builder.Finish(_put(builder, type(table), table))
    return bytes(builder.Output())


def _put(builder: Any, kind: Any, value: Any) -> Any:
    if isinstance(kind, Vector):
        array = np.ascontiguousarray(value, kind.dtype)
        builder.StartVector(array.itemsize, array.size, 8)  # C++ readers use a buffer's numbers where they lie
        builder.head -= array.nbytes
        builder.Bytes[builder.head : builder.head + array.nbytes] = array.view(np.uint8).data
        return builder.EndVector()
    if kind is str:
        return builder.CreateString(value)
    if isinstance(kind, list):
        offsets = [_put(builder, kind[0], each) for each in value]
        builder.StartVector(4, len(offsets), 4)
        for offset in reversed(offsets):
            builder.PrependUOffsetTRelative(offset)
        return builder.EndVector()
    fields = [(slot, part, getattr(value, name)) for slot, name, part in _slots(kind)]
    parts = {slot: _put(builder, part, x) for slot, part, x in fields if x is not None and not isinstance(part, Number)}
    builder.StartObject(fields[-1][0] + 1)
    for slot, part, x in fields:
        if isinstance(part, Number):
            getattr(builder, f"Prepend{part.name}Slot")(slot, x, 0)
        elif slot in parts:
            builder.PrependUOffsetTRelativeSlot(slot, parts[slot], 0)
    return builder.EndObject()
