"""The one kernel generator. A work item finds its tile, reduces in registers, then computes and writes the results."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from contextlib import ExitStack

import numpy as np

from strop.backends.formulas.functions import apply, bitcast
from strop.backends.formulas.registers import Reg
from strop.backends.opencl.code import Source, stored_type
from strop.backends.opencl.tiles import Tiling, serial_loops
from strop.compiler.steps import Nest, Term
from strop.graph.reduction import neutral
from strop.graph.types import INT64, DType

# A position inside a tile, along each loop.
Point = tuple[int, ...]


def checks_indices(nest: Nest) -> bool:
    return any(term.op in ("gather", "scatter") for term in nest.terms)


def nest_kernel(nest: Nest, tiling: Tiling) -> str:
    """All that follows a kernel's name.

    It takes a buffer and an offset for each operand. If it checks indices, it also takes the record of the first that
    was out of range, and the number to sign it with.
    """
    code, counts = Source(), tiling.counts(nest)
    spans = (sum(n * abs(stride) for n, stride in zip(nest.sizes, x.strides, strict=True)) for x in nest.accesses)
    code.lines.append(f"typedef {'int' if max(nest.points, *spans) < 1 << 30 else 'long'} Index;")
    code.lines.append(f"Index item = get_global_id(0); if (item >= {tiling.items(nest)}) return;")
    starts, below = {}, 1
    for loop, count in reversed(counts.items()):
        extent, last = tiling.extents[loop], nest.sizes[loop] - tiling.extents[loop]
        if count > 1:
            starts[loop] = code.declare("Index", f"item / {below} % {count} * {extent}")
            if last % extent:
                code.lines.append(f"if ({starts[loop]} > {last}) {starts[loop]} = {last};")
        below *= count
    pointers = _advanced(code, nest, [f"p{at} + o{at}" for at in range(len(nest.accesses))], starts)
    _work(code, nest, tiling, pointers)
    parameters = [f"global {stored_type(x.dtype)}* p{at}, long o{at}" for at, x in enumerate(nest.accesses)]
    parameters += ["global long* fault, long signature"] * checks_indices(nest)
    return "\n".join([f"({', '.join(parameters)}) {{", *code.lines, "}"])


def fill_kernel(dtype: DType) -> str:
    """Each work item fills one run. It takes the buffer, its offset, the number, the runs and how many they are."""
    bits = stored_type(np.dtype(f"u{dtype.itemsize}"))
    return f"""(global {bits}* buffer, long offset, {bits} number, global const long* runs, long count) {{
        long item = get_global_id(0); if (item >= count) return;
        global {bits}* start = buffer + offset + runs[2 * item];
        int length = runs[2 * item + 1], at = 0;
        for (; at + 16 <= length; at += 16) vstore16(({bits}16)(number), 0, start + at);
        for (; at < length; at++) start[at] = number;
    }}"""


def _advanced(code: Source, nest: Nest, pointers: Sequence[str], counters: dict[int, str]) -> list[str]:
    moved = []
    for pointer, (dtype, strides) in zip(pointers, nest.accesses, strict=True):
        steps = "".join(f" + {counter} * {strides[loop]}" for loop, counter in counters.items() if strides[loop])
        moved.append(code.declare(f"global {stored_type(dtype)}*", pointer + steps))
    return moved


def _work(code: Source, nest: Nest, tiling: Tiling, pointers: list[str]) -> None:
    (reductions, early, late), serial = nest.stages(), serial_loops(nest)
    steps = [tiling.lanes if loop == tiling.vector else 1 for loop in range(len(nest.sizes))]
    points = list(itertools.product(*(range(0, n, step) for n, step in zip(tiling.extents, steps, strict=True))))
    totals: dict[tuple[int, Point], Reg] = {}
    for at, point in itertools.product(reductions, points):
        _, dtype, _, combine = nest.terms[at]
        totals[at, point] = code.emit(
            code.constant(neutral(combine, dtype), dtype, tiling.lanes).name, dtype, tiling.lanes
        )
    with ExitStack() as loops:
        inner = pointers
        for loop in serial:
            inner = _advanced(code, nest, inner, {loop: loops.enter_context(code.loop(nest.sizes[loop], steps[loop]))})
        tile = _Tile(code, nest, inner, tiling.vector, tiling.lanes)
        for (at, point), total in totals.items():
            tile.accumulate(nest.terms[at], point, total)
        tile.write(early if reductions else late, points)
    if reductions:
        tile = _Tile(code, nest, pointers, tiling.vector, 1 if tiling.vector in serial else tiling.lanes)
        for (at, point), total in totals.items():
            while total.lanes > tile.lanes:
                total = apply(nest.terms[at].detail, *code.halves(total))
            tile.values[at, point] = total
        tile.write(late, points)


class _Tile:
    """Straight-line code. Loads are remembered by address, so overlapping windows and broadcasts are read once."""

    def __init__(self, code: Source, nest: Nest, pointers: Sequence[str], vector: int, lanes: int) -> None:
        self.code, self.nest, self.pointers, self.vector, self.lanes = code, nest, pointers, vector, lanes
        self.values: dict[tuple[int, Point], Reg] = {}
        self._loaded: dict[tuple[int, int], Reg] = {}

    def value(self, at: int, point: Point) -> Reg:
        if (at, point) not in self.values:
            self.values[at, point] = self._compute(self.nest.terms[at], point)
        return self.values[at, point]

    def _compute(self, term: Term, point: Point) -> Reg:
        code = self.code
        if term.op == "constant":
            return code.constant(np.frombuffer(term.detail, term.dtype)[0], term.dtype, self.lanes)
        if term.operand is not None:
            pointer, offset, stride = self._locate(term, point)
            if term.op == "gather":
                return code.load(pointer, offset, term.dtype, self.lanes, stride)
            if (term.operand, offset) not in self._loaded:
                self._loaded[term.operand, offset] = code.load(pointer, offset, term.dtype, self.lanes, stride)
            return self._loaded[term.operand, offset]
        operands = [self.value(each, point) for each in term.arguments]
        if term.op in ("cast", "bitcast"):
            return (code.cast if term.op == "cast" else bitcast)(operands[0], term.dtype)
        return apply(term.op, *operands)

    def _locate(self, term: Term, point: Point) -> tuple[str, int, int]:
        """A pointer, the point's offset from it, and the stride between lanes."""
        assert term.operand is not None
        (dtype, strides), pointer = self.nest.accesses[term.operand], self.pointers[term.operand]
        if term.op in ("gather", "scatter"):
            moved = f"{pointer} + {self._index(term, point)} * {term.detail.stride}"
            pointer = self.code.declare(f"global {stored_type(dtype)}*", moved)
        return pointer, sum(at * stride for at, stride in zip(point, strides, strict=True)), strides[self.vector]

    def _index(self, term: Term, point: Point) -> str:
        """One that is out of range is reported, and replaced by one that is not."""
        code, length, source = self.code, term.detail.length, self.nest.terms[term.arguments[-1]]
        pointer, offset, _ = self._locate(source, point)
        given = code.cast(code.load(pointer, offset, source.dtype, 1, 0), INT64).name
        index = code.declare(
            "long", f"{given} < 0 ? {given} + {length} : {given}" if source.dtype.kind == "i" else given
        )
        report = f"if (!fault[0]) {{ fault[0] = signature; fault[1] = {given}; fault[2] = {length}; }}"
        code.lines.append(f"if ({index} < 0 || {index} >= {length}) {{ {report} {index} = 0; }}")
        return index

    def accumulate(self, reduction: Term, point: Point, total: Reg) -> None:
        inner = self.nest.terms[reduction.arguments[0]]
        if (reduction.detail, inner.op, inner.dtype.kind) == ("add", "multiply", "f"):
            a, b = (self.value(each, point).name for each in inner.arguments)
            new = f"{a} * {b} + {total.name}"  # only within one expression may the compiler fuse them
        else:
            new = apply(reduction.detail, total, self.value(reduction.arguments[0], point)).name
        self.code.lines.append(f"{total.name} = {new};")

    def write(self, writes: Sequence[int], points: Sequence[Point]) -> None:
        """All of a point's values are computed before any is written, so a result may replace an operand."""
        terms = [self.nest.terms[at] for at in writes]
        for point in points:
            for term, value in [(term, self.value(term.arguments[0], point)) for term in terms]:
                pointer, offset, stride = self._locate(term, point)
                merge = term.detail.merge if term.op == "scatter" else "add" if term.op == "add_to" else "replace"
                if merge != "replace":
                    value = apply(merge, self.code.load(pointer, offset, value.dtype, self.lanes, stride), value)
                self.code.store(pointer, offset, value, stride)
