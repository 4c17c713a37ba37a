"""Branches, loops, calls and resource variables.

State is threaded through branches and loops as further values, so that the graph stays free of side effects.
"""

import itertools
from collections.abc import Sequence
from contextlib import suppress
from typing import TYPE_CHECKING

from strop.errors import ShapeError, StropError
from strop.formats.base import ContentsNeeded, answering, contents, known_contents
from strop.formats.limits import require_unrolled_steps
from strop.formats.tflite.registry import Setting, tflite_rule
from strop.formats.tflite.schema import text
from strop.graph import ops
from strop.graph.core import Graph, Input, Value, Values
from strop.graph.types import INT32

if TYPE_CHECKING:
    from strop.formats.tflite.importer import Run

MOST_COUNTED = 1 << 14  # a loop with more steps than this stays a while loop, which has no gradient


@tflite_rule("CALL")
def call(*inputs: Value, subgraph: int, run: "Run") -> Values:
    return run.call(subgraph, inputs)


@tflite_rule("STABLEHLO_COMPOSITE")
def composite(
    *inputs: Value,
    decomposition_subgraph_index: int,
    run: "Run",
    name: bytes,
    composite_attributes: object,
    version: int,
) -> Values:
    """A named function, such as attention, that comes with its definition."""
    return run.call(decomposition_subgraph_index, inputs)


@tflite_rule("CALL_ONCE")
def call_once(*, init_subgraph_index: int) -> Values:
    """It ran when the file was opened, to give the first state."""
    return ()


def resource_name(container: bytes | None, shared_name: bytes | None) -> str:
    return f"{text(container)}:{text(shared_name)}"


@tflite_rule("VAR_HANDLE")
def variable_handle(*, run: "Run", container: bytes | None = None, shared_name: bytes | None = None) -> Value:
    return ops.constant(run.handle(resource_name(container, shared_name)), INT32)


@tflite_rule("READ_VARIABLE")
def read_variable(handle: Value, *, run: "Run") -> Value:
    name = run.resources[contents(handle).item()]
    if name not in run.state:
        raise StropError(f"The variable {name!r} is read before anything is assigned to it.")
    return run.state[name]


@tflite_rule("ASSIGN_VARIABLE")
def assign_variable(handle: Value, value: Setting, *, run: "Run") -> Values:
    run.state[run.resources[contents(handle).item()]] = value
    return ()


def _with_state(run: "Run", index: int, values: Sequence[Value]) -> Values:
    """A subgraph as a pure function, whose inputs and outputs end with the state."""
    before, cut = run.state, len(values) - len(run.state)
    run.state = dict(zip(before, values[cut:], strict=True))
    try:
        return *run.call(index, values[:cut]), *(run.state[name] for name in before)
    finally:
        run.state = before


def _keep_state(run: "Run", values: Sequence[Value]) -> Values:
    cut = len(values) - len(run.state)
    run.state = dict(zip(run.state, values[cut:], strict=True))
    return tuple(values[:cut])


@tflite_rule("IF")
def branch(flag: Value, *inputs: Value, then_subgraph_index: int, else_subgraph_index: int, run: "Run") -> Values:
    values = [*inputs, *run.state.values()]
    # Branches whose shapes differ, or depend on data, leave the runtime to find out which one is taken.
    with suppress(ContentsNeeded, ShapeError), answering(None):
        results = ops.cond(
            flag,
            lambda: _with_state(run, then_subgraph_index, values),
            lambda: _with_state(run, else_subgraph_index, values),
        )
        return _keep_state(run, results)
    return run.call(then_subgraph_index if contents(flag).item() else else_subgraph_index, inputs)


@tflite_rule("WHILE")
def loop(*inputs: Value, cond_subgraph_index: int, body_subgraph_index: int, run: "Run") -> Values:
    """A scan if a counter decides the number of steps, else a while loop. If shapes change, it is unrolled."""
    with suppress(ContentsNeeded, ShapeError), answering(None):
        values = [*inputs, *run.state.values()]
        return _keep_state(run, _rolled(run, cond_subgraph_index, body_subgraph_index, values))
    steps = 0
    while contents(run.call(cond_subgraph_index, inputs)[0]).item():
        require_unrolled_steps(steps := steps + 1)
        inputs = run.call(body_subgraph_index, inputs)
    return inputs


def _rolled(run: "Run", condition: int, body: int, values: Sequence[Value]) -> Sequence[Value]:
    # What the body hands on untouched stays outside, where its contents may be known: a bound, a handle.
    subgraph = run.subgraph(body)
    pairs = zip(subgraph.inputs, subgraph.outputs, strict=True)
    changes = [*(x is not y for x, y in pairs), *[True] * len(run.state)]

    def whole(changing: Sequence[Value]) -> list[Value]:
        parts = iter(changing)
        return [next(parts) if changed else x for x, changed in zip(values, changes, strict=True)]

    first = list(itertools.compress(values, changes))
    carried = [Input(x.type)() for x in first]
    test = Graph(carried, [_with_state(run, condition, whole(carried))[0].reshape()])
    step = Graph(carried, itertools.compress(_with_state(run, body, whole(carried)), changes))
    if [y.type for y in step.outputs] != [x.type for x in carried]:
        raise ShapeError("Its shapes change from step to step.")
    steps = _count_steps(test, step, first)
    if steps is None:

        def advance(current: Values) -> Values:
            new = step(*current[1:])
            return *test(*new), *new

        return whole(ops.while_loop(advance, [*test(*first), *first])[1:])
    return whole(ops.scan(lambda now, _: ops.Results(step(*now)), first, [], steps).carried if steps else first)


def _count_steps(test: Graph, step: Graph, first: Sequence[Value]) -> int | None:
    """Run only what the condition depends on, if that is known beforehand."""
    counters: list[int] = []
    while True:
        part = Graph(step.inputs, [*test.outputs, *(step.outputs[at] for at in counters)])
        needed = [at for at, x in enumerate(part.inputs) if part.readers[x] or x in part.outputs]
        if needed == counters:
            break
        counters = needed
    arrays = [array for at in counters if (array := known_contents(first[at])) is not None]
    if len(arrays) < len(counters) or any(isinstance(node.primitive, Input) for node in part.nodes):
        return None
    part = Graph([step.inputs[at] for at in counters], part.outputs)
    for steps in range(MOST_COUNTED):
        going, *arrays = part.evaluate(*arrays)
        if not going:
            return steps
    return None
