"""Non-maximum suppression, in NumPy: each choice depends on all those before it, so it runs as a host call."""

from dataclasses import dataclass

import numpy as np

from strop.graph.types import Array


def extents(corners: Array) -> Array:
    """From rows of two opposite corners to five rows with a column a box: its low corner, its high one, its area."""
    first, second = corners.reshape(-1, 2, 2).transpose(1, 2, 0)
    low, high = np.minimum(first, second, order="C"), np.maximum(first, second, order="C")
    return np.vstack([low, high, (high - low).prod(0)])


def overlaps(boxes: Array, at: int) -> Array:
    """The intersection over union of each of these `extents` with the one at `at`. Two empty boxes give NaN."""
    own = boxes[:, at, None]
    height, width = np.maximum(np.minimum(boxes[2:4], own[2:4]) - np.maximum(boxes[:2], own[:2]), 0)
    shared = height * width
    return np.asarray(shared / (own[4] + boxes[4] - shared))


def suppress(corners: Array, scores: Array, most: int, overlap: float, floor: float) -> Array:
    """The positions of up to `most` boxes that score above `floor`, best first.

    A box is dropped if its intersection over union with a chosen one exceeds `overlap`. Each row of `corners` holds two
    opposite corners.
    """
    waiting = np.flatnonzero(scores > floor)
    boxes, left = extents(corners[waiting]), scores[waiting]
    chosen: list[int] = []
    while len(chosen) < min(most, waiting.size) and left[best := int(left.argmax())] > floor:
        chosen.append(best)
        left[overlaps(boxes, best) > overlap] = left[best] = -np.inf
    return waiting[chosen]


def _suppress_softly(corners: Array, scores: Array, most: int, overlap: float, floor: float, sigma: float) -> Array:
    """Rows of (position, score). Each choice lowers the scores of the boxes that it overlaps."""
    boxes, scores, chosen = extents(corners), scores.copy(), list[tuple[int, float]]()
    while len(chosen) < most and scores.max(initial=floor) > floor:
        best = int(scores.argmax())
        chosen.append((best, scores[best]))
        shares = np.nan_to_num(overlaps(boxes, best))
        scores = np.where(shares >= overlap, -np.inf, scores * np.exp(-0.5 / sigma * shares**2))
        scores[best] = -np.inf
    return np.reshape(chosen, (-1, 2))


def filled(array: Array, length: int) -> Array:
    return np.pad(array, [(0, length - len(array)), *[(0, 0)] * (array.ndim - 1)])


@dataclass(frozen=True)
class Suppression:
    """From corners, scores, two thresholds and a softness to the best boxes' positions, scores and count."""

    most: int

    def __call__(self, corners: Array, scores: Array, *settings: Array) -> list[Array]:
        overlap, floor, sigma = (each.item() for each in settings)
        if sigma > 0:
            chosen, kept = _suppress_softly(corners, scores, self.most, overlap, floor, sigma).T
        else:  # here an overlap that equals the threshold suppresses too
            below = np.nextafter(np.float32(overlap), np.float32(-1)).item()
            chosen = suppress(corners, scores, self.most, below, floor)
            kept = scores[chosen]
        return [filled(chosen, self.most), filled(kept, self.most), np.array(len(chosen))]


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
