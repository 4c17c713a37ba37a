"""Elements that take a frame apart."""

from __future__ import annotations

import math
import re
from collections.abc import Sequence

import numpy as np

from strop.errors import StropError
from strop.pipeline.caps import Caps
from strop.pipeline.dimensions import parse_dimensions, shape_of
from strop.pipeline.element import MANY, Mismatch, TensorElement, element, require_tensors, static
from strop.pipeline.frame import Frame
from strop.pipeline.properties import indices, optional, required
from strop.runtime.tensors import TensorsInfo


def picked(caps: Caps, positions: Sequence[int]) -> Caps:
    require_tensors(caps, list(positions))
    if caps.tensors is None:
        return caps
    tensors, grids = TensorsInfo(caps.tensors[at] for at in positions), caps.tensors.grids
    tensors.grids = {new: grids[old] for new, old in enumerate(positions) if old in grids}
    return caps.with_tensors(tensors)


def _chosen(picks: Sequence[list[int]] | None, pad: int) -> list[int]:
    if picks is not None and pad >= len(picks):
        raise StropError(f"tensorpick has nothing for src_{pad}.")
    return [pad] if picks is None else picks[pad]


def _picks(text: str) -> list[list[int]]:
    return [indices(each) for each in re.split("[,.]", text)]


@element("tensor_demux")
class Demux(TensorElement):
    most_outputs = MANY
    tensorpick = optional(_picks)

    def open(self) -> None:
        self._picks = {pad: _chosen(self.tensorpick, pad) for pad in self.outputs}

    def output_caps(self, caps: Caps, pad: int) -> Caps:
        return picked(caps, self._picks[pad])

    def receive(self, frame: Frame, pad: int) -> None:
        for output, positions in self._picks.items():
            self.emit(frame.derive(tuple([frame.arrays[at] for at in positions])), output)


@element("tensor_split")
class Split(Demux):
    """As in NNStreamer, each piece is the next run of values in memory, whichever axis seems to be cut."""

    tensorseg = required(parse_dimensions)

    def configure(self, caps: Caps) -> Caps:
        tensors, self._shapes = static(caps), [shape_of(each) for each in self.tensorseg]
        sizes = [math.prod(shape) for shape in self._shapes]
        if len(tensors) != 1 or tensors.sizes[0] != sum(sizes) * tensors[0].dtype.itemsize:
            raise Mismatch(f"one tensor of {sum(sizes)} values, as tensorseg has")
        self._cuts = np.cumsum(sizes)[:-1]
        return caps.with_tensors(("", tensors[0].dtype, shape) for shape in self._shapes)

    def receive(self, frame: Frame, pad: int) -> None:
        pieces = zip(np.split(frame[0].ravel(), self._cuts), self._shapes, strict=True)
        super().receive(frame.derive(tuple([piece.reshape(shape) for piece, shape in pieces])), pad)
