"""Converting pictures and sound to what the elements downstream ask for."""

from __future__ import annotations

from dataclasses import replace

from strop.pipeline import formats
from strop.pipeline.caps import AUDIO, VIDEO, Allowed, Caps
from strop.pipeline.element import Element, element
from strop.pipeline.frame import Frame
from strop.pipeline.properties import choice, optional

METHODS = {"nearest-neighbour": "POINT", "bilinear": "BILINEAR", "4-tap": "BICUBIC", "lanczos": "LANCZOS"}


@element("videoconvert", "videoscale", "videoconvertscale")
class VideoConvert(Element):
    """Each of them can do both jobs and asks for nothing, so the last in a row does it all in one pass."""

    takes = (VIDEO,)
    ignored = ("n-threads", "add-borders")
    method = optional(choice(*METHODS))

    def wish(self, pad: int) -> Allowed:
        return Allowed.of(media=VIDEO).narrowed(self.wished.only("media", "framerate"))

    def configure(self, caps: Caps) -> Caps:
        wanted = self.wished.nearest(caps, "format", "width", "height")
        if wanted.height == caps.height and self.wished.pick("height") is None:  # keep the proportions
            wanted = replace(wanted, height=max(round(caps.height * wanted.width / caps.width), 1))
        elif wanted.width == caps.width and self.wished.pick("width") is None:
            wanted = replace(wanted, width=max(round(caps.width * wanted.height / caps.height), 1))
        if isinstance(before := self.inputs[min(self.inputs)].source, VideoConvert) and self.method is None:
            self.method = before.method
        self._from, self._to = caps, wanted
        self._scaler = None if wanted == caps else formats.Scaler()
        if wanted.format != caps.format:
            formats.known(wanted.format, formats.PIXELS)
        return wanted

    def receive(self, frame: Frame, pad: int) -> None:
        if self._scaler:
            picture = formats.picture_of(frame, self._from)
            frame = formats.holding(self._scaler.fit(picture, self._to, METHODS.get(self.method or "")), frame)
        self.emit(frame)


@element("audioconvert", "audioresample")
class AudioConvert(Element):
    takes = (AUDIO,)
    ignored = ("quality", "dithering")

    def wish(self, pad: int) -> Allowed:
        return Allowed.of(media=AUDIO)

    def configure(self, caps: Caps) -> Caps:
        self._from, self._to = caps, self.wished.nearest(caps, "format", "rate", "channels")
        self._resampler = None if self._to == caps else formats.Resampler(self._to)
        self._taken = self._given = self._origin = 0
        return self._to

    def receive(self, frame: Frame, pad: int) -> None:
        if self._resampler is None:
            self.emit(frame)
            return
        if frame.time is not None:  # it jumps when a live source has dropped frames
            self._origin = frame.time - self._taken * 10**9 // self._from.rate
        self._taken += len(frame[0])
        self._convert(frame)

    def finish(self, pad: int) -> None:
        self._convert(None)
        self.emit_end()

    def _convert(self, frame: Frame | None) -> None:
        sound = None if frame is None else formats.sound_of(frame, self._from)
        for samples in self._resampler.convert(sound) if self._resampler else ():
            time, self._given = self._origin + self._given * 10**9 // self._to.rate, self._given + len(samples)
            self.emit(Frame((samples,), time))
