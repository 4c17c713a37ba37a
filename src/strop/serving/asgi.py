"""The Open Inference Protocol over HTTP, as an ASGI application."""

from __future__ import annotations

import asyncio
import base64
import re
import time
from collections.abc import Awaitable, Callable, Mapping, MutableMapping, Sequence
from concurrent.futures import Future
from typing import Any, NamedTuple, TypeAlias

import orjson
from prometheus_client import CONTENT_TYPE_LATEST

from strop.errors import StropError
from strop.serving import bodies
from strop.serving.errors import ServingError, Status, explain
from strop.serving.service import Service

Message: TypeAlias = MutableMapping[str, Any]
Receive: TypeAlias = Callable[[], Awaitable[Message]]
Send: TypeAlias = Callable[[Message], Awaitable[None]]
Headers: TypeAlias = Mapping[bytes, bytes]

# A run that is shorter than this happens on the event loop: handing it to a thread and back would cost about as much.
PATIENCE = 0.0005

_JSON_LENGTH = bodies.JSON_LENGTH.encode()
_MODEL = re.compile(r"/v2/models/([^/]+)(?:/versions/([^/]+))?(?:/(infer|ready|config|stats))?/?")
_CHANGE = re.compile(r"/v2/repository/models/([^/]+)/(load|unload)")


class Reply(NamedTuple):
    body: bytes
    status: int = 200
    content_type: bytes = b"application/json"
    headers: Sequence[tuple[bytes, bytes]] = ()


def _json(fields: object, status: int = 200) -> Reply:
    return Reply(orjson.dumps(fields), status)


def failure(error: Exception) -> Reply:
    status, message = explain(error)
    headers = {401: [(b"www-authenticate", b"Bearer")], 429: [(b"retry-after", b"1")], 503: [(b"retry-after", b"1")]}
    return _json({"error": message}, status.http)._replace(headers=headers.get(status.http, ()))


class Application:
    def __init__(self, service: Service) -> None:
        self._service = service

    async def __call__(self, scope: Message, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return
        try:
            reply = await self._answer(scope, receive)
        except Exception as error:
            reply = failure(error)
        headers = [(b"content-type", reply.content_type), (b"content-length", b"%d" % len(reply.body)), *reply.headers]
        await send({"type": "http.response.start", "status": reply.status, "headers": headers})
        await send({"type": "http.response.body", "body": reply.body})

    async def _answer(self, scope: Message, receive: Receive) -> Reply:
        service, headers = self._service, dict(scope["headers"])
        path, method = scope["path"].removeprefix(scope.get("root_path", "")), scope["method"]
        service.access.require_no_page(headers.get(b"origin"), headers.get(b"sec-fetch-site"))
        service.access.require_host(headers.get(b"host", b""))
        if not path.startswith("/v2/health/"):  # which probes ask with no token
            service.access.require_token(headers.get(b"authorization", b""))
        if (model := _MODEL.fullmatch(path)) and model[3] == "infer":
            _require_method(method, "POST")
            return await self._infer(model[1], model[2] or "", headers, receive)
        if (change := _CHANGE.fullmatch(path)) or path == "/v2/repository/index":
            _require_method(method, "POST")
            if change:
                service.access.require_changes()
            fields = bodies.parse(await self._body(headers, receive) or b"{}")
            if not change:
                return _json(service.index(bodies.member(fields, "ready", bool)))
            await asyncio.to_thread(self._change, change[1], change[2], bodies.member(fields, "parameters", dict))
            return _json({})
        reply = (
            self._about(model[1], model[2] or "", model[3]) if model and path != "/v2/models/stats" else self._get(path)
        )
        _require_method("GET" if method == "HEAD" else method, "GET")
        return reply

    def _get(self, path: str) -> Reply:
        match path.rstrip("/"):
            case "/v2":
                return _json(self._service.metadata())
            case "/v2/health/live":
                return _json({"live": True})
            case "/v2/health/ready":
                return _json({"ready": self._service.ready}, 200 if self._service.ready else 400)
            case "/v2/models/stats":
                return _json(self._service.statistics())
            case "/metrics":
                return Reply(self._service.metrics(), content_type=CONTENT_TYPE_LATEST.encode())
        raise ServingError(f"There is nothing at {path!r}.", Status.NOT_FOUND, remedy="The protocol starts at /v2.")

    def _about(self, name: str, version: str, what: str | None) -> Reply:
        service = self._service
        if what == "ready":
            ready = service.model_ready(name, version)
            return _json({"name": name, "ready": ready}, 200 if ready else 400)
        ask = {None: service.model_metadata, "config": service.model_config, "stats": service.statistics}[what]
        return _json(ask(name, version))

    def _change(self, name: str, what: str, parameters: dict[str, Any]) -> None:
        if what == "unload":
            return self._service.unload(name)
        texts = {key[5:]: bodies.member(parameters, key, str) for key in parameters if key.startswith("file:")}
        try:
            files = {key: base64.b64decode(text) for key, text in texts.items()}
        except ValueError as error:
            raise StropError(f"A file is not valid base64: {error}.") from error
        return self._service.load(name, files)

    async def _infer(self, name: str, version: str, headers: Headers, receive: Receive) -> Reply:
        body = await self._body(headers, receive)
        model, started, succeeded = self._service.registry.get(name, version), time.perf_counter(), False
        try:
            request = bodies.read_request(body, _number(headers, _JSON_LENGTH), model.inputs)
            results = request.send_to(model, PATIENCE)
            if isinstance(results, Future):
                results = await asyncio.wrap_future(results)
            binary = request.parameters.get("binary_data_output", False)
            outputs = [(key, y, how.get("binary_data", binary)) for key, y, how in request.chosen(model, results)]
            fields = {"model_name": name, "model_version": model.version} | ({"id": request.id} if request.id else {})
            body, json_length = bodies.pack(fields, "outputs", outputs)
            succeeded = True
        finally:
            model.statistics.answered(started, succeeded)
        body, encoding = bodies.compress(body, headers.get(b"accept-encoding", b""))
        extras = [(b"content-encoding", encoding)] if encoding else []
        if json_length is None:
            return Reply(body, headers=extras)
        return Reply(body, 200, b"application/octet-stream", [(_JSON_LENGTH, b"%d" % json_length), *extras])

    async def _body(self, headers: Headers, receive: Receive) -> bytes:
        limit = self._service.registry.limits.body_bytes
        parts, size, promised, more = [], 0, _number(headers, b"content-length") or 0, True
        while more and max(size, promised) <= limit:
            message = await receive()
            if message["type"] != "http.request":
                raise StropError("The client went away before the body was complete.")
            parts.append(message.get("body", b""))
            size, more = size + len(parts[-1]), message.get("more_body", False)
        if max(size, promised) > limit:
            raise ServingError(f"The body has more than {limit:,} bytes, which is the limit.", Status.TOO_LARGE)
        encoding = headers.get(b"content-encoding")
        return bodies.decompress(b"".join(parts), encoding.lower(), limit) if encoding else b"".join(parts)


def _number(headers: Headers, name: bytes) -> int | None:
    text = headers.get(name)
    if text is not None and not (text.isdigit() and len(text) < 20):
        raise StropError(f"The header {name.decode()} must be a number of bytes.")
    return None if text is None else int(text)


def _require_method(method: str, wanted: str) -> None:
    if method != wanted:
        raise ServingError(f"This path takes {wanted}, not {method}.", Status.WRONG_METHOD)
