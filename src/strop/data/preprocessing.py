"""The one description of how a file becomes a model's input."""

from __future__ import annotations

import json
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import BinaryIO, ClassVar, TypeAlias

from strop.data.storage import reading
from strop.errors import StropError
from strop.graph.types import Array

VERSION = 1
File: TypeAlias = str | Path | BinaryIO


@dataclass(frozen=True)
class Preprocessing(ABC):
    """`load` works on one file, and gives what is worth caching. `finish` works on a whole batch of those."""

    kind: ClassVar[str]
    suffixes: ClassVar[frozenset[str]]

    @abstractmethod
    def decode(self, file: BinaryIO) -> Array:
        """An array whose shape and type do not depend on the file."""

    @abstractmethod
    def finish(self, batch: Array) -> list[Array]:
        """The model's inputs."""

    def load(self, file: File) -> Array:
        with _opened(file) as opened:
            return self.decode(opened)

    def __call__(self, file: File) -> list[Array]:
        """The inputs for a batch of one: `model(*preprocessing("cat.jpg"))`."""
        return self.finish(self.load(file)[None])

    def to_json(self) -> str:
        """What a model file stores. `preprocessing_from_json` reads it."""
        return json.dumps({"version": VERSION, "kind": self.kind, **asdict(self)})


def require_choice(name: str, value: object, choices: Collection[str]) -> None:
    if not isinstance(value, str) or value not in choices:
        raise StropError(f"{name} must be one of {', '.join(choices)}, not {value!r}.")


@contextmanager
def _opened(file: File) -> Iterator[BinaryIO]:
    if isinstance(file, str | Path):
        with reading(file), Path(file).open("rb") as opened:
            yield opened
    else:
        with reading("the data"):
            yield file
