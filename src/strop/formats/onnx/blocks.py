"""A parsed file: steps that are matched with their rules, and can be built into graph for any input types."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from strop.errors import StropError, UnsupportedError, within
from strop.formats import limits
from strop.formats.common.halves import widen
from strop.formats.onnx.registry import Anything, Rule
from strop.graph.core import Value, origin
from strop.graph.elementwise import constant

_ANCHOR = ""  # no tensor has this name


@dataclass
class Build:
    """What all the blocks of one import share."""

    stored: Mapping[str, Value]
    steps: int = 0  # an unrolled loop builds its body many times


@dataclass(frozen=True)
class Step:
    """A node, matched with its rule. It holds no part of the file's protobuf, which would keep it all in memory."""

    label: str
    rule: Rule
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    attributes: dict[str, Any] = field(default_factory=dict)
    blocks: dict[str, Block] = field(default_factory=dict)

    @property
    def reads(self) -> set[str]:
        return self.reads_contents.union(filter(None, self.inputs))

    @property
    def reads_contents(self) -> set[str]:
        """What it reads, without the tensors of which it needs only the shape or element type."""
        own = {name for at, name in enumerate(self.inputs) if name and self.rule.reads_contents(at)}
        return own.union(*(block.captures for block in self.blocks.values()))

    def host_calls(self) -> Iterator[str]:
        if self.rule.on_host:
            yield self.label
        for block in self.blocks.values():
            yield from block.host_calls()

    def _blocks_for(self, inputs: Sequence[Anything | None]) -> Mapping[str, Block]:
        return self.blocks

    def build(self, values: dict[str, Anything], build: Build) -> None:
        inputs = [values[name] if name else None for name in self.inputs]
        build.steps += 1
        limits.require_node_count(build.steps)
        with within(f"node {self.label}"), origin(self.label):
            try:
                calls = {name: partial(block.call, build, values) for name, block in self._blocks_for(inputs).items()}
                results = self.rule(inputs, self.attributes | calls, len(self.outputs), values[_ANCHOR])
            except (ArithmeticError, LookupError, MemoryError, TypeError, ValueError) as error:
                # Rules assume a valid node. Lists of the wrong length and the like end up here.
                types = ", ".join(str(x.type) for x in inputs if isinstance(x, Value))
                raise StropError(f"Its attributes and inputs ({types}) do not fit together: {error}.") from error
            if any(self.outputs[len(results) :]):
                raise UnsupportedError(
                    f"Strop computes only its first {len(results)} output(s).", remedy="Export it without the others."
                )
            values.update((name, _kept(y)) for name, y in zip(self.outputs, results, strict=False) if name)


def _kept(y: Anything) -> Anything:
    if not isinstance(y, Value):
        return y
    limits.require_tensor_size(y.shape, y.dtype.itemsize)
    return widen(y)


@dataclass(frozen=True)
class Expansion(Step):
    """An operator that ONNX defines by a function, whose body may depend on the types of the inputs."""

    expand: Callable[[Sequence[Anything | None]], Block] = field(kw_only=True)
    bodies: dict[object, Block] = field(default_factory=dict, kw_only=True)

    def host_calls(self) -> Iterator[str]:
        """Known only once it has been built."""
        if any(any(body.host_calls()) for body in self.bodies.values()):
            yield self.label

    def _blocks_for(self, inputs: Sequence[Anything | None]) -> Mapping[str, Block]:
        key = tuple(x.type if isinstance(x, Value) else None for x in inputs)
        body = self.bodies.pop(key, None) or self.expand(inputs)
        self.bodies.clear()  # one is enough for a loop that is unrolled, and more would grow without bound
        self.bodies[key] = body
        return {"body": body}


@dataclass(frozen=True)
class Block:
    """The main graph, or a branch, a loop's body or a function inside it."""

    scope: str
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    stored: tuple[str, ...]
    captures: frozenset[str]  # the names that it reads from the graphs around it
    steps: tuple[Step, ...]

    def host_calls(self) -> Iterator[str]:
        for step in self.steps:
            yield from step.host_calls()

    def build(self, build: Build, outer: Mapping[str, Anything], *inputs: Anything) -> dict[str, Anything]:
        """Every value of the block, by name."""
        values = {name: outer[name] for name in self.captures}
        values.update((name, build.stored[self.scope + name]) for name in self.stored)
        values.update(zip(self.inputs, inputs, strict=True))
        fresh = (x for x in inputs if isinstance(x, Value) and x.known is None and x.size and not x.dtype.hasobject)
        values[_ANCHOR] = next(fresh, None) or outer.get(_ANCHOR) or constant(False)
        for step in self.steps:
            step.build(values, build)
        return values

    def call(self, build: Build, outer: Mapping[str, Anything], *inputs: Anything) -> tuple[Anything, ...]:
        build.steps += 1
        limits.require_node_count(build.steps)
        values = self.build(build, outer, *inputs)
        return tuple(values[name] for name in self.outputs)
