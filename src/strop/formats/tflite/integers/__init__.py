"""Quantised operators on their integers, with the rounding of LiteRT's reference kernels."""

from strop.formats.tflite.integers import elementwise, products, recurrent, reductions
from strop.formats.tflite.integers.call import MOVERS, Call, on_integers, on_reals

__all__ = ["MOVERS", "Call", "elementwise", "on_integers", "on_reals", "products", "recurrent", "reductions"]
