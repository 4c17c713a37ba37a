"""A small builder of LLVM functions over typed scalars and vectors.

It writes LLVM's text in SSA form directly. That is ten times quicker than building `llvmlite.ir` objects, and the
result needs no optimisation passes before code generation; together these set the time to a model's first step.
"""

from __future__ import annotations

import struct
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np

from strop.backends.cpu.targets import Target
from strop.backends.formulas.registers import Code
from strop.backends.formulas.registers import Reg as Reg
from strop.graph.types import BOOL, FLOAT32, INT32, INT64, DType

BYTE: DType = np.dtype(np.uint8)

_COMPARISONS = {"==": "eq", "!=": "ne", "<": "lt", "<=": "le"}
_ARITHMETIC = {"+": "add", "-": "sub", "*": "mul", "/": "div", "%": "rem"}
_BITWISE = {"&": "and", "|": "or", "^": "xor", "<<": "shl"}


def scalar_type(dtype: DType) -> str:
    """Types that have no arithmetic here, such as float16, are only moved, so an integer of their width will do."""
    if dtype.char in "fd":
        return "float" if dtype.char == "f" else "double"
    return "i1" if dtype.kind == "b" else f"i{8 * dtype.itemsize}"


def llvm_type(dtype: DType, lanes: int) -> str:
    return scalar_type(dtype) if lanes == 1 else f"<{lanes} x {scalar_type(dtype)}>"


def _literal(number: Any, dtype: DType) -> str:
    if dtype.char in "fd":
        return f"0x{struct.unpack('Q', struct.pack('d', float(dtype.type(number))))[0]:016X}"
    return str(int(number) if dtype.kind in "biu" else int.from_bytes(np.array(number, dtype).tobytes(), "little"))


class Pointer(NamedTuple):
    name: str
    dtype: DType  # of what it points to

    def __str__(self) -> str:
        return f"ptr {self.name}"

    @property
    def stored(self) -> DType:
        return BYTE if self.dtype == BOOL else self.dtype


class Builder(Code):
    """One module, built a function at a time."""

    def __init__(self, target: Target) -> None:
        self.target = target
        self.lines: list[str] = []
        self.declarations: dict[str, str] = {}
        self.label = ""
        self._count = 0

    def __str__(self) -> str:
        attributes = 'attributes #0 = { nounwind "min-legal-vector-width"="512" "prefer-vector-width"="512" }'
        return "\n".join(
            [f'target triple = "{self.target.triple}"', *self.declarations.values(), *self.lines, attributes]
        )

    def type_name(self, dtype: DType, lanes: int) -> str:
        return llvm_type(dtype, lanes)

    def fresh(self) -> str:
        self._count += 1
        return f"v{self._count}"

    def emit(self, instruction: str, dtype: DType, lanes: int = 1) -> Reg:
        name = "%" + self.fresh()
        self.lines.append(f"{name} = {instruction}")
        return Reg(self, name, dtype, lanes)

    def constant(self, number: Any, dtype: DType = INT64, lanes: int = 1) -> Reg:
        text = _literal(number, dtype)
        return Reg(self, text if lanes == 1 else f"splat ({scalar_type(dtype)} {text})", dtype, lanes, number)

    def vector(self, numbers: Sequence[Any], dtype: DType) -> Reg:
        items = ", ".join(f"{scalar_type(dtype)} {_literal(number, dtype)}" for number in numbers)
        return Reg(self, f"<{items}>", dtype, len(numbers))

    def integer(self, value: Reg | int) -> Reg:
        return value if isinstance(value, Reg) else self.constant(value)

    # Arithmetic

    def binary(self, symbol: str, a: Reg, b: Reg) -> Reg:
        kind = a.dtype.kind
        sign = "s" if kind == "i" else "u"
        if symbol in _COMPARISONS:
            test = _COMPARISONS[symbol]
            if kind == "f":
                return self.emit(f"fcmp {'u' if test == 'ne' else 'o'}{test} {a}, {b.name}", BOOL, a.lanes)
            return self.emit(f"icmp {sign if test[0] == 'l' else ''}{test} {a}, {b.name}", BOOL, a.lanes)
        if symbol == ">>":
            opcode = "ashr" if kind == "i" else "lshr"
        elif symbol in _BITWISE:
            opcode = _BITWISE[symbol]
        elif kind == "f":
            # Fusing a product into a sum is the only liberty taken with floats.
            opcode = f"f{_ARITHMETIC[symbol]} contract"
        else:
            opcode = (sign if symbol in "/%" else "") + _ARITHMETIC[symbol]
        return self.emit(f"{opcode} {a}, {b.name}", a.dtype, a.lanes)

    def select(self, condition: Reg, a: Reg | float, b: Reg | float) -> Reg:
        model = a if isinstance(a, Reg) else b if isinstance(b, Reg) else self.constant(0)
        return self.emit(f"select {condition}, {model.like(a)}, {model.like(b)}", model.dtype, model.lanes)

    def convert(self, opcode: str, x: Reg, dtype: DType) -> Reg:
        return self.emit(f"{opcode} {x} to {llvm_type(dtype, x.lanes)}", dtype, x.lanes)

    def call(self, name: str, result: tuple[DType, int] | None, *arguments: Reg | Pointer) -> Reg:
        """Call a function of this module, of LLVM or of the C library."""
        returns = llvm_type(*result) if result else "void"
        if name not in self.declarations:
            types = ", ".join(each.type if isinstance(each, Reg) else "ptr" for each in arguments)
            self.declarations[name] = f"declare {returns} @{name}({types})"
        instruction = f"call {returns} @{name}({', '.join(map(str, arguments))})"
        if result:
            return self.emit(instruction, *result)
        self.lines.append(instruction)
        return self.constant(0)

    def intrinsic(self, name: str, x: Reg, *others: Reg) -> Reg:
        return self.call(f"llvm.{name}.{mangled(x.dtype, x.lanes)}", (x.dtype, x.lanes), x, *others)

    def negate(self, x: Reg) -> Reg:
        return self.emit(f"fneg {x}", x.dtype, x.lanes)

    def library(self, name: str, x: Reg, *others: Reg) -> Reg:
        function = name + "f" * (x.dtype == FLOAT32)
        lanes = [self.call(function, (x.dtype, 1), *(self.lane(y, at) for y in (x, *others))) for at in range(x.lanes)]
        return self.from_lanes(lanes, x.lanes)

    # Lanes

    def shuffle(self, a: Reg, b: Reg | None, order: Sequence[int]) -> Reg:
        return self.emit(
            f"shufflevector {a}, {b or a.type + ' poison'}, {self.vector(order, INT32)}", a.dtype, len(order)
        )

    def splat(self, x: Reg, lanes: int) -> Reg:
        if x.lanes == lanes:
            return x
        one = self.emit(f"insertelement {llvm_type(x.dtype, lanes)} poison, {x}, i64 0", x.dtype, lanes)
        return self.emit(f"shufflevector {one}, {one.type} poison, <{lanes} x i32> zeroinitializer", x.dtype, lanes)

    def lane(self, x: Reg, at: int) -> Reg:
        return x if x.lanes == 1 else self.emit(f"extractelement {x}, i64 {at}", x.dtype)

    def from_lanes(self, scalars: Sequence[Reg], lanes: int) -> Reg:
        if lanes == 1:
            return scalars[0]
        vector = self.constant(0, scalars[0].dtype, lanes)
        for at, scalar in enumerate(scalars):
            vector = self.emit(f"insertelement {vector}, {scalar}, i64 {at}", vector.dtype, lanes)
        return vector

    def first_lanes(self, width: int, lanes: int) -> Reg:
        return self.vector([at < width for at in range(lanes)], BOOL)

    # Memory

    def offset(self, pointer: Pointer, elements: Reg | int) -> Pointer:
        if not isinstance(elements, Reg) and elements == 0:
            return pointer
        moved = self.emit(f"getelementptr {scalar_type(pointer.stored)}, {pointer}, {self.integer(elements)}", INT64)
        return Pointer(moved.name, pointer.dtype)

    def pointer(self, address: Reg, dtype: DType) -> Pointer:
        return Pointer(self.emit(f"inttoptr {address} to ptr", INT64).name, dtype)

    def address(self, pointer: Pointer) -> Reg:
        return self.emit(f"ptrtoint {pointer} to i64", INT64)

    def read(self, pointer: Pointer, at: Reg | int = 0) -> Reg:
        return self.load(self.offset(pointer, at))

    def write(self, pointer: Pointer, at: Reg | int, x: Reg | int) -> None:
        self.store(self.offset(pointer, at), self.integer(x))

    def load(self, pointer: Pointer, lanes: int = 1, width: int | None = None, stride: int = 1) -> Reg:
        """A vector whose first `width` lanes come from memory. Nothing beyond them is touched."""
        width, dtype = width or lanes, pointer.stored
        if lanes > 1 and (stride == 0 or width == 1):
            return self.splat(self.load(pointer), lanes)
        if lanes > 1 and stride != 1:
            return self.from_lanes([self.read(pointer, at * stride) for at in range(width)], lanes)
        if width < lanes and self.target.masks and width & (width - 1):
            mask, zero = self.first_lanes(width, lanes), self.constant(0, dtype, lanes)
            x = self.call(f"llvm.masked.load.{mangled(dtype, lanes)}.p0", (dtype, lanes), pointer, mask, zero)
        else:
            x = self.emit(f"load {llvm_type(dtype, width)}, {pointer}, align {dtype.itemsize}", dtype, width)
            if width < lanes:
                x = self.shuffle(x, x.like(0), [min(at, width) for at in range(lanes)])
        return x.differs(0) if pointer.dtype == BOOL else x

    def store(self, pointer: Pointer, x: Reg, width: int | None = None, stride: int = 1) -> None:
        width = width or x.lanes
        if x.lanes > 1 and (stride != 1 or width == 1):
            for at in range(width):
                self.store(self.offset(pointer, at * stride), self.lane(x, at))
            return
        if x.dtype == BOOL:
            x = self.convert("zext", x, BYTE)
        if width < x.lanes and self.target.masks and width & (width - 1):
            self.call(
                f"llvm.masked.store.{mangled(x.dtype, x.lanes)}.p0", None, x, pointer, self.first_lanes(width, x.lanes)
            )
        else:
            x = self.shuffle(x, None, range(width)) if width < x.lanes else x
            self.lines.append(f"store {x}, {pointer}, align {x.dtype.itemsize}")

    def prefetch(self, pointer: Pointer) -> None:
        """Ask for a cache line. Any address is harmless."""
        self.call("llvm.prefetch.p0", None, pointer, *(self.constant(each, INT32) for each in (0, 3, 1)))

    # Control

    @contextmanager
    def function(self, name: str, *parameters: DType | None) -> Iterator[list[Any]]:
        """Define a function that returns nothing. A parameter is an integer (None), or a pointer to that type."""
        names = ["%" + self.fresh() for _ in parameters]
        values = [
            Reg(self, n, INT64, 1) if p is None else Pointer(n, p) for n, p in zip(names, parameters, strict=True)
        ]
        self.declarations[name] = ""
        self.lines.append(f"define void @{name}({', '.join(map(str, values))}) #0 {{")
        self.begin(self.fresh())
        yield values
        self.lines += ["ret void", "}"]

    def begin(self, label: str) -> None:
        self.lines.append(f"{label}:")
        self.label = label

    def branch(self, condition: Reg, then: str, otherwise: str) -> None:
        self.lines.append(f"br {condition}, label %{then}, label %{otherwise}")

    @contextmanager
    def when(self, condition: Reg) -> Iterator[None]:
        then, after = self.fresh(), self.fresh()
        self.branch(condition, then, after)
        self.begin(then)
        yield
        self.lines.append(f"br label %{after}")
        self.begin(after)

    def repeat(self, initial: Sequence[Reg], body: Callable[[list[Reg]], tuple[Reg, Sequence[Reg]]]) -> list[Reg]:
        """A loop that runs at least once. `body` gives whether to go on, and the next values."""
        entry, top, after = self.label, self.fresh(), self.fresh()
        self.lines.append(f"br label %{top}")
        self.begin(top)
        first = len(self.lines)
        values = [self.emit("phi", x.dtype, x.lanes) for x in initial]
        again, following = body(values)
        for at, (start, end) in enumerate(zip(initial, following, strict=True)):
            self.lines[first + at] += f" {start.type} [{start.name}, %{entry}], [{end.name}, %{self.label}]"
        self.branch(again, top, after)
        self.begin(after)
        return list(following)

    def count(
        self,
        start: Reg | int,
        stop: Reg | int,
        step: int,
        body: Callable[[Reg, list[Reg]], Sequence[Reg] | None],
        carried: Sequence[Reg] = (),
    ) -> list[Reg]:
        """A counted loop, for `start < stop`. `body` takes the counter and what is carried, and gives the next."""

        def turn(values: list[Reg]) -> tuple[Reg, list[Reg]]:
            following = body(values[0], values[1:]) or []
            counter = self.emit(f"add nsw {values[0]}, {step}", INT64)
            return counter < stop, [counter, *following]

        return self.repeat([self.integer(start), *carried], turn)[1:]

    def each(self, start: Reg | int, stop: Reg | int, body: Callable[[Reg], object], step: int = 1) -> None:
        """A counted loop that may be empty, and carries nothing."""

        def turn(counter: Reg, _: list[Reg]) -> None:
            body(counter)

        with self.when(self.integer(start) < stop):
            self.count(start, stop, step, turn)


def builder_of(x: Reg) -> Builder:
    assert isinstance(x.code, Builder)
    return x.code


def mangled(dtype: DType, lanes: int) -> str:
    """A type as it is spelt in the name of an intrinsic."""
    scalar = f"f{8 * dtype.itemsize}" if dtype.char in "fd" else scalar_type(dtype)
    return scalar if lanes == 1 else f"v{lanes}{scalar}"
