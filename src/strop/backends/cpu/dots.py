"""Instructions that add to each 32-bit lane the products of the narrow numbers packed in two others."""

from __future__ import annotations

import numpy as np

from strop.backends.cpu.builder import BYTE, Reg, builder_of, llvm_type
from strop.graph.types import DType

_SHORT: DType = np.dtype(np.int16)
_FEWEST_LANES = 4


def accumulate(dot: str, total: Reg, a: Reg, b: Reg) -> Reg:
    code, lanes = builder_of(total), total.lanes
    if lanes < _FEWEST_LANES:
        widened = (code.from_lanes([code.lane(x, at) for at in range(lanes)], _FEWEST_LANES) for x in (total, a, b))
        wide = accumulate(dot, *widened)
        return code.from_lanes([code.lane(wide, at) for at in range(lanes)], lanes)
    bits, result = 32 * lanes, (total.dtype, lanes)
    a, b = (_unpacked(x, dot) for x in (a, b))
    if dot == "dot_u8_s8":
        return code.call(f"llvm.x86.avx512.vpdpbusd.{bits}", result, total, a, b)
    if dot == "dot_s8_s8":
        return code.call("llvm.aarch64.neon.sdot.v4i32.v16i8", result, total, a, b)
    if dot == "dot_bf16":
        return code.call(f"llvm.x86.avx512bf16.dpbf16ps.{bits}", result, total, a, b)
    if code.target.has("avx512vnni"):
        return code.call(f"llvm.x86.avx512.vpdpwssd.{bits}", result, total, a, b)
    name = {128: "sse2.pmadd.wd", 256: "avx2.pmadd.wd", 512: "avx512.pmaddw.d.512"}[bits]
    return total + code.call(f"llvm.x86.{name}", result, a, b)


def _unpacked(words: Reg, dot: str) -> Reg:
    dtype = BYTE if dot.endswith("8") else _SHORT
    lanes = words.lanes * 4 // dtype.itemsize
    spelling = f"<{lanes} x bfloat>" if dot == "dot_bf16" else llvm_type(dtype, lanes)
    unpacked = builder_of(words).emit(f"bitcast {words} to {spelling}", dtype, lanes)
    unpacked.type = spelling
    return unpacked
