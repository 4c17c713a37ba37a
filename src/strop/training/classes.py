"""Matching the classes that data names with a model's head, so that none is mixed up or lost by accident."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from strop.data import Loader
from strop.data.classes import loosely, numbered
from strop.errors import StropError
from strop.runtime.cache import building
from strop.runtime.model import Model

NAMES_SHOWN = 6
_LABELS = "--labels with the model's own classes in order (model.labels = ...)"
_ADD = "--add-classes to keep its classes and add the others (model.add_classes)"
_NEW = "--new-head to keep the data's classes alone (model.replace_head)"


class Match(NamedTuple):
    """What became of the head, for telling the user."""

    action: str = "kept"  # or "added" or "replaced"
    changed: Sequence[str] = ()  # the classes that were added, or those of the new head
    absent: Sequence[int] = ()  # the model's classes that the data lacks


def class_counts(loader: Loader) -> dict[int, int]:
    """The samples of each class that occurs, by the producer's own numbers. Empty if it does not tell."""
    numbers = loader.producer.class_numbers(loader.input_dims, loader.label_dims)
    if numbers is None:
        return {}
    present, counts = np.unique(numbers if loader.rows is None else numbers[loader.rows], return_counts=True)
    return dict(zip(present.tolist(), counts.tolist(), strict=True))


def class_count(model: Model, output: str) -> int:
    """A single score stands for two classes."""
    network = model.network.scoring
    with building:
        shape = network.batch(network.example_shapes()).example.outputs[model.outputs.names.index(output)].shape
    return max(2, int(np.prod(shape[1:])))


def fit_head(model: Model, loader: Loader, output: str, choice: str | None = None) -> Match:
    """Make the head suit the data. `choice` is "add", "new", "keep", or None to do only what is beyond doubt."""
    found, labels = _names(loader), model.labels
    if not found:
        return _fit_numbers(model, loader, output, choice)
    known = set(map(loosely, labels or ()))
    unknown = [name for name in found if loosely(name) not in known]
    if choice == "add" and labels is None:
        raise StropError("The model does not name its classes, so none can be added.", remedy=f"Also give {_LABELS}.")
    if choice == "add" and unknown:
        model.add_classes(unknown)
        return Match("added", unknown, _absent(model, found))
    if choice != "new" and not (choice is None and labels is None and model.network.file.is_headless):
        if not unknown:
            return Match(absent=_absent(model, found))
        count = class_count(model, output)
        if labels is None and count == len(found) and model.network.has_new_head:
            model.labels = found
            return Match()
        _require_certainty(found, unknown, labels, count, may_replace=choice is None)
    if len(found) < 2:
        raise StropError(f"The data has only the class {found[0]!r}.", remedy=f"Add another, or give {_ADD}.")
    model.replace_head(found)
    return Match("replaced", found)


def _require_certainty(
    found: list[str], unknown: list[str], labels: list[str] | None, count: int, may_replace: bool
) -> None:
    if labels is None:
        problem = f"The model does not name its {count} classes, so the data's {shown(found)} may be among them."
        if not may_replace:
            raise StropError(problem, remedy=f"Give {_LABELS}.")
        if count == len(found) or all(name.isdecimal() and int(name[:18]) < count for name in found):
            raise StropError(problem, remedy=f"Give {_LABELS}, or {_NEW}.")
    elif not may_replace:
        raise StropError(f"The data has the classes {shown(unknown)}, which are not among the model's {shown(labels)}.")
    elif shared := [name for name in found if name not in unknown]:
        problem = f"The model knows the data's classes {shown(shared)}, but not {shown(unknown)}."
        raise StropError(problem, remedy=f"Correct their names, or give {_ADD}, or {_NEW}.")


def _fit_numbers(model: Model, loader: Loader, output: str, choice: str | None) -> Match:
    """Classes with no names are the head's own numbers."""
    if choice == "keep":
        return Match()
    present = list(class_counts(loader))
    if choice is None:
        count = class_count(model, output) if present and model.labels else 0
        return Match(absent=sorted(set(range(count)) - set(present)))
    if not present or max(present) < 1:
        raise StropError("The data's targets are not class numbers, so they cannot decide the head.")
    numerals = list(map(str, range(max(present) + 1)))
    if choice == "new":
        model.replace_head(len(numerals))
        return Match("replaced", numerals)
    count = class_count(model, output)
    if added := numerals[count:]:
        model.add_classes(added if model.labels else len(added))
    return Match("added" if added else "kept", added, sorted(set(range(count)) - set(present)))


def renumbered(loader: Loader, model: Model) -> Loader:
    """With the numbers that the model has for the data's classes."""
    classes, labels = loader.producer.classes, model.labels
    if not classes or not labels or classes == labels:
        return loader
    present = list(class_counts(loader)) or list(range(len(classes)))
    table = np.zeros(len(classes), np.int64)
    table[present] = numbered([classes[at] for at in present], labels)[1]
    return replace(loader, renumber=table)


def shown(names: Sequence[str]) -> str:
    more = f" and {len(names) - NAMES_SHOWN} more" if len(names) > NAMES_SHOWN else ""
    return ", ".join(map(repr, names[:NAMES_SHOWN])) + more


def _names(loader: Loader) -> list[str]:
    classes = loader.producer.classes or []
    return [classes[at] for at in class_counts(loader)] or list(classes) if classes else []


def _absent(model: Model, found: Sequence[str]) -> list[int]:
    labels = model.labels or []
    return sorted(set(range(len(labels))) - set(numbered(found, labels)[1].tolist()))
