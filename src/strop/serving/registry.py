"""The models that are being served, by name and version."""

from __future__ import annotations

import gc
import itertools
import os
import threading
import weakref
from collections.abc import Iterable
from typing import Any, TypeAlias

from strop.errors import StropError, did_you_mean
from strop.formats.base import ModelFile
from strop.runtime.model import Model, load
from strop.serving.errors import ServingError, Status
from strop.serving.limits import Limits
from strop.serving.runner import Runner, Workers
from strop.serving.served import Endpoint, ServedModel
from strop.system.settings import require_count

Source: TypeAlias = str | os.PathLike[str] | ModelFile | Model | Endpoint

_PATIENCE = 60  # seconds; a model that is held for longer is left to Python's own collections
_REMEMBERED = 1024  # forgotten names that keep their id and their count of versions


class Registry:
    """Reading takes no lock: a change builds its model first, and then swaps one reference.

    Each name keeps its latest `versions`. `loading` holds the keywords of `strop.load` for models given by path.
    """

    def __init__(self, limits: Limits | None = None, versions: int = 1, **loading: Any) -> None:
        self.limits, self._loading = limits or Limits(), loading
        self._kept = require_count("versions", versions)
        self._workers = Workers(self.limits.models)
        self._changing = threading.RLock()
        self._models: dict[str, tuple[Endpoint, ...]] = {}  # the latest comes last
        self._registered: dict[str, int] = {}  # a version's number is never used twice
        self._names: dict[int, str] = {}  # by GraphServer's id, which a name keeps when it is forgotten
        self._ids = itertools.count()
        self._forgotten: dict[str, None] = {}  # the oldest comes first
        self._spent = 0  # the highest version of any name that is no longer remembered

    def __contains__(self, name: str) -> bool:
        return name in self._models

    def names(self) -> list[str]:
        return sorted(self._models)

    def snapshot(self) -> dict[str, tuple[Endpoint, ...]]:
        """Every name's versions, as they are at this moment."""
        return dict(sorted(self._models.copy().items()))

    def versions(self, name: str) -> tuple[Endpoint, ...]:
        try:
            return self._models[name]
        except KeyError:
            remedy = did_you_mean(name[:255], self.names(), 0.5)
            raise ServingError(f"There is no model {name!r}.", Status.NOT_FOUND, remedy=remedy) from None

    def get(self, name: str, version: str = "") -> Endpoint:
        """The latest version, unless one is named."""
        versions = self.versions(name)
        if not version:
            return versions[-1]
        for each in versions:
            if each.version == version:
                return each
        remedy = f"It has {[each.version for each in versions]}."
        raise ServingError(f"Model {name!r} has no version {version!r}.", Status.NOT_FOUND, remedy=remedy)

    def graph_id(self, name: str) -> int:
        return next(number for number, each in self._names.copy().items() if each == name)

    def name_for(self, graph_id: int) -> str:
        """The model that has this id, or else the name that a graph registered under it gets."""
        name = self._names.get(graph_id)
        return name if name is not None and name in self else str(graph_id)

    def register(self, name: str, source: Source) -> str:
        """Add a model under a name that is free. Returns its version."""
        with self._changing:
            if name in self:
                raise ServingError(f"There is a model {name!r} already.", Status.ALREADY_EXISTS, remedy="Replace it.")
            return self.replace(name, source)

    def replace(self, name: str, source: Source) -> str:
        """Load and warm a model, then make it the latest version of `name`. If that fails, nothing changes."""
        if not name or len(name) > 255 or "/" in name or not name.isprintable():
            raise StropError(f"{name!r} cannot name a model.", remedy="Use up to 255 printable characters, but no /.")
        with self._changing:
            old = self._models.get(name, ())
            if not old and len(self._models) >= self.limits.models:
                raise ServingError(f"There are {len(self._models)} models, which is the limit.", Status.TOO_MANY)
            new = source if isinstance(source, Endpoint) else self._warmed(source, old[-1] if old else None)
            self._registered[name] = self._registered.get(name, self._spent) + 1
            self._forgotten.pop(name, None)
            new.name, new.version = name, str(self._registered[name])
            self._give_id(name)
            self._models[name] = (*old, new)[-self._kept :]
            _retire((*old, new)[: -self._kept])
            return new.version

    def forget(self, name: str) -> None:
        """Drop every version. Requests that are under way finish, and an unknown name is no error."""
        with self._changing:
            if name not in self:
                return
            _retire(self._models.pop(name))
            self._forgotten[name] = None
            if len(self._forgotten) > _REMEMBERED:
                del self._forgotten[oldest := next(iter(self._forgotten))]
                self._spent = max(self._spent, self._registered.pop(oldest))
                self._names = {n: each for n, each in self._names.items() if each != oldest}

    def close(self) -> None:
        """Wait for the runs that are under way, and drop every model."""
        with self._changing:
            self._workers.close()
            self._models.clear()

    def _warmed(self, source: str | os.PathLike[str] | ModelFile | Model, old: Endpoint | None) -> ServedModel:
        model = source if isinstance(source, Model) else load(source, **self._loading)
        if isinstance(source, str | os.PathLike):
            model.network.file.require_trained()
        served = ServedModel(model, self.limits, self._workers)
        served.warm(old)
        return served

    def _give_id(self, name: str) -> None:
        """A name that is a number has that id. Any other gets the next that is free."""
        digits = name.removeprefix("-")
        if digits.isdecimal() and str(int(name)) == name and self.name_for(int(name)) == name:
            self._names = {n: each for n, each in self._names.items() if each != name} | {int(name): name}
        elif name not in self._names.values():
            self._names[next(n for n in self._ids if n not in self._names)] = name


def _retire(models: Iterable[Endpoint]) -> None:
    for each in models:
        if isinstance(each, ServedModel):
            _collect(weakref.ref(each.runner), 0.1)


def _collect(runner: weakref.ref[Runner], delay: float) -> None:
    """Graphs have cycles, so a model's weights would outlast its last request until the next full collection."""

    def collect() -> None:
        gc.collect()
        if runner() is not None and delay < _PATIENCE:
            _collect(runner, 2 * delay)

    timer = threading.Timer(delay, collect)
    timer.daemon = True
    timer.start()
