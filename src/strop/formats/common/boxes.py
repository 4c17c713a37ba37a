"""Non-maximum suppression, in NumPy: each choice depends on all those before it, so it runs as a host call."""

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
