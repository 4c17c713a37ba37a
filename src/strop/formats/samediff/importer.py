"""From a FlatGraph's nodes to graph: they are checked and ordered once, then built for each set of input types.

A conditional is TensorFlow's: `switch` sends its data down one of two sides, all that reads the other side is dead,
and `merge` takes whichever input is alive. Only the side that is taken is built.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from graphlib import CycleError, TopologicalSorter
from typing import Any, NamedTuple

from strop.errors import ShapeError, StropError, UnsupportedError, within
from strop.formats.base import contents, standing_in
from strop.formats.common.halves import widen, widen_array
from strop.formats.limits import require_tensor_size
from strop.formats.samediff.arrays import decode, dtype_of
from strop.formats.samediff.messages import FlatGraph, FlatNode, IntPair, VarType
from strop.formats.samediff.rules import RULES, Call
from strop.graph.core import Value, origin
from strop.graph.types import Array

_LOOPS = ("enter", "exit", "loop_cond", "next_iteration", "while")
_NO_RESULTS = ("noop", "assert")


class Step(NamedTuple):
    name: str
    operator: str
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    awaits: tuple[str, ...]  # nodes and variables that must be alive, though they are not read
    call: Call

    @property
    def label(self) -> str:
        return f"{self.name} ({self.operator})"

    @property
    def settings(self) -> tuple[str, ...]:
        return self.inputs[1:] if self.operator == "switch" else self.inputs[RULES[self.operator].settings]


class Wiring:
    """A graph's variables by name, and its steps with producers first."""

    def __init__(self, flat: FlatGraph) -> None:
        _require_meanings(flat.nodes)
        results = {
            IntPair(node.id, at): name or (f"{_name(node)}:{at}" if at else _name(node))
            for node in flat.nodes
            for at, name in enumerate(node.output_names or [""] * (1 + (node.op_name.lower() == "switch")))
        }
        self.names = results | {
            each.id: each.name or results.get(each.id, str(each.id.first)) for each in flat.variables
        }
        if twice := [name for name, count in Counter(self.names.values()).items() if count > 1]:
            raise StropError(f"Two variables are called {twice[0]!r}.")
        sources = (each for each in flat.variables if each.variable_type != VarType.ARRAY and each.id not in results)
        self.sources = {self.names[each.id]: each for each in sources}
        outputs = defaultdict(list)
        for pair in sorted(self.names, key=lambda pair: pair.second):
            outputs[pair.first].append(self.names[pair])
        self.steps = self._in_order([self._step(node, outputs[node.id]) for node in flat.nodes])
        self.explicit = [self._named(pair) for pair in flat.outputs]

    def _named(self, pair: IntPair) -> str:
        if pair not in self.names:
            raise StropError(f"Nothing defines the variable ({pair.first}, {pair.second}).")
        return self.names[pair]

    def _step(self, node: FlatNode, outputs: Sequence[str]) -> Step:
        operator = node.op_name.lower()
        with within(f"node {_name(node)} ({operator})"):
            inputs = node.input_paired or [IntPair(first) for first in _listed(node.input)]
            call = Call(
                _listed(node.extra_integer),
                _listed(node.extra_params),
                _listed(node.extra_bools),
                _listed(node.dimensions),
                widen_array(decode(node.scalar)) if node.scalar else None,
                [dtype_of(code) for code in _listed(node.output_types) if code],
            )
            awaits = (*node.control_deps, *node.var_control_deps)
            results = () if operator in _NO_RESULTS else tuple(outputs)
            return Step(_name(node), operator, tuple(map(self._named, inputs)), results, awaits, call)

    def _awaited(self, step: Step) -> list[str]:
        """A constant that belongs to one side of a conditional passes its conditions on to its readers."""
        constants = (self.sources[name] for name in step.inputs if name in self.sources and step.operator != "merge")
        return [*step.awaits, *(name for each in constants for name in each.control_deps)]

    def _in_order(self, steps: list[Step]) -> list[Step]:
        makers = {name: at for at, step in enumerate(steps) for name in (step.name, *step.outputs)}
        makers |= {name: at for at, step in enumerate(steps) for name in step.outputs}
        known = {*self.sources, *(name for step in steps for name in step.outputs)}
        order: TopologicalSorter[int] = TopologicalSorter()
        for at, step in enumerate(steps):
            if missing := set(step.inputs) - known:
                raise StropError(f"Node {step.label} reads {min(missing)!r}, which nothing computes.")
            waits = [name for x in step.inputs if x in self.sources for name in self.sources[x].control_deps]
            needed = (*step.inputs, *step.awaits, *waits)
            order.add(at, *(makers[name] for name in needed if name in makers and name not in self.sources))
        try:
            return [steps[at]._replace(awaits=tuple(self._awaited(steps[at]))) for at in order.static_order()]
        except CycleError as error:
            raise StropError(f"The graph has a cycle through node {steps[error.args[1][0]].label}.") from None

    def unread(self) -> list[str]:
        """The results of the nodes that no other node reads, apart from those on one side of a conditional."""
        sides: dict[str, frozenset[object]] = defaultdict(frozenset)
        for step in self.steps:
            needed = [sides[name] for name in step.inputs]
            if step.operator == "merge" and needed:
                inherited = frozenset.intersection(*needed)
            else:
                inherited = frozenset().union(*needed, *(sides[name] for name in step.awaits))
            sides[step.name] = inherited
            for at, name in enumerate(step.outputs):
                sides[name] = inherited | {(step.inputs[1:], at)} if step.operator == "switch" else inherited
        read = {name for step in self.steps for name in step.inputs}
        return [y for step in self.steps if read.isdisjoint(step.outputs) for y in step.outputs if not sides[y]]

    def fixed(self, placeholders: Iterable[str]) -> set[str]:
        """What alone decides a shape or a branch. That is settled when the graph is built, so it is no weight."""
        varying = set(placeholders)
        for step in self.steps:
            if not varying.isdisjoint(step.inputs):
                varying.update(step.outputs)
        fixed = {name for step in self.steps if step.operator != "merge" for name in step.settings} - varying
        for step in reversed(self.steps):
            if not fixed.isdisjoint(step.outputs):
                fixed.update(step.inputs)
        return fixed

    def build(self, stored: Mapping[str, Value], given: Mapping[str, Value]) -> dict[str, Value]:
        """Every value that is alive, producers first."""
        given = {name: widen(x) for name, x in given.items()}
        values = {name: given[name] for name in self.sources if name in given}
        values |= {name: standing_in(given, name, x) for name, x in stored.items()}
        dead, taken = set[str](), dict[str, int]()
        for step in self.steps:
            alive = [x for x in step.inputs if x not in dead]
            if step.operator == "merge":
                alive = [x for x in alive if x not in self.sources or dead.isdisjoint(self.sources[x].control_deps)]
            results: dict[str, Value] = {}
            if (alive if step.operator == "merge" else len(alive) == len(step.inputs)) and dead.isdisjoint(step.awaits):
                if missing := [x for x in alive if x not in values]:
                    raise StropError(f"Node {step.label} needs a value for {missing[0]!r}.")
                with within(f"node {step.label}"), origin(step.label):
                    results = _apply(step, [values[x] for x in alive], taken)
            else:
                dead.add(step.name)
            values |= {name: standing_in(given, name, y) for name, y in results.items()}
            if step.operator == "switch" or step.name in dead:
                dead.update(set(step.outputs) - set(results))
        return values


def _apply(step: Step, inputs: list[Value], taken: dict[str, int]) -> dict[str, Value]:
    """`taken` has the side that each conditional took, by the scope of its nodes' names."""
    scope = step.name.rpartition("/")[0]
    try:
        if step.operator == "switch":
            data, predicate = inputs
            taken[scope] = int(bool(contents(predicate).item()))
            return {step.outputs[taken[scope]]: data}
        if step.operator == "merge":
            # Older files leave out what ties a constant to its side. TensorFlow lists the false side first.
            if len(inputs) > 1 and (scope not in taken or len(inputs) > 2):
                raise StropError("More than one of its inputs is alive.")
            return {step.outputs[0]: inputs[taken[scope] if len(inputs) > 1 else 0]}
        results = RULES[step.operator].function(step.call, *inputs)
    except (ArithmeticError, LookupError, MemoryError, TypeError, ValueError) as error:
        # Rules assume a valid node. Too few arguments and the like end up here.
        types = ", ".join(str(x.type) for x in inputs)
        raise ShapeError(f"Its arguments and inputs ({types}) do not fit together: {error}.") from error
    values = [results] if isinstance(results, Value) else list(results)
    for y in values:
        require_tensor_size(y.shape, y.dtype.itemsize)
    if len(step.call.dtypes) == len(values):
        values = [y.astype(dtype) for y, dtype in zip(values, step.call.dtypes, strict=True)]
    return dict(zip(step.outputs, map(widen, values), strict=False))


def _name(node: FlatNode) -> str:
    return node.name or str(node.id)


def _listed(vector: Array | None) -> list[Any]:
    return [] if vector is None else list(vector.tolist())


def _require_meanings(nodes: Sequence[FlatNode]) -> None:
    known = {*RULES, "switch", "merge"}
    missing = {node.op_name: _name(node) for node in nodes if node.op_name.lower() not in known}
    if missing:
        listed = ", ".join(f"{operator or 'one with no name'} (node {node!r})" for operator, node in missing.items())
        loops = any(each.lower() in _LOOPS or each.lower().startswith("tensorarray") for each in missing)
        raise UnsupportedError(
            f"Strop does not support {'loop frames, tensor arrays or any of ' * loops}these operators: {listed}.",
            remedy="Export the original model as ONNX or TFLite instead.",
        )
