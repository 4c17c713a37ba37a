"""The one description of how a file becomes a model's input."""

from __future__ import annotations

import json
from abc import ABC, abstractmethod
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import BinaryIO, ClassVar

from strop.graph.types import Array

VERSION = 1
File = str | Path | BinaryIO


@dataclass(frozen=True)
class Preprocessing(ABC):
    """`load` works on one file, and gives what is worth caching. `finish` works on a whole batch of those."""

    kind: ClassVar[str]
    suffixes: ClassVar[frozenset[str]]

    @abstractmethod
    def load(self, file: File) -> Array: ...

    @abstractmethod
    def finish(self, batch: Array) -> Array: ...

    def __call__(self, file: File) -> Array:
        """A batch of one, ready for the model."""
        return self.finish(self.load(file)[None])

    def to_json(self) -> str:
        """What a model file stores. `preprocessing_from_json` reads it."""
        return json.dumps({"version": VERSION, "kind": self.kind, **asdict(self)})
