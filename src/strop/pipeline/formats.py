"""Pixel and sample formats, and the library that converts between them."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

from strop.errors import StropError, UnsupportedError, installing
from strop.formats.base import TensorInfo
from strop.graph.types import Array
from strop.pipeline.caps import AUDIO, TENSORS, VIDEO, Allowed, Caps
from strop.pipeline.element import Mismatch
from strop.pipeline.frame import Frame
from strop.pipeline.mending import mending

if TYPE_CHECKING:
    from av import AudioFrame, VideoFrame

# GStreamer's name, which spells the order of the bytes, and FFmpeg's.
PACKED = {
    "RGB": "rgb24",
    "BGR": "bgr24",
    "RGBA": "rgba",
    "BGRA": "bgra",
    "RGBx": "rgba",
    "BGRx": "bgra",
    "ARGB": "argb",
    "ABGR": "abgr",
    "xRGB": "argb",
    "xBGR": "abgr",
    "GRAY8": "gray",
}
PIXELS = PACKED | {"I420": "yuv420p", "NV12": "nv12", "YUY2": "yuyv422"}
SAMPLES = {
    "S16LE": ("s16", "int16"),
    "F32LE": ("flt", "float32"),
    "S32LE": ("s32", "int32"),
    "F64LE": ("dbl", "float64"),
    "U8": ("u8", "uint8"),
}


def pyav() -> Any:
    try:
        import av
    except ImportError as error:
        raise StropError("Decoding, scaling and encoding media need PyAV.", remedy=installing("media")) from error
    return av


def known(name: str | None, table: dict[str, Any]) -> str:
    if name is None or name not in table:
        raise UnsupportedError(f"The format {name} cannot be used here.", remedy=f"Use one of {', '.join(table)}.")
    return name


def array_info(caps: Caps) -> TensorInfo:
    """The array in a frame of video or sound."""
    if not (caps.width and caps.height if caps.media == VIDEO else caps.rate and caps.channels) or not caps.format:
        fields = "width and height" if caps.media == VIDEO else "rate and channels"
        raise StropError(f"The caps {caps} are not complete.", remedy=f"Give their format, {fields}.")
    if caps.media == AUDIO:
        return TensorInfo("", np.dtype(SAMPLES[known(caps.format, SAMPLES)][1]), (None, caps.channels))
    channels = 1 if known(caps.format, PACKED) == "GRAY8" else len(caps.format)
    return TensorInfo("", np.dtype(np.uint8), (caps.height, caps.width, channels))


def picture_of(frame: Frame, caps: Caps) -> VideoFrame:
    if frame.picture is not None:
        return frame.picture
    pixels = np.ascontiguousarray(frame[0][..., 0] if caps.format == "GRAY8" else frame[0])
    picture: VideoFrame = pyav().VideoFrame.from_ndarray(pixels, PACKED[known(caps.format, PACKED)])
    return picture


def holding(picture: VideoFrame, like: Frame) -> Frame:
    frame = like.derive((), result=like.result)
    frame.picture = picture
    return frame


class Scaler:
    """Keeps its tables from one picture to the next."""

    def __init__(self) -> None:
        self.reformat, self._shrink = (pyav().video.reformatter.VideoReformatter().reformat for _ in range(2))

    def fit(self, picture: VideoFrame, caps: Caps, method: str | None = None) -> VideoFrame:
        """Convert and scale. By default it shrinks by averaging, and enlarges bilinearly."""
        name, size = PIXELS.get(str(caps.format), caps.format), (caps.width, caps.height)
        if (picture.width, picture.height, picture.format.name) == (*size, name):
            return picture
        shrinks = 2 * caps.width <= picture.width and 2 * caps.height <= picture.height
        method = method or ("AREA" if shrinks else "BILINEAR")
        if shrinks and picture.format.name == "yuv420p" and caps.format in PACKED and caps.width % 2 == 0:
            # FFmpeg's vector code scales planes, or converts at one size. Both at once takes half as long again.
            picture = self._shrink(picture, *size, "yuv422p", interpolation=method, threads=1)
        full = "JPEG" if name == "gray" else None  # grey for a model runs from 0 to 255, as colours do
        fitted: VideoFrame = self.reformat(picture, *size, name, interpolation=method, dst_color_range=full, threads=1)
        return fitted


class Resampler:
    def __init__(self, caps: Caps) -> None:
        self._channels = caps.channels
        self._resampler = pyav().AudioResampler(SAMPLES[known(caps.format, SAMPLES)][0], layout(caps), caps.rate)

    def convert(self, sound: AudioFrame | None) -> list[Array]:
        """Arrays of [samples, channels]. None asks for what is left."""
        return [each.to_ndarray().reshape(-1, self._channels) for each in self._resampler.resample(sound)]


def layout(caps: Caps) -> str:
    return f"{caps.channels}c"


def sound_of(frame: Frame, caps: Caps) -> AudioFrame:
    samples = np.ascontiguousarray(frame[0]).reshape(1, -1)
    sound: AudioFrame = pyav().AudioFrame.from_ndarray(samples, SAMPLES[known(caps.format, SAMPLES)][0], layout(caps))
    sound.sample_rate = caps.rate
    return sound


def reordered(pixels: Array, order: str, wanted: str) -> Array:
    """Colour pixels in another packed format. A missing alpha is opaque."""
    if order == wanted:
        return pixels
    if wanted == "GRAY8":
        grey = reordered(pixels, order, "RGB") @ np.array([0.299, 0.587, 0.114], np.float32)
        return np.asarray(np.rint(grey)[..., None], np.uint8)
    result = np.full((*pixels.shape[:2], len(wanted)), 255, np.uint8)
    for at, letter in enumerate(wanted):
        if letter in ("RGB" if order == "GRAY8" else order.replace("x", "")):
            result[..., at] = pixels[..., 0 if order == "GRAY8" else order.index(letter)]
    return result


def converter_for(caps: Caps) -> str:
    """What mends a link that carries the right media in the wrong form."""
    between = {VIDEO: "videoconvert ! videoscale", AUDIO: "audioconvert ! audioresample"}.get(caps.media)
    return f"Put '{between}' between them." if between else ""


def require_allowed(caps: Caps, allowed: Allowed) -> None:
    if allowed.admits(caps):
        return
    if not allowed.only("media").admits(caps):
        wanted = allowed.pick("media")
        remedy = "Put tensor_converter between them." if wanted == TENSORS else ""
    elif not allowed.only("framerate").admits(caps):
        remedy = f"Put {'tensor_rate' if caps.media == TENSORS else 'videorate'} between them."
    elif caps.tensors and (tensors := allowed.fixed().tensors):
        remedy = mending(caps.tensors, tensors)
    else:
        remedy = converter_for(caps)
    raise Mismatch(str(allowed), remedy=remedy)
