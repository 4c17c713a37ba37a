"""The engine's objects, and who owns each: its maker until it is attached, and then its parent."""

from __future__ import annotations

import gc
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar, Generic, Self, TypeVar

from strop.errors import StropError
from strop.formats.nntrainer.description import Description
from strop.formats.nntrainer.file import IniFile
from strop.formats.nntrainer.settings import OptimizerSpec, SchedulerSpec
from strop.layers.registry import LayerSpec
from strop.runtime.model import Model

T = TypeVar("T")
H = TypeVar("H", bound="Handle[Any]")


class Handle(Generic[T]):
    """As a context manager it is destroyed on exit, unless a parent owns it by then."""

    kind: ClassVar[str]

    def __init__(self, contents: T) -> None:
        self._contents: T | None = contents
        self._parent: Handle[Any] | None = None
        self._children: list[Handle[Any]] = []

    @classmethod
    def checked(cls, handle: object) -> Self:
        if not isinstance(handle, cls):
            raise StropError(f"{handle!r} is not a {cls.kind}.", remedy=f"Pass what create_{cls.kind} returns.")
        handle.contents  # noqa: B018
        return handle

    @property
    def contents(self) -> T:
        if self._contents is None:
            raise StropError(f"This {self.kind} has been destroyed.")
        return self._contents

    @property
    def parent(self) -> Handle[Any] | None:
        return self._parent

    def children(self, kind: type[H]) -> list[H]:
        return [each for each in self._children if isinstance(each, kind)]

    def require_free(self, action: str) -> None:
        if self._parent is not None:
            owner = self._parent.kind
            raise StropError(f"Cannot {action} this {self.kind}: a {owner} owns it, and will destroy it with itself.")

    def attach(self, child: Handle[Any], replacing: bool = False) -> None:
        """With `replacing`, a child of the same kind goes back to the caller."""
        child.require_free("attach")
        for old in self.children(type(child)) if replacing else ():
            self._children.remove(old)
            old._parent = None
        self._children.append(child)
        child._parent = self

    def destroy(self) -> None:
        self.checked(self).require_free("destroy")
        for child in self._children:
            child._parent = None
            child.destroy()
        self._contents, self._children = None, []

    def __enter__(self) -> Self:
        return self.checked(self)

    def __exit__(self, *_: object) -> None:
        if self._contents is not None and self._parent is None:
            self.destroy()

    def __repr__(self) -> str:
        state = "destroyed" if self._contents is None else "free" if self._parent is None else "attached"
        return f"<{state} {self.kind}>"


class LayerHandle(Handle[LayerSpec]):
    kind = "layer"


class SchedulerHandle(Handle[SchedulerSpec]):
    kind = "scheduler"


class OptimizerHandle(Handle[OptimizerSpec]):
    kind = "optimizer"


class DatasetHandle(Handle[dict[str, Any]]):
    """What `Trainer.fit` takes, by mode."""

    kind = "dataset"


@dataclass
class Draft:
    description: Description = field(default_factory=Description)
    path: Path = Path("model.ini")  # what errors call it
    weights: Path | None = None
    seed: int = 0
    model: Model | None = None  # once it is compiled


class ModelHandle(Handle[Draft]):
    kind = "model"

    @property
    def file(self) -> IniFile:
        file = self.compiled.network.file
        assert isinstance(file, IniFile)
        return file

    @property
    def compiled(self) -> Model:
        """What `strop.load` would return: call it, or read and set its weights."""
        if self.contents.model is None:
            raise StropError("The model is not compiled yet.", remedy="Call compile_model first.")
        return self.contents.model

    def destroy(self) -> None:
        was_compiled = self.contents.model is not None
        super().destroy()
        if was_compiled:  # a graph's nodes and values refer to each other, and would keep the weights until later
            gc.collect()

    def __call__(self, *inputs: Any) -> Any:
        return self.compiled(*inputs)

    def require_open(self, action: str) -> None:
        if self.contents.model is not None:
            raise StropError(f"Cannot {action}: the model is already compiled.")
