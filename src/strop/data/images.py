"""From picture files to a model's input."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING, BinaryIO

import numpy as np

from strop.data.preprocessing import Preprocessing, require_choice
from strop.errors import StropError
from strop.graph.types import Array
from strop.system.settings import require_count

if TYPE_CHECKING:
    from PIL.Image import Image

# Pillow reads more, but some of those formats run other programs.
FORMATS = ("JPEG", "PNG", "BMP", "GIF", "PPM", "TIFF", "WEBP")
LONGEST_SIDE = 16384
_ORIENTATION = 0x0112


@dataclass(frozen=True)
class ImagePreprocessing(Preprocessing):
    """A float input is (pixel - mean) / std, for pixels from 0 to 255. uint8 is the pixel, and int8 is pixel - 128."""

    kind = "image"
    # With those that cannot be read, so that they are reported and not passed over.
    suffixes = frozenset(
        {".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".bmp", ".gif", ".ppm", ".pgm", ".pbm", ".tif", ".tiff", ".webp"}
        | {".heic", ".heif", ".avif", ".jxl"}
    )

    height: int
    width: int
    mean: tuple[float, ...] = (0.0,)  # one for all channels, or one each in the order of `channels`
    std: tuple[float, ...] = (1.0,)
    layout: str = "NHWC"  # or NCHW, or NHW
    channels: str = "RGB"  # or BGR, or grey
    resize: str = "stretch"  # or crop, which keeps the proportions and takes the middle
    dtype: str = "float32"

    def __post_init__(self) -> None:
        require_count("height", self.height, 1, LONGEST_SIDE)
        require_count("width", self.width, 1, LONGEST_SIDE)
        require_choice("layout", self.layout, ("NHWC", "NCHW", "NHW"))
        require_choice("channels", self.channels, ("grey",) if self.layout == "NHW" else ("RGB", "BGR", "grey"))
        require_choice("resize", self.resize, ("stretch", "crop"))
        require_choice("dtype", self.dtype, ("float32", "uint8", "int8"))
        for name in ("mean", "std"):
            values = tuple(np.asarray(getattr(self, name), float).ravel().tolist())
            if len(values) not in (1, self.depth) or not all(map(math.isfinite, values)):
                raise StropError(f"{name} must be one finite number, or one for each channel, not {values}.")
            object.__setattr__(self, name, values)
        if 0 in self.std:
            raise StropError("std must not be 0.")
        if self.dtype != "float32" and (any(self.mean) or set(self.std) != {1}):
            raise StropError(f"mean and std do not apply to {self.dtype} pixels.", remedy="Set dtype to float32.")

    @property
    def depth(self) -> int:
        return 1 if self.channels == "grey" else 3

    @property
    def shape(self) -> tuple[int, ...]:
        """Of one sample of the input."""
        return tuple({"H": self.height, "W": self.width, "C": self.depth}[axis] for axis in self.layout[1:])

    def decode(self, file: BinaryIO) -> Array:
        """Upright 8-bit pixels, [height, width, channels]."""
        from PIL import Image, ImageOps, UnidentifiedImageError

        try:
            image = Image.open(file, formats=FORMATS)
        except UnidentifiedImageError as error:
            raise StropError(f"It is damaged, or not a picture in one of {', '.join(FORMATS)}.") from error
        with image:
            if image.format in ("JPEG", "MPO"):  # decodes at a half, a quarter or an eighth for far less work
                turned = image.getexif().get(_ORIENTATION) in (5, 6, 7, 8)
                image.draft(None, (self.height, self.width) if turned else (self.width, self.height))
            ImageOps.exif_transpose(image, in_place=True)
            return self._fitted(image)

    def resized(self, pixels: Array) -> Array:
        """As `load`, for 8-bit pixels in memory: [height, width], or with 1, 3 (RGB) or 4 channels last."""
        from PIL import Image

        if pixels.dtype != np.uint8 or pixels.ndim < 2 or pixels.shape[2:] not in ((), (1,), (3,), (4,)):
            raise StropError(f"Expected uint8 [height, width, channels], not {pixels.dtype}{list(pixels.shape)}.")
        return self._fitted(Image.fromarray(pixels[..., 0] if pixels.shape[2:] == (1,) else pixels))

    def _fitted(self, image: Image) -> Array:
        from PIL import Image, ImageOps

        image, size = _opaque_bytes(image), (self.width, self.height)
        if self.channels == "grey":
            image = image.convert("L")
        if self.resize == "crop":
            image = ImageOps.fit(image, size, Image.Resampling.BILINEAR)
        elif image.size != size:
            image = image.resize(size, Image.Resampling.BILINEAR, reducing_gap=3)
        if image.mode == "L" and self.depth == 3:
            image = image.convert("RGB")
        data = image.tobytes("raw", "L" if self.channels == "grey" else self.channels)
        return np.frombuffer(data, np.uint8).reshape(self.height, self.width, self.depth)

    def finish(self, batch: Array) -> list[Array]:
        if self.layout == "NCHW":
            batch = np.ascontiguousarray(batch.transpose(0, 3, 1, 2))
        if self.dtype == "int8":
            batch = (batch ^ np.uint8(0x80)).view(np.int8)
        elif self.dtype == "float32":
            batch = batch.astype(np.float32, order="C")
            if any(self.mean):
                batch -= self._spread(self.mean)
            if set(self.std) != {1}:
                batch /= self._spread(self.std)
        return [batch.reshape(len(batch), *self.shape)]

    def _spread(self, values: tuple[float, ...]) -> Array:
        """Along a whole row, because NumPy is several times slower when it broadcasts an axis of three."""
        array = np.array(values, np.float32)
        return array[:, None, None] if self.layout == "NCHW" else np.resize(array, (self.width, self.depth))


def _opaque_bytes(image: Image) -> Image:
    """In mode L or RGB. What is transparent becomes white, as viewers show it, whatever colour it hides."""
    from PIL import Image

    if image.mode[0] in "IF":  # Pillow's own conversion clips at 255
        pixels = np.asarray(image)
        if image.mode == "F" or pixels.min() < 0 or pixels.max() > 0xFFFF:
            raise StropError("Its pixels are 32-bit numbers of no known range.", remedy="Save it with 8 or 16 bits.")
        return Image.fromarray(((pixels.astype(np.uint32) + 128) // 257).astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode in ("L", "RGB") else image.convert("RGB")
