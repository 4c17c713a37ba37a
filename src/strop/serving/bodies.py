"""The bodies of HTTP inference requests and replies: JSON, followed by the raw bytes of any binary tensors."""

import json
import math
import zlib
from collections.abc import Iterable, Mapping
from typing import TypeVar

import orjson

from strop.errors import ShapeError, StropError
from strop.graph.types import Array
from strop.runtime.tensors import TensorsInfo
from strop.serving.errors import ServingError, Status
from strop.serving.service import Fields, Request
from strop.serving.tensors import Buffer, datatype_of, from_list, from_raw, to_list, to_raw

T = TypeVar("T")

JSON_LENGTH = "inference-header-content-length"
_KINDS = {str: "a string", list: "a list", dict: "an object", int: "a whole number", bool: "true or false"}


def parse(text: Buffer) -> Fields:
    try:
        fields = orjson.loads(text)
    except orjson.JSONDecodeError:
        try:  # Python's own parser is slower, but reads NaN, Infinity and the byte order marks of Windows
            fields = json.loads(bytes(text))
        except (ValueError, RecursionError) as error:
            raise StropError(f"The body is not JSON: {error}.") from error
    if not isinstance(fields, dict):
        raise StropError("The body must be a JSON object.")
    return fields


def member(fields: object, key: str, kind: type[T]) -> T:
    """A missing one is empty."""
    if not isinstance(fields, dict):
        raise StropError(f"Expected a JSON object with a member {key!r}.")
    value = fields.get(key)
    if value is None:
        return kind()
    if type(value) is not kind:
        raise StropError(f"The member {key!r} must be {_KINDS[kind]}.")
    return value


def unpack(body: bytes, json_length: int | None, side: str) -> tuple[Fields, list[tuple[str, Array]]]:
    """The JSON, and the tensors that it lists under `side`."""
    at = len(body) if json_length is None else json_length
    if at > len(body):
        raise StropError(f"The header {JSON_LENGTH} says {at} bytes, but the body has {len(body)}.")
    view, tensors = memoryview(body), []
    fields = parse(view[:at])
    for tensor in member(fields, side, list):
        name, parameters = member(tensor, "name", str), member(tensor, "parameters", dict)
        if "binary_data_size" in parameters:
            start, at = at, at + max(member(parameters, "binary_data_size", int), 0)
            tensors.append((name, from_raw(name, tensor.get("datatype"), tensor.get("shape"), view[start:at])))
        else:
            tensors.append((name, from_list(name, tensor.get("datatype"), tensor.get("shape"), tensor.get("data"))))
    if at != len(body):
        raise StropError(f"The JSON and its binary tensors take {at} bytes, but the body has {len(body)}.")
    return fields, tensors


def pack(fields: Fields, side: str, tensors: Iterable[tuple[str, Array, bool]]) -> tuple[bytes, int | None]:
    """The body, and the length of its JSON if any tensor's flag asks for binary."""
    listed, parts = [], []
    for name, x, binary in tensors:
        entry: Fields = {"name": name, "datatype": datatype_of(x.dtype), "shape": x.shape}
        if binary:
            parts.append(to_raw(x))
            entry["parameters"] = {"binary_data_size": len(parts[-1])}
        else:
            entry["data"] = to_list(x)
        listed.append(entry)
    text = orjson.dumps({**fields, side: listed}, option=orjson.OPT_SERIALIZE_NUMPY)
    return (b"".join([text, *parts]), len(text)) if parts else (text, None)


def read_request(body: bytes, json_length: int | None, inputs: TensorsInfo) -> Request:
    if json_length == 0:
        return Request("", {"binary_data_output": True}, [_bare_input(body, inputs)], ())
    fields, tensors = unpack(body, json_length, "inputs")
    asked = member(fields, "outputs", list)
    outputs = [(member(each, "name", str), member(each, "parameters", dict)) for each in asked]
    request_id = member(fields, "id", str).encode(errors="replace").decode()
    return Request(request_id, member(fields, "parameters", dict), tensors, outputs)


def _bare_input(body: bytes, inputs: TensorsInfo) -> tuple[str, Array]:
    """A body with no JSON is the model's one input, whose one free axis follows from its size."""
    if len(inputs) != 1 or inputs[0].shape.count(None) > 1:
        raise ShapeError("A body with no JSON needs a model with one input, which has at most one free axis.")
    name, dtype, declared = inputs[0]
    if dtype.hasobject:
        return name, from_list(name, "BYTES", [1] * len(declared), [body])
    rest = math.prod(n for n in declared if n is not None) * dtype.itemsize
    return name, from_raw(
        name, datatype_of(dtype), [len(body) // (rest or 1) if n is None else n for n in declared], body
    )


_WINDOW_BITS: Mapping[bytes, int] = {b"gzip": 16 + zlib.MAX_WBITS, b"deflate": zlib.MAX_WBITS}


def decompress(body: bytes, encoding: bytes, limit: int) -> bytes:
    if encoding == b"identity":
        return body
    if encoding not in _WINDOW_BITS:
        raise StropError(f"Cannot read the encoding {encoding.decode('latin-1')!r}.", remedy="Use gzip or deflate.")
    stream = zlib.decompressobj(_WINDOW_BITS[encoding])
    try:
        plain = stream.decompress(body, limit + 1)
    except zlib.error as error:
        raise StropError(f"The body is not valid {encoding.decode()}: {error}.") from error
    if len(plain) > limit:
        raise ServingError(f"Decompressed, the body has more than {limit:,} bytes, the limit.", Status.TOO_LARGE)
    if not stream.eof:
        raise StropError(f"The body's {encoding.decode()} stream is cut short.")
    return plain


def compress(body: bytes, accepted: bytes) -> tuple[bytes, bytes | None]:
    """The body and its encoding. Tensors hardly shrink, so it is compressed only for a client that names one way.

    General HTTP libraries list several by default, without their users having asked.
    """
    bits = _WINDOW_BITS.get(accepted)
    return (zlib.compress(body, 1, bits), accepted) if bits else (body, None)
