"""Values, nodes and graphs. Calling a primitive on values adds a node; nodes never change afterwards."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, ClassVar, TypeAlias

import numpy as np

from strop.errors import ShapeError, StropError, UnsupportedError
from strop.graph.operators import Operators
from strop.graph.types import Array, DType, Shape, TensorType, aligned_empty, compact, type_of
from strop.system.deadline import check_deadline
from strop.system.lazy import cached_property

Values: TypeAlias = tuple["Value", ...]
Gradients: TypeAlias = Sequence["Value | None"]
Pullback: TypeAlias = Callable[[Gradients], Gradients]

# Larger results are computed by a backend instead of being held in the graph.
FOLD_LIMIT = 1 << 16

_origin: ContextVar[str] = ContextVar("origin", default="")
_serials = itertools.count()


@contextmanager
def origin(name: str) -> Iterator[None]:
    """Label the nodes made inside with the user's own name for them, for errors and profiles."""
    token = _origin.set(name)
    try:
        yield
    finally:
        _origin.reset(token)


class Value(Operators):
    """One result of a node. Values compare by identity."""

    __slots__ = ("node", "type")

    def __init__(self, node: Node, type: TensorType) -> None:
        self.node = node
        self.type = type

    @property
    def shape(self) -> Shape:
        return self.type.shape

    @property
    def dtype(self) -> DType:
        return self.type.dtype

    @property
    def ndim(self) -> int:
        return len(self.type.shape)

    @property
    def size(self) -> int:
        return self.type.size

    @property
    def known(self) -> Array | None:
        """The contents, if this is a constant."""
        primitive = self.node.primitive
        return primitive.array if isinstance(primitive, Constant) else None

    @property
    def scalar(self) -> Any:
        """The one number that fills this constant, or None."""
        array = self.known
        return array.flat[0] if array is not None and compact(array).size == 1 else None

    def __repr__(self) -> str:
        return f"<{self.node.primitive.title} {self.type}>"


class Node:
    """A primitive applied to values. `serial` grows with time, so it orders any graph topologically."""

    __slots__ = ("inputs", "origin", "outputs", "primitive", "serial")

    def __init__(self, primitive: Primitive, inputs: Values, types: Iterable[TensorType]) -> None:
        self.primitive = primitive
        self.inputs = inputs
        self.outputs = tuple(Value(self, each) for each in types)
        self.origin = _origin.get()
        self.serial = next(_serials)

    def __str__(self) -> str:
        return self.origin or self.primitive.title

    def evaluate(self, *arrays: Array) -> list[Array]:
        try:
            return self.primitive.compute(*arrays)
        except IndexError as error:
            raise StropError(f"{self}: {error}") from error


class Primitive:
    """An operation with its shape rule, NumPy meaning, gradient and batching rule.

    Each rule takes the operands one by one. Where `multiple` is set, results come as sequences.
    """

    multiple: ClassVar[bool] = False
    # A view only re-addresses its one operand, so it costs nothing to repeat.
    is_view: ClassVar[bool] = False

    @property
    def title(self) -> str:
        return type(self).__name__

    def infer(self, *types: Any, **_: Any) -> Any:
        """The type of the result, or a ShapeError that quotes the numbers that clash."""
        raise NotImplementedError

    def evaluate(self, *arrays: Any, **_: Any) -> Any:
        """The meaning, in NumPy."""
        raise NotImplementedError

    def gradient(self, *upstream_result_operands: Any, **_: Any) -> Gradients:
        """Given the result's gradient, the result and the operands: the gradient of each operand, or None."""
        raise UnsupportedError(f"{self.title} has no gradient.")

    def batch(self, *size_batched_operands: Any, **_: Any) -> Any:
        """Given a batch size, which operands have gained a leading batch axis, and the operands: the batched result."""
        raise UnsupportedError(f"{self.title} cannot be applied to a batch.")

    def carry_axis(self, operand: int, axis: int, types: Sequence[TensorType]) -> int | None:
        """The result's axis that `axis` of an operand becomes, if positions along it do not affect each other."""
        return None

    def linearize(self, wanted: Sequence[bool], *inputs: Value) -> tuple[Values, Pullback]:
        """Apply the primitive, and return with the results a function from their gradients to the operands'."""
        results = self.apply(*inputs)

        def pullback(upstream: Gradients) -> Gradients:
            if self.multiple:
                return self.gradient(upstream, results, *inputs)
            return self.gradient(upstream[0], results[0], *inputs)

        return results, pullback

    def compute(self, *arrays: Array) -> list[Array]:
        """`evaluate`, with the results always in a list."""
        with np.errstate(all="ignore"):
            results = self.evaluate(*arrays)
        return [np.asarray(each) for each in (results if self.multiple else [results])]

    def apply(self, *inputs: Value) -> Values:
        """Add a node. Work on constants is done at once, which is what folds shape arithmetic."""
        inferred = self.infer(*(each.type for each in inputs))
        types = inferred if self.multiple else [inferred]
        arrays = [array for each in inputs if (array := each.known) is not None]
        if inputs and len(arrays) == len(inputs) and (self.is_view or sum(t.size for t in types) <= FOLD_LIMIT):
            try:
                return tuple(Constant(each)() for each in self.compute(*arrays))
            except IndexError as error:
                raise ShapeError(f"{self.title} of constants: {error}") from error
        return Node(self, inputs, types).outputs

    def __call__(self, *inputs: Value) -> Value:
        return self.apply(*inputs)[0]


@dataclass(frozen=True, eq=False)
class Input(Primitive):
    """A value that the caller supplies."""

    type: TensorType
    name: str = ""

    def infer(self) -> TensorType:
        return self.type


@dataclass(frozen=True, eq=False)
class Constant(Primitive):
    """A value that never changes. The array may be a broadcast view."""

    array: Array

    def infer(self) -> TensorType:
        return type_of(self.array)

    def evaluate(self) -> Array:
        return self.array


class Variable(Primitive):
    """Named state that programs read and update in place: a weight, an optimizer's moment.

    Compiled programs hold the array's address, so it is written to but never replaced.
    """

    def __init__(self, name: str, array: Array) -> None:
        self.name = name
        self._array = np.require(array, requirements=["C", "A", "W"])
        self._placed = False
        self.version = 0  # grows with each change, so that what was derived from it can be refreshed
        # Set while a device has newer contents. It copies them into the array that it is given, and unsets itself.
        self.fetch: Callable[[Array], None] | None = None
        self.value = self()

    @property
    def array(self) -> Array:
        self.arrange(range(self._array.ndim))
        return self.evaluate()

    def infer(self) -> TensorType:
        return type_of(self._array)

    def evaluate(self) -> Array:
        if fetch := self.fetch:
            fetch(self._array)
        return self._array

    def arrange(self, order: Sequence[int]) -> None:
        """Store the axes in `order`, outermost first. It is too late once anyone has asked for `array`."""
        if not self._placed:
            arranged = self._array.transpose(order)
            memory = aligned_empty(arranged.nbytes).view(arranged.dtype).reshape(arranged.shape)
            memory[...] = arranged
            self._array = memory.transpose(np.argsort(order))
            self._placed = True

    def read(self) -> Array:
        return self.evaluate().copy()

    def assign(self, array: Array) -> None:
        self.evaluate()[...] = array
        changed([self])


# Replaced with each change to any variable, so that one look tells a program that it has nothing to refresh.
last_change = [object()]


def changed(variables: Iterable[Variable]) -> None:
    for variable in variables:
        variable.version += 1
    last_change[0] = object()


# Given a node and its new operands: the values that replace its results, or None to keep the primitive.
Rule: TypeAlias = Callable[[Node, Values], "Value | Sequence[Value] | None"]


class Graph:
    """All that `outputs` need, back to `inputs`. Any value can be an input: the graph is cut there."""

    def __init__(self, inputs: Iterable[Value], outputs: Iterable[Value]) -> None:
        self.inputs = tuple(inputs)
        self.outputs = tuple(outputs)

    @cached_property
    def nodes(self) -> list[Node]:
        """Producers before consumers."""
        cut = set(self.inputs)
        found: set[Node] = set()
        pending = list(self.outputs)
        while pending:
            value = pending.pop()
            if value not in cut and value.node not in found:
                found.add(value.node)
                pending.extend(value.node.inputs)
        return sorted(found, key=lambda node: node.serial)

    @cached_property
    def readers(self) -> Mapping[Value, list[Node]]:
        """The nodes that read each value, once for each use."""
        readers: dict[Value, list[Node]] = {value: [] for value in self.inputs}
        for node in self.nodes:
            readers.update({value: [] for value in node.outputs if value not in readers})
            for value in node.inputs:
                readers[value].append(node)
        return readers

    @property
    def variables(self) -> list[Variable]:
        return [node.primitive for node in self.nodes if isinstance(node.primitive, Variable)]

    def downstream(self, sources: Iterable[Value]) -> set[Value]:
        """`sources` and every value of this graph that depends on one of them."""
        reached = set(sources)
        for node in self.nodes:
            if not reached.isdisjoint(node.inputs):
                reached.update(node.outputs)
        return reached

    def replay(self, inputs: Sequence[Value], rule: Rule | None = None) -> Values:
        """Build the graph again on other inputs, letting `rule` replace nodes. Every pass is written with this."""
        new = dict(zip(self.inputs, inputs, strict=True))
        for node in self.nodes:
            operands = tuple(new[value] for value in node.inputs)
            token = _origin.set(node.origin or _origin.get())
            try:
                results = rule(node, operands) if rule else None
                if results is None:
                    results = node.outputs if operands == node.inputs else node.primitive.apply(*operands)
            finally:
                _origin.reset(token)
            for old, result in zip(node.outputs, [results] if isinstance(results, Value) else results, strict=True):
                new.setdefault(old, result)
        return tuple(new[value] for value in self.outputs)

    def __call__(self, *inputs: Value) -> Values:
        return self.replay(inputs)

    def rewrite(self, rule: Rule) -> Graph:
        if not any(value.node.inputs for value in self.inputs):
            return Graph(self.inputs, self.replay(self.inputs, rule))
        # Rules look at where their operands come from, and must not see what lies behind a cut.
        blind = trace(lambda *inputs: self.replay(inputs, rule), [value.type for value in self.inputs])
        return Graph(self.inputs, blind(*self.inputs))

    def evaluate(self, *arrays: Array) -> list[Array]:
        """Run the graph in NumPy."""
        held = dict(zip(self.inputs, arrays, strict=True))
        kept = set(self.outputs)
        for node in self.nodes:
            check_deadline()
            results = node.evaluate(*(held[value] for value in node.inputs))
            for value, result in zip(node.outputs, results, strict=True):
                held.setdefault(value, result)
            for value in set(node.inputs) - kept:
                if self.readers[value][-1] is node:
                    del held[value]
        return [held[value] for value in self.outputs]


def behind_views(x: Value) -> Value:
    while x.node.primitive.is_view:
        (x,) = x.node.inputs
    return x


def trace(function: Callable[..., Value | Sequence[Value]], types: Iterable[TensorType]) -> Graph:
    """The graph that `function` builds when it is called on inputs of these types."""
    inputs = [Input(each)() for each in types]
    outputs = function(*inputs)
    return Graph(inputs, [outputs] if isinstance(outputs, Value) else outputs)
