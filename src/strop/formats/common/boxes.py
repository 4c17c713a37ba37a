"""Non-maximum suppression, in NumPy: each choice depends on all those before it, so it runs as a host call."""

import numpy as np

from strop.graph.types import INT64, Array


def suppress(corners: Array, scores: Array, most: int, overlap: float, floor: float) -> Array:
    """The positions of up to `most` boxes that score above `floor`, best first.

    A box is dropped if its intersection over union with a chosen one exceeds `overlap`. Each row of `corners` holds two
    opposite corners.
    """
    low, high = np.minimum(corners[:, :2], corners[:, 2:]), np.maximum(corners[:, :2], corners[:, 2:])
    areas = (high - low).prod(1)
    waiting = np.flatnonzero(scores > floor)
    waiting = waiting[np.argsort(-scores[waiting], kind="stable")]
    chosen: list[int] = []
    while waiting.size and len(chosen) < most:
        best, rest = waiting[0], waiting[1:]
        chosen.append(best)
        shared = (np.minimum(high[best], high[rest]) - np.maximum(low[best], low[rest])).clip(0).prod(1)
        waiting = rest[~(shared / (areas[best] + areas[rest] - shared) > overlap)]  # two empty boxes give NaN, and stay
    return np.array(chosen, INT64)
