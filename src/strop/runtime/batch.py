"""A model as a function of any number of samples, however its file declared the batch."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from strop.compiler.arrange import arrange_weights
from strop.compiler.independence import keeps_its_form, samples_are_independent
from strop.compiler.pieces import Split, in_pieces, measure, ranked_splits
from strop.compiler.simplify import simplify
from strop.errors import ShapeError
from strop.graph import ops
from strop.graph.batching import vectorize
from strop.graph.core import Graph, Input, Value, Values, Variable, trace
from strop.graph.scan import Results
from strop.graph.types import TensorType, replace_axis
from strop.runtime.axes import batch_axis
from strop.system.lazy import cached_property

Importer = Callable[[Sequence[TensorType]], Graph]


@dataclass(frozen=True)
class Batch:
    """One call's samples. As it stands it sends them through the file's graph together; subclasses can split them.

    Outside, tensors have the file's layouts. In `forward` and `map`, every tensor has its samples on axis 0.
    """

    importer: Importer
    types: tuple[TensorType, ...]
    samples: int
    input_axes: tuple[int | None, ...]
    whole: bool = field(default=False, kw_only=True)  # whether the backend wants many samples at once
    _forwards: dict[int, Graph] = field(default_factory=dict, init=False)

    @property
    def independent(self) -> bool:
        """Whether each sample's outputs depend on that sample alone."""
        return False

    @property
    def output_axes(self) -> Sequence[int]:
        first = next((axis for axis in self.input_axes if axis is not None), 0)
        shapes = [y.shape for y in self.importer(self.types).outputs]
        return [first if shape[first : first + 1] == (self.samples,) else 0 for shape in shapes]

    @property
    def updated(self) -> tuple[Variable, ...]:
        """The model's own state, whose new contents `map` carries."""
        return ()

    @property
    def example_samples(self) -> int:
        return 2 if self.independent else self.samples

    @cached_property
    def example(self) -> Graph:
        """`forward` on a few samples: enough to see the layers and each sample's outputs."""
        return self.forward(self.example_samples)

    def forward(self, samples: int) -> Graph:
        if samples not in self._forwards:
            self._forwards[samples] = self._trace(samples)
        return self._forwards[samples]

    def _trace(self, samples: int) -> Graph:
        types = [
            x if axis is None else x.with_shape((samples, *x.shape[:axis], *x.shape[axis + 1 :]))
            for x, axis in zip(self.types, self.input_axes, strict=True)
        ]
        graph = simplify(trace(lambda *inputs: self._apply(samples, inputs), types))
        arrange_weights(graph)
        return graph

    def splits(self, threads: int, trained: Sequence[Variable] = ()) -> dict[Split, float]:
        """The ways to send this batch through, best first, each with a rough figure for its memory."""
        if not self.independent:
            return {Split(self.samples, parallel=False): 0}
        return ranked_splits(measure(self.example, self.example_samples, trained), self.samples, threads, self.whole)

    def map(
        self,
        function: Callable[[Values, Sequence[Value]], Results[Value]],
        inputs: Sequence[Value],
        extras: Sequence[Value],
        split: Split,
    ) -> Results[Value]:
        """`function(outputs, extras)` over the whole batch, in pieces where that gives the same."""
        batched = [ops.moveaxis(x, at, 0) for x, at in zip(inputs, self.input_axes, strict=True) if at is not None]

        def piece(values: Sequence[Value]) -> Results[Value]:
            parts = iter(values)
            operands = [x if axis is None else next(parts) for x, axis in zip(inputs, self.input_axes, strict=True)]
            graph = self.forward(values[0].shape[0] if self.independent else self.samples)
            return function(graph(*operands), list(parts))

        return in_pieces(piece, [*batched, *extras], split) if self.independent else piece([*batched, *extras])

    def predict(self, inputs: Sequence[Value], threads: int) -> Sequence[Value]:
        """The model's outputs in the file's layouts."""
        if self.samples == 1 or not self.independent:
            graph = self.importer(self.types)
            arrange_weights(graph)
            return graph(*inputs)
        outputs = self.map(
            lambda outputs, _: Results(stacked=outputs), inputs, (), next(iter(self.splits(threads)))
        ).stacked
        return [ops.moveaxis(y, 0, axis) for y, axis in zip(outputs, self.output_axes, strict=True)]

    def imported(self, samples: int) -> Graph:
        """The file's own graph for this many samples."""
        pairs = zip(self.types, self.input_axes, strict=True)
        return self.importer([x if at is None else x.with_shape(replace_axis(x.shape, at, samples)) for x, at in pairs])

    def _apply(self, samples: int, inputs: Sequence[Value]) -> Sequence[Value]:
        operands = [ops.moveaxis(x, 0, axis) if axis else x for x, axis in zip(inputs, self.input_axes, strict=True)]
        outputs = self.imported(samples)(*operands)
        return [ops.moveaxis(y, axis, 0) if axis else y for y, axis in zip(outputs, self.output_axes, strict=True)]


class FreeBatch(Batch):
    """The file takes any batch size. Its graphs for 2 and 3 samples show where they go, and whether they mix."""

    @cached_property
    def growing_axes(self) -> list[int | None]:
        """The one axis of each output that follows the batch size, if there is one."""
        axes = []
        for two, three in zip(self.imported(2).outputs, self.imported(3).outputs, strict=True):
            changed = [
                (at, *pair) for at, pair in enumerate(zip(two.shape, three.shape, strict=False)) if len({*pair}) > 1
            ]
            axes.append(changed[0][0] if len(changed) == 1 and changed[0][1:] == (2, 3) else None)
        return axes

    @property
    def output_axes(self) -> Sequence[int]:
        return [axis or 0 for axis in self.growing_axes]

    @cached_property
    def independent(self) -> bool:
        if None in self.growing_axes:
            return False
        shared = [Input(x)() for x in self.types]

        def of_samples(count: int) -> Graph:
            graph = self.forward(count)
            inputs = [s if at is None else x for x, s, at in zip(graph.inputs, shared, self.input_axes, strict=True)]
            return Graph([x for x in inputs if x not in shared], graph(*inputs))

        if not samples_are_independent(of_samples(2), of_samples(3)):
            return False
        return self.samples <= 3 or keeps_its_form(of_samples(3), of_samples(self.samples))

    @cached_property
    def _keeps_one_sample(self) -> bool:
        """Whether one sample goes through as several do. A Squeeze with no axes would take the batch axis too."""
        try:
            shapes = [y.shape for y in self.imported(1).outputs]
        except ShapeError:
            return False
        pairs = zip(self.imported(2).outputs, self.output_axes, strict=True)
        return shapes == [replace_axis(y.shape, axis, 1) for y, axis in pairs]

    def _apply(self, samples: int, inputs: Sequence[Value]) -> Sequence[Value]:
        if samples > 1 or not self.independent or self._keeps_one_sample:
            return super()._apply(samples, inputs)
        pairs = zip(inputs, self.input_axes, strict=True)
        twice = [x if axis is None else ops.broadcast_to(x, (2, *x.shape[1:])) for x, axis in pairs]
        return [y[:1] for y in super()._apply(2, twice)]


class VectorizedBatch(Batch):
    """The file takes one sample, constant reshapes and all, and the batching transform makes it take many."""

    @property
    def independent(self) -> bool:
        return any(axis is not None for axis in self.input_axes)

    @property
    def output_axes(self) -> Sequence[int]:
        return [axis or 0 for axis in self._unit_axes]

    @cached_property
    def _unit_axes(self) -> list[int | None]:
        """Each output's batch axis. Where the exporter squeezed it away, the samples get a new first axis."""

        def axis_of(y: Value) -> int | None:
            if 1 in self.input_axes and y.ndim >= 3 and y.shape[1] == 1:
                # A recurrent layer's sequence is [time, directions, batch, width].
                return 2 if y.ndim == 4 and y.shape[2] == 1 else 1
            return batch_axis(y.shape, 1)

        return [axis_of(y) for y in self.imported(1).outputs]

    def _apply(self, samples: int, inputs: Sequence[Value]) -> Sequence[Value]:
        graph = self.imported(1)
        batched = [axis is not None for axis in self.input_axes]
        stacks = [
            x.reshape(samples, *one.shape) if has else x
            for x, one, has in zip(inputs, graph.inputs, batched, strict=True)
        ]
        return [
            y if axis is None else y.reshape(*y.shape[: axis + 1], *y.shape[axis + 2 :])
            for y, axis in zip(vectorize(graph, samples, batched, stacks), self._unit_axes, strict=True)
        ]
