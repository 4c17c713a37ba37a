"""What the shared formulas leave to LLVM: casts, and combining a vector's lanes."""

from __future__ import annotations

import numpy as np

from strop.backends.cpu.builder import Reg, builder_of, llvm_type
from strop.backends.cpu.targets import Target
from strop.backends.formulas.functions import COSTS, ELEMENT_TYPES, apply, bitcast, has_code
from strop.graph.types import BOOL, FLOAT32, INT64, DType

__all__ = ["COSTS", "ELEMENT_TYPES", "across_lanes", "apply", "bitcast", "cast", "has_cast", "has_code"]

FLOAT16: DType = np.dtype(np.float16)


def has_cast(source: DType, result: DType, target: Target) -> bool:
    if FLOAT16 in (source, result):
        return FLOAT32 in (source, result) and (target.has("f16c") or not target.is_x86)
    if result.name == "bfloat16":
        return source == FLOAT32 and target.has("avx512bf16")
    return result in ELEMENT_TYPES and (source in ELEMENT_TYPES or (source.name, result) == ("bfloat16", FLOAT32))


def _cast_halves(x: Reg, dtype: DType) -> Reg:
    """16-bit floats are held as integers, and have their own LLVM type only for the conversion."""
    code, wide = builder_of(x), llvm_type(FLOAT32, x.lanes)
    narrow = wide.replace("float", "half" if FLOAT16 in (x.dtype, dtype) else "bfloat")
    if dtype == FLOAT32:
        return code.emit(
            f"fpext {narrow} {code.emit(f'bitcast {x} to {narrow}', dtype).name} to {wide}", dtype, x.lanes
        )
    rounded = code.emit(f"fptrunc {x} to {narrow}", dtype)
    return code.emit(f"bitcast {narrow} {rounded.name} to {llvm_type(dtype, x.lanes)}", dtype, x.lanes)


def cast(x: Reg, dtype: DType) -> Reg:
    code, source = builder_of(x), x.dtype
    if not ELEMENT_TYPES.issuperset((source, dtype)):
        return _cast_halves(x, dtype)
    if dtype == BOOL:
        return x.differs(0)
    if source.kind == "f" and dtype.kind == "f":
        return code.convert("fpext" if dtype.itemsize > source.itemsize else "fptrunc", x, dtype)
    if source.kind == "f":
        # LLVM calls a float that does not fit poison. Freezing makes it some number, so an index check still holds.
        wide = INT64 if dtype.itemsize == 8 or dtype == np.uint32 else np.dtype(np.int32)
        unsigned = dtype == np.uint64
        whole = code.convert("fptoui" if unsigned else "fptosi", x, dtype if unsigned else wide)
        return cast(code.emit(f"freeze {whole}", whole.dtype, x.lanes), dtype)
    if dtype.kind == "f":
        return code.convert("sitofp" if source.kind == "i" else "uitofp", x, dtype)
    if source != BOOL and dtype.itemsize <= source.itemsize:
        return code.convert("trunc" if dtype.itemsize < source.itemsize else "bitcast", x, dtype)
    return code.convert("sext" if source.kind == "i" else "zext", x, dtype)


def rounded_high(a: Reg, b: Reg) -> Reg:
    code, lanes = builder_of(a), a.lanes
    if lanes < 4:
        return cast((cast(a, INT64) * cast(b, INT64) + (1 << 30)) >> 31, a.dtype)
    if not code.target.is_x86:
        return code.intrinsic("aarch64.neon.sqrdmulh", a, b)
    # x86 multiplies the even lanes into 64 bits. Each result is moved to where its operands were.
    pairs = [code.emit(f"bitcast {x} to {llvm_type(INT64, lanes // 2)}", INT64, lanes // 2) for x in (a, b)]
    (a_even, b_even), (a_odd, b_odd) = ([x << shift >> 32 for x in pairs] for shift in (32, 0))
    halves = (a_even * b_even + (1 << 30) >> 31, a_odd * b_odd + (1 << 30) << 1)
    even, odd = (code.emit(f"bitcast {x} to {a.type}", a.dtype, lanes) for x in halves)
    return code.shuffle(even, odd, [at + lanes * (at % 2) for at in range(lanes)])


def across_lanes(combine: str, x: Reg) -> Reg:
    """Combine a vector's lanes, halving it each time."""
    code = builder_of(x)
    while x.lanes > 2:
        half = x.lanes // 2
        x = apply(combine, code.shuffle(x, None, range(half)), code.shuffle(x, None, range(half, x.lanes)))
    return x if x.lanes == 1 else apply(combine, code.lane(x, 0), code.lane(x, 1))
