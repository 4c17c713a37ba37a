"""Examples held in arrays, and the batches cut from them."""

from __future__ import annotations

import mmap
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from strop.graph.types import Array


class Column(NamedTuple):
    """One input's or target's values for all the samples, in whatever element type they were stored."""

    name: str
    array: Array
    axis: int | None  # the one that counts samples, or None if they all share this array

    def take(self, rows: Array) -> Array:
        if self.axis is None:
            return self.array
        # Unlike np.take, indexing does not first copy an array that is not contiguous.
        taken: Array = self.array.swapaxes(0, self.axis)[rows].swapaxes(0, self.axis)
        _release(self.array)
        return taken


def _release(array: Array) -> None:
    """Pages read from a mapped file count as the process's memory until they are handed back."""
    owner: object = array
    while isinstance(owner, np.ndarray):
        owner = owner.base
    if isinstance(owner, mmap.mmap) and memoryview(owner).readonly:
        owner.madvise(mmap.MADV_DONTNEED)


@dataclass(frozen=True)
class Examples:
    inputs: Sequence[Column]
    targets: Sequence[Column]
    count: int

    def take(self, rows: Array) -> tuple[list[Array], list[Array]]:
        return [each.take(rows) for each in self.inputs], [each.take(rows) for each in self.targets]
