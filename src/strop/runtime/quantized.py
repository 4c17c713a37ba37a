"""Keeping the programs that run on a quantised file's integers in step with its master weights."""

from collections.abc import Callable

from strop.compiler.backend import Cost, Executable
from strop.formats.quantized import Quantization
from strop.graph.core import last_change
from strop.graph.types import Array
from strop.runtime.cache import building


def settled_revision(quantization: Quantization | None) -> int:
    """Bring the integers up to date. The result changes whenever a scale has moved."""
    if quantization is None:
        return 0
    if quantization.stale:
        with building:
            quantization.settle()
    return quantization.revision


class Following(Executable):
    """Scales are constants in a program, so it is built again when they move. New codes alone need no new program."""

    def __init__(self, quantization: Quantization, build: Callable[[], Executable]) -> None:
        self._quantization, self._build = quantization, build
        self._built = settled_revision(quantization), build()
        self._checked: object = None

    def attempt(self, inputs: tuple[object, ...]) -> list[Array] | None:
        return self._built[1].attempt(inputs) if self._checked is last_change[0] else None

    def profile(self, *inputs: Array, runs: int = 10) -> list[Cost]:
        return self._current().profile(*inputs, runs=runs)

    def __call__(self, *arrays: Array) -> list[Array]:
        return self._current()(*arrays)

    def _current(self) -> Executable:
        latest = last_change[0]
        if settled_revision(self._quantization) != self._built[0]:
            with building:
                if (revision := self._quantization.revision) != self._built[0]:
                    self._built = revision, self._build()
        self._checked = latest
        return self._built[1]
