"""A small builder of OpenCL C over typed scalars and vectors. It is what the shared formulas write to."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from strop.backends.formulas.functions import ELEMENT_TYPES
from strop.backends.formulas.registers import Code, Reg
from strop.graph.types import BOOL, FLOAT32, INT64, DType

FLOAT16: DType = np.dtype(np.float16)
_INTEGERS = {1: "char", 2: "short", 4: "int", 8: "long"}


def stored_type(dtype: DType) -> str:
    """Types that have no arithmetic here, such as float16, are only moved, so an integer of their width will do."""
    if dtype.char in "fd":
        return "float" if dtype.char == "f" else "double"
    return "u" * (dtype.kind != "i") + _INTEGERS[dtype.itemsize]


def has_cast(source: DType, result: DType) -> bool:
    return ELEMENT_TYPES.issuperset((source, result)) or {source, result} == {FLOAT16, FLOAT32}


def _vector(scalar: str, lanes: int) -> str:
    return scalar if lanes == 1 else f"{scalar}{lanes}"


def _literal(number: Any, dtype: DType) -> str:
    if dtype == BOOL:
        return "~0u" if number else "0u"
    if dtype.char in "fd":
        real = float(dtype.type(number))
        if math.isfinite(real):
            return real.hex() + ("f" if dtype == FLOAT32 else "")
        return "NAN" if math.isnan(real) else "INFINITY" if real > 0 else "-INFINITY"
    whole = int(number) if dtype.kind in "iu" else int.from_bytes(np.array(number, dtype).tobytes(), "little")
    return f"({stored_type(dtype)}){whole % (1 << 8 * dtype.itemsize)}u{'l' * (dtype.itemsize == 8)}"


class Source(Code):
    """The body of one kernel. In a register, a bool is 32 equal bits, as a comparison of vectors gives it."""

    def __init__(self) -> None:
        self.lines: list[str] = []

    def type_name(self, dtype: DType, lanes: int) -> str:
        return _vector("uint" if dtype == BOOL else stored_type(dtype), lanes)

    def declare(self, type: str, expression: str) -> str:
        name = f"v{len(self.lines)}"
        self.lines.append(f"{type} {name} = {expression};")
        return name

    def emit(self, expression: str, dtype: DType, lanes: int = 1) -> Reg:
        return Reg(self, self.declare(self.type_name(dtype, lanes), expression), dtype, lanes)

    @contextmanager
    def loop(self, length: int, step: int) -> Iterator[str]:
        counter = f"i{len(self.lines)}"
        self.lines.append(f"for (Index {counter} = 0; {counter} < {length}; {counter} += {step}) {{")
        yield counter
        self.lines.append("}")

    def constant(self, number: Any, dtype: DType = INT64, lanes: int = 1) -> Reg:
        return Reg(self, f"(({self.type_name(dtype, lanes)})({_literal(number, dtype)}))", dtype, lanes, number)

    def binary(self, symbol: str, a: Reg, b: Reg) -> Reg:
        if symbol in ("==", "!=", "<", "<="):
            test = f"{a.name} {symbol} {b.name}"
            return self.emit(f"-({test})" if a.lanes == 1 else f"convert_uint{a.lanes}({test})", BOOL, a.lanes)
        if a.dtype.kind in "iu" and symbol in "+-*" and (a.dtype.kind == "i" or a.dtype.itemsize == 2):
            # C leaves signed overflow undefined, and makes a short scalar signed before it multiplies.
            wide = np.dtype(f"u{max(a.dtype.itemsize, 4)}")
            return self.cast(self.binary(symbol, self.cast(a, wide), self.cast(b, wide)), a.dtype)
        return self.emit(f"{a.name} {symbol} {b.name}", a.dtype, a.lanes)

    def select(self, condition: Reg, a: Reg | float, b: Reg | float) -> Reg:
        model = a if isinstance(a, Reg) else b if isinstance(b, Reg) else self.constant(0)
        mask = condition.name
        if model.lanes > 1:
            width = _INTEGERS[4 if model.dtype == BOOL else model.dtype.itemsize]
            mask = f"convert_{width}{model.lanes}(as_int{model.lanes}({mask}))"
        return self.emit(f"{mask} ? {model.like(a).name} : {model.like(b).name}", model.dtype, model.lanes)

    def convert(self, opcode: str, x: Reg, dtype: DType) -> Reg:
        function = "as" if opcode == "bitcast" else "convert"
        return self.emit(f"{function}_{self.type_name(dtype, x.lanes)}({x.name})", dtype, x.lanes)

    def cast(self, x: Reg, dtype: DType) -> Reg:
        if FLOAT16 in (x.dtype, dtype):
            return self._cast_half(x, dtype)
        if dtype == BOOL:
            return x.differs(0)
        if x.dtype == BOOL:
            x = self.emit(f"{x.name} & 1u", np.dtype(np.uint32), x.lanes)
        return self.convert("convert", x, dtype)

    def _cast_half(self, x: Reg, dtype: DType) -> Reg:
        """Every device can load and store halves, so they are converted on the way through private memory."""
        if dtype == FLOAT32:
            held = self.emit(x.name, FLOAT16, x.lanes)
            return self.emit(f"{_vector('vload_half', x.lanes)}(0, (half*)&{held.name})", dtype, x.lanes)
        held = self.emit("0", FLOAT16, x.lanes)
        self.lines.append(f"{_vector('vstore_half', x.lanes)}_rte({x.name}, 0, (half*)&{held.name});")
        return held

    def negate(self, x: Reg) -> Reg:
        return self.emit(f"-{x.name}", x.dtype, x.lanes)

    def intrinsic(self, name: str, x: Reg, *others: Reg) -> Reg:
        return self.library("rint" if name == "roundeven" else name, x, *others)

    def library(self, name: str, x: Reg, *others: Reg) -> Reg:
        return self.emit(f"{name}({', '.join(each.name for each in (x, *others))})", x.dtype, x.lanes)

    def halves(self, x: Reg) -> Sequence[Reg]:
        return [self.emit(f"{x.name}.{half}", x.dtype, x.lanes // 2) for half in ("lo", "hi")]

    def load(self, pointer: str, offset: int, dtype: DType, lanes: int, stride: int) -> Reg:
        if lanes > 1 and stride == 1:
            expression = f"vload{lanes}(0, {pointer} + {offset})"
        else:
            parts = (f"{pointer}[{offset + lane * stride}]" for lane in range(lanes if stride else 1))
            expression = f"({_vector(stored_type(dtype), lanes)})({', '.join(parts)})"
        if dtype == BOOL:
            return self.emit(f"convert_{self.type_name(BOOL, lanes)}({expression})", BOOL, lanes).differs(0)
        return self.emit(expression, dtype, lanes)

    def store(self, pointer: str, offset: int, x: Reg, stride: int) -> None:
        name = (self.cast(x, np.dtype(np.uint8)) if x.dtype == BOOL else x).name
        if x.lanes == 1:
            self.lines.append(f"{pointer}[{offset}] = {name};")
        elif stride == 1:
            self.lines.append(f"vstore{x.lanes}({name}, 0, {pointer} + {offset});")
        else:
            self.lines += [f"{pointer}[{offset + lane * stride}] = {name}.s{lane:x};" for lane in range(x.lanes)]
