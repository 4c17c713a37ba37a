"""From nodes to graph, in two stages: a file is parsed and checked once, then built for each set of input types."""

from __future__ import annotations

import heapq
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from onnx import AttributeProto, FunctionProto, GraphProto, ModelProto, NodeProto, helper, numpy_helper

import strop.formats.onnx.rules  # noqa: F401 (fills the table of rules)
from strop.errors import StropError, UnsupportedError, within
from strop.formats import limits
from strop.formats.onnx.blocks import Block, Expansion, Step
from strop.formats.onnx.external import ExternalData, is_external
from strop.formats.onnx.fallback import ReferenceCall
from strop.formats.onnx.functions import (
    FunctionKey,
    find_schema,
    has_body,
    instantiate,
    key_of,
    require_bounded,
    require_valid,
    schema_function,
)
from strop.formats.onnx.protos import (
    all_graphs,
    constant_tensor,
    detached,
    domain_of,
    label_of,
    local_tensors,
    name_of,
    opsets_of,
    subgraphs,
)
from strop.formats.onnx.registry import Anything, Rule, Subgraph, find_rule
from strop.formats.onnx.rules.structure import stored_constant
from strop.formats.onnx.tensors import decode, densify


def parse(model: ModelProto, copies: Mapping[str, str], external: ExternalData) -> Block:
    """The main graph. The names in `copies` count as stored, in place of the nodes that give them."""
    functions = {(domain_of(each.domain), each.name, each.overload): detached(each) for each in model.functions}
    parser = _Parser(opsets_of(model), functions, copies, external)
    parser.require_meanings(model.graph, require_bounded(model.graph, functions))
    return parser.block(model.graph, "", frozenset())


def _call(*inputs: Anything, body: Subgraph) -> Sequence[Anything]:
    return body(*inputs)


def _call_with_given(*inputs: Anything, body: Subgraph) -> Sequence[Anything]:
    return body(*(x for x in inputs if x is not None))


_CALL, _EXPAND, _CONSTANT = Rule(_call), Rule(_call_with_given), Rule(stored_constant)


@dataclass(frozen=True)
class _Parser:
    """A node means the first that it has of: a rule, a function in the file, one in ONNX, a host call."""

    opsets: Mapping[str, int]
    functions: Mapping[FunctionKey, FunctionProto]
    copies: Mapping[str, str]
    external: ExternalData
    depth: int = 0
    in_function: bool = False  # every call shares a function's tensors, so they are constants and not weights
    bodies: dict[bytes, Block] = field(default_factory=dict)

    def _rule(self, node: NodeProto) -> Rule | None:
        domain = domain_of(node.domain)
        return find_rule(domain, node.op_type, self.opsets.get(domain, 0))

    def _inside(self, function: FunctionProto) -> _Parser:
        return replace(self, opsets={**self.opsets, **opsets_of(function)}, copies={}, in_function=True)

    def require_meanings(self, main: GraphProto, called: Sequence[FunctionProto]) -> None:
        missing = defaultdict(list)
        for parser, top in [(self, main), *((self._inside(each), GraphProto(node=each.node)) for each in called)]:
            for node in (node for _, graph in all_graphs(top) for node in graph.node):
                if not (parser._rule(node) or key_of(node) in self.functions or find_schema(node, parser.opsets)):
                    missing[f"{node.domain}.{node.op_type}".lstrip(".")].append(name_of(node))
        if missing:
            listed = ", ".join(
                f"{operator} (node {nodes[0]!r}" + (f" and {len(nodes) - 1} more)" if nodes[1:] else ")")
                for operator, nodes in missing.items()
            )
            opset = f" at opset {self.opsets['']}" if "" in self.opsets else ""
            raise UnsupportedError(
                f"Strop does not support these operators{opset}: {listed}.",
                remedy="Export the float model without them, or cut them off with onnx.utils.extract_model.",
            )

    def block(self, graph: GraphProto, scope: str, outer: frozenset[str]) -> Block:
        limits.require_nesting(self.depth)
        sparse = {each.values.name: each for each in graph.sparse_initializer}
        initializers = [*(tensor.name for tensor in graph.initializer), *sparse]
        supplied = set(initializers)
        inputs = tuple(each.name for each in graph.input if each.name not in supplied)
        defined: set[str] = set()
        for name in (*inputs, *initializers, *(name for node in graph.node for name in node.output if name)):
            if name in defined:
                raise StropError(f"The tensor {name!r} is defined twice.")
            defined.add(name)
        visible, tensors = outer | defined, local_tensors(graph)
        copies = {name for name in defined if scope + name in self.copies}
        nodes = [node for node in graph.node if constant_tensor(node) is None and copies.isdisjoint(node.output)]
        inner = replace(self, depth=self.depth + 1)
        steps = []
        for name in (*sparse, *(tensors if self.in_function else ())):
            with within(f"tensor {name!r}"):
                array = densify(sparse[name], self.external) if name in sparse else decode(tensors[name], self.external)
            steps.append(Step(name, _CONSTANT, (), (name,), {"value": array}))
        steps += [inner._step(node, scope, visible) for node in nodes]
        outputs = tuple(each.name for each in graph.output)
        if undefined := set(outputs) - visible:
            raise StropError(f"Nothing computes the output {min(undefined)!r}.")
        captures = frozenset(outputs).union(*(step.reads for step in steps)) - defined
        stored = () if self.in_function else (*tensors, *sorted(copies))
        return Block(scope, inputs, outputs, stored, captures, _in_order(steps))

    def _step(self, node: NodeProto, scope: str, visible: frozenset[str]) -> Step:
        label, rule, inputs = label_of(node), self._rule(node), list(node.input)
        while inputs and not inputs[-1]:
            inputs.pop()
        given, wanted = tuple(filter(None, inputs)), tuple(filter(None, node.output))
        with within(f"node {label}"):
            if undefined := set(given) - visible:
                raise StropError(f"It reads {min(undefined)!r}, which nothing defines.")
            blocks = {name: self.block(graph, inner, visible) for name, inner, graph in subgraphs(node, scope)}
            if rule:
                rule.check(inputs, node.attribute)
                attributes = {each.name: self._attribute(each) for each in node.attribute if each.name not in blocks}
                return Step(label, rule, tuple(inputs), tuple(node.output), attributes, blocks)
            captures = frozenset[str]().union(*(block.captures for block in blocks.values()))
            if function := self.functions.get(key_of(node)):
                return Step(label, _CALL, given, wanted, {}, {"body": self._body(function, node, captures)})
            for attribute in node.attribute:
                self._bring_in(attribute)
            schema = find_schema(node, self.opsets)
            if schema is None:
                raise UnsupportedError("Strop does not support this operator.")
            require_valid(node, schema, self.opsets)
            if has_body(schema):
                expand = partial(self._expand, detached(node), captures)
                return Expansion(label, _EXPAND, tuple(inputs), wanted, {}, blocks, expand=expand)
            call = ReferenceCall(detached(node), schema, self.opsets, label)
            return Step(label, Rule(call.build, on_host=True), given, wanted)

    def _body(self, function: FunctionProto, call: NodeProto, captures: frozenset[str]) -> Block:
        """Calls that differ only in their names share one block."""
        form = NodeProto(op_type=call.op_type, domain=call.domain, overload=call.overload, attribute=call.attribute)
        form.input.extend(name[:1] and "given" for name in call.input)
        form.output.extend(name[:1] and "wanted" for name in call.output)
        key = form.SerializeToString()
        if key not in self.bodies:
            self.bodies[key] = self._inside(function).block(instantiate(function, call), "", captures)
        return self.bodies[key]

    def _expand(self, node: NodeProto, captures: frozenset[str], inputs: Sequence[Anything]) -> Block:
        function = schema_function(node, self.opsets, inputs)
        return self._inside(function).block(instantiate(function, node), "", captures)

    def _bring_in(self, attribute: AttributeProto) -> None:
        """A tensor in an attribute is a setting, so small; saving should not have to look for its data."""
        if attribute.HasField("t"):
            array = decode(attribute.t, self.external)
            if is_external(attribute.t):
                attribute.t.CopyFrom(numpy_helper.from_array(array, attribute.t.name))

    def _attribute(self, attribute: AttributeProto) -> Any:
        match attribute.type:
            case AttributeProto.TENSOR:
                self._bring_in(attribute)
                return decode(attribute.t, self.external)
            case AttributeProto.SPARSE_TENSOR:
                return densify(attribute.sparse_tensor, self.external)
            case AttributeProto.TYPE_PROTO:
                return detached(attribute.tp)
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
