"""A streaming model's state, kept apart for each sequence of requests that a client has named."""

from __future__ import annotations

import threading
import time
from collections import OrderedDict
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from strop.compiler.backend import Executable
from strop.errors import ShapeError
from strop.graph.types import Array, Shape
from strop.runtime.network import Network
from strop.runtime.state import Streams
from strop.serving.errors import ServingError, Status
from strop.serving.limits import Limits
from strop.serving.runner import Plan


class Place(NamedTuple):
    """Where a request stands in a sequence, as Triton's parameters say it."""

    sequence: int | str
    starts: bool
    ends: bool

    @classmethod
    def of(cls, parameters: Mapping[str, Any]) -> Place | None:
        sequence = parameters.get("sequence_id")
        if not sequence:
            return None
        if not isinstance(sequence, int | str) or len(str(sequence)) > 256:
            raise ServingError("A sequence_id must be a whole number, or a string of at most 256 characters.")
        return cls(sequence, bool(parameters.get("sequence_start")), bool(parameters.get("sequence_end")))


class StepKey(NamedTuple):
    shapes: tuple[Shape, ...]


class Sequences:
    def __init__(self, network: Network, first: dict[str, Array], limits: Limits) -> None:
        self._streams, self._first, self._limits = Streams(network, first), first, limits
        # When each was last used, and its state. The one that has been idle longest comes first.
        self._open: OrderedDict[int | str, tuple[float, list[Array]]] = OrderedDict()
        self._turn = threading.Lock()

    def continue_from(self, old: Sequences) -> None:
        """A model that was only fine-tuned can take over the sequences that are under way."""
        own, theirs = ([(name, x.dtype, x.shape) for name, x in each._first.items()] for each in (self, old))
        if own == theirs:
            self._open, self._turn = old._open, old._turn

    def plan(self, key: StepKey) -> Plan:
        step, streams = self._streams.plan(key.shapes)
        first = [np.tile(each.ravel(), (streams, 1)) for each in self._first.values()]
        return Plan(partial(self._advance, step.program((*key.shapes, *(x.shape for x in first))), first), streams)

    def _advance(self, step: Executable, first: list[Array], place: Place, *arrays: Array) -> list[Array]:
        with self._turn:
            return self._take_step(step, first, place, arrays)

    def _take_step(self, step: Executable, first: list[Array], place: Place, arrays: Sequence[Array]) -> list[Array]:
        now = time.monotonic()
        while self._open and now - next(iter(self._open.values()))[0] > self._limits.idle_seconds:
            self._open.popitem(last=False)
        held = self._open.get(place.sequence)
        if held and place.starts:
            problem = f"Sequence {place.sequence!r} is already under way."
            raise ServingError(problem, Status.ALREADY_EXISTS, remedy="Choose another sequence_id, such as a UUID.")
        if not held and not place.starts:
            problem = f"Sequence {place.sequence!r} has not started, has ended or was idle for too long."
            raise ServingError(problem, remedy="Set sequence_start on the first request.")
        if not held and len(self._open) >= self._limits.sequences:
            problem = f"{self._limits.sequences} sequences are under way, which is the limit."
            raise ServingError(problem, Status.TOO_MANY, remedy="Set sequence_end on the last request of each.")
        state = held[1] if held else first
        if len(state[0]) != len(first[0]):
            raise ShapeError(f"Sequence {place.sequence!r} has {len(state[0])} stream(s), but got {len(first[0])}.")
        results = step(*arrays, *state)
        self._open.pop(place.sequence, None)
        if not place.ends:
            self._open[place.sequence] = now, results[-len(first) :]
        return results[: -len(first)]
