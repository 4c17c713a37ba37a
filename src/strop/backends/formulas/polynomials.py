"""Transcendental functions of float32 vectors. LLVM would call the C library once for each lane.

Each is within 3 units in the last place wherever its result is a normal number, and treats infinities and NaN as
NumPy does. Coefficients are fitted here, from the function itself, so there is no table to mistype.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import cache

import numpy as np

from strop.backends.formulas.registers import Reg
from strop.graph.types import FLOAT32, INT32

# ln 2 as a short head, whose products with small integers are exact, and the rest.
_LN2_HEAD = 355 / 512
_LN2_TAIL = math.log(2) - _LN2_HEAD
# Adding this to a small float leaves it, rounded, in the low bits.
_ROUNDER = 1.5 * 2**23


@cache
def _fit(function: Callable[[float], float], low: float, high: float, degree: int) -> list[float]:
    """Coefficients, highest first. Interpolating at Chebyshev's points is all but the best fit."""
    series = np.polynomial.Chebyshev.interpolate(np.vectorize(function), degree, (low, high))
    return [float(each) for each in series.convert(kind=np.polynomial.Polynomial).coef[::-1]]


def _polynomial(x: Reg, function: Callable[[float], float], low: float, high: float, degree: int) -> Reg:
    first, *rest = _fit(function, low, high, degree)
    total = x.like(first)
    for coefficient in rest:
        total = total * x + coefficient
    return total


def _at_most(x: Reg, limit: float) -> Reg:
    return x.code.select(x > limit, limit, x)  # NaN passes through


def _exp_rest(r: float) -> float:
    return 2 * (math.expm1(r) - r) / r**2 if abs(r) > 1e-5 else 1 + r / 3


def exp(x: Reg) -> Reg:
    """e^x = 2^(n-1) * 2e^r with |r| <= ln(2)/2. Using n-1 lets one power of two reach both zero and overflow."""
    code = x.code
    x = _at_most(code.select(x < -87.5, -87.5, x), 89.0)
    shifted = x * math.log2(math.e) + _ROUNDER
    n = shifted - _ROUNDER
    r = x - n * _LN2_HEAD - n * _LN2_TAIL
    doubled = (_polynomial(r, _exp_rest, -0.3466, 0.3466, 4) * r + 2) * r + 2
    return doubled * code.convert("bitcast", (code.convert("bitcast", shifted, INT32) + 126) << 23, FLOAT32)


def _log_rest(square: float) -> float:
    return 2 * (math.atanh(math.sqrt(square)) / math.sqrt(square) - 1) / square


def log(x: Reg) -> Reg:
    """ln x = e ln 2 + 2 atanh((m-1)/(m+1)), for x = 2^e * m with m between sqrt(1/2) and sqrt(2)."""
    code = x.code
    bits = code.convert("bitcast", x, INT32)
    exponent = (bits - int(np.float32(math.sqrt(0.5)).view(INT32))) >> 23
    f = code.convert("bitcast", bits - (exponent << 23), FLOAT32) - 1
    s = f / (f + 2)
    square = s * s
    e = code.convert("sitofp", exponent, FLOAT32)
    # 2s = f - f*s, and f is exact, so the division's rounding touches only the small terms.
    result = e * _LN2_HEAD + (f + (s * (square * _polynomial(square, _log_rest, 0, 0.0295, 2) - f) + e * _LN2_TAIL))
    special = code.select(x.equals(0), -math.inf, code.select(x < 0, math.nan, x))
    return code.select((x > 0) & (x < math.inf), result, special)


def log1p(x: Reg) -> Reg:
    """The quotient undoes the rounding of 1 + x."""
    u = x + 1
    return x.code.select(u.equals(1) | u.equals(math.inf), x, log(u) * (x / (u - 1)))


def _tanh_rest(square: float) -> float:
    return (math.tanh(math.sqrt(square)) / math.sqrt(square) - 1) / square


def tanh(x: Reg) -> Reg:
    code, square = x.code, x * x
    size = code.intrinsic("fabs", x)
    near = x + x * square * _polynomial(square, _tanh_rest, 0, 0.4, 4)
    far = code.intrinsic("copysign", 1 - 2 / (exp(size + size) + 1), x)
    return code.select(square < 0.4, near, far)


def _erf_rest(square: float) -> float:
    return math.erf(math.sqrt(square)) / math.sqrt(square) - 1


def _log_erfc(beyond: float) -> float:
    return math.log(math.erfc(1 + beyond))


def erf(x: Reg) -> Reg:
    """Below 1 an odd polynomial; above, 1 - e^p(x), since the logarithm of erfc is nearly a parabola."""
    code, square = x.code, x * x
    near = x + x * _polynomial(square, _erf_rest, 0, 1, 6)
    beyond = _at_most(code.intrinsic("fabs", x), 4.0) - 1
    far = code.intrinsic("copysign", 1 - exp(_polynomial(beyond, _log_erfc, 0, 3, 8)), x)
    return code.select(square < 1, near, far)


POLYNOMIALS = {"exp": exp, "log": log, "log1p": log1p, "tanh": tanh, "erf": erf}
