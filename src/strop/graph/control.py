"""Branches and loops that are decided at run time. A loop whose number of steps is known should be a scan."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

from strop.errors import ShapeError
from strop.graph.batching import vectorize
from strop.graph.core import Constant, Gradients, Graph, Input, Primitive, Value, Values, Variable, trace
from strop.graph.gradient import linearize, or_zeros
from strop.graph.scan import one_by_one
from strop.graph.types import BOOL, Array, TensorType

FLAG = TensorType(BOOL, ())


def _types(values: Sequence[Value]) -> list[TensorType]:
    return [value.type for value in values]


def _require_types(what: str, found: Sequence[TensorType], wanted: Sequence[TensorType]) -> None:
    if list(found) != list(wanted):
        raise ShapeError(f"{what} has ({', '.join(map(str, found))}) where it needs ({', '.join(map(str, wanted))}).")


@dataclass(frozen=True)
class Cond(Primitive):
    """Run one of two closed graphs. The operands are a bool scalar, then the inputs that both graphs take."""

    then: Graph
    otherwise: Graph
    multiple = True

    def infer(self, *types: TensorType) -> list[TensorType]:
        for branch in (self.then, self.otherwise):
            _require_types("A branch", types, [FLAG, *_types(branch.inputs)])
        _require_types("The second branch", _types(self.otherwise.outputs), _types(self.then.outputs))
        return _types(self.then.outputs)

    def evaluate(self, flag: Array, *arrays: Array) -> list[Array]:
        return (self.then if flag else self.otherwise).evaluate(*arrays)

    def gradient(self, upstream: Gradients, results: Values, flag: Value, *inputs: Value) -> Gradients:
        """The branch is run again. Keeping what it computed would need room for what either branch might keep."""
        wanted = [x.dtype.kind == "f" for x in inputs]

        def backward(branch: Graph) -> list[Value]:
            return or_zeros(linearize(branch, inputs, wanted)[1](upstream), inputs)

        return [None, *cond(flag, partial(backward, self.then), partial(backward, self.otherwise))]

    def batch(self, size: int, batched: Sequence[bool], flag: Value, *inputs: Value) -> Sequence[Value]:
        if batched[0]:  # running both branches is no way out: the one not taken may index out of range
            return one_by_one(self, batched, [flag, *inputs])
        branches = (partial(vectorize, each, size, batched[1:], inputs) for each in (self.then, self.otherwise))
        return cond(flag, *branches)


@dataclass(frozen=True)
class While(Primitive):
    """Run a closed body for as long as the first carried value, a bool scalar, is true before a step.

    The operands are the carried values, then the shared ones. The body takes them all and gives the carried.
    """

    body: Graph
    carried: int
    multiple = True

    def infer(self, *types: TensorType) -> list[TensorType]:
        _require_types("A loop", types, [FLAG, *_types(self.body.inputs[1:])])
        _require_types("A loop's body", _types(self.body.outputs), types[: self.carried])
        return list(types[: self.carried])

    def evaluate(self, *arrays: Array) -> list[Array]:
        carried, shared = list(arrays[: self.carried]), arrays[self.carried :]
        while carried[0]:
            carried = self.body.evaluate(*carried, *shared)
        return carried

    def batch(self, size: int, batched: Sequence[bool], *inputs: Value) -> Sequence[Value]:
        return one_by_one(self, batched, inputs)


def with_bodies(primitive: Cond | While, change: Callable[[Graph], Graph]) -> Primitive:
    """The same branch or loop, with a pass applied to the graphs inside it."""
    if isinstance(primitive, Cond):
        return Cond(change(primitive.then), change(primitive.otherwise))
    return While(change(primitive.body), primitive.carried)


def cond(flag: Value, then: Callable[[], Sequence[Value]], otherwise: Callable[[], Sequence[Value]]) -> Values:
    """`then()` if the one element of `flag` is true, else `otherwise()`. Both may use values from outside."""
    if flag.known is not None:
        return tuple(then() if flag.known.item() else otherwise())
    start = Input(FLAG)().node.serial
    branches = [then(), otherwise()]
    shared = _older_than(start, [*branches[0], *branches[1]])
    first, second = (trace(Graph(shared, outputs), _types(shared)) for outputs in branches)
    return Cond(first, second).apply(flag.reshape(), *shared)


def while_loop(step: Callable[[Values], Sequence[Value]], initial: Sequence[Value]) -> Values:
    """Replace the values by `step(values)` while the first, a bool scalar, is true. `step` may use outside values."""
    carried = tuple(Input(each.type)() for each in initial)
    outputs = step(carried)
    shared = _older_than(carried[0].node.serial, outputs)
    takes = [*carried, *shared]
    return While(trace(Graph(takes, outputs), _types(takes)), len(carried)).apply(*initial, *shared)


def _older_than(start: int, outputs: Sequence[Value]) -> list[Value]:
    """The outside values that `outputs` read. All made since `start` is inside, as it must not run unless reached."""
    outside: list[Value] = []
    seen: set[Value] = set()
    pending = list(outputs)
    while pending:
        value = pending.pop()
        primitive = value.node.primitive
        if value in seen or isinstance(primitive, Constant):
            continue
        seen.add(value)
        if isinstance(primitive, Variable) or (value.node.serial < start and not primitive.is_view):
            outside.append(value)
        else:
            pending.extend(value.node.inputs)
    return outside
