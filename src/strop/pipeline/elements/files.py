"""Writing streams to files. A file appears, whole, at the end of its stream or when the pipeline is closed."""

from __future__ import annotations

import re
from contextlib import ExitStack
from fractions import Fraction
from pathlib import Path
from typing import Any, BinaryIO

from strop.errors import StropError
from strop.pipeline import formats
from strop.pipeline.caps import AUDIO, TEXT, VIDEO, Allowed, Caps
from strop.pipeline.element import Element, Mismatch, element
from strop.pipeline.frame import Frame
from strop.pipeline.properties import path, prop, required, whole
from strop.system.destinations import require_destination
from strop.system.files import atomic_write

# The container and the codec for each suffix.
MOVIES = {".mp4": ("mp4", "h264"), ".mov": ("mov", "h264"), ".mkv": ("matroska", "h264"), ".avi": ("avi", "mpeg4")}
MOVIES |= {".webm": ("webm", "libvpx-vp9")}
SOUNDS = {".wav": ("wav", "pcm_s16le"), ".flac": ("flac", "flac")}
PICTURES = {".png": "PNG", ".jpg": "JPEG", ".jpeg": "JPEG", ".bmp": "BMP"}
CODEC_OPTIONS = {"h264": {"preset": "veryfast"}, "libvpx-vp9": {"deadline": "realtime"}}
CLOCK = Fraction(1, 90000)
_NUMBER = re.compile(r"%\d*d")


@element("x264enc", "avenc_mpeg4", "vp9enc", "pngenc", "jpegenc", "wavenc", "flacenc")
@element("mp4mux", "qtmux", "matroskamux", "webmmux", "avimux")
class Encode(Element):
    """Stands where GStreamer needs one. The file's suffix decides how the sink encodes."""

    ignored = ("tune", "speed-preset", "bitrate", "key-int-max", "quality", "faststart")


class Writer(Element):
    """A sink whose files replace those that were there only if a frame has come."""

    most_outputs = 0
    ignored = ("sync", "async")
    location = required(path)

    def open(self) -> None:
        self.require_destination(self.location)

    def require_destination(self, destination: Path) -> None:
        others = [each for each in self.runner.elements if each is not self]
        named = [getattr(each, key, None) for each in others for key in ("location", "json", "model", "model_config")]
        paths = [path(each) for each in named if isinstance(each, str | Path)]
        require_destination(destination, sparing=paths)
        if any(_may_name(each, destination) or _may_name(destination, each) for each in paths):
            raise StropError(f"Another element uses {destination} too.", remedy="Choose another name.")


def _may_name(pattern: Path, other: Path) -> bool:
    """Whether they can be the same file, once any number is put into names such as frame%03d.png."""
    names = r"\d+".join(map(re.escape, _NUMBER.split(str(pattern.resolve()))))
    return bool(re.fullmatch(names, _NUMBER.sub("0", str(other.resolve()))))


class Draft:
    """A file that is opened when first needed."""

    def __init__(self, destination: Path) -> None:
        self._destination = destination
        self._file: BinaryIO | None = None
        self.stack = ExitStack()

    def file(self) -> BinaryIO:
        self._file = self._file or self.stack.enter_context(atomic_write(self._destination))
        return self._file

    def write(self, frame: Frame) -> None:
        self.file().writelines(array.tobytes() for array in frame.loaded())


def save_picture(frame: Frame, caps: Caps, destination: Path) -> None:
    from PIL import Image

    kind = PICTURES[destination.suffix.lower()]
    mode = "GRAY8" if caps.format == "GRAY8" else "RGBA" if kind == "PNG" and "A" in str(caps.format) else "RGB"
    pixels = formats.reordered(frame.loaded()[0], str(caps.format), mode)
    with atomic_write(destination) as file:
        Image.fromarray(pixels[..., 0] if mode == "GRAY8" else pixels).save(file, kind)


@element("filesink")
class FileSink(Writer):
    """A movie, a sound or the last picture, if the suffix says so. Otherwise raw bytes, or lines of text."""

    _draft: Draft | None = None
    _last: Frame | None = None
    _stream: Any = None

    def wish(self, pad: int) -> Allowed:
        suffix = self.location.suffix.lower()
        if suffix in PICTURES:
            return Allowed.of(media=VIDEO, format=list(formats.PACKED))
        return Allowed.of(media=VIDEO if suffix in MOVIES else AUDIO if suffix in SOUNDS else None)

    def configure(self, caps: Caps) -> Caps:
        self._caps, self._suffix = caps, self.location.suffix.lower()
        self._draft = self._draft or Draft(self.location)  # a compositor may configure it again
        if not self.wish(0).admits(caps):
            wanted = self.wish(0).pick("media")
            raise Mismatch(f"{wanted} for {self.location}", remedy=formats.converter_for(caps) * (caps.media == wanted))
        if self._suffix in MOVIES | SOUNDS:
            self._scaler, self._pts = formats.Scaler(), -1
        elif isinstance(self.inputs[0].source, Encode) and self._suffix not in PICTURES:
            known = ", ".join([*MOVIES, *SOUNDS, *PICTURES])
            raise StropError(f"The suffix of {self.location} names no encoding.", remedy=f"Use one of {known}.")
        return caps

    def receive(self, frame: Frame, pad: int) -> None:
        assert self._draft
        if self._suffix in PICTURES:
            self._last = frame
        elif self._suffix in MOVIES | SOUNDS:
            self._stream = self._stream or self._begin(self._draft)
            raw = self._picture(frame) if self._caps.media == VIDEO else formats.sound_of(frame, self._caps)
            self._stream.container.mux(self._stream.encode(raw))
        else:
            self._draft.write(frame)
            if self._caps.media == TEXT:
                self._draft.file().write(b"\n")

    def _begin(self, draft: Draft) -> Any:
        caps, (kind, codec) = self._caps, (MOVIES | SOUNDS)[self._suffix]
        container = draft.stack.enter_context(formats.pyav().open(draft.file(), "w", format=kind))
        if caps.media == AUDIO:
            stream = container.add_stream(codec, caps.rate, layout=formats.layout(caps))
        else:
            stream = container.add_stream(codec, caps.framerate or 30, CODEC_OPTIONS.get(codec))
            # Chroma has half the resolution, so the sides must be even.
            self._size = Caps(VIDEO, "I420", caps.width + caps.width % 2, caps.height + caps.height % 2)
            context = stream.codec_context
            context.width, context.height, context.pix_fmt = self._size.width, self._size.height, "yuv420p"
            if codec != "mpeg4":  # AVI has a fixed rate
                context.time_base = CLOCK
            self._tick = CLOCK if codec != "mpeg4" else 1 / Fraction(caps.framerate or 30)
        draft.stack.callback(lambda: container.mux(stream.encode(None)))
        return stream

    def _picture(self, frame: Frame) -> Any:
        picture = self._scaler.fit(formats.picture_of(frame, self._caps), self._size)
        if picture is frame.picture:  # other branches share it, and it is about to get a time of its own
            picture = formats.pyav().VideoFrame.from_ndarray(picture.to_ndarray(), "yuv420p")
        time = (self.frames - 1) * (self._caps.period or 10**9 // 30) if frame.time is None else frame.time
        self._pts = max(self._pts + 1, round(time / 10**9 / self._tick))
        picture.pts, picture.time_base, picture.pict_type = (
            self._pts,
            self._tick,
            formats.pyav().video.frame.PictureType.NONE,
        )
        return picture

    def close(self) -> None:
        if self._last is not None:
            save_picture(self._last, self._caps, self.location)
        if self._draft:
            self._draft.stack.close()
        self._last = self._stream = None


@element("multifilesink")
class NumberedSink(Writer):
    """A file for each frame, with its number in the name, as in frame%03d.png."""

    index = prop(whole(), 0)

    def open(self) -> None:
        try:
            self.require_destination(self._name())
        except (TypeError, ValueError):
            raise StropError(f"{self.location} needs one number in its name, as in frame%03d.png.") from None
        self.require_destination(self.location)
        self._pictures = self.location.suffix.lower() in PICTURES

    def _name(self) -> Path:
        return self.location.with_name(self.location.name % self.index)

    def wish(self, pad: int) -> Allowed:
        return Allowed.of(media=VIDEO, format=list(formats.PACKED)) if self._pictures else Allowed()

    def configure(self, caps: Caps) -> Caps:
        formats.require_allowed(caps, self.wish(0))
        self._caps = caps
        return caps

    def receive(self, frame: Frame, pad: int) -> None:
        if self._pictures:
            save_picture(frame, self._caps, self._name())
        else:
            with (draft := Draft(self._name())).stack:
                draft.write(frame)
        self.index += 1
