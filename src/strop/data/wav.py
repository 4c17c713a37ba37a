"""WAV files. The standard library's reader takes neither floats nor, before Python 3.12, the extensible header."""

import struct
from typing import BinaryIO

import numpy as np

from strop.errors import StropError
from strop.graph.types import Array

MOST_BYTES = 1 << 27
RATES = range(1000, 768_001)
_PCM, _FLOAT, _EXTENSIBLE = 1, 3, 0xFFFE
_UNKNOWN_SIZES = (0, 0x7FFFF000, 0x7FFFFFFF, 0x80000000, 0xFFFFFFFF)  # left by recorders that write to a pipe


def read_wav(file: BinaryIO) -> tuple[Array, int]:
    """The mean of the channels, from -1 to 1, and the sample rate."""
    head = file.read(12)
    if head[:4] != b"RIFF" or head[8:] != b"WAVE":
        raise StropError("It is not a WAV file.", remedy="Convert it, for example with ffmpeg.")
    rest = memoryview(file.read(MOST_BYTES + 1))
    if len(rest) > MOST_BYTES:
        raise StropError(f"It is larger than {MOST_BYTES >> 20} MB.", remedy="Cut it into clips.")
    header = rest[:0]
    while len(rest) >= 8:
        name, size = struct.unpack_from("<4sI", rest)
        if name == b"fmt ":
            header = rest[8 : 8 + size]
        elif name == b"data" and len(header) >= 16:
            if size in _UNKNOWN_SIZES:
                return _samples(header, rest[8:])
            if size <= len(rest) - 8:
                return _samples(header, rest[8 : 8 + size])
        rest = rest[8 + size + size % 2 :]
    raise StropError("It is damaged or cut short.")


def _samples(header: memoryview, data: memoryview) -> tuple[Array, int]:
    code, channels, rate, _, _, bits = struct.unpack_from("<HHIIHH", header)
    if code == _EXTENSIBLE:
        (code,) = struct.unpack_from("<H", header, 24)
    width = (bits + 7) // 8
    if width not in {_PCM: (1, 2, 3, 4), _FLOAT: (4, 8)}.get(code, ()):
        raise StropError(f"Its encoding ({code:#x}, {bits} bits) is not PCM or float.", remedy="Save it as 16-bit PCM.")
    if not channels or rate not in RATES or len(data) < channels * width:
        raise StropError(f"It holds no sound: {len(data)} bytes in {channels} channels at {rate} Hz.")
    raw = np.frombuffer(data[: len(data) - len(data) % (channels * width)], np.uint8)
    values: Array
    if code == _FLOAT:
        values = raw.view(f"<f{width}").astype(np.float32)
    elif width == 1:  # the only unsigned size
        values = (raw.astype(np.float32) - 128) / 128
    else:
        wide = np.zeros((len(raw) // width, 4), np.uint8)
        wide[:, 4 - width :] = raw.reshape(-1, width)
        values = wide.view("<i4").astype(np.float32) / 2**31
    if not np.isfinite(values).all():
        raise StropError("It holds samples that are NaN or infinite.")
    return values.reshape(-1, channels).mean(1), rate
