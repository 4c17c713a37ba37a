"""Branches and loops.

Each becomes one node where its shapes stay put, and a loop whose steps can be counted becomes a scan, which trains.
Otherwise the branch that is taken is built alone, and the loop is unrolled.
"""

import itertools
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress

from strop.errors import ShapeError, StropError
from strop.formats import limits
from strop.formats.base import ContentsNeeded, answering, contents, known_contents
from strop.formats.onnx.registry import Anything, Ints, Subgraph, onnx_rule
from strop.graph import ops
from strop.graph.core import Graph, Value, Values, trace
from strop.graph.types import BOOL, INT64

# A loop that ignores the model's inputs is counted while it is imported, if it ends within this many steps.
_MOST_COUNTED = 1 << 14


def _tensors(values: Sequence[Anything]) -> Values:
    tensors = tuple(each for each in values if isinstance(each, Value))
    if len(tensors) != len(values):
        raise ShapeError("It needs tensors, but has a sequence or an empty optional.")
    return tensors


@onnx_rule("If")
def branch(condition: Value, *, then_branch: Subgraph, else_branch: Subgraph) -> Sequence[Anything]:
    if known_contents(condition) is None:
        # The branches may differ in shape, or one may not even fit inputs that never reach it.
        with suppress(StropError), answering(None):
            return ops.cond(condition, lambda: _tensors(then_branch()), lambda: _tensors(else_branch()))
    return then_branch() if contents(condition).item() else else_branch()


def _steady(body: Callable[..., Sequence[Anything]], state: Sequence[Anything], *parts: Value) -> Graph | None:
    """One graph for all steps, from the state and `parts` to the new state and more, if the types allow that."""
    with suppress(ShapeError, ContentsNeeded):
        types = [each.type for each in _tensors(state)]
        graph = trace(lambda *inputs: _tensors(body(*inputs)), [*types, *(each.type for each in parts)])
        if [each.type for each in graph.outputs[: len(types)]] == types:
            return graph
    return None


def _scanned(step: Graph, state: Sequence[Anything], sequences: Sequence[Value], length: int) -> list[Anything]:
    limits.require_tensor_size([length], 1)

    def advance(carried: Sequence[Value], sliced: Sequence[Value]) -> ops.Results[Value]:
        results = step(*carried, *sliced)
        return ops.Results(results[: len(state)], results[len(state) :])

    done = ops.scan(advance, _tensors(state), sequences, length)
    return [*done.carried, *done.stacked]


def _stacked(rows: Sequence[Sequence[Anything]], count: int) -> list[Value]:
    return [ops.stack(_tensors([row[at] for row in rows])) if rows else ops.full([0], 0) for at in range(count)]


def _deciding(step: Graph) -> list[int]:
    """The places in a loop's state that have any bearing on when it ends."""
    places: list[int] = []
    found = [0]
    while found != places:
        places = found
        readers = Graph(step.inputs, outputs := [step.outputs[at] for at in places]).readers
        found = [at for at, x in enumerate(step.inputs) if at < 2 or at in places or readers[x] or x in outputs]
    return places


def _run_while(step: Graph, state: Values, places: Sequence[int], most: int | None = None) -> Values:
    part = Graph([step.inputs[at] for at in places], [step.outputs[at] for at in places])

    def advance(values: Values) -> Values:
        going, count, *rest = part(*values)
        return going if most is None else going & (count < most), count, *rest

    return ops.while_loop(advance, [state[at] for at in places])


@onnx_rule("Loop")
def loop(
    trips: Value | None = None, condition: Value | None = None, *initial: Anything, body: Subgraph, outputs: int
) -> Sequence[Anything]:
    """The state is whether to go on, the number of steps so far, and the loop's own values."""
    zero, true = ops.constant(0, INT64), ops.constant(True)

    def within_trips(going: Value, count: Value) -> Value:
        return going if trips is None else going & (count < trips.reshape())

    def advance(_: Anything, count: Value, *values: Anything) -> list[Anything]:
        going, *results = body(count, true, *values)  # a step is reached only while the condition holds
        going = true if condition is None and trips is not None else _tensors([going])[0].reshape().astype(BOOL)
        return [within_trips(going, count + 1), count + 1, *results]

    state = [within_trips(true if condition is None else condition.reshape(), zero), zero, *initial]
    step = _steady(advance, state)
    if step is None:
        rows: list[Sequence[Anything]] = []
        while contents(_tensors(state[:1])[0]):
            limits.require_unrolled_steps(len(rows) + 1)
            results = advance(*state)  # type: ignore[arg-type]
            state, row = results[: len(state)], results[len(state) :]
            rows.append(row)
        return [*state[2:], *_stacked(rows, outputs - len(initial))]

    start, places = _tensors(state), _deciding(step)
    count = _run_while(step, start, places)[1]
    counted = known_contents(_run_while(step, start, places, _MOST_COUNTED)[1])
    if counted is not None and counted < _MOST_COUNTED:
        return _scanned(step, state, [], counted.item())[2:]
    if outputs <= len(initial):
        return _run_while(step, start, range(len(state)))[2:]
    if counted is not None and (trips is None or contents(trips).item() > limits.NODES):
        raise StropError(f"It stacks results for more than {_MOST_COUNTED:,} steps, with no trip count to bound them.")
    return _scanned(step, state, [], contents(count).item())[2:]


def _flipped(x: Value, backwards: int) -> Value:
    return x[::-1] if backwards else x


def _settings(axes: Ints, directions: Ints) -> Iterator[tuple[int, int]]:
    return zip(axes or itertools.repeat(0), directions or itertools.repeat(0), strict=False)


@onnx_rule("Scan", since=9)
def scan(
    *inputs: Value,
    body: Subgraph,
    num_scan_inputs: int,
    scan_input_axes: Ints = (),
    scan_input_directions: Ints = (),
    scan_output_axes: Ints = (),
    scan_output_directions: Ints = (),
    outputs: int,
) -> Sequence[Anything]:
    if not 0 < num_scan_inputs <= len(inputs):
        raise ShapeError(f"It cannot scan {num_scan_inputs} of its {len(inputs)} inputs.")
    carried = len(inputs) - num_scan_inputs
    state: Sequence[Anything] = inputs[:carried]
    reading = zip(inputs[carried:], _settings(scan_input_axes, scan_input_directions), strict=False)
    sequences = [_flipped(ops.moveaxis(x, axis, 0), backwards) for x, (axis, backwards) in reading]
    length = sequences[0].shape[0]
    if step := _steady(body, state, *(ops.full(x.shape[1:], 0, x.dtype) for x in sequences)):
        results = _scanned(step, state, sequences, length)
    else:
        limits.require_unrolled_steps(length)
        rows = []
        for at in range(length):
            row = body(*state, *(x[at] for x in sequences))
            state = row[:carried]
            rows.append(row[carried:])
        results = [*state, *_stacked(rows, outputs - carried)]
    writing = zip(_tensors(results[carried:]), _settings(scan_output_axes, scan_output_directions), strict=False)
    return [*results[:carried], *(ops.moveaxis(_flipped(y, backwards), 0, axis) for y, (axis, backwards) in writing)]


@onnx_rule("Scan", since=8)
def scan_each_sample(
    lengths: Value | None = None,
    *inputs: Value,
    body: Subgraph,
    num_scan_inputs: int,
    directions: Ints = (),
    outputs: int,
) -> Sequence[Value]:
    """In opset 8 every tensor has a batch axis first, and samples may be shorter than the tensors that hold them."""
    carried, total = len(inputs) - num_scan_inputs, inputs[-1].shape[1]

    def one(sample: Sequence[Value], length: int) -> Values:
        operands = [*sample[:carried], *(x[:length] for x in sample[carried:])]
        ys = _tensors(
            scan(
                *operands, body=body, num_scan_inputs=num_scan_inputs, scan_input_directions=directions, outputs=outputs
            )
        )
        return *ys[:carried], *(ops.pad(y, [(0, total - length), *[(0, 0)] * (y.ndim - 1)]) for y in ys[carried:])

    if lengths is None:
        return ops.scan(lambda _, sample: ops.Results(stacked=one(sample, total)), [], inputs).stacked
    return _stacked([one([x[at] for x in inputs], n) for at, n in enumerate(contents(lengths).tolist())], outputs)
