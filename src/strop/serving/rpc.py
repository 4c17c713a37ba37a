"""The gRPC port, and the Open Inference Protocol on it."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any, NoReturn, cast

import grpc
from google.protobuf.message import DecodeError

from strop.errors import StropError
from strop.graph.types import Array
from strop.serving.errors import ServingError, Status, explain
from strop.serving.graphs import GraphService
from strop.serving.protos import MESSAGES, SERVICE, plain
from strop.serving.served import awaited
from strop.serving.service import Fields, Request, Service
from strop.serving.tensors import datatype_of, from_list, from_raw, to_raw
from strop.serving.threads import CallThreads


def _parse(name: str, raw: bytes) -> Any:
    try:
        return MESSAGES[name].FromString(raw)
    except DecodeError as error:
        raise StropError(f"The message is not a {name}.") from error


def read_tensors(tensors: Any, raws: Any) -> list[tuple[str, Array]]:
    if not raws:
        return [
            (
                x.name,
                from_list(x.name, x.datatype, x.shape[:], [n for _, part in x.contents.ListFields() for n in part]),
            )
            for x in tensors
        ]
    if len(raws) != len(tensors):
        raise StropError(f"There are {len(tensors)} tensors, but raw contents for {len(raws)}.")
    return [(x.name, from_raw(x.name, x.datatype, x.shape[:], raw)) for x, raw in zip(tensors, raws, strict=True)]


def write_tensors(tensors: Any, raws: Any, arrays: Iterable[tuple[str, Array]]) -> None:
    for name, x in arrays:
        tensors.add(name=name, datatype=datatype_of(x.dtype), shape=x.shape)
        raws.append(to_raw(x))


class _Inference:
    """Each method takes a parsed request and gives the fields of its response."""

    def __init__(self, service: Service) -> None:
        self._service = service
        self._idle_streams: set[grpc.ServicerContext] = set()
        self._described: Mapping[str, Callable[[Any], Fields | None]] = {
            "ServerLive": lambda _: {"live": True},
            "ServerReady": lambda _: {"ready": service.ready},
            "ServerMetadata": lambda _: service.metadata(),
            "ModelReady": lambda m: {"ready": service.model_ready(m.name, m.version)},
            "ModelMetadata": lambda m: service.model_metadata(m.name, m.version),
            "ModelConfig": lambda m: {"config": service.model_config(m.name, m.version)},
            "ModelStatistics": lambda m: service.statistics(m.name, m.version),
            "RepositoryIndex": lambda m: {"models": service.index(m.ready)},
            "RepositoryModelLoad": lambda m: service.load(
                m.model_name, {key[5:]: m.parameters[key].bytes_param for key in m.parameters if key[:5] == "file:"}
            ),
            "RepositoryModelUnload": lambda m: service.unload(m.model_name),
        }

    def unary_methods(self) -> dict[str, Callable[[bytes], bytes]]:
        methods = {name: partial(self._describe, name) for name in self._described} | {"ModelInfer": self._infer_once}
        return {f"/{SERVICE}/{name}": method for name, method in methods.items()}

    def _describe(self, method: str, raw: bytes) -> bytes:
        fields = self._described[method](_parse(f"{method}Request", raw))
        return bytes(MESSAGES[f"{method}Response"](**fields or {}).SerializeToString())

    def _infer_once(self, raw: bytes) -> bytes:
        response = MESSAGES["ModelInferResponse"]()
        self._infer(raw, response)
        return bytes(response.SerializeToString())

    def _infer(self, raw: bytes, response: Any) -> None:
        started, succeeded, message = time.perf_counter(), False, _parse("ModelInferRequest", raw)
        response.id, response.model_name = message.id, message.model_name
        model = self._service.registry.get(message.model_name, message.model_version)
        try:
            outputs = [(each.name, plain(each.parameters)) for each in message.outputs]
            inputs = read_tensors(message.inputs, message.raw_input_contents)
            request = Request(message.id, plain(message.parameters), inputs, outputs)
            chosen = request.chosen(model, awaited(request.send_to(model)))
            response.model_version = model.version
            write_tensors(response.outputs, response.raw_output_contents, (each[:2] for each in chosen))
            succeeded = True
        finally:
            model.statistics.answered(started, succeeded)

    def stream(self, requests: Iterator[bytes], context: grpc.ServicerContext) -> Iterator[bytes]:
        """Answers come in the order of their requests. One that fails does not end the stream."""
        try:
            while True:
                self._idle_streams.add(context)
                if not self._service.ready:
                    _abort(context, ServingError("The server is stopping.", Status.UNAVAILABLE))
                if (raw := next(requests, None)) is None:
                    return
                self._idle_streams.discard(context)
                response = MESSAGES["ModelStreamInferResponse"]()
                try:
                    self._infer(raw, response.infer_response)
                except Exception as error:
                    response.error_message = explain(error)[1]
                yield response.SerializeToString()
        finally:
            self._idle_streams.discard(context)

    def end_idle_streams(self) -> None:
        for context in self._idle_streams.copy():
            context.cancel()


def _abort(context: grpc.ServicerContext, error: Exception) -> NoReturn:
    status, message = explain(error)
    context.abort(grpc.StatusCode[status.grpc], message)


def _unary(method: Callable[[bytes], bytes], request: bytes, context: grpc.ServicerContext) -> bytes:
    try:
        return method(request)
    except Exception as error:
        _abort(context, error)


class _Router(grpc.GenericRpcHandler):
    """Callers are checked here, before their messages are read."""

    def __init__(self, service: Service, inference: _Inference, threads: CallThreads) -> None:
        self._access, self._threads = service.access, threads
        self._most_calls = service.registry.limits.connections + service.registry.limits.queue
        methods = inference.unary_methods() | GraphService(service.registry, service.access).methods()
        self._handlers: dict[str, Any] = {
            path: grpc.unary_unary_rpc_method_handler(partial(_unary, method)) for path, method in methods.items()
        }
        self._handlers[f"/{SERVICE}/ModelStreamInfer"] = grpc.stream_stream_rpc_method_handler(inference.stream)

    def service(self, handler_call_details: Any) -> Any:
        path, headers = handler_call_details.method, dict(handler_call_details.invocation_metadata)
        try:
            self._access.require_no_page(headers["origin"].encode() if "origin" in headers else None)
            if not path.endswith(("/ServerLive", "/ServerReady")):
                self._access.require_token(headers.get("authorization", "").encode())
            if self._threads.busy >= self._most_calls:
                raise ServingError(f"{self._most_calls} calls are under way, which is the limit.", Status.TOO_MANY)
        except ServingError as error:
            return grpc.stream_stream_rpc_method_handler(partial(_refuse, error))
        return self._handlers.get(path)


def _refuse(error: ServingError, _: object, context: grpc.ServicerContext) -> NoReturn:
    _abort(context, error)


class RpcListener:
    def __init__(self, service: Service, address: str, tls: tuple[Path, Path] | None) -> None:
        limits = service.registry.limits
        options = {
            "grpc.so_reuseport": 0,  # or a second server on the port would silently get half of the calls
            "grpc.max_receive_message_length": min(limits.body_bytes, 2**31 - 1),
            "grpc.max_allowed_incoming_connections": limits.connections,
            "grpc.max_connection_idle_ms": min(limits.idle_seconds * 1000, 2**31 - 1),
        }
        self._inference = _Inference(service)
        self._threads = CallThreads()
        router = _Router(service, self._inference, self._threads)
        self._server = grpc.server(cast(Any, self._threads), [router], options=list(options.items()))
        if tls:
            credentials = grpc.ssl_server_credentials([(tls[1].read_bytes(), tls[0].read_bytes())])
            self.port = self._server.add_secure_port(address, credentials)
        else:
            self.port = self._server.add_insecure_port(address)
        self._server.start()

    def stop(self, grace: float) -> None:
        """Take no new calls, and give those under way `grace` seconds."""
        self._stopped = self._server.stop(grace)
        self._inference.end_idle_streams()

    def join(self) -> None:
        self._stopped.wait()
        self._threads.shutdown()
