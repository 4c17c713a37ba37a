"""Which weights `train=` stands for."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterable, Sequence
from fnmatch import fnmatchcase

from strop.compiler.roles import weight_layers
from strop.errors import StropError
from strop.graph.core import Graph, Variable
from strop.graph.parameters import Parameter
from strop.training.obstacles import require_gradients

CHOICES = (
    "Use 'all', 'head', 'biases', 'last:N', 'lora:RANK', or patterns for the weight names that `strop inspect` lists."
)


class Selection:
    def __init__(self, train: str | Sequence[str], weights: Iterable[str], frozen: Collection[Variable] = ()) -> None:
        """Patterns are checked at once against the names in `weights`, so that a slip is found before any data."""
        self._train, self._frozen = train, frozen
        self._last: int | None = None
        self._patterns: list[str] = []
        self.rank: int | None = None  # of LoRA's adapters, which stand in for some of the chosen weights
        if train == "head":
            self._last = 1
        elif isinstance(train, str) and (match := re.fullmatch(r"last:([1-9]\d*)", train)):
            self._last = int(match[1])
        elif isinstance(train, str) and (match := re.fullmatch(r"lora:([1-9]\d*)", train)):
            self.rank = int(match[1])
        elif train not in ("all", "biases"):
            self._patterns = [train] if isinstance(train, str) or not isinstance(train, Iterable) else list(train)
            if not self._patterns or not all(isinstance(each, str) for each in self._patterns):
                raise StropError(f"Cannot train {train!r}.", remedy=CHOICES)
            self._matching(list(weights), "weight")

    def variables(self, graph: Graph) -> list[Variable]:
        """The chosen weights among those that the outputs of `graph` depend on."""
        layers = weight_layers(graph)
        if self._last is not None:  # each output has its own last layers
            branches = [weight_layers(Graph(graph.inputs, [output])) for output in graph.outputs]
            layers = [layer for branch in branches for layer in branch[-self._last :]]
        groups = [layer.biases if self._train == "biases" else (*layer.weights, *layer.biases) for layer in layers]
        chosen = list(dict.fromkeys(variable for group in groups for variable in group))
        if self._patterns:
            names = self._matching([variable.name for variable in chosen], "trainable weight")
            chosen = [variable for variable in chosen if variable.name in names]
        chosen = [variable for variable in chosen if variable not in self._frozen]
        keeps_statistics = any(isinstance(each, Parameter) and each.role == "state" for each in graph.variables)
        if not (chosen or keeps_statistics):
            raise StropError(f"train={self._train!r} finds no weights to train in this model.", remedy=CHOICES)
        require_gradients(graph, chosen)
        return chosen

    def _matching(self, names: Sequence[str], what: str) -> set[str]:
        matched: set[str] = set()
        for pattern in self._patterns:
            # A whole name counts even if it holds brackets, which would make it a different pattern.
            found = [name for name in names if name == pattern or fnmatchcase(name, pattern)]
            if not found:
                raise StropError(f"No {what} matches {pattern!r}.", remedy=CHOICES)
            matched.update(found)
        return matched
