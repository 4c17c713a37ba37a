"""A recurrent layer's weight gradient as one deep product after the loop, in place of a shallow one in each step."""

from __future__ import annotations

from collections.abc import Sequence

from strop.graph import ops
from strop.graph.batching import vectorize
from strop.graph.core import Graph, Value, Values, behind_views
from strop.graph.matmul import MatMul
from strop.graph.scan import Results, Scan, flat, scan

# A product that is this deep already spends little of its time on adding to the total.
_DEEP = 32


def sums_afterwards(loop: Scan, operands: Values) -> Sequence[Value] | None:
    """The loop's results, if any of its sums can be taken out of it."""
    gives = loop.results(loop.body.outputs)
    summed = gives.summed
    moved = {at: behind_views(x) for at, x in enumerate(summed) if loop.carried and _is_shallow(behind_views(x))}
    if not moved:
        return None
    given, takes = loop.operands(operands), loop.operands(loop.body.inputs)
    factors = [x for product in moved.values() for x in product.node.inputs]
    # What the loop was given, or stacks anyway, need not be stacked again.
    sources = list(dict.fromkeys(x for x in map(behind_views, factors) if x not in takes.sliced))
    stacks = list(dict.fromkeys([*map(behind_views, gives.stacked), *sources]))
    kept = [x for at, x in enumerate(summed) if at not in moved]

    def step(carried: Sequence[Value], sliced: Sequence[Value]) -> Results[Value]:
        outputs = iter(Graph(loop.body.inputs, [*gives.carried, *stacks, *kept])(*carried, *sliced, *given.shared))
        return Results(*([next(outputs) for _ in group] for group in (gives.carried, stacks, kept)))

    out = scan(step, given.carried, given.sliced, loop.length, reverse=loop.reverse)
    whole = dict(zip([*takes.sliced, *stacks], [*given.sliced, *out.stacked], strict=True))

    def for_all_steps(x: Value) -> Value:
        source = behind_views(x)
        return vectorize(Graph([source], [x]), loop.length, [True], [whole[source]])[0]

    def total(at: int) -> Value:
        a, b = map(for_all_steps, moved[at].node.inputs)
        product = ops.moveaxis(a, 0, 1).reshape(a.shape[1], -1) @ b.reshape(-1, b.shape[-1])
        return Graph([moved[at]], [summed[at]])(product)[0]

    rest = iter(out.summed)
    totals = [total(at) if at in moved else next(rest) for at in range(len(summed))]
    return flat([out.carried, list(map(for_all_steps, gives.stacked)), totals])


def _is_shallow(x: Value) -> bool:
    return isinstance(x.node.primitive, MatMul) and x.ndim == 2 and 0 < x.node.inputs[1].shape[0] < _DEEP
