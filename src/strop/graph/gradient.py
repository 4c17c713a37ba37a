"""Reverse-mode differentiation. It builds graph, so every backend can run the result."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import partial

from strop.errors import UnsupportedError
from strop.graph.core import Gradients, Graph, Node, Pullback, Value, Values, origin
from strop.graph.movement import Assemble, Region, full, zeros_like


class MissingGradient(UnsupportedError):
    """Some nodes that the gradient has to pass have no rule for it."""

    reasons: Mapping[Node, str]

    @staticmethod
    def at(failures: Mapping[Node, UnsupportedError]) -> MissingGradient:
        reasons = {}
        for node, error in sorted(failures.items(), key=lambda failure: failure[0].serial):
            inner = error.reasons.values() if isinstance(error, MissingGradient) else ()  # those in a loop's body
            reasons[node] = "; ".join(dict.fromkeys(inner)) or f"{node}: {str(error).rstrip('.')}"
        missing = MissingGradient(f"Cannot train through {'; nor through '.join(dict.fromkeys(reasons.values()))}.")
        missing.reasons = reasons
        return missing


def linearize(graph: Graph, inputs: Sequence[Value], wanted: Sequence[bool]) -> tuple[Values, Pullback]:
    """Apply `graph` to `inputs`; with the outputs, return a function from their gradients to the wanted inputs'."""
    active = {value for value, want in zip(graph.inputs, wanted, strict=True) if want}
    tape: list[tuple[Node, Pullback]] = []

    def record(node: Node, operands: Values) -> Values | None:
        needs = [value in active for value in node.inputs]
        inexact = [value for value in node.outputs if value.dtype.kind == "f"]
        if not (any(needs) and inexact):
            return None
        active.update(inexact)
        try:
            results, pullback = node.primitive.linearize(needs, *operands)
        except UnsupportedError as error:
            results, pullback = None, partial(_refuse, error)
        tape.append((node, pullback))
        return results

    def pull(upstream: Gradients) -> Gradients:
        shares: dict[Value, list[Value]] = {}
        failures: dict[Node, UnsupportedError] = {}

        def credit(values: Sequence[Value], gradients: Gradients) -> None:
            for value, gradient in zip(values, gradients, strict=True):
                if gradient is not None and value in active:
                    shares.setdefault(value, []).append(gradient)

        credit(graph.outputs, upstream)
        for node, pullback in reversed(tape):
            if any(value in shares for value in node.outputs):
                with origin(f"gradient of {node}"):
                    try:
                        credit(node.inputs, pullback([_total(shares.pop(value, [])) for value in node.outputs]))
                    except UnsupportedError as error:
                        failures[node] = error  # go on, to find the others
                        credit(node.inputs, [zeros_like(value) for value in node.inputs])
        if failures:
            raise MissingGradient.at(failures)
        return [_total(shares.get(value, [])) for value in graph.inputs]

    return graph.replay(inputs, record), pull


def _refuse(error: UnsupportedError, upstream: Gradients) -> Gradients:
    """A node with no gradient matters only once a gradient reaches it."""
    raise error


def value_and_gradients(loss: Value, parameters: Sequence[Value], *also: Value) -> tuple[Values, Values]:
    """`(loss, *also)` and the gradient of the sum of `loss` for each parameter.

    Use the returned values rather than those passed in: a scan is built anew, keeping what its gradient needs.
    """
    outputs, pull = linearize(Graph(parameters, [loss, *also]), parameters, [True] * len(parameters))
    gradients = pull([full(loss.shape, 1, loss.dtype), *[None] * len(also)])
    return outputs, tuple(or_zeros(gradients, parameters))


def or_zeros(gradients: Gradients, values: Sequence[Value]) -> list[Value]:
    return [zeros_like(value) if each is None else each for each, value in zip(gradients, values, strict=True)]


def _total(shares: list[Value]) -> Value | None:
    """The sum. Gradients of separate slices are put side by side instead of being padded and added."""
    placed: dict[Region, Value] = {}
    terms = []
    for share in shares:
        primitive = share.node.primitive
        if isinstance(primitive, Assemble) and primitive.fill == 0 and _apart(primitive.regions, list(placed)):
            placed.update(zip(primitive.regions, share.node.inputs, strict=True))
        else:
            terms.append(share)
    if placed:
        terms.append(Assemble(shares[0].shape, tuple(placed))(*placed.values()))
    return sum(terms[1:], terms[0]) if terms else None


def _apart(these: Sequence[Region], those: Sequence[Region]) -> bool:
    return all(any(set(a).isdisjoint(b) for a, b in zip(one, other, strict=True)) for one in these for other in those)
