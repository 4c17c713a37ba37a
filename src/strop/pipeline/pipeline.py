"""`Pipeline`."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import Self, TypeVar

from strop.errors import StropError
from strop.pipeline.building import build
from strop.pipeline.element import Element, Stats
from strop.pipeline.elements.app import AppSink, AppSource
from strop.pipeline.elements.flow import Switch, Valve
from strop.pipeline.runner import Runner, State
from strop.system.settings import require_amount

E = TypeVar("E", bound=Element)
Listener = TypeVar("Listener", bound=Callable[..., object])


class Pipeline:
    """Elements linked as a gst-launch `description` says. Once it is made, every link is known to work.

    It starts out paused. Leaving its `with` block closes it, and raises an element's error that nothing else has.
    """

    def __init__(self, description: str) -> None:
        self._runner = Runner()
        self._close = weakref.finalize(self, self._runner.close)  # also at exit, so that files are completed
        try:
            build(description, self._runner)
        except BaseException:
            self._close()
            raise
        self._runner.state = State.PAUSED

    @property
    def state(self) -> State:
        return self._runner.state

    def start(self) -> None:
        """Play, or go on from where `stop` left off. After the end of the stream it does nothing."""
        self._runner.start(self)

    def stop(self) -> None:
        """Pause, and wait for every thread to end. Queued frames stay. In a listener it returns at once."""
        self._runner.stop()

    def wait(self, timeout: float | None = None) -> bool:
        """Wait for the end or a stop; False if `timeout` seconds pass first. Raises an element's error."""
        return self._runner.wait(None if timeout is None else require_amount("The timeout", timeout, 1e9))

    def close(self) -> None:
        """Stop for good, complete the files being written, and free models and devices."""
        earlier = self._runner.error
        self._close.detach()
        self._runner.close()
        if not earlier:
            self._runner.raise_error()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        self.close()
        if kind is None and not self._runner.reported:
            self._runner.raise_error()

    def on_state(self, listener: Listener) -> Listener:
        """Call `listener(state)` after each change."""
        self._runner.listeners["state"].append(listener)
        return listener

    def on_end(self, listener: Listener) -> Listener:
        """Call `listener()` when the stream has ended at every sink, and files are complete."""
        self._runner.listeners["end"].append(listener)
        return listener

    def on_error(self, listener: Listener) -> Listener:
        """Call `listener(error)` when an element's error has stopped the pipeline."""
        self._runner.listeners["error"].append(listener)
        return listener

    def source(self, name: str) -> AppSource:
        return self._find(name, AppSource, "appsrc")

    def sink(self, name: str) -> AppSink:
        return self._find(name, AppSink, "tensor_sink or appsink")

    def valve(self, name: str) -> Valve:
        return self._find(name, Valve, "valve")

    def switch(self, name: str) -> Switch:
        return self._find(name, Switch, "input-selector or output-selector")

    def node(self, name: str) -> Element:
        """Any element. Read and set its properties as `node["drop"]`."""
        return self._find(name, Element, "element")

    @property
    def nodes(self) -> list[Element]:
        return list(self._runner.elements)

    def stats(self) -> dict[str, Stats]:
        """Each element's frames, drops and latency, by its name."""
        return {each.name: each.stats() for each in self._runner.elements}

    def _find(self, name: str, kind: type[E], what: str) -> E:
        found = {each.name: each for each in self._runner.elements if isinstance(each, kind)}
        if name not in found:
            raise StropError(f"The pipeline has no {what} named {name!r}.", remedy=f"It has {list(found) or 'none'}.")
        return found[name]
