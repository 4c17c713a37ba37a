"""Numbering the classes that data names."""

import re
import unicodedata
from collections.abc import Sequence

import numpy as np

from strop.errors import StropError
from strop.graph.types import Array


def tidy(name: str) -> str:
    """Composed as it is typed: macOS stores an accented letter as two characters."""
    return unicodedata.normalize("NFC", name).strip()


def loosely(name: str) -> str:
    """The same for names that differ only in case, or in spaces and underscores."""
    return " ".join(tidy(name).casefold().replace("_", " ").split())


def in_natural_order(name: str) -> tuple[list[str | int], str]:
    """A sorting key that puts 9 before 10."""
    parts = re.split(r"(\d{1,18})", tidy(name))
    return [int(part) if at % 2 else part for at, part in enumerate(parts)], name


def numbered(found: Sequence[str], labels: Sequence[str] | None) -> tuple[list[str], Array]:
    """The classes, and the number of each name in `found`. They are `labels` if those cover all the names."""
    for key in (tidy, loosely):
        places: dict[str, list[int]] = {}
        for at, label in enumerate(labels or ()):
            places.setdefault(key(label), []).append(at)
        if labels and all(key(name) in places for name in found):
            for name in found:
                if len(matches := places[key(name)]) > 1:
                    raise StropError(f"{name!r} could be any of the classes {matches}.", remedy="Give distinct labels.")
            return list(labels), np.array([places[key(name)][0] for name in found], np.int64)
    numbers = {name: at for at, name in enumerate(sorted(set(map(tidy, found)), key=in_natural_order))}
    return list(numbers), np.array([numbers[tidy(name)] for name in found], np.int64)
