"""Counter-based random numbers: each is a hash of a key and a position, so none depends on the order of the work."""

import zlib
from collections.abc import Sequence

import numpy as np

from strop.graph.core import Value
from strop.graph.elementwise import constant, shift_right
from strop.graph.types import FLOAT32, DType

KEY: DType = np.dtype(np.uint32)


def scramble(x: Value) -> Value:
    """MurmurHash3's finaliser: a bijection in which each bit of `x` flips every bit of the result half the time."""
    x = (x ^ shift_right(x, 16)) * 0x85EBCA6B
    x = (x ^ shift_right(x, 13)) * 0xC2B2AE35
    return x ^ shift_right(x, 16)


def sample_keys(step: Value, samples: int) -> Value:
    """A key for each position in the batch of this step."""
    return scramble(scramble(step + 0x9E3779B9) + constant(np.arange(samples, dtype=KEY)))


def uniform(keys: Value, stream: str, shape: Sequence[int]) -> Value:
    """[samples, *shape] floats from 0 up to 1. A sample's depend on nothing but its key and the name of the stream."""
    counters = np.random.default_rng(zlib.crc32(stream.encode())).integers(1 << 32, size=shape, dtype=KEY)
    bits = scramble(keys.reshape(-1, *[1] * len(shape)) + constant(counters))
    return shift_right(bits, 8).astype(np.int32).astype(FLOAT32) * 2.0**-24
