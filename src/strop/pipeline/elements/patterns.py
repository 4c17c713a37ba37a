"""Sources of test pictures and test sounds."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Generator, Iterator
from fractions import Fraction

import numpy as np

from strop.errors import StropError
from strop.graph.types import Array
from strop.pipeline import formats
from strop.pipeline.caps import AUDIO, VIDEO, Caps
from strop.pipeline.element import Source, element
from strop.pipeline.frame import Frame
from strop.pipeline.properties import boolean, choice, number, prop, whole

COLOURS = {"black": (0, 0, 0), "white": (255, 255, 255), "red": (255, 0, 0), "green": (0, 255, 0), "blue": (0, 0, 255)}
BARS = 255 * np.array([(1, 1, 1), (1, 1, 0), (0, 1, 1), (0, 1, 0), (1, 0, 1), (1, 0, 0), (0, 0, 1)])


class TestSource(Source):
    num_buffers = prop(whole(-1), -1)
    is_live = prop(boolean, False)

    def open(self) -> None:
        self.live, self._made, self._random = self.is_live, 0, np.random.default_rng(0)

    def ticks(self, rate: Fraction) -> Iterator[tuple[int, int]]:
        """Each frame's number and time. A live source waits for that time."""
        top, bottom = 10**9 * rate.denominator, rate.numerator
        for index in itertools.count(self._made) if self.num_buffers < 0 else range(self._made, self.num_buffers):
            if self.live:
                self.runner.sleep(index * top // bottom)
                if not self.runner.playing:
                    return
            self._made += 1
            yield index, index * top // bottom


def _pattern(value: object) -> str:
    return choice("smpte", "snow", *COLOURS, "ball")("ball" if value == "18" else value)


@element("videotestsrc")
class VideoTest(TestSource):
    pattern = prop(_pattern, "smpte", live=True)

    def configure(self, caps: Caps) -> Caps:
        usual = Caps(VIDEO, "RGB", 320, 240, framerate=Fraction(30))
        self._caps = caps = self.wished.nearest(usual, "format", "width", "height", "framerate")
        formats.known(caps.format, formats.PIXELS)
        if not caps.framerate:
            raise StropError("A test picture needs a framerate above 0.")
        self._still: tuple[str, Frame] | None = None
        return caps

    def produce(self) -> Generator[Frame]:
        for index, time in self.ticks(self._caps.framerate):
            pattern = self.pattern
            if self._still is None or self._still[0] != pattern or pattern in ("ball", "snow"):
                self._still = pattern, self._frame(self._draw(pattern, index))
            yield self._still[1].at(time)

    def _draw(self, pattern: str, index: int) -> Array:
        width, height = self._caps.width, self._caps.height
        pixels = np.zeros((height, width, 3), np.uint8)
        if pattern == "ball":
            x, y = (0.5 + 0.4 * np.sin(index / 11)) * width, (0.5 + 0.4 * np.cos(index / 7)) * height
            rows, columns = np.ogrid[:height, :width]
            pixels[(columns - x) ** 2 + (rows - y) ** 2 <= max(min(width, height) / 12, 1) ** 2] = 255
        elif pattern == "snow":
            pixels[...] = self._random.integers(0, 256, (height, width, 1), np.uint8)
        else:
            pixels[...] = COLOURS.get(pattern) or BARS[np.arange(width) * len(BARS) // width]
        return pixels

    def _frame(self, pixels: Array) -> Frame:
        wanted = str(self._caps.format)
        if wanted in formats.PACKED:
            return Frame((formats.reordered(pixels, "RGB", wanted),))
        picture = formats.picture_of(Frame((pixels,)), Caps(VIDEO, "RGB"))
        return formats.holding(picture.reformat(format=formats.PIXELS[wanted]), Frame(()))


@element("audiotestsrc")
class AudioTest(TestSource):
    backlog = 64
    wave = prop(choice("sine", "square", "saw", "triangle", "silence", "white-noise"), "sine", live=True)
    freq = prop(number, 440.0, live=True)
    volume = prop(number, 0.8, live=True)
    samplesperbuffer = prop(whole(1, 1 << 24), 1024)

    def configure(self, caps: Caps) -> Caps:
        self._caps = self.wished.nearest(Caps(AUDIO, "S16LE", rate=44100, channels=1), "format", "rate", "channels")
        self._dtype = formats.array_info(self._caps).dtype
        return self._caps

    def produce(self) -> Generator[Frame]:
        count, dtype = self.samplesperbuffer, self._dtype
        for index, time in self.ticks(Fraction(self._caps.rate, count)):
            signal = np.clip(self.volume * self._signal((np.arange(count) + index * count) / self._caps.rate), -1, 1)
            if dtype.kind != "f":
                signal = np.rint(signal * (2 ** (8 * dtype.itemsize - 1) - 1)) + (128 if dtype.kind == "u" else 0)
            yield Frame((signal.astype(dtype)[:, None].repeat(self._caps.channels, 1),), time)

    def _signal(self, seconds: Array) -> Array:
        phase = seconds * self.freq % 1
        waves = {
            "sine": lambda: np.sin(2 * np.pi * phase),
            "square": lambda: np.where(phase < 0.5, 1.0, -1.0),
            "saw": lambda: 2 * ((phase + 0.5) % 1) - 1,
            "triangle": lambda: 1 - 4 * abs((phase + 0.25) % 1 - 0.5),
            "silence": lambda: 0 * phase,
            "white-noise": lambda: self._random.uniform(-1, 1, len(phase)),
        }
        wave: Callable[[], Array] = waves[self.wave]
        return wave()
