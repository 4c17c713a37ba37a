"""Random changes to pictures."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from strop.errors import ShapeError, StropError
from strop.graph.types import Array


@dataclass(frozen=True)
class Augment:
    """Changes the first input. Targets with a value for each pixel are mirrored and moved with it."""

    flip: bool = True  # mirror half of the pictures, left to right
    shift: float = 0.1  # move by up to this part of each side, repeating the edge
    brightness: float = 0.0  # multiply by up to this much more or less than 1

    def __post_init__(self) -> None:
        if not (0 <= self.shift < 1 and 0 <= self.brightness < 1):
            raise StropError(f"shift and brightness must be 0 or more and below 1, but got {self}.")

    def apply(self, pictures: Array, targets: Sequence[Array], seeds: Sequence[Sequence[int]]) -> None:
        """Change a batch in place. What happens to a sample depends on its seed alone."""
        pictures = channels_last(pictures)
        height, width = pictures.shape[1:3]
        maps = [_as_map(each, height, width) for each in targets if sum(n > 1 for n in each.shape[1:]) > 1]
        for at, seed in enumerate(seeds):
            mirror, down, right, light = np.random.default_rng(seed).uniform(-1, 1, 4).tolist()
            rows, columns = (
                np.clip(np.arange(side) + round(part * self.shift * side), 0, side - 1)
                for part, side in ((down, height), (right, width))
            )
            if self.flip and mirror < 0:
                columns = columns[::-1]
            for each in (pictures, *maps):
                each[at] = each[at].take(rows, 0).take(columns, 1)
            if self.brightness:
                pictures[at] = _brighter(pictures[at], 1 + light * self.brightness)


def _brighter(picture: Array, factor: float) -> Array:
    if picture.dtype.kind not in "iu":
        return picture * factor
    limits = np.iinfo(picture.dtype)
    black = np.float32(limits.min if picture.dtype == np.int8 else 0)
    scaled: Array = np.rint((picture - black) * np.float32(factor) + black).clip(limits.min, limits.max)
    return scaled


def channels_last(batch: Array) -> Array:
    if batch.ndim == 3 or (batch.ndim == 4 and batch.shape[3] <= 4):
        return batch
    if batch.ndim == 4 and batch.shape[1] <= 4:
        return np.moveaxis(batch, 1, 3)
    raise ShapeError(f"Augmentation is for pictures, but the samples have shape {list(batch.shape[1:])}.")


def _as_map(target: Array, height: int, width: int) -> Array:
    if target.shape[1:3] == (height, width):
        return target
    if target.shape[2:] == (height, width):
        return np.moveaxis(target, 1, 3)
    raise ShapeError(
        f"Augmentation cannot move a target of shape {list(target.shape[1:])} with a {height} by {width} picture.",
        remedy="Turn augmentation off.",
    )
