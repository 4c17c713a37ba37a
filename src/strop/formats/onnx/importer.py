"""From nodes to graph, in two stages: a file is parsed and checked once, then built for each set of input types."""

from __future__ import annotations

import heapq
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

from onnx import AttributeProto, GraphProto, ModelProto, NodeProto, helper, numpy_helper

import strop.formats.onnx.rules  # noqa: F401 (fills the table of rules)
from strop.errors import StropError, UnsupportedError
from strop.formats.onnx.external import ExternalData, is_external
from strop.formats.onnx.protos import all_graphs, constant_tensor, domain_of, local_tensors, name_of, subgraphs
from strop.formats.onnx.registry import Rule, find_rule
from strop.formats.onnx.tensors import decode
from strop.graph.core import Value, Values, origin


@contextmanager
def within(place: str) -> Iterator[None]:
    """Say where an error happened."""
    try:
        yield
    except StropError as error:
        raise type(error)(f"{place}: {error}") from error.__cause__


@dataclass(frozen=True)
class Step:
    """A node, matched with its rule. It holds no protobuf, which would keep the whole file in memory."""

    label: str
    rule: Rule
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    attributes: dict[str, Any]
    blocks: dict[str, Block]

    @property
    def reads(self) -> set[str]:
        return self.reads_contents.union(filter(None, self.inputs))

    @property
    def reads_contents(self) -> set[str]:
        """What it reads, without the tensors of which it needs only the shape or element type."""
        own = {name for at, name in enumerate(self.inputs) if name and self.rule.reads_contents(at)}
        return own.union(*(block.captures for block in self.blocks.values()))

    def build(self, values: dict[str, Value], stored: Mapping[str, Value]) -> None:
        inputs = [values[name] if name else None for name in self.inputs]
        calls = {name: partial(block.call, stored, values) for name, block in self.blocks.items()}
        with within(f"node {self.label}"), origin(self.label):
            try:
                results = self.rule(inputs, self.attributes | calls, len(self.outputs))
            except (ArithmeticError, LookupError, MemoryError, TypeError, ValueError) as error:
                # Rules assume a valid node. Lists of the wrong length and the like end up here.
                types = ", ".join(str(x.type) for x in inputs if x is not None)
                raise StropError(f"Its attributes and inputs ({types}) do not fit together: {error}.") from error
            if any(self.outputs[len(results) :]):
                raise UnsupportedError(
                    f"Strop computes only its first {len(results)} output(s).", remedy="Export it without the others."
                )
        values.update((name, result) for name, result in zip(self.outputs, results, strict=False) if name)


@dataclass(frozen=True)
class Block:
    """The main graph, or a branch inside it."""

    scope: str
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    stored: tuple[str, ...]
    captures: frozenset[str]  # the names that it reads from the graphs around it
    steps: tuple[Step, ...]

    def build(self, stored: Mapping[str, Value], outer: Mapping[str, Value], *inputs: Value) -> dict[str, Value]:
        """Every value of the block, by name."""
        values = {name: outer[name] for name in self.captures}
        values.update((name, stored[self.scope + name]) for name in self.stored)
        values.update(zip(self.inputs, inputs, strict=True))
        for step in self.steps:
            step.build(values, stored)
        return values

    def call(self, stored: Mapping[str, Value], outer: Mapping[str, Value], *inputs: Value) -> Values:
        values = self.build(stored, outer, *inputs)
        return tuple(values[name] for name in self.outputs)


class Parser:
    """Turns a model's graphs into blocks. The names in `copies` count as stored, in place of the nodes giving them."""

    def __init__(self, model: ModelProto, copies: Mapping[str, str], external: ExternalData) -> None:
        self._graph = model.graph
        self._opsets = {domain_of(each.domain): each.version for each in model.opset_import}
        self._copies = copies
        self._external = external

    def parse(self) -> Block:
        self._require_rules()
        return self._block(self._graph, "", frozenset())

    def _rule(self, node: NodeProto) -> Rule | None:
        domain = domain_of(node.domain)
        return find_rule(domain, node.op_type, self._opsets.get(domain, 0))

    def _require_rules(self) -> None:
        missing = defaultdict(list)
        for _, graph in all_graphs(self._graph):
            for node in graph.node:
                if self._rule(node) is None:
                    missing[f"{node.domain}.{node.op_type}".lstrip(".")].append(name_of(node))
        if missing:
            listed = ", ".join(
                f"{operator} (node {nodes[0]!r}" + (f" and {len(nodes) - 1} more)" if nodes[1:] else ")")
                for operator, nodes in missing.items()
            )
            opset = f" at opset {self._opsets['']}" if "" in self._opsets else ""
            raise UnsupportedError(
                f"Strop does not support these operators{opset}: {listed}.",
                remedy="Export the float model without them, or cut them off with onnx.utils.extract_model.",
            )

    def _block(self, graph: GraphProto, scope: str, outer: frozenset[str]) -> Block:
        if graph.sparse_initializer:
            raise UnsupportedError("Strop does not read sparse initializers.", remedy="Store them as dense tensors.")
        initializers = [tensor.name for tensor in graph.initializer]
        supplied = set(initializers)
        inputs = tuple(each.name for each in graph.input if each.name not in supplied)
        defined: set[str] = set()
        for name in (*inputs, *initializers, *(name for node in graph.node for name in node.output if name)):
            if name in defined:
                raise StropError(f"The tensor {name!r} is defined twice.")
            defined.add(name)
        visible = outer | defined
        copies = {name for name in defined if scope + name in self._copies}
        nodes = [node for node in graph.node if constant_tensor(node) is None and copies.isdisjoint(node.output)]
        steps = [self._step(node, scope, visible) for node in nodes]
        outputs = tuple(each.name for each in graph.output)
        if undefined := set(outputs) - visible:
            raise StropError(f"Nothing computes the output {min(undefined)!r}.")
        captures = frozenset(outputs).union(*(step.reads for step in steps)) - defined
        return Block(scope, inputs, outputs, (*local_tensors(graph), *sorted(copies)), captures, _in_order(steps))

    def _step(self, node: NodeProto, scope: str, visible: frozenset[str]) -> Step:
        label, rule, inputs = f"{name_of(node)} ({node.op_type})", self._rule(node), list(node.input)
        assert rule is not None
        while inputs and not inputs[-1]:
            inputs.pop()
        with within(f"node {label}"):
            rule.check(inputs, node.attribute)
            if undefined := set(filter(None, inputs)) - visible:
                raise StropError(f"It reads {min(undefined)!r}, which nothing defines.")
            blocks = {name: self._block(graph, inner, visible) for name, inner, graph in subgraphs(node, scope)}
            attributes = {each.name: self._attribute(each) for each in node.attribute if each.name not in blocks}
        return Step(label, rule, tuple(inputs), tuple(node.output), attributes, blocks)

    def _attribute(self, attribute: AttributeProto) -> Any:
        match attribute.type:
            case AttributeProto.TENSOR:
                array = decode(attribute.t, self._external)
                if is_external(attribute.t):  # it is a setting, so small; saving should not have to look for it
                    attribute.t.CopyFrom(numpy_helper.from_array(array, attribute.t.name))
                return array
            case AttributeProto.STRING:
                return attribute.s.decode(errors="replace")
            case AttributeProto.STRINGS:
                return [each.decode(errors="replace") for each in attribute.strings]
        if attribute.ref_attr_name or attribute.type == AttributeProto.GRAPH:
            raise StropError(f"Its attribute {attribute.name!r} has no value.")
        return helper.get_attribute_value(attribute)


def _in_order(steps: Sequence[Step]) -> tuple[Step, ...]:
    """Producers before consumers, and otherwise in the file's order. Graph editors often leave files unsorted."""
    producers = {name: at for at, step in enumerate(steps) for name in step.outputs}
    awaited = [{producers[name] for name in step.reads if name in producers} for step in steps]
    consumers = defaultdict(list)
    for at, sources in enumerate(awaited):
        for source in sources:
            consumers[source].append(at)
    ready = [at for at, sources in enumerate(awaited) if not sources]
    ordered = []
    while ready:
        done = heapq.heappop(ready)
        ordered.append(steps[done])
        for at in consumers[done]:
            awaited[at].remove(done)
            if not awaited[at]:
                heapq.heappush(ready, at)
    for step, sources in zip(steps, awaited, strict=True):
        if sources:
            raise StropError(f"The graph has a cycle, which node {step.label} depends on.")
    return tuple(ordered)
