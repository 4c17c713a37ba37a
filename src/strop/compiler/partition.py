"""Cut a program into stages, each for one backend, with copies and layout changes only where two sides differ."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from strop.compiler.backend import Config, OperandLayout, Program
from strop.compiler.channels import axis_order, find_images, slides_a_window
from strop.graph import ops
from strop.graph.control import Cond, While
from strop.graph.core import Graph, Input, Node, Value, Variable, trace
from strop.graph.elementwise import Pointwise
from strop.graph.scan import Scan
from strop.graph.types import TensorType

HOST = ""


class Tensor(NamedTuple):
    """One copy of a value."""

    value: Value
    order: tuple[int, ...]  # of its axes, outermost first
    memory: str = HOST  # or the name of the backend that holds it
    output: int | None = None  # which of the program's outputs it is; each has memory of its own

    @property
    def type(self) -> TensorType:
        return self.value.type.with_shape([self.value.shape[axis] for axis in self.order])


@dataclass(eq=False)
class Stage:
    backend: str
    program: Program
    reads: list[Tensor]
    writes: list[Tensor]
    nodes: list[Node]  # of the whole program's graph


class Move(NamedTuple):
    """A copy to or from a device, or else a change of layout on the host."""

    source: Tensor
    target: Tensor

    @property
    def changes_layout(self) -> bool:
        return self.source.order != self.target.order

    @property
    def reads(self) -> list[Tensor]:
        return [self.source]

    @property
    def writes(self) -> list[Tensor]:
        return [self.target]


def nested_nodes(node: Node) -> Iterator[Node]:
    """The node, and all in its bodies but their inputs and constants."""
    yield node
    primitive = node.primitive
    bodies = [primitive.body] if isinstance(primitive, Scan | While) else []
    for body in [primitive.then, primitive.otherwise] if isinstance(primitive, Cond) else bodies:
        yield from (inner for each in body.nodes if each.inputs for inner in nested_nodes(each))


def can_run(config: Config, node: Node) -> bool:
    return all(map(config.supports, nested_nodes(node)))


class Assignment:
    """The backend of each node that has one. Views, and work on weights alone, are repeated by their readers."""

    def __init__(self, graph: Graph, choose: Callable[[Node], str], configs: Mapping[str, Config]) -> None:
        varying = graph.downstream(graph.inputs)
        working = (node for node in graph.nodes if node.outputs[0] in varying and not node.primitive.is_view)
        self.backends = {node: choose(node) for node in working}
        used = [configs[name] for name in set(self.backends.values())]
        # What each value needs from a node that has a backend, or from the caller: itself, what it shows, or nothing.
        self.sources: dict[Value, Value | None] = {x: x for x in graph.inputs}
        for node in graph.nodes:
            needs = [self.sources[x] for x in node.inputs]
            cheap = node not in self.backends and (node.primitive.is_view or not any(needs))
            if not node.inputs or (cheap and used and all(can_run(config, node) for config in used)):
                self.sources |= dict.fromkeys(node.outputs, next(iter(needs), None))
            else:
                self.backends[node] = self.backends.get(node) or choose(node)
                self.sources |= {y: y for y in node.outputs}

    def needs(self, values: Sequence[Value]) -> list[Value]:
        return list(dict.fromkeys(source for x in values if (source := self.sources[x]) is not None))


@dataclass(eq=False)
class _Group:
    backend: str
    nodes: list[Node] = field(default_factory=list)
    outputs: list[int] = field(default_factory=list)  # those of the program that it computes
    takes: list[Value] = field(default_factory=list)
    layout: OperandLayout = "channels_last"


class Partition:
    """`steps` are in an order that works. Those before `commit` change no variable, so any order of need will do.

    If stages are to run `concurrently`, work that no other backend waits for is kept apart from work that one does.
    """

    def __init__(
        self, program: Program, assignment: Assignment, configs: Mapping[str, Config], concurrently: bool
    ) -> None:
        self._program, self._configs, graph = program, configs, program.graph
        self._images = find_images(graph)
        groups = _group(graph, assignment, concurrently)
        self._owners = {y: group for group in groups for node in group.nodes for y in node.outputs}
        for at, y in enumerate(graph.outputs):
            self._owners.get(assignment.sources[y] or y, groups[-1]).outputs.append(at)
        for group in groups:
            read = [*(x for node in group.nodes for x in node.inputs), *(graph.outputs[at] for at in group.outputs)]
            group.takes = [x for x in assignment.needs(read) if self._owners.get(x) is not group]
        self._choose_layouts(groups)

        self.inputs = [Tensor(x, tuple(range(x.ndim))) for x in graph.inputs]
        self.steps: list[Stage | Move] = []
        self._made = set(self.inputs)
        self._passed = {x for group in groups for x in group.takes}
        self._results: dict[int, Tensor] = {}
        for group in groups:
            self._add_stage(group, last=group is groups[-1])
        self.commit = len(self.steps) - 1 if program.updated else None
        self._add_commits()
        self.outputs = [
            self._obtain(self._results[at], self._results[at].order, HOST) for at in range(program.returned)
        ]

    def _order(self, x: Value, group: _Group | None) -> tuple[int, ...]:
        return axis_order(x, self._images.get(x) if group else None, group.layout if group else "channels_last")

    def _memory(self, backend: str) -> str:
        return HOST if self._configs[backend].on_host else backend

    def _choose_layouts(self, groups: Sequence[_Group]) -> None:
        """A stage with no window works in either layout, so it takes the one that leaves the fewest changes."""
        readers: dict[Value, list[_Group]] = {}
        touched: dict[_Group, set[Value]] = {group: set() for group in groups}
        for group in groups:
            group.layout = self._configs[group.backend].layout
            for x in group.takes:
                if x in self._images:
                    readers.setdefault(x, []).append(group)
                    touched[group].add(x)
                    touched[self._owners[x]].add(x)

        def changes(group: _Group, layout: OperandLayout, values: Sequence[Value]) -> int:
            group.layout = layout
            return sum(len({self._order(x, each) for each in (self._owners[x], *readers[x])}) - 1 for x in values)

        free = [group for group in groups if not any(map(slides_a_window, group.nodes))]
        for group in free:  # to begin with, each follows what feeds it
            fed = [self._owners[x].layout for x in group.takes if x in readers]
            group.layout = max(fed, key=fed.count, default=group.layout)
        while True:
            before = [group.layout for group in free]
            for group in free:
                choices: list[OperandLayout] = [group.layout, "channels_last", "channels_first"]
                group.layout = min(choices, key=lambda layout: changes(group, layout, list(touched[group])))
            if before == [group.layout for group in free]:
                return

    def _obtain(self, home: Tensor, order: tuple[int, ...], memory: str) -> Tensor:
        """The value in this order and memory. Each copy on the way is made once, and shared by all who need it."""
        wanted = home._replace(order=order, memory=memory)
        if wanted not in self._made:
            if memory != HOST:
                source = self._obtain(home, order, HOST)
            else:
                source = home if order == home.order else self._obtain(home, home.order, HOST)
            self.steps.append(Move(source, wanted))
            self._made.add(wanted)
        return wanted

    def _home(self, x: Value) -> Tensor:
        owner = self._owners.get(x)
        return Tensor(x, self._order(x, owner), self._memory(owner.backend) if owner else HOST)

    def _add_stage(self, group: _Group, last: bool) -> None:
        program, memory, outputs = self._program, self._memory(group.backend), self._program.graph.outputs
        reads = [self._obtain(self._home(x), self._order(x, group), memory) for x in group.takes]
        # Only the last stage may change variables, since any other may yet be followed by a fault.
        updates = [at for at in group.outputs if last and at >= program.returned]
        results = {at: Tensor(outputs[at], tuple(range(outputs[at].ndim)), memory, at) for at in group.outputs}
        results = {at: tensor for at, tensor in results.items() if at not in updates}
        writes = [self._home(y) for node in group.nodes for y in node.outputs if y in self._passed]
        writes += results.values()
        part = Graph(group.takes, [*(each.value for each in writes), *(outputs[at] for at in updates)])

        def run(*inputs: Value) -> list[Value]:
            computed = part(
                *(ops.transpose(x, np.argsort(t.order).tolist()) for x, t in zip(inputs, reads, strict=True))
            )
            return [*map(ops.transpose, computed, (each.order for each in writes)), *computed[len(writes) :]]

        updated = tuple(program.updated[at - program.returned] for at in updates)
        own = Program(trace(run, [each.type for each in reads]), updated)
        self.steps.append(Stage(group.backend, own, reads, writes, group.nodes))
        self._made.update(writes)
        self._results |= results

    def _add_commits(self) -> None:
        """New contents from earlier stages are written last, by the backend that has them."""
        program = self._program
        waiting: dict[str, dict[Variable, Tensor]] = {}
        for step in self.steps:
            for tensor in step.writes:
                if isinstance(step, Stage) and tensor.output is not None and tensor.output >= program.returned:
                    waiting.setdefault(step.backend, {})[program.updated[tensor.output - program.returned]] = tensor
        for backend, tensors in waiting.items():
            inputs = [Input(each.type)() for each in tensors.values()]
            self.steps.append(
                Stage(backend, Program(Graph(inputs, inputs), tuple(tensors)), [*tensors.values()], [], [])
            )


def _group(graph: Graph, assignment: Assignment, concurrently: bool) -> list[_Group]:
    """A node's level is how often the backend changes on the way to it, at most. A stage is one backend's level."""
    backends = assignment.backends
    nodes = [node for node in graph.nodes if node in backends]
    feeders = {node: [x.node for x in assignment.needs(node.inputs) if x.node in backends] for node in nodes}
    readers: dict[Node, list[Node]] = {node: [] for node in nodes}
    levels: dict[Node, int] = {}
    light: set[Node] = set()  # elementwise work on the program's inputs, such as an optimizer's rates
    for node in nodes:
        levels[node] = max((levels[x] + (backends[x] != backends[node]) for x in feeders[node]), default=0)
        if isinstance(node.primitive, Pointwise) and light.issuperset(feeders[node]):
            light.add(node)
        for feeder in feeders[node]:
            readers[feeder].append(node)
    keys: dict[Node, tuple[int, float, str]] = {}  # the level, the level that first waits for it, and the backend
    for node in reversed(nodes):
        level, backend, later = levels[node], backends[node], [keys[reader] for reader in readers[node]]
        if node in light and later and all(name == backend for _, _, name in later):
            keys[node] = min(later)
        else:
            waits = (due if (at, name) == (level, backend) else at for at, due, name in later)
            keys[node] = level, min(waits, default=math.inf) if concurrently else 0, backend
    groups = {key: _Group(key[2]) for key in sorted(set(keys.values()))}
    for node in nodes:
        groups[keys[node]].nodes.append(node)
    return list(groups.values())
