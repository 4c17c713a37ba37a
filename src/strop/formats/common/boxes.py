"""Non-maximum suppression, in NumPy: each choice depends on all those before it, so it runs as a host call."""

from dataclasses import dataclass

import numpy as np

from strop.graph.types import INT64, Array


def overlaps(corners: Array, box: Array) -> Array:
    """The intersection over union of each row of `corners` with `box`. Two empty boxes give NaN."""
    (low, high), (own_low, own_high) = (np.sort(x.reshape(-1, 2, 2), 1).swapaxes(0, 1) for x in (corners, box))
    shared = (np.minimum(high, own_high) - np.maximum(low, own_low)).clip(0).prod(1)
    return np.asarray(shared / ((own_high - own_low).prod(1) + (high - low).prod(1) - shared))


def suppress(corners: Array, scores: Array, most: int, overlap: float, floor: float) -> Array:
    """The positions of up to `most` boxes that score above `floor`, best first.

    A box is dropped if its intersection over union with a chosen one exceeds `overlap`. Each row of `corners` holds two
    opposite corners.
    """
    waiting = np.flatnonzero(scores > floor)
    waiting = waiting[np.argsort(-scores[waiting], kind="stable")]
    chosen: list[int] = []
    while waiting.size and len(chosen) < most:
        best, rest = waiting[0], waiting[1:]
        chosen.append(best)
        waiting = rest[~(overlaps(corners[rest], corners[best]) > overlap)]
    return np.array(chosen, INT64)


def filled(array: Array, length: int) -> Array:
    return np.pad(array, [(0, length - len(array)), *[(0, 0)] * (array.ndim - 1)])


@dataclass(frozen=True)
class Detector:
    """From corners and a table of scores to the best boxes, their classes and scores, and their count."""

    most: int
    per_box: int
    per_class: int | None  # None suppresses once, by each box's best score
    overlap: float
    floor: float

    @property
    def rows(self) -> int:
        return self.most * self.per_box

    def __call__(self, corners: Array, table: Array) -> list[Array]:
        if self.per_class is not None:
            kept = [suppress(corners, column, self.per_class, self.overlap, self.floor) for column in table.T]
            boxes, labels = np.concatenate(kept), np.repeat(np.arange(len(kept)), [len(each) for each in kept])
            best = np.argsort(-table[boxes, labels], kind="stable")[: self.most]
            boxes, labels, count = boxes[best], labels[best], len(best)
        else:
            chosen = suppress(corners, table.max(1), self.most, self.overlap, self.floor)
            ranked = np.argsort(-table[chosen], 1, kind="stable")[:, : self.per_box]
            boxes, labels, count = chosen.repeat(ranked.shape[1]), ranked.ravel(), len(chosen)
        columns = (corners[boxes], labels, table[boxes, labels])
        return [*(filled(x, self.rows)[None] for x in columns), np.array([count])]
