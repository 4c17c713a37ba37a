"""Write a model without holding its weights a second time. Protobuf's own writer would need three copies of them."""

import copy
import itertools
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import BinaryIO, NamedTuple

from onnx import GraphProto, ModelProto, TensorProto

from strop.formats.onnx.tensors import encode
from strop.graph.types import Array

_AT_ONCE = 1 << 20  # elements; whole bytes of any packed type


class _Part(NamedTuple):
    """Bytes whose length is known before they are made, because the length is written first."""

    size: int
    chunks: Iterable[bytes]


def write_model(file: BinaryIO, model: ModelProto, hollow: Collection[str], read: Callable[[str], Array]) -> None:
    """The bytes that `SerializeToString` would give, had the `hollow` initializers their `raw_data`."""

    def raw_data(tensor: TensorProto) -> Iterator[bytes]:
        flat = read(tensor.name).reshape(-1)
        for start in range(0, flat.size, _AT_ONCE):
            yield encode(tensor, flat[start : start + _AT_ONCE])

    def initializer(tensor: TensorProto) -> _Part:
        if tensor.name not in hollow:
            return _whole(tensor.SerializeToString())
        return _spliced(tensor, "raw_data", [_Part(sum(map(len, raw_data(tensor))), raw_data(tensor))])

    graph = _spliced(model.graph, "initializer", map(initializer, model.graph.initializer))
    file.writelines(_spliced(model, "graph", [graph]).chunks)


def _spliced(message: ModelProto | GraphProto | TensorProto, name: str, values: Iterable[_Part]) -> _Part:
    """`message` with `values` in the field of that name."""
    number = message.DESCRIPTOR.fields_by_name[name].number
    before, after, unknown = (copy.deepcopy(message) for _ in range(3))
    for field, _ in message.ListFields():
        unknown.ClearField(field.name)
        if field.number >= number:
            before.ClearField(field.name)
        if field.number <= number:
            after.ClearField(field.name)
    parts = [_whole(before.SerializeToString().removesuffix(unknown.SerializeToString()))]  # those come last
    for value in values:
        parts += [_whole(_varint(number << 3 | 2) + _varint(value.size)), value]
    parts.append(_whole(after.SerializeToString()))
    return _Part(sum(each.size for each in parts), itertools.chain.from_iterable(each.chunks for each in parts))


def _whole(data: bytes) -> _Part:
    return _Part(len(data), [data])


def _varint(number: int) -> bytes:
    return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + _varint(number >> 7)
