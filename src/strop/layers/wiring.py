"""Which layer reads which, and the order in which NNTrainer runs them and stores their weights."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from strop.errors import StropError, within
from strop.layers.properties import nearest
from strop.layers.registry import LayerSpec


class Port(NamedTuple):
    """One of a layer's outputs, or of the inputs that the model takes for it."""

    layer: str
    at: int = 0

    def __str__(self) -> str:
        return f"{self.layer}({self.at})" if self.at else self.layer


class Wiring:
    def __init__(self, specs: Sequence[LayerSpec]) -> None:
        if not specs:
            raise StropError("The model has no layers.")
        self.specs = {spec.name: spec for spec in specs}
        if len(self.specs) < len(specs):
            raise StropError(f"Two layers are called {Counter(spec.name for spec in specs).most_common(1)[0][0]!r}.")
        self.sources: dict[str, list[Port]] = {}
        self.owners: dict[str, LayerSpec] = {}
        self.readers: dict[str, list[tuple[int, str]]] = {name: [] for name in self.specs}  # of which output, and who
        for previous, spec in zip([None, *specs], specs, strict=False):
            with within(f"[{spec.name}]"):
                self.sources[spec.name] = self._sources(spec, previous)
                self.owners[spec.name] = self._owner(spec)
            for port in self.sources[spec.name]:
                self.readers[port.layer].append((port.at, spec.name))
        self.order = self._sorted()

    def wanted(self, name: str) -> int:
        """How many outputs the layer must have."""
        return 1 + max((at for at, _ in self.readers[name]), default=0)

    def _sources(self, spec: LayerSpec, previous: LayerSpec | None) -> list[Port]:
        common = spec.common
        if common.input_layers:
            with within("Key 'input_layers'"):
                return [self._port(each) for each in common.input_layers]
        if common.input_shape or spec.type.name == "weight":
            return []
        if previous is None or spec.type.name == "input":
            raise StropError("The key 'input_shape' is missing.", remedy="Give it as C:H:W.")
        return [Port(previous.name)]

    def _port(self, text: str) -> Port:
        match = re.fullmatch(r"(.+)\((\d{1,5})\)", text)
        return Port(self._named(match[1]).name, int(match[2])) if match else Port(self._named(text).name)

    def _named(self, name: str) -> LayerSpec:
        if name not in self.specs:
            raise StropError(f"There is no layer {name!r}.", remedy=nearest(name, self.specs))
        return self.specs[name]

    def _owner(self, spec: LayerSpec) -> LayerSpec:
        owner, passed = spec, {spec.name}
        with within("Key 'shared_from'"):
            while (name := owner.common.shared_from) and name != owner.name:
                owner = self._named(name)
                if name in passed:
                    raise StropError(f"The layers {sorted(passed)} all take their weights from each other.")
                if owner.type != spec.type:
                    raise StropError(f"{name!r} is of the type {owner.type.name}, not {spec.type.name}.")
                passed.add(name)
        return owner

    def _consumers(self, name: str) -> list[str]:
        """In file order, but an output that is read twice goes through a fan-out layer, which comes before all."""
        reads = Counter(at for at, _ in self.readers[name])
        ranked = sorted(self.readers[name], key=lambda read: (0, read[0]) if reads[read[0]] > 1 else (1, 0))
        return [reader for _, reader in ranked]

    def _sorted(self) -> list[str]:
        """The reverse post-order of a depth-first search from each layer in turn."""
        finished: dict[str, None] = {}
        for root in self.specs:
            path = {} if root in finished else {root: iter(self._consumers(root))}
            while path:
                name = next(reversed(path))
                reader = next(path[name], None)
                if reader is None:
                    finished[path.popitem()[0]] = None
                elif reader in path:
                    raise StropError(f"[{reader}]: Key 'input_layers': It reads its own result, through {name!r}.")
                elif reader not in finished:
                    path[reader] = iter(self._consumers(reader))
        return list(reversed(finished))
