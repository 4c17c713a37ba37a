"""Keeping the programs that run on a quantised file's integers in step with its master weights."""

from collections.abc import Callable

from strop.compiler.backend import Executable
from strop.formats.quantized import Quantization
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

    def __call__(self, *arrays: Array) -> list[Array]:
        if settled_revision(self._quantization) != self._built[0]:
            with building:
                if (revision := self._quantization.revision) != self._built[0]:
                    self._built = revision, self._build()
        return self._built[1](*arrays)
