"""How a weight starts."""

import math
from typing import Literal

import numpy as np

from strop.graph.types import FLOAT32, Array, Shape

Initializer = Literal[
    "zeros",
    "ones",
    "none",
    "lecun_normal",
    "lecun_uniform",
    "xavier_normal",
    "xavier_uniform",
    "he_normal",
    "he_uniform",
]


def initial(initializer: Initializer, shape: Shape, random: np.random.Generator) -> Array:
    """`shape` is N:C:H:W. "none" gives zeros."""
    if initializer in ("zeros", "ones", "none"):
        return np.full(shape, initializer == "ones", FLOAT32)
    n, c, h, w = shape
    fan_in, fan_out = (c * h * w, n * h * w) if n * c > 1 else (h, w) if h > 1 else (w, w)
    family, distribution = initializer.split("_")
    fan = fan_in + fan_out if family == "xavier" else fan_in
    if distribution == "normal":
        array = random.standard_normal(shape, FLOAT32)
        array *= math.sqrt((1 if family == "lecun" else 2) / fan)
    else:
        array = random.random(shape, FLOAT32)
        array -= 0.5
        array *= 2 * math.sqrt((1 if family == "lecun" else 6) / fan)
    return array
