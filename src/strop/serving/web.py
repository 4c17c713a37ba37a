"""The HTTP port: uvicorn in a thread, with the limits on connections that it lacks."""

from __future__ import annotations

import asyncio
import socket
import threading
from pathlib import Path
from typing import ClassVar

import uvicorn
import uvloop  # noqa: F401 - uvicorn would find it missing only as it starts
from uvicorn.protocols.http.httptools_impl import STATUS_LINE, HttpToolsProtocol

from strop.serving.asgi import Application, failure
from strop.serving.errors import ServingError, Status
from strop.serving.limits import Limits

HEAD_BYTES = 1 << 16


class _Connection(HttpToolsProtocol):
    """Refuses one connection too many, a head that never ends, and a client that never finishes its request."""

    limits: ClassVar[Limits]
    _head_bytes: int | None = 0  # None while a body is arriving
    _owed_since: float | None = None  # None while it is the server that has to act

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._owed_since = self.loop.time()
        self._watch()
        if len(self.connections) > self.limits.connections:
            self._refuse(f"{self.limits.connections} connections are open, which is the limit.", Status.UNAVAILABLE)

    def connection_lost(self, exc: Exception | None) -> None:
        self._timer.cancel()
        super().connection_lost(exc)

    def _watch(self) -> None:
        self._timer = self.loop.call_later(self.limits.idle_seconds / 4, self._watch)
        if self._owed_since is not None and self.loop.time() - self._owed_since > self.limits.idle_seconds:
            self.transport.abort()

    def _refuse(self, problem: str, status: Status) -> None:
        body = failure(ServingError(problem, status)).body
        head = b"content-type: application/json\r\nconnection: close\r\ncontent-length: %d\r\n\r\n" % len(body)
        self.transport.write(STATUS_LINE[status.http] + head + body)
        self.transport.close()

    def data_received(self, data: bytes | memoryview) -> None:
        if self._head_bytes is not None:
            self._head_bytes += len(data)
        super().data_received(data)
        if (self._head_bytes or 0) > HEAD_BYTES:
            self._refuse(f"The headers have more than {HEAD_BYTES:,} bytes, which is the limit.", Status.HEAD_TOO_LARGE)

    def on_headers_complete(self) -> None:
        self._head_bytes = None
        super().on_headers_complete()

    def on_message_complete(self) -> None:
        self._head_bytes = 0
        if not self.cycle.response_complete:
            self._owed_since = None
        super().on_message_complete()

    def on_response_complete(self) -> None:
        self._owed_since = self.loop.time()
        super().on_response_complete()


class WebListener:
    def __init__(
        self, app: Application, listening: socket.socket, limits: Limits, tls: tuple[Path, Path] | None
    ) -> None:
        self.port: int = listening.getsockname()[1]
        config = uvicorn.Config(
            app,
            loop="uvloop",
            http=type("Connection", (_Connection,), {"limits": limits}),
            ws="none",
            lifespan="off",
            interface="asgi3",
            log_config=None,
            access_log=False,
            proxy_headers=False,
            server_header=False,
            timeout_keep_alive=limits.idle_seconds,
            ssl_certfile=tls and str(tls[0]),
            ssl_keyfile=tls and str(tls[1]),
        )
        config.load()
        self._server = uvicorn.Server(config)
        self._thread = threading.Thread(target=self._server.run, args=([listening],), name="strop-http", daemon=True)
        self._thread.start()  # the socket is listening already, so early clients wait and are not refused

    def stop(self, grace: float) -> None:
        """Take no new connections, and give the requests under way `grace` seconds."""
        self._server.config.timeout_graceful_shutdown = grace  # type: ignore[assignment]
        self._server.should_exit = True

    def join(self) -> None:
        self._thread.join()
