"""What the decoders share: their interface, their options' forms, and a canvas."""

from __future__ import annotations

import colorsys
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from typing import Any, TypeVar

import numpy as np

from strop.data.storage import reading
from strop.errors import StropError
from strop.graph.types import Array
from strop.pipeline.caps import Caps
from strop.pipeline.properties import parsed, path, whole

T = TypeVar("T")
Size = tuple[int, int]  # width and height
LONGEST_FILE = 16 << 20


class Decoder(ABC):
    """A subclass reads its options, and raises `Mismatch` if it cannot make sense of the tensors."""

    size: Size | None = None  # of the overlay, if an option gives it
    natural: Size = (640, 480)  # if nothing downstream has a wish either

    def __init__(self, options: Mapping[int, str], caps: Caps) -> None:
        self.options, self.caps = options, caps

    def option(self, number: int, read: Callable[[str], T], default: T) -> T:
        return parsed(f"option{number}", read, self.options[number]) if self.options.get(number) else default

    def labels(self, number: int) -> Sequence[str]:
        """From the file that an option names, or else from the model."""
        return self.option(number, read_lines, list(self.caps.labels or ()))

    @abstractmethod
    def decode(self, arrays: Sequence[Array]) -> tuple[Any, tuple[Array, ...]]:
        """The result as Python's values, and as tensors. Quantised outputs arrive as real values."""

    @abstractmethod
    def draw(self, result: Any, size: Size) -> Array:
        """A picture in RGBA, transparent where there is nothing to show."""


def size_of(text: str) -> Size:
    width, height = map(whole(1, 16384), text.split(":"))
    return width, height


def read_lines(name: str) -> list[str]:
    """An empty line between others stays, because a line's number is its class."""
    with reading(name), path(name).open(encoding="utf-8-sig") as file:
        try:
            text = file.read(LONGEST_FILE + 1)
        except UnicodeDecodeError:
            text = "\0"
        if "\0" in text:
            raise StropError("It is not UTF-8 text.", remedy="Save it as UTF-8.")
        if not 0 < len(text.strip()) <= LONGEST_FILE:
            raise StropError(f"It must have from 1 to {LONGEST_FILE} characters.")
        return [line.strip() for line in text.rstrip("\x1a").rstrip().split("\n")]


def name_of(labels: Sequence[str], index: int) -> str:
    return labels[index] if 0 <= index < len(labels) else str(index)


def colour(index: int) -> tuple[int, int, int]:
    """Neighbours get hues that are far apart."""
    red, green, blue = (round(255 * each) for each in colorsys.hsv_to_rgb(index * 0.381966 % 1, 0.8, 1))
    return red, green, blue


class Canvas:
    def __init__(self, size: Size) -> None:
        from PIL import Image, ImageDraw

        self._image = Image.new("RGBA", size)
        self.pen = ImageDraw.Draw(self._image)
        self.stroke = max(1, round(min(size) / 200))
        self._font = _font(max(10, min(size) // 24))

    def caption(self, text: str, x: float, y: float, background: tuple[int, int, int] = (255, 255, 255)) -> None:
        """Above the point if there is room, and otherwise below it."""
        _, _, width, height = self.pen.textbbox((0, 0), text, self._font)
        x, y = max(min(x, self._image.width - width - 4), 0), y - height - 3 if y >= height + 3 else y
        self.pen.rectangle((x, y, x + width + 4, y + height + 2), background)
        self.pen.text((x + 2, y), text, "black", self._font)

    def pixels(self) -> Array:
        return np.asarray(self._image)


@cache
def _font(size: int) -> Any:
    from PIL import ImageFont

    return ImageFont.load_default(size)
