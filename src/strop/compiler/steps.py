"""What a fused program is made of: buffers, and steps that read and write them."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from strop.compiler.layout import Layout
from strop.compiler.lowering.primitives import Matrix
from strop.graph.core import Node, Variable
from strop.graph.types import Array, DType


@dataclass(eq=False)
class Buffer:
    """Flat memory. Unless it is one of the kinds below, it is planned into the arena."""

    dtype: DType
    size: int
    block: Block  # its contents change no more often than this block runs

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    @property
    def root(self) -> Buffer:
        """The buffer that owns the memory."""
        return self


@dataclass(eq=False)
class Alias(Buffer):
    """The memory of `parent`, read as another element type."""

    parent: Buffer

    @property
    def root(self) -> Buffer:
        return self.parent.root


@dataclass(eq=False)
class Stored(Buffer):
    """A constant or a variable."""

    source: Array | Variable


@dataclass(eq=False)
class Argument(Buffer):
    """An input or a result: the caller's array number `position`."""

    position: int


@dataclass(eq=False)
class Cursor(Buffer):
    """A window on `parent` that moves with a loop's step, or with the thread that takes the step."""

    parent: Buffer
    per_step: int = 0
    per_thread: int = 0


class View(NamedTuple):
    buffer: Buffer
    layout: Layout


class Access(NamedTuple):
    """How a nest walks one operand: a stride for each loop."""

    dtype: DType
    strides: tuple[int, ...]


class Indexing(NamedTuple):
    operand: int
    length: int  # of the indexed axis
    stride: int
    merge: str = ""  # how a scatter combines the old and the new


class Mixing(NamedTuple):
    passes: tuple[tuple[int, int, Matrix], ...]  # a kept loop, a reduced one, and the matrix; -1 for a loop of length 1
    guarded: bool


class Term(NamedTuple):
    """One operation of a nest. `arguments` number earlier terms.

    op            arguments         detail
    constant                        the number, as its bytes
    load                            the operand's number
    gather        index             an Indexing
    reduce        term              how to combine, or a Mixing
    store, add_to term              operand
    scatter       term, index       an Indexing
    cast, bitcast term
    any other     its operands      (the name of an elementwise function or of a dot product)
    """

    op: str
    dtype: DType
    arguments: tuple[int, ...] = ()
    detail: Any = None

    @property
    def operand(self) -> int | None:
        if self.op in ("gather", "scatter"):
            return int(self.detail.operand)
        return self.detail if self.op in ("load", "store", "add_to") else None

    @property
    def writes(self) -> bool:
        return self.op in ("store", "add_to", "scatter")

    @property
    def may_fail(self) -> bool:
        return isinstance(self.detail, Indexing) or (isinstance(self.detail, Mixing) and self.detail.guarded)


class Nest(NamedTuple):
    """Loops over `sizes` and what happens at each point: all that a kernel depends on, and so its key in a cache."""

    sizes: tuple[int, ...]
    reduced: tuple[bool, ...]
    accesses: tuple[Access, ...]
    terms: tuple[Term, ...]

    @property
    def points(self) -> int:
        return math.prod(self.sizes)

    @property
    def mixing(self) -> Mixing | None:
        return next((term.detail for term in self.terms if isinstance(term.detail, Mixing)), None)

    def loops(self, *, reduced: bool) -> list[int]:
        return [loop for loop, flag in enumerate(self.reduced) if flag == reduced]

    def needs(self, roots: list[int]) -> list[int]:
        """`roots` and the terms that they read, in order, looking no further back than a reduction."""
        needed = set(roots)
        for at in reversed(range(len(self.terms))):
            if at in needed and self.terms[at].op != "reduce":
                needed.update(self.terms[at].arguments)
        return sorted(needed)

    def stages(self) -> tuple[list[int], list[int], list[int]]:
        """The reductions; the writes made at every point; and those made once the reductions are complete."""
        reductions = [at for at, term in enumerate(self.terms) if term.op == "reduce"]
        writes = [at for at, term in enumerate(self.terms) if term.writes]
        late = [at for at in writes if not reductions or not set(reductions).isdisjoint(self.needs([at]))]
        return reductions, [at for at in writes if at not in late], late


@dataclass(eq=False)
class Step:
    origin: str
    position: float = field(default=0, kw_only=True)  # steps run in this order

    def touches(self) -> Iterator[tuple[Buffer, bool]]:
        """Each buffer that the step uses, and whether it writes to it."""
        raise NotImplementedError

    def walk(self) -> Iterator[Step]:
        """This step and those inside it."""
        yield self

    @property
    def may_fail(self) -> bool:
        """Whether it can stop a run, or keep it going for ever."""
        return False

    @property
    def commits(self) -> bool:
        """Whether it changes a variable."""
        return any(writes and isinstance(buffer, Stored) for buffer, writes in self.touches())


@dataclass(eq=False)
class Kernel(Step):
    nest: Nest
    operands: list[tuple[Buffer, int]]  # and the offset of the first point's element

    @property
    def may_fail(self) -> bool:
        return any(term.may_fail for term in self.nest.terms)

    def touches(self) -> Iterator[tuple[Buffer, bool]]:
        terms = self.nest.terms
        return ((self.operands[term.operand][0].root, term.writes) for term in terms if term.operand is not None)


@dataclass(eq=False)
class Fill(Step):
    buffer: Buffer
    value: float
    runs: Array  # rows of (start, length)
    only_gaps: bool = False  # no other step writes what this one does

    def touches(self) -> Iterator[tuple[Buffer, bool]]:
        yield self.buffer, True


@dataclass(eq=False)
class HostCall(Step):
    """A node with no kernel: its NumPy meaning runs on row-major buffers."""

    node: Node
    inputs: list[View]
    outputs: list[View]

    @property
    def may_fail(self) -> bool:
        return True

    def touches(self) -> Iterator[tuple[Buffer, bool]]:
        yield from ((view.buffer.root, False) for view in self.inputs)
        yield from ((view.buffer, True) for view in self.outputs)


@dataclass(eq=False)
class Test(Step):
    """The first step of a loop's body. It ends the loop unless the flag is as `wanted`."""

    flag: View
    wanted: bool

    @property
    def may_fail(self) -> bool:
        return True

    def touches(self) -> Iterator[tuple[Buffer, bool]]:
        yield self.flag.buffer.root, False


@dataclass(eq=False)
class Loop(Step):
    body: Block
    length: int
    reverse: bool
    threads: int  # more than one if each takes whole steps, with a body's memory of its own
    cursors: list[Cursor] = field(default_factory=list)

    def cursor(self, parent: Buffer, size: int, per_step: int = 0, per_thread: int = 0) -> Cursor:
        self.cursors.append(Cursor(parent.dtype, size, self.body, parent, per_step, per_thread))
        return self.cursors[-1]

    @property
    def may_fail(self) -> bool:
        return any(step.may_fail for step in self.body.steps)

    def walk(self) -> Iterator[Step]:
        yield self
        for step in self.body.steps:
            yield from step.walk()

    def touches(self) -> Iterator[tuple[Buffer, bool]]:
        for step in self.body.steps:
            for buffer, writes in step.touches():
                outer = buffer.parent.root if isinstance(buffer, Cursor) and buffer in self.cursors else buffer
                if outer not in self.body.buffers:
                    yield outer, writes


@dataclass(eq=False)
class Block:
    """Steps that run together. The outermost block runs only when weights change, and holds the program's own."""

    parent: Block | None
    threads: int  # how many can share each kernel
    steps: list[Step] = field(default_factory=list)
    buffers: set[Buffer] = field(default_factory=set)  # those that it must find room for

    @property
    def depth(self) -> int:
        return 0 if self.parent is None else self.parent.depth + 1

    def allocate(self, dtype: DType, size: int) -> Buffer:
        buffer = Buffer(dtype, size, self)
        self.buffers.add(buffer)
        return buffer
