"""What travels along a link."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from strop.graph.types import Array
from strop.runtime.tensors import TensorsData, TensorsInfo

if TYPE_CHECKING:
    from av import VideoFrame


class Frame(TensorsData):
    """Tensors at a time. Branches share frames, so nothing may write to one that it has received or sent."""

    __slots__ = ("picture", "result", "tag", "time")

    def __init__(
        self,
        arrays: tuple[Array, ...],
        time: int | None = None,
        info: TensorsInfo | None = None,
        result: Any = None,
        tag: Any = None,
    ) -> None:
        self.arrays, self._info = arrays, info
        self.time = time  # in nanoseconds
        self.result = result  # what a decoder found
        self.tag = tag  # a source's own note, which follows everything that is made from this frame
        self.picture: VideoFrame | None = None  # decoded video has this and no array, until one is needed

    def derive(self, arrays: tuple[Array, ...], info: TensorsInfo | None = None, result: Any = None) -> Frame:
        """Other contents for the same moment."""
        return Frame(arrays, self.time, info, result, self.tag)

    def at(self, time: int | None) -> Frame:
        """The same contents for another moment."""
        frame = Frame(self.arrays, time, self._info, self.result, self.tag)
        frame.picture = self.picture
        return frame

    def loaded(self) -> Frame:
        """With video as an array: [height, width, channels], or the planes one below another."""
        if self.arrays or self.picture is None:
            return self
        pixels = self.picture.to_ndarray()
        return self.derive((pixels.reshape(*pixels.shape[:2], -1),), result=self.result)

    def sealed(self) -> Frame:
        """Fit for a user's code, which may keep it, but must not change what other branches see."""
        frame = self if self.arrays else self.loaded()
        for array in frame.arrays:
            array.setflags(write=False)
        return frame

    def real_values(self, expected: TensorsInfo | None) -> tuple[Array, ...]:
        """With a quantised model's outputs decoded. The frame's own scales count first: the model may be a new one."""
        info = self._info or expected
        if info is None or not info.grids:
            return self.arrays
        return tuple([info.grids[at].decode(x) if at in info.grids else x for at, x in enumerate(self.arrays)])

    @property
    def nbytes(self) -> int:
        if self.picture is not None:
            return self.picture.width * self.picture.height * self.picture.format.bits_per_pixel // 8
        return self.arrays[0].nbytes if len(self.arrays) == 1 else sum(array.nbytes for array in self.arrays)
