"""From sound clips to a model's input."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import BinaryIO

import numpy as np

from strop.data.preprocessing import Preprocessing, require_choice
from strop.data.shapes import Slot, fitted
from strop.data.wav import RATES, read_wav
from strop.errors import StropError
from strop.graph.types import Array
from strop.system.settings import require_count

MOST_VALUES = 1 << 25  # in one clip's samples, or its spectra


@dataclass(frozen=True)
class SoundPreprocessing(Preprocessing):
    """A short clip is padded with silence. Of a long one, the loudest `samples` are taken."""

    kind = "sound"
    suffixes = frozenset({".wav", ".wave", ".mp3", ".flac", ".ogg", ".opus", ".m4a"})  # all but WAV to be reported

    rate: int = 16000
    samples: int = 16000
    normalize: bool = False  # divide the clip by its maximum
    features: str = "waveform"  # or log_mel, or mfcc; the settings below are for those two
    frame: int = 480  # under a periodic Hann window; frames are not padded or centred
    hop: int = 320
    fft: int = 512
    power: int = 1  # 1 for magnitudes, 2 for their squares
    bands: int = 40  # triangles on the HTK mel scale
    low: float = 20.0
    high: float = 4000.0
    floor: float = 1e-6  # added before the logarithm
    terms: int = 10  # of the unnormalised DCT-II, divided by sqrt(2 * bands)
    time_last: bool = False
    shape: tuple[int, ...] | None = None  # of one sample of the input, if it has more axes of length 1, or is flat

    def __post_init__(self) -> None:
        require_count("rate", self.rate, RATES[0], RATES[-1])
        require_count("samples", self.samples, 1, MOST_VALUES)
        require_choice("features", self.features, ("waveform", "log_mel", "mfcc"))
        if self.features != "waveform":
            require_count("fft", self.fft, 2, 1 << 15)
            require_count("frame", self.frame, 1, min(self.fft, self.samples))
            require_count("hop", self.hop, math.ceil(self.samples * self.fft / MOST_VALUES))
            require_count("power", self.power, 1, 2)
            require_count("bands", self.bands, 1, min(self.fft, 1024))
            require_count("terms", self.terms, 1, self.bands if self.features == "mfcc" else None)
            if not (0 <= self.low < self.high <= self.rate / 2 and 0 < self.floor < math.inf):
                raise StropError("Mel bands need 0 <= low < high <= rate / 2, and a floor above 0.")
        if self.shape is not None:
            object.__setattr__(self, "shape", tuple(self.shape))
            fitted(
                self.plain_shape if len(self.shape) > 1 else (math.prod(self.plain_shape),), Slot("shape", self.shape)
            )

    @property
    def plain_shape(self) -> tuple[int, ...]:
        if self.features == "waveform":
            return (self.samples,)
        shape = (1 + (self.samples - self.frame) // self.hop, self.terms if self.features == "mfcc" else self.bands)
        return shape[::-1] if self.time_last else shape

    def decode(self, file: BinaryIO) -> Array:
        return self.from_samples(*read_wav(file))

    def from_samples(self, signal: Array, rate: int) -> Array:
        """As `load`, for one channel of floats in memory."""
        signal = _resampled(_loudest(signal, math.ceil(self.samples * rate / self.rate)), rate, self.rate)
        signal = signal[: self.samples].astype(np.float32)
        if self.normalize and signal.max() > 0:
            signal /= signal.max()
        signal = np.pad(signal, (0, self.samples - len(signal)))
        if self.features == "waveform":
            return signal
        frames = np.lib.stride_tricks.sliding_window_view(signal, self.frame)[:: self.hop]
        spectra = np.abs(np.fft.rfft(frames * np.hanning(self.frame + 1)[:-1], self.fft)) ** self.power
        # einsum stays on this thread, where BLAS would wake a pool to compete with the training step.
        values = np.log(np.einsum("tf,bf->tb", spectra, self._mel_bank) + self.floor)
        if self.features == "mfcc":
            angles = np.outer(np.arange(self.terms), np.arange(self.bands) + 0.5) * (np.pi / self.bands)
            values = np.einsum("tb,kb->tk", values, np.cos(angles)) * math.sqrt(2 / self.bands)
        return np.ascontiguousarray(values.T if self.time_last else values, np.float32)

    def finish(self, batch: Array) -> list[Array]:
        return [batch.reshape(len(batch), *(self.shape or self.plain_shape))]

    @cached_property
    def _mel_bank(self) -> Array:
        def mel(hertz: Array | float) -> Array:
            return np.asarray(1127 * np.log1p(hertz / 700))

        centres, step = np.linspace(mel(self.low), mel(self.high), self.bands + 2, retstep=True)
        distance = np.abs(mel(np.fft.rfftfreq(self.fft, 1 / self.rate)) - centres[1:-1, None])
        return np.asarray(np.maximum(0, 1 - distance / step))


def _loudest(signal: Array, length: int) -> Array:
    if len(signal) <= length:
        return signal
    energy = np.concatenate([[0], np.cumsum(signal**2, dtype=np.float64)])
    return signal[np.argmax(energy[length:] - energy[:-length]) :][:length]


def _resampled(signal: Array, rate: int, target: int) -> Array:
    """By cutting or padding the spectrum, so that nothing aliases. Silence keeps the end from wrapping to the start."""
    if rate == target:
        return signal
    period = rate // math.gcd(rate, target)
    before = period * math.ceil(2 * len(signal) / period)
    after = before * target // rate
    result = np.fft.irfft(np.fft.rfft(signal, before), after) * (after / before)
    return result[: math.ceil(len(signal) * target / rate)]
