"""Offloading: one pipeline sends its frames to another, or to any served model, over the Open Inference Protocol."""

from __future__ import annotations

import os
import weakref
from collections.abc import Callable, Sequence
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from dataclasses import replace
from typing import TYPE_CHECKING

from strop.errors import StropError
from strop.graph.types import Array
from strop.pipeline.caps import Caps
from strop.pipeline.element import Element, TensorElement, element, static
from strop.pipeline.elements.app import has_live_source
from strop.pipeline.frame import Frame
from strop.pipeline.intake import conformed
from strop.pipeline.mailbox import Mailbox
from strop.pipeline.properties import boolean, choice, optional, path, prop, whole
from strop.runtime.tensors import TensorsInfo

if TYPE_CHECKING:
    from strop.serving import Client, Server

NAME = "pipeline"  # what a serving pipeline is called, as a model
PORT = whole(0, 65535)


def _token() -> str | None:
    """Not a property, since every user of the machine can read a command line."""
    return os.environ.get("STROP_TOKEN") or None


def _named(tensors: TensorsInfo, role: str) -> TensorsInfo:
    return TensorsInfo(each._replace(name=f"{role}{at}") for at, each in enumerate(tensors))


class _Ticket:
    """The tag of a request's frames. When the last of them is gone with no answer given, the client is told."""

    def __init__(self) -> None:
        self.answer: Future[list[Array]] = Future()
        self.answer.set_running_or_notify_cancel()
        self.abandon = weakref.finalize(self, _abandon, self.answer)


def _abandon(answer: Future[list[Array]]) -> None:
    from strop.serving import ServingError, Status

    with suppress(InvalidStateError):
        answer.set_exception(ServingError("The pipeline dropped this frame.", Status.ABORTED))


@element("tensor_query_serversrc")
class QueryServerSource(Element):
    most_inputs = 0
    ignored = ("timeout", "is-live")
    id = prop(whole(), 0)
    host = prop(str, "127.0.0.1")
    port = prop(PORT, 3000)
    http_port = optional(PORT)
    connect_type = prop(choice("TCP"), "TCP")
    no_token = prop(boolean, False)
    certificate = optional(path)
    key = optional(path)
    _server: Server | None = None

    def open(self) -> None:
        from strop.serving import Server

        if not any(isinstance(each, QueryServerSink) and each.id == self.id for each in self.runner.elements):
            raise StropError(f"There is no tensor_query_serversink with id={self.id} to answer its clients.")
        tls = (self.certificate, self.key or self.certificate) if self.certificate else None
        self._server = server = Server(
            host=self.host,
            http_port=self.http_port,
            grpc_port=self.port,
            token=_token(),
            no_token=self.no_token,
            tls=tls,
        ).start()
        self.port, self.http_port = server.grpc_port or 0, server.http_port
        self._mailbox = Mailbox(self, server.registry.limits.queue, leaky="upstream")
        self._tickets: weakref.WeakSet[_Ticket] = weakref.WeakSet()

    def configure(self, caps: Caps) -> Caps:
        caps = self.wished.fixed()
        if caps.tensors is None:
            raise StropError("Its tensors are not known.", remedy="Put caps with dimensions and types after it.")
        self._inputs = _named(caps.tensors, "input")
        return caps

    def offer(self, outputs: TensorsInfo) -> None:
        from strop.serving.served import Delegate

        assert self._server is not None
        self._server.registry.register(NAME, Delegate(self._inputs, _named(outputs, "output"), self._take))

    def _take(self, arrays: Sequence[Array]) -> Future[list[Array]]:
        from strop.serving import ServingError, Status

        frame = Frame(tuple([x.copy() for x in conformed(tuple(arrays), self._inputs)]), self.runner.now())
        with self._mailbox.lock:
            if not self.runner.playing:
                raise ServingError("The pipeline is not playing.", Status.UNAVAILABLE)
            frame.tag = ticket = _Ticket()
            self._tickets.add(ticket)
            self.frames += 1
            self._mailbox.put(frame)
        return ticket.answer

    def tasks(self) -> list[Callable[[], None]]:
        return [self._pump]

    def _pump(self) -> None:
        """Unlike `pump`, it holds no frame while it waits, so that a dropped one is noticed at once."""
        while self.runner.playing:
            if (frame := self._mailbox.get()) is not None:
                self.emit(frame)
            del frame

    def wake(self) -> None:
        with self._mailbox.lock:
            for ticket in list(self._tickets):
                ticket.abandon()

    def spent(self) -> int:
        return self._mailbox.waited

    def close(self) -> None:
        if self._server:
            self._server.stop(grace=1)


@element("tensor_query_serversink")
class QueryServerSink(TensorElement):
    most_outputs = 0
    ignored = ("sync", "async", "timeout", "limit")
    id = prop(whole(), 0)
    connect_type = prop(choice("TCP"), "TCP")

    def configure(self, caps: Caps) -> Caps:
        upstream, pending = set[Element](), list[Element]([self])
        while pending:
            sources = {link.source for link in pending.pop().inputs.values()} - upstream
            upstream |= sources
            pending += sources
        paired = [each for each in upstream if isinstance(each, QueryServerSource) and each.id == self.id]
        if len(paired) != 1:
            raise StropError(f"Its frames must come from one tensor_query_serversrc with id={self.id}.")
        paired[0].offer(static(caps))
        return caps

    def receive(self, frame: Frame, pad: int) -> None:
        if not isinstance(frame.tag, _Ticket):
            raise StropError(
                "A frame came that answers no request.", remedy="Link the server's source to the first pad."
            )
        try:
            frame.tag.answer.set_result(list(frame.arrays))
        except InvalidStateError:  # a request has one answer
            self.drops += 1


@element("tensor_query_client")
class QueryClient(TensorElement):
    """Frames go one at a time, so that both ends see them in order. `max-request` more may wait."""

    ignored = ("host", "port")
    dest_host = prop(str, "127.0.0.1")
    dest_port = prop(PORT, 3000)
    model = prop(str, NAME)
    connect_type = prop(choice("TCP"), "TCP")
    timeout = prop(whole(), 0)
    max_request = prop(whole(), 2)
    tls = prop(boolean, False)
    ca = optional(path)
    _client: Client | None = None

    def open(self) -> None:
        import strop.serving  # noqa: F401 - a missing extra is reported before the start

        live = has_live_source(self.runner.elements)
        self._mailbox = Mailbox(self, self.max_request, leaky="upstream" if live else "no")
        self._seconds = self.timeout / 1000 or 10

    def configure(self, caps: Caps) -> Caps:
        """The server may not be up yet, so the replies are flexible unless caps downstream fix them."""
        self._outputs = self.wished.fixed().tensors
        return replace(caps.with_tensors(self._outputs), labels=None)

    def receive(self, frame: Frame, pad: int) -> None:
        self._mailbox.put(frame)

    def finish(self, pad: int) -> None:
        self._mailbox.end()

    def tasks(self) -> list[Callable[[], None]]:
        from strop.serving import Client

        host = f"[{self.dest_host}]" if ":" in self.dest_host else self.dest_host
        url = f"{'grpcs' if self.tls or self.ca else 'grpc'}://{host}:{self.dest_port}"
        self._client = client = Client(url, token=_token(), ca=self.ca, timeout=self._seconds)
        self._inputs: TensorsInfo | None = None
        return [lambda: self._relay(client)]

    def _relay(self, client: Client) -> None:
        while self.runner.playing:
            if (frame := self._mailbox.get()) is not None:
                if (reply := self._ask(client, frame)) is None:
                    self.drops += 1
                else:
                    self.emit(frame.derive(conformed(reply, self._outputs)))
            elif self._mailbox.ended and not len(self._mailbox):
                self.emit_end()
                return

    def _ask(self, client: Client, frame: Frame) -> tuple[Array, ...] | None:
        """None if the far end dropped the frame, or this one has stopped. A server that is not up is waited for."""
        from strop.serving import ServingError, Status

        give_up = self.runner.now() + int(self._seconds * 1e9)
        while self.runner.playing:
            try:
                inputs = self._inputs = self._inputs or client.describe(self.model)[0]
                pairs = zip(inputs, [*(x.dtype for x in frame), *inputs.dtypes], strict=False)
                arrays = conformed(frame, TensorsInfo(info._replace(dtype=dtype) for info, dtype in pairs))
                return client.infer(self.model, dict(zip(inputs.names, arrays, strict=True))).arrays
            except ServingError as error:
                if not self.runner.playing or error.status is Status.ABORTED:
                    break
                if error.status not in (Status.UNAVAILABLE, Status.NOT_FOUND) or self.runner.now() > give_up:
                    raise
                self.runner.sleep(self.runner.now() + 50_000_000)
        return None

    def wake(self) -> None:
        if self._client:
            self._client.close()  # which ends the call that is under way
