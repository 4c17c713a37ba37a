"""A client of the Open Inference Protocol."""

from __future__ import annotations

import base64
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Self
from urllib.parse import quote

import numpy as np
import orjson
from google.protobuf.json_format import MessageToDict

from strop.graph.types import Array
from strop.runtime.tensors import TensorsData, TensorsInfo, in_order
from strop.serving import bodies
from strop.serving.errors import ServingError, Status
from strop.serving.protos import MESSAGES, SERVICE, wrapped
from strop.serving.rpc import read_tensors, write_tensors
from strop.serving.tensors import DTYPES
from strop.serving.transports import Http, Rpc, Target


class Client:
    """`url` starts with http://, https://, grpc:// or grpcs://. One client may be used from many threads."""

    def __init__(
        self,
        url: str,
        *,
        token: str | None = None,
        ca: str | os.PathLike[str] | None = None,
        timeout: float | None = 120,
    ) -> None:
        target = Target(url, token, ca, timeout)
        self._link = Http(target) if target.scheme.startswith("http") else Rpc(target)
        self._input_names: dict[tuple[str, str], list[str]] = {}

    def _ask(self, method: str, fields: Mapping[str, Any], path: str, body: object = None) -> Any:
        """The reply to a gRPC `method` with these fields, or to the HTTP `path` and `body`, as JSON has it."""
        if isinstance(self._link, Http):
            return orjson.loads(self._link.call(path, None if body is None else orjson.dumps(body))[0] or b"{}")
        raw = self._link.call(f"/{SERVICE}/{method}", MESSAGES[f"{method}Request"](**fields).SerializeToString())
        reply = MESSAGES[f"{method}Response"].FromString(raw)
        return MessageToDict(reply, always_print_fields_with_no_presence=True, preserving_proto_field_name=True)

    def ready(self, model: str = "") -> bool:
        """Whether the server answers and is ready, or whether this model is."""
        try:
            if model:
                return bool(self._ask("ModelReady", {"name": model}, f"{_path(model)}/ready").get("ready", True))
            return bool(self._ask("ServerReady", {}, "/v2/health/ready").get("ready", True))
        except ServingError as error:
            if error.status in (Status.INVALID_ARGUMENT, Status.NOT_FOUND, Status.UNAVAILABLE):
                return False
            raise

    def models(self) -> list[dict[str, str]]:
        """Each model's name, version, state and reason."""
        index = self._ask("RepositoryIndex", {}, "/v2/repository/index", {})
        return list(index["models"] if isinstance(index, dict) else index)

    def describe(self, model: str, version: str = "") -> tuple[TensorsInfo, TensorsInfo]:
        """The inputs and the outputs."""
        metadata = self._ask("ModelMetadata", {"name": model, "version": version}, _path(model, version))
        inputs, outputs = (
            TensorsInfo(
                (each["name"], DTYPES[each["datatype"]], [None if n < 0 else n for n in map(int, each["shape"])])
                for each in metadata[side]
            )
            for side in ("inputs", "outputs")
        )
        return inputs, outputs

    def infer(
        self, model: str, inputs: Any, *, outputs: Sequence[str] = (), version: str = "", **parameters: Any
    ) -> TensorsData:
        """`inputs` is a dict by name, a tuple in the model's order, or one array. Results are found by name or place.

        `parameters` are the request's, such as `sequence_id`.
        """
        if not isinstance(inputs, Mapping):
            if (model, version) not in self._input_names:
                self._input_names[model, version] = self.describe(model, version)[0].names
            names = self._input_names[model, version]
            inputs = dict(zip(names, in_order(inputs, names, "inputs"), strict=True))
        arrays = [(name, _sendable(x)) for name, x in inputs.items()]
        asked = [{"name": name} for name in outputs]
        if isinstance(self._link, Http):
            fields = {"parameters": {"binary_data_output": True, **parameters}} | ({"outputs": asked} if asked else {})
            body, length = bodies.pack(fields, "inputs", ((name, x, True) for name, x in arrays))
            lengths = {bodies.JSON_LENGTH: str(length)} if length else {}
            reply, headers = self._link.call(f"{_path(model, version)}/infer", body, lengths)
            results = bodies.unpack(reply, int(headers.get(bodies.JSON_LENGTH, len(reply))), "outputs")[1]
        else:
            request = MESSAGES["ModelInferRequest"](
                model_name=model, model_version=version, outputs=asked, parameters=wrapped(parameters)
            )
            write_tensors(request.inputs, request.raw_input_contents, arrays)
            raw = self._link.call(f"/{SERVICE}/ModelInfer", request.SerializeToString())
            response = MESSAGES["ModelInferResponse"].FromString(raw)
            results = read_tensors(response.outputs, response.raw_output_contents)
        return TensorsData({name: y.copy() for name, y in results})

    def load(self, model: str, file: str | os.PathLike[str] | None = None) -> None:
        """Have the server load a model again from its own folder, or send it a `file` to serve under this name."""
        files = {f"file:1/{Path(file).name}": Path(file).read_bytes()} if file else {}
        config = {"config": "{}"} if files else {}
        texts = {key: base64.b64encode(each).decode() for key, each in files.items()}
        fields = {"model_name": model, "parameters": wrapped({**config, **files})}
        path = f"/v2/repository/models/{quote(model, safe='')}/load"
        self._ask("RepositoryModelLoad", fields, path, {"parameters": config | texts})
        self._input_names.pop((model, ""), None)

    def unload(self, model: str) -> None:
        self._ask(
            "RepositoryModelUnload", {"model_name": model}, f"/v2/repository/models/{quote(model, safe='')}/unload", {}
        )

    def close(self) -> None:
        self._link.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _path(model: str, version: str = "") -> str:
    return f"/v2/models/{quote(model, safe='')}" + (f"/versions/{quote(version, safe='')}" if version else "")


def _sendable(value: Any) -> Array:
    x = np.asarray(value)
    return x.astype(object if x.dtype.kind in "US" else x.dtype.newbyteorder("="), copy=False)
