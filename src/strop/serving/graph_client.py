"""A client of GraphServer's calls, and the builder of its inference requests."""

from __future__ import annotations

import os
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import ArrayLike

from strop.errors import StropError, within
from strop.formats.samediff import arrays, tables
from strop.formats.samediff.messages import (
    FlatConfiguration,
    FlatDropRequest,
    FlatGraph,
    FlatInferenceRequest,
    FlatResult,
    FlatVariable,
    IntPair,
)
from strop.graph.types import Array
from strop.serving.graphs import SERVICES
from strop.serving.transports import Rpc, Target


class InferenceRequest:
    """A FlatInferenceRequest in the making. Arrays are copied as they are appended, so the caller's are left alone."""

    def __init__(self, graph_id: int, configuration: FlatConfiguration | None = None) -> None:
        self._flat = FlatInferenceRequest(graph_id, [], configuration)

    def append_variable(self, *key_and_array: str | int | ArrayLike) -> Self:
        """The array comes last, after a name; an id; an id and an index; or a name, an id and an index."""
        name, node, index = "", 0, 0
        match key_and_array:
            case (str(name), array):
                pass
            case (int() | np.integer() as number, array):
                node = int(number)
            case (int() | np.integer() as number, int(index), array):
                node = int(number)
            case (str(name), int() | np.integer() as number, int(index), array):
                node = int(number)
            case _:
                raise StropError(
                    "Cannot tell which variable is meant.",
                    remedy="Pass (name, array), (id, array), (id, index, array) or (name, id, index, array).",
                )
        x = np.array(array)
        with within(f"variable {name or node!r}"):
            flat = arrays.encode(x)
        self._flat.variables.append(FlatVariable(IntPair(node, index), name, flat.dtype, np.array(x.shape), flat, -1))
        return self

    def to_bytes(self) -> bytes:
        return tables.write(self._flat)

    __bytes__ = to_bytes


class GraphResult(NamedTuple):
    variables: dict[str, Array]  # by name
    ids: dict[str, tuple[int, int]]
    timings: dict[str, int]  # each node's nanoseconds, if they were asked for

    @classmethod
    def from_bytes(cls, message: bytes) -> GraphResult:
        flat = tables.read(FlatResult, message)
        named = {each.name or f"{each.id.first}:{each.id.second}": each for each in flat.variables}
        return cls(
            {name: arrays.decode(each.ndarray).copy() for name, each in named.items() if each.ndarray},
            {name: (each.id.first, each.id.second) for name, each in named.items()},
            {each.name: each.timing.second for each in flat.timing},
        )


class GraphClient:
    """`url` starts with grpc:// or grpcs://. A graph is a `.fb` file or its bytes, and holds its own id."""

    def __init__(
        self,
        url: str,
        *,
        token: str | None = None,
        ca: str | os.PathLike[str] | None = None,
        timeout: float | None = 120,
        service: str = SERVICES[0],
    ) -> None:
        target = Target(url, token, ca, timeout)
        if not target.scheme.startswith("grpc"):
            raise StropError(f"GraphServer's calls need gRPC, not {url!r}.", remedy="Use grpc://HOST:GRPC_PORT.")
        self._link, self._service = Rpc(target), service

    def _call(self, method: str, message: bytes) -> bytes:
        return self._link.call(f"/{self._service}/{method}", message)

    def _send(self, method: str, graph: str | os.PathLike[str] | bytes) -> int:
        message = graph if isinstance(graph, bytes) else Path(graph).read_bytes()
        self._call(method, message)
        return tables.read(FlatGraph, message).id

    def register_graph(self, graph: str | os.PathLike[str] | bytes) -> int:
        """Returns the graph's id."""
        return self._send("RegisterGraph", graph)

    def replace_graph(self, graph: str | os.PathLike[str] | bytes) -> int:
        return self._send("ReplaceGraph", graph)

    def forget_graph(self, graph_id: int) -> None:
        self._call("ForgetGraph", tables.write(FlatDropRequest(graph_id)))

    def infer(self, request: InferenceRequest) -> GraphResult:
        return GraphResult.from_bytes(self._call("InferenceRequest", request.to_bytes()))

    def close(self) -> None:
        self._link.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
