"""The discrete Fourier transform as matrix products, which gives it gradients and fast kernels with no more work."""

import math

import numpy as np

from strop.errors import UnsupportedError
from strop.graph import ops
from strop.graph.core import Value
from strop.graph.types import DType

# Up to this length one product beats the extra passes of splitting.
_DIRECT = 256
# A prime length cannot be split, and its table grows with the square.
_LONGEST_PRIME = 4096

Complex = tuple[Value, Value]


def _turns(rows: int, columns: int, period: int, sign: int, dtype: DType) -> Complex:
    """exp(sign 2πi row column / period). Reducing the product first keeps the angles exact."""
    angles = np.outer(np.arange(rows), np.arange(columns)) % period * (sign * 2 * math.pi / period)
    return ops.constant(np.cos(angles), dtype), ops.constant(np.sin(angles), dtype)


def _transform(real: Value, imaginary: Value | None, sign: int, bins: int) -> Complex:
    *lead, n = real.shape
    low = next(each for each in range(math.isqrt(n), 0, -1) if n % each == 0)
    if n <= _DIRECT or low == 1:
        if n > _LONGEST_PRIME:
            raise UnsupportedError(f"A Fourier transform's length has the large prime factor {n}.", remedy="Pad it.")
        cos, sin = _turns(n, bins, n, sign, real.dtype)
        if imaginary is None:
            return real @ cos, real @ sin
        return real @ cos - imaginary @ sin, real @ sin + imaginary @ cos
    # One step of Cooley and Tukey: transform the columns of a [low, high] matrix, turn each entry, then the rows.
    high = n // low

    def flip(x: Value) -> Value:
        return ops.moveaxis(x, -1, -2)

    columns = None if imaginary is None else flip(imaginary.reshape(*lead, low, high))
    a, b = map(flip, _transform(flip(real.reshape(*lead, low, high)), columns, sign, low))
    cos, sin = _turns(low, high, n, sign, real.dtype)
    a, b = (flip(x).reshape(*lead, n)[..., :bins] for x in _transform(a * cos - b * sin, a * sin + b * cos, sign, high))
    return a, b


def dft(real: Value, imaginary: Value | None = None, *, inverse: bool = False, bins: int | None = None) -> Complex:
    """The first `bins` frequencies along the last axis. The inverse divides by the length, as NumPy's does."""
    n = real.shape[-1]
    a, b = _transform(real, imaginary, 1 if inverse else -1, n if bins is None else bins)
    return (a / n, b / n) if inverse else (a, b)


def fit_length(x: Value, length: int) -> Value:
    """The last axis cut, or padded with zeros."""
    return ops.pad(x, [*[(0, 0)] * (x.ndim - 1), (0, length - x.shape[-1])])


def inverse_real_dft(real: Value, imaginary: Value, length: int) -> Value:
    """The real signal of `length` samples with this half of a spectrum."""
    bins = np.arange(length // 2 + 1)
    # Each frequency stands for its mirror image too, unless it is its own.
    weights = np.where((bins == 0) | (2 * bins == length), 1, 2)
    a, b = (fit_length(ops.multiply(fit_length(x, len(bins)), weights), length) for x in (real, imaginary))
    return dft(a, b, inverse=True)[0]
