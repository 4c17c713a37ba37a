"""The counted loop. Recurrent layers are scans, and so is the loop over the pieces of a batch."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Generic, NamedTuple, TypeVar

import numpy as np

from strop.errors import ShapeError
from strop.graph.batching import vectorize
from strop.graph.core import Constant, Gradients, Graph, Input, Primitive, Pullback, Value, Values, behind_views
from strop.graph.gradient import linearize, or_zeros
from strop.graph.movement import full, moveaxis, with_batch
from strop.graph.types import Array, TensorType

T = TypeVar("T")


class Operands(NamedTuple, Generic[T]):
    carried: Sequence[T]  # handed from each step to the next
    sliced: Sequence[T]  # each step gets one position of the leading axis
    shared: Sequence[T]  # the same for every step


class Results(NamedTuple, Generic[T]):
    """Each kind is the adjoint of the same kind of operand."""

    carried: Sequence[T] = ()
    stacked: Sequence[T] = ()  # each step gives one position of the leading axis
    summed: Sequence[T] = ()  # added up over the steps


def flat(groups: Sequence[Sequence[T]]) -> list[T]:
    return list(itertools.chain.from_iterable(groups))


@dataclass(frozen=True)
class Scan(Primitive):
    """Run `body` `length` times. The body is closed: it reads nothing but its inputs and constants."""

    body: Graph
    length: int
    carried: int
    sliced: int
    stacked: int
    reverse: bool = False
    parallel: bool = False  # nothing is carried, and threads should take whole steps
    multiple = True

    def operands(self, items: Sequence[T]) -> Operands[T]:
        cut = self.carried + self.sliced
        return Operands(items[: self.carried], items[self.carried : cut], items[cut:])

    def results(self, items: Sequence[T]) -> Results[T]:
        cut = self.carried + self.stacked
        return Results(items[: self.carried], items[self.carried : cut], items[cut:])

    def infer(self, *types: TensorType) -> list[TensorType]:
        takes = self.operands([value.type for value in self.body.inputs])
        gives = self.results([value.type for value in self.body.outputs])
        expected = [*takes.carried, *map(self._stack_of, takes.sliced), *takes.shared]
        for found, wanted in zip([*types, *gives.carried], [*expected, *takes.carried], strict=True):
            if found != wanted:
                raise ShapeError(f"A loop of {self.length} steps has {found} where it needs {wanted}.")
        return [*gives.carried, *map(self._stack_of, gives.stacked), *gives.summed]

    def _stack_of(self, step: TensorType) -> TensorType:
        return step.with_shape((self.length, *step.shape))

    def evaluate(self, *arrays: Array) -> list[Array]:
        carried, sliced, shared = self.operands(arrays)
        gives = self.results(self.body.outputs)
        stacked = [np.empty((self.length, *value.shape), value.dtype) for value in gives.stacked]
        summed = [np.zeros(value.shape, value.dtype) for value in gives.summed]
        for at in range(self.length)[:: -1 if self.reverse else 1]:
            step = self.results(self.body.evaluate(*carried, *(each[at, ...] for each in sliced), *shared))
            carried = step.carried
            for stack, part in zip(stacked, step.stacked, strict=True):
                stack[at] = part
            for total, part in zip(summed, step.summed, strict=True):
                total += part
        return [*carried, *stacked, *summed]

    def batch(self, size: int, batched: Sequence[bool], *inputs: Value) -> list[Value]:
        given, has = self.operands(inputs), self.operands(batched)

        def step(carried: Sequence[Value], sliced: Sequence[Value]) -> Results[Value]:
            flags = [*[True] * self.carried, *has.sliced, *has.shared]
            return self.results(vectorize(self.body, size, flags, [*carried, *sliced, *given.shared]))

        sequences = [moveaxis(x, 0, 1) if flag else x for x, flag in zip(given.sliced, has.sliced, strict=True)]
        out = scan(step, with_batch(size, has.carried, given.carried), sequences, self.length, reverse=self.reverse)
        return [*out.carried, *(moveaxis(each, 0, 1) for each in out.stacked), *out.summed]

    def linearize(self, wanted: Sequence[bool], *inputs: Value) -> tuple[Values, Pullback]:
        """Forwards, also stack what each step's gradient needs. Backwards, scan over that in the other direction."""
        takes = self.body.inputs
        active = [value.dtype.kind == "f" and (at < self.carried or wanted[at]) for at, value in enumerate(takes)]
        outputs, pull = linearize(self.body, takes, active)
        seeds = [Input(value.type)() for value in outputs]
        step_gradients = or_zeros(pull(seeds), takes)
        saved = _saved_values(Graph(takes, outputs), Graph([*takes, *seeds], step_gradients), takes[: self.carried])
        backward = Graph([*seeds, *saved, *takes[self.carried :]], step_gradients)

        gives = self.results(outputs)
        keeping = Graph(takes, [*gives.carried, *gives.stacked, *saved, *gives.summed])
        forward = dataclasses.replace(self, body=keeping, stacked=self.stacked + len(saved))
        out = forward.results(forward.apply(*inputs))
        results = (*out.carried, *out.stacked[: self.stacked], *out.summed)
        given = self.operands(inputs)

        def pullback(upstream: Gradients) -> Gradients:
            up = self.results(or_zeros(upstream, results))

            def step(carried: Sequence[Value], sliced: Sequence[Value]) -> Results[Value]:
                ups, rest = sliced[: self.stacked], sliced[self.stacked :]
                return Results(*self.operands(backward(*carried, *ups, *up.summed, *rest, *given.shared)))

            sequences = [*up.stacked, *out.stacked[self.stacked :], *given.sliced]
            return flat(scan(step, up.carried, sequences, self.length, reverse=not self.reverse))

        return results, pullback


def _saved_values(forward: Graph, backward: Graph, carried: Sequence[Value]) -> list[Value]:
    """What `backward` reads of one forward step. Views are rebuilt from what they show rather than saved."""
    computed = {v for node in forward.nodes if node.inputs and not node.primitive.is_view for v in node.outputs}
    candidates = computed.union(carried)
    cut = Graph([*backward.inputs, *candidates], backward.outputs)
    read = [*(value for node in cut.nodes for value in node.inputs), *cut.outputs]
    return list(dict.fromkeys(value for value in read if value in candidates))


def scan(
    step: Callable[[Sequence[Value], Sequence[Value]], Results[Value]],
    initial: Sequence[Value],
    sequences: Sequence[Value],
    length: int | None = None,
    *,
    reverse: bool = False,
    parallel: bool = False,
) -> Results[Value]:
    """Loop `step(carried, sliced)` over the leading axis of `sequences`.

    `step` may use values from outside; whatever does not change from step to step is computed once, before the loop.
    """
    length = sequences[0].shape[0] if length is None else length
    carried = [Input(each.type)() for each in initial]
    slices = [Input(each.type.with_shape(each.shape[1:]))() for each in sequences]
    # A sequence that repeats one number, such as the gradient of an unused result, is that number in every step.
    seen = [
        x if whole.scalar is None else full(x.shape, whole.scalar, x.dtype)
        for x, whole in zip(slices, sequences, strict=True)
    ]
    gives = step(carried, seen)
    shared = _captured(Graph([*carried, *slices], flat(gives)))
    inputs = [*carried, *slices, *(Input(each.type)() for each in shared)]
    body = Graph(inputs, Graph([*carried, *slices, *shared], flat(gives))(*inputs))
    primitive = Scan(body, length, len(carried), len(slices), len(gives.stacked), reverse, parallel)
    return primitive.results(primitive.apply(*initial, *sequences, *shared))


def one_by_one(primitive: Primitive, batched: Sequence[bool], inputs: Sequence[Value]) -> Sequence[Value]:
    """The batching rule that is always right: a loop over the samples."""

    def step(_: Sequence[Value], sliced: Sequence[Value]) -> Results[Value]:
        parts = iter(sliced)
        operands = [next(parts) if has else x for x, has in zip(inputs, batched, strict=True)]
        return Results(stacked=primitive.apply(*operands))

    return scan(step, [], list(itertools.compress(inputs, batched))).stacked


def _captured(body: Graph) -> list[Value]:
    """The outside values that `body` reads. Views and constants stay inside, where kernels absorb them."""
    varying = body.downstream(body.inputs)
    read = [*(value for node in body.nodes if node.outputs[0] in varying for value in node.inputs), *body.outputs]
    captured: dict[Value, None] = {}
    for value in read:
        if value not in varying:
            value = behind_views(value)
            if not isinstance(value.node.primitive, Constant):
                captured[value] = None
    return list(captured)
