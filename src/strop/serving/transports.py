"""A client's connection. Whatever goes wrong on it becomes a ServingError with the server's status and words."""

from __future__ import annotations

import http.client
import os
import select
import ssl
import threading
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import urlsplit

import grpc
import orjson

from strop.errors import StropError
from strop.serving.errors import ServingError, Status


class Target(NamedTuple):
    url: str
    token: str | None
    ca: str | os.PathLike[str] | None  # the certificates to trust, in place of the system's
    timeout: float | None

    @property
    def scheme(self) -> str:
        scheme = urlsplit(self.url).scheme
        if scheme not in ("http", "https", "grpc", "grpcs"):
            raise StropError(f"{self.url!r} must start with http://, https://, grpc:// or grpcs://.")
        return scheme

    @property
    def headers(self) -> dict[str, str]:
        return {"authorization": f"Bearer {self.token}"} if self.token else {}


class Http:
    """Keeps a connection for each call that has been under way at one time."""

    def __init__(self, target: Target) -> None:
        self._target, self._url = target, urlsplit(target.url)
        self._context = ssl.create_default_context(cafile=target.ca) if target.scheme == "https" else None
        self._idle: list[http.client.HTTPConnection] = []
        self._lock = threading.Lock()

    def _connection(self) -> http.client.HTTPConnection:
        with self._lock:
            while self._idle:
                connection, closed = self._idle.pop(), select.poll()
                if connection.sock:
                    closed.register(connection.sock, select.POLLIN)  # an idle socket has only its end to be read
                if not closed.poll(0):
                    return connection
                connection.close()
        if self._context:
            return http.client.HTTPSConnection(self._url.netloc, timeout=self._target.timeout, context=self._context)
        return http.client.HTTPConnection(self._url.netloc, timeout=self._target.timeout)

    def call(self, path: str, body: bytes | None = None, headers: Mapping[str, str] = {}) -> tuple[bytes, Any]:
        """A POST if there is a body. Returns the reply's body and headers."""
        connection, method = self._connection(), "GET" if body is None else "POST"
        try:
            connection.request(method, self._url.path.rstrip("/") + path, body, {**self._target.headers, **headers})
            response = connection.getresponse()
            reply = response.read()
        except (OSError, http.client.HTTPException) as error:
            connection.close()
            status = Status.DEADLINE_EXCEEDED if isinstance(error, TimeoutError) else Status.UNAVAILABLE
            garbled = type(error) is http.client.BadStatusLine
            reason = "it does not speak HTTP/1.1. A gRPC port needs grpc://" if garbled else f"{error}."
            raise ServingError(f"No answer from {self._target.url}: {reason}", status) from error
        with self._lock:
            self._idle.append(connection)
        if response.status != 200:
            status = next((each for each in Status if each.http == response.status), Status.INTERNAL)
            raise ServingError(_problem(reply) or response.reason, status)
        return reply, response.headers

    def close(self) -> None:
        with self._lock:
            while self._idle:
                self._idle.pop().close()


def _problem(reply: bytes) -> str:
    try:
        return str(orjson.loads(reply)["error"])
    except (ValueError, LookupError, TypeError):  # it may come from a proxy
        return reply[:200].decode(errors="replace")


class Rpc:
    def __init__(self, target: Target) -> None:
        self._target, address = target, urlsplit(target.url).netloc
        options = [
            ("grpc.max_receive_message_length", -1),
            ("grpc.enable_http_proxy", 0),
            ("grpc.max_reconnect_backoff_ms", 1000),
        ]
        if target.scheme == "grpcs":
            trusted = grpc.ssl_channel_credentials(Path(target.ca).read_bytes() if target.ca else None)
            self._channel = grpc.secure_channel(address, trusted, options)
        else:
            self._channel = grpc.insecure_channel(address, options)

    def call(self, path: str, message: bytes) -> bytes:
        try:
            method: Any = self._channel.unary_unary(path)
            reply: bytes = method(message, self._target.timeout, tuple(self._target.headers.items()))
        except grpc.RpcError as error:
            code = error.code().name
            status = Status.__members__.get(code, Status.TOO_MANY if code == "RESOURCE_EXHAUSTED" else Status.INTERNAL)
            raise ServingError(error.details() or code, status) from None
        except ValueError as error:
            raise ServingError(f"Cannot call {self._target.url}: {error}", Status.UNAVAILABLE) from error
        return reply

    def close(self) -> None:
        self._channel.close()
