"""Codes of 2 and 4 bits, as ONNX Runtime's own operators pack them into bytes: lowest bits first."""

import numpy as np

from strop.graph import ops
from strop.graph.core import Value


def unpacked(packed: Value, bits: int) -> Value:
    """The numbers in each byte, along the last axis."""
    if bits == 8:
        return packed
    fields = ops.shift_right(packed[..., None], list(range(0, 8, bits))) & ((1 << bits) - 1)
    return fields.reshape(*packed.shape[:-1], -1)


def packed(codes: Value, bits: int) -> Value:
    first, *others = (ops.shift_left(codes[..., at :: 8 // bits], at * bits) for at in range(8 // bits))
    return sum(others, first)


def block_zeros(zeros: Value | None, scales: Value, bits: int) -> Value:
    """A zero point for each of `scales`. They may be packed row by row, floats, or left at the middle code."""
    if zeros is None:
        return ops.full(scales.shape, 1 << (bits - 1), np.uint8)
    zeros = zeros.reshape(*scales.shape[:-1], -1)
    return unpacked(zeros, bits)[..., : scales.shape[-1]] if zeros.dtype == np.uint8 else zeros
