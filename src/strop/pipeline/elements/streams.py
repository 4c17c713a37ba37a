"""Sources that PyAV reads and decodes: files, cameras, microphones and RTSP."""

from __future__ import annotations

import itertools
import re
import threading
from collections.abc import Generator, Iterator
from contextlib import closing, contextmanager
from fractions import Fraction
from typing import Any, ClassVar

import numpy as np

from strop.data.storage import reading
from strop.errors import StropError
from strop.pipeline import formats
from strop.pipeline.caps import AUDIO, BYTES, VIDEO, Caps
from strop.pipeline.element import Element, Source, element
from strop.pipeline.frame import Frame
from strop.pipeline.mailbox import Mailbox
from strop.pipeline.properties import boolean, optional, path, prop, required, whole

STALL = 5.0  # seconds of silence after which a live stream has failed
GRACE = 0.5  # seconds that a stop waits for a read to return


@element(
    "decodebin", "decodebin3", "qtdemux", "matroskademux", "rtph264depay", "rtph265depay", "h264parse", "h265parse"
)
@element("avdec_h264", "avdec_h265", "jpegdec", "pngdec", "wavparse")
class Decode(Element):
    """Marks that the source before it should decode, which is then done there."""

    ignored = ("config-interval", "max-threads")
    output_names = ("video_0",)  # as a demuxer calls it

    def configure(self, caps: Caps) -> Caps:
        if caps.media == BYTES:
            raise StropError("It must follow filesrc, multifilesrc, rtspsrc or a device.")
        return caps


def is_decoded(source: Element) -> bool:
    after = source.outputs[0].target
    while after.kind in ("queue", "queue2", "capsfilter", "identity"):
        after = after.outputs[0].target
    return isinstance(after, Decode)


class MediaSource(Source):
    """The first frame is decoded while the pipeline is built, to learn the caps. Later ones are made to match."""

    ignored: ClassVar[tuple[str, ...]] = ("do-timestamp",)
    num_buffers = prop(whole(-1), -1)
    container_format: str | None = None

    def address(self) -> str:
        raise NotImplementedError

    def options(self) -> dict[str, str]:
        return {}

    def configure(self, caps: Caps) -> Caps:
        self._decoded = self._decode()
        try:
            self._first = next(self._decoded, None)
            if self._first is None:
                raise StropError(f"{self._shown()} has no frames.")
        finally:
            if self.live:  # it is opened again at each start, so that no stale frames wait in a driver
                self._decoded.close()
        return self._caps

    def produce(self) -> Generator[Frame]:
        first, self._first = self._first, None
        with closing(self._decode() if self.live else self._decoded) as decoded:
            frames = decoded if self.live or first is None else itertools.chain([first], decoded)
            origin = None
            for frame in itertools.islice(frames, None if self.num_buffers < 0 else self.num_buffers - self.frames):
                if origin is None:
                    origin = (frame.time or 0) - (self.runner.now() if self.live else 0)
                frame.time = None if frame.time is None else frame.time - origin
                yield frame

    def _shown(self) -> str:
        return re.sub(r"(?<=://)[^/]*@|^file:", "", self.address())  # without a password

    @contextmanager
    def _opened(self) -> Iterator[Any]:
        av = formats.pyav()
        try:
            timeout = (2 * STALL, STALL) if self.live else None
            with av.open(self.address(), format=self.container_format, options=self.options(), timeout=timeout) as file:
                yield file
        except av.FFmpegError as error:
            reason = "it has stopped sending" if isinstance(error, av.ExitError) else error.strerror
            raise StropError(f"Cannot read {self._shown()}: {reason}.") from None

    def _decode(self) -> Generator[Frame]:
        with self._opened() as file:
            found = {VIDEO: file.streams.best("video"), AUDIO: file.streams.best("audio")}
            if found[AUDIO] and found[VIDEO] and found[VIDEO].disposition & found[VIDEO].disposition.attached_pic:
                del found[VIDEO]  # a song's cover
            kinds = [media for media, stream in found.items() if stream is not None]
            if not kinds:
                raise StropError(f"{self._shown()} has neither video nor sound.")
            media = next((each for each in kinds if self.wished.only("media").admits(Caps(each))), kinds[0])
            stream = found[media]
            if media == AUDIO:
                yield from self._sounds(self._raw(file, stream))
            else:
                stream.codec_context.thread_type = "SLICE" if self.live else "AUTO"  # frame threads add delay
                yield from self._pictures(self._raw(file, stream), Fraction(stream.guessed_rate or 0))

    def _raw(self, file: Any, stream: Any) -> Iterator[Any]:
        for packet in file.demux(stream):
            try:
                yield from packet.decode()
            except formats.pyav().InvalidDataError:
                if not self.live:
                    raise
                self.drops += 1  # networks lose packets

    def _pictures(self, pictures: Iterator[Any], rate: Fraction) -> Iterator[Frame]:
        names, scaler = {ours: name for name, ours in reversed(formats.PIXELS.items())}, formats.Scaler()
        turns = None
        for index, picture in enumerate(pictures):
            time = _time(picture, int(index * 10**9 / rate) if rate else None)
            turns = round(picture.rotation / 90) % 4 if turns is None else turns
            if turns:  # a phone stores what its sensor saw, and notes how it was held
                pixels = np.rot90(scaler.reformat(picture, format="rgb24").to_ndarray(), turns)
                picture = formats.picture_of(Frame((pixels,)), Caps(VIDEO, "RGB"))
            if not hasattr(self, "_caps"):
                name = names.get(picture.format.name, picture.format.name)
                self._caps = Caps(VIDEO, name, picture.width, picture.height, framerate=rate)
            yield formats.holding(scaler.fit(picture, self._caps), Frame((), time))

    def _sounds(self, sounds: Iterator[Any]) -> Iterator[Frame]:
        first = next(sounds, None)
        if first is None:
            return
        if not hasattr(self, "_caps"):
            names = {ours: name for name, (ours, _) in formats.SAMPLES.items()}
            name = names.get(first.format.packed.name, "F32LE")
            self._caps = Caps(AUDIO, name, rate=first.rate, channels=first.layout.nb_channels)
        resampler, count = formats.Resampler(self._caps), 0
        for sound in itertools.chain([first], sounds, [None]):
            for samples in resampler.convert(sound):
                yield Frame((samples,), count * 10**9 // self._caps.rate)
                count += len(samples)

    def close(self) -> None:
        super().close()
        if hasattr(self, "_decoded"):
            self._decoded.close()


def _time(picture: Any, otherwise: int | None) -> int | None:
    base = picture.time_base
    if picture.pts is None or not base:
        return otherwise
    return int(picture.pts * base.numerator * 10**9 // base.denominator)


@element("filesrc")
class FileSource(MediaSource):
    """Before a decoder it gives pictures or sound, and otherwise the file's bytes."""

    location = required(path)
    blocksize = prop(whole(-1, 1 << 30), 1 << 16)

    def address(self) -> str:
        return f"file:{self.location}"

    def options(self) -> dict[str, str]:
        return {"protocol_whitelist": "file", "pattern_type": "none"}  # a playlist must not reach the network

    def configure(self, caps: Caps) -> Caps:
        if self.location.exists() and not self.location.is_file():  # a read from a pipe could outlast any stop
            raise StropError(f"{self.location} is not an ordinary file.", remedy="Push other data into an appsrc.")
        self._decodes = is_decoded(self)
        if self._decodes:
            return super().configure(caps)
        with reading(self.location):
            self.location.open("rb").close()
        return Caps(BYTES)

    def produce(self) -> Generator[Frame]:
        if self._decodes:
            yield from super().produce()
            return
        with reading(self.location), self.location.open("rb") as file:
            blocks = iter(lambda: file.read(self.blocksize or -1), b"")
            for block in itertools.islice(blocks, None if self.num_buffers < 0 else self.num_buffers):
                yield Frame((np.frombuffer(block, np.uint8),))


@element("multifilesrc")
class NumberedFiles(MediaSource):
    """Pictures whose names have a number, as in frame%03d.png."""

    ignored = ("caps",)
    container_format = "image2"
    location = required(path)
    index = optional(whole(0, 1 << 30))
    start_index = optional(whole(0, 1 << 30))
    stop_index = prop(whole(-1), -1)
    loop = prop(boolean, False)

    def open(self) -> None:
        self._start = self.index if self.start_index is None else self.start_index
        if self.stop_index >= 0 and self.num_buffers < 0:
            if self.loop:
                raise StropError("loop cannot be combined with stop-index.", remedy="Use num-buffers.")
            self.num_buffers = max(self.stop_index + 1 - (self._start or 0), 0)

    def address(self) -> str:
        return f"file:{self.location}"

    def options(self) -> dict[str, str]:
        start = {} if self._start is None else {"start_number": str(self._start), "start_number_range": "1"}
        return {"loop": str(int(self.loop)), "framerate": str(self.wished.pick("framerate") or 30), **start}


class LiveSource(MediaSource):
    """PyAV cannot interrupt a read, so reading has a thread that a stop can leave behind.

    That thread closes the stream when its read returns, unless the pipeline has been started again and adopted it.
    """

    live = True
    _reader: threading.Thread | None = None

    def open(self) -> None:
        self._changed = self.runner.condition(threading.RLock())

    def _capture(self, mailbox: Mailbox) -> None:
        while self.runner.playing and not mailbox.ended:
            if self._reader is None or not self._reader.is_alive():
                self._outcome: list[Exception | None] = []
                self._reader = threading.Thread(None, self._read, f"strop-{self.name}", [mailbox], daemon=True)
                self._reader.start()
            with self._changed:
                self._changed.wait_for(lambda: self._outcome or not self.runner.playing)
            self._reader.join(None if self._outcome else GRACE)
            if self.runner.playing and (error := self._outcome[0]):
                raise error

    def _read(self, mailbox: Mailbox) -> None:
        try:
            super()._capture(mailbox)
            self._outcome.append(None)
        except Exception as error:
            self._outcome.append(error)
        with self._changed:
            self._changed.notify_all()


@element("rtspsrc")
class Rtsp(LiveSource):
    ignored = ("latency", "drop-on-latency")
    container_format, backlog = "rtsp", 8  # a network delivers in bursts
    location = required(str)
    protocols = prop(str, "tcp")

    def open(self) -> None:
        super().open()
        if not self.location.startswith(("rtsp://", "rtsps://")):
            raise StropError("Its location must start with rtsp:// or rtsps://.")

    def address(self) -> str:
        return self.location

    def options(self) -> dict[str, str]:
        return {"rtsp_transport": "tcp" if "tcp" in self.protocols else "udp", "analyzeduration": "500000"}


@element("v4l2src")
class Camera(LiveSource):
    container_format = "v4l2"
    device = prop(str, "/dev/video0")

    def address(self) -> str:
        return self.device

    def options(self) -> dict[str, str]:
        width, height, rate = (self.wished.pick(field) for field in ("width", "height", "framerate"))
        pixels = formats.PIXELS.get(self.wished.pick("format")) if self.outputs[0].target.kind == "capsfilter" else None
        options = {
            "video_size": width and height and f"{width}x{height}",
            "framerate": rate and str(rate),
            "input_format": "mjpeg" if is_decoded(self) else pixels,
        }
        return {name: value for name, value in options.items() if value}


@element("alsasrc")
class Microphone(LiveSource):
    container_format, backlog = "alsa", 512  # ALSA's periods are a few milliseconds long
    device = prop(str, "default")

    def address(self) -> str:
        return self.device

    def options(self) -> dict[str, str]:
        return {"sample_rate": str(self.wished.pick("rate", 48000)), "channels": str(self.wished.pick("channels", 2))}
