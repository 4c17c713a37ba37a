"""Numbering the classes that data names."""

import os
import re
import unicodedata
from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np

from strop.data.storage import reading
from strop.errors import StropError
from strop.graph.types import Array


def tidy(name: str) -> str:
    """Composed as it is typed: macOS stores an accented letter as two characters."""
    return unicodedata.normalize("NFC", name).strip()


def loosely(name: str) -> str:
    """The same for names that differ only in case, width, spaces, underscores or a full stop at the end."""
    return " ".join(unicodedata.normalize("NFKC", name).casefold().replace("_", " ").split()).removesuffix(".")


def in_natural_order(name: str) -> tuple[list[str | int], str]:
    """A sorting key that puts 9 before 10."""
    parts = re.split(r"(\d{1,18})", tidy(name))
    return [int(part) if at % 2 else part for at, part in enumerate(parts)], name


def parse_labels(given: str) -> list[str]:
    """From the name of a text file with a label on each line, or from labels with commas between them."""
    if "," in given and not os.path.isfile(given):  # noqa: PTH113 (Path raises if the name is too long)
        labels = given.split(",")
    else:
        with reading(given):
            raw = Path(given).read_bytes()
            text = raw.decode("utf-16" if raw[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig")
        labels = text.rstrip().splitlines()
    labels = list(map(tidy, labels))
    if "" in labels or not labels:
        raise StropError(f"Label {[*labels, ''].index('') + 1} of {given} is empty.", remedy="Give each class a name.")
    return labels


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


def classes_in(targets: Iterable[Array]) -> Array | None:
    """Each sample's class, if these batches of targets hold one whole number or one one-hot row for each."""
    numbers = []
    for batch in targets:
        rows = batch.reshape(len(batch), -1)
        if rows.shape[1] == 1 and (rows.dtype.kind != "f" or (np.isfinite(rows) & (rows == rows.round())).all()):
            numbers.append(rows[:, 0])
        elif ((rows == 1).sum(1) == 1).all() and np.count_nonzero(rows) == len(rows):
            numbers.append(rows.argmax(1))
        else:
            return None
    return np.concatenate(numbers).astype(np.int64)
