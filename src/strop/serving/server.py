"""A registry with its ports."""

from __future__ import annotations

import ipaddress
import os
import socket
import ssl
import threading
from collections.abc import Iterable
from contextlib import ExitStack
from pathlib import Path
from typing import Any, Self

from strop.errors import StropError
from strop.serving.access import Access
from strop.serving.asgi import Application
from strop.serving.limits import Limits
from strop.serving.registry import Registry
from strop.serving.repository import Repository
from strop.serving.rpc import RpcListener
from strop.serving.service import Service
from strop.serving.web import WebListener

PathLike = str | os.PathLike[str]


class Server:
    """Serves the model files and folders in `models`, and whatever is added to its `registry`.

    Making one loads the models. `start` opens the ports: 0 picks a free one, and None leaves that one shut.
    `app` is the HTTP side, for another ASGI server to mount. `loading` holds keywords of `strop.load`.
    """

    def __init__(
        self,
        *models: PathLike,
        host: str = "127.0.0.1",
        http_port: int | None = 8000,
        grpc_port: int | None = 8001,
        token: str | None = None,
        no_token: bool = False,
        tls: tuple[PathLike, PathLike] | None = None,
        allow_changes: bool = False,
        allow_hosts: Iterable[str] = (),
        allow_origins: Iterable[str] = (),
        limits: Limits | None = None,
        versions: int = 1,
        **loading: Any,
    ) -> None:
        self.host, self.http_port, self.grpc_port = host, http_port, grpc_port
        self._address = _resolve(host)
        if not (self._address.is_loopback or token or no_token):
            raise StropError(
                f"Anyone who can reach {host} could call these models.",
                remedy="Give a token (STROP_TOKEN or --token-file), or pass --no-token if the network is trusted.",
            )
        self._tls = tls and _checked_tls(Path(tls[0]), Path(tls[1]))
        access = Access(token, allow_changes, [host, *allow_hosts], allow_origins)
        self.registry = Registry(limits, versions, **loading)
        self._service = Service(self.registry, Repository(self.registry, map(Path, models)), access)
        self.app = Application(self._service)
        self._service.repository.load_all()
        self._listeners: list[WebListener | RpcListener] = []
        self._stopping = threading.Event()
        self._watcher = threading.Thread(
            target=self._service.repository.watch, args=(self._stopping,), name="strop-watch", daemon=True
        )

    @property
    def http_url(self) -> str:
        return f"{'https' if self._tls else 'http'}://{_joined(self.host, self.http_port)}"

    @property
    def grpc_url(self) -> str:
        return f"{'grpcs' if self._tls else 'grpc'}://{_joined(self.host, self.grpc_port)}"

    def start(self) -> Self:
        """Open the ports and watch the files. It returns at once; `http_port` and `grpc_port` are then as bound."""
        if self._watcher.ident is not None or self._stopping.is_set():
            raise StropError("A server starts only once.", remedy="Make a new one.")
        with ExitStack() as undo:
            undo.callback(self.stop, 0)
            if self.http_port is not None:
                web = WebListener(self.app, self._listen(self.http_port), self.registry.limits, self._tls)
                self._listeners.append(web)
                self.http_port = web.port
            if self.grpc_port is not None:
                self._listen(self.grpc_port).close()  # gRPC's own error does not say why a port cannot be had
                rpc = RpcListener(self._service, _joined(str(self._address), self.grpc_port), self._tls)
                self._listeners.append(rpc)
                self.grpc_port = rpc.port
            self._watcher.start()
            undo.pop_all()
        return self

    def _listen(self, port: int) -> socket.socket:
        family = socket.AF_INET6 if self._address.version == 6 else socket.AF_INET
        try:
            return socket.create_server((str(self._address), port), family=family)
        except (OSError, OverflowError) as error:
            reason = os.strerror(error.errno) if isinstance(error, OSError) and error.errno else error
            raise StropError(
                f"Cannot listen on {_joined(self.host, port)}: {reason}.", remedy="Choose another port."
            ) from error

    def stop(self, grace: float = 30) -> None:
        """Take no new requests, give those under way `grace` seconds to finish, and free the models."""
        self._service.ready = False
        self._stopping.set()
        listeners, self._listeners = self._listeners, []
        for each in listeners:
            each.stop(grace)
        for each in listeners:
            each.join()
        if self._watcher.is_alive():
            self._watcher.join()
        self.registry.close()

    def __enter__(self) -> Self:
        return self.start()

    def __exit__(self, *_: object) -> None:
        self.stop()


def _resolve(host: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address:
    """The one address that both ports are bound to, and that the need for a token is judged by."""
    try:
        found = socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError) as error:
        raise StropError(f"Cannot find the address of {host!r}: {error}.") from error
    return min((ipaddress.ip_address(each[4][0]) for each in found), key=lambda address: address.version)


def _joined(host: str, port: int | None) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def _checked_tls(certificate: Path, key: Path) -> tuple[Path, Path]:
    try:
        ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER).load_cert_chain(certificate, key, password="")
    except OSError as error:
        remedy = "Give a PEM certificate and its own key, with no passphrase."
        raise StropError(f"Cannot use {certificate} and {key} for TLS: {error}.", remedy=remedy) from error
    return certificate, key
