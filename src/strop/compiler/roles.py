"""Tell a model's parameters from its other stored numbers, by how the graph uses them.

A file does not say which is which. The evidence is where a stored tensor meets the data: in a product it is a layer's
weight; in elementwise work it depends on whether that lies before, between or after the layers.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from strop.compiler.filterbanks import filterbanks
from strop.compiler.patterns import operands_of, unbroadcast
from strop.compiler.reals import without_rounding
from strop.compiler.recognise import recognise
from strop.compiler.simplify import simplify
from strop.graph.composites import Clip, Normalize
from strop.graph.control import Cond, While
from strop.graph.core import Graph, Node, Value, Values, Variable
from strop.graph.elementwise import FUNCTIONS, Cast, Elementwise, where
from strop.graph.indexing import Gather
from strop.graph.matmul import MatMul
from strop.graph.movement import Assemble
from strop.graph.parameters import Parameter
from strop.graph.scan import Scan
from strop.graph.types import Array, Shape
from strop.graph.window import Conv, ConvTranspose

_KINDS = {MatMul: "dense", Conv: "convolution", ConvTranspose: "convolution", Gather: "embedding", Scan: "recurrent"}

# BERT masks with this, and no trained weight comes near it.
MASK_LEVEL = -1e4


class Layer(NamedTuple):
    name: str
    kind: str  # dense, convolution, embedding, recurrent, normalisation, scale, bias or activation
    weights: tuple[Variable, ...]
    biases: tuple[Variable, ...]


def weight_layers(graph: Graph) -> list[Layer]:
    """The layers that have something to train, in the graph's order. A tied weight belongs to its first layer."""
    declared: dict[str, list[Parameter]] = {}
    for each in graph.variables:
        if isinstance(each, Parameter) and each.role != "state":
            declared.setdefault(each.layer, []).append(each)
    layers = []
    for name, own in declared.items():
        weights, biases = (tuple(each for each in own if each.role == role) for role in ("weight", "bias"))
        layers.append(Layer(name, own[0].kind, weights, biases))
    others = [each.value.node.serial for each in graph.variables if not isinstance(each, Parameter)]
    if not others:
        return layers
    before = sum(own[0].value.node.serial < others[0] for own in declared.values())
    return [*layers[:before], *_inferred_layers(graph), *layers[before:]]


def _inferred_layers(graph: Graph) -> list[Layer]:
    claimed: set[Variable] = {each for each in graph.variables if isinstance(each, Parameter)}

    def claim(variables: list[Variable]) -> tuple[Variable, ...]:
        fresh = tuple(each for each in dict.fromkeys(variables) if each not in claimed)
        claimed.update(fresh)
        return fresh

    layers = []
    for draft in _Survey(recognise(simplify(without_rounding(graph.rewrite(_both_branches))))).drafts:
        weights, biases = claim(draft.weights), claim(draft.biases)
        if weights or biases:
            layers.append(Layer(draft.name or (weights + biases)[0].name, draft.kind, weights, biases))
    return layers


def _both_branches(node: Node, operands: Values) -> Values | None:
    """A layer in a branch is a layer like any other."""
    if not isinstance(node.primitive, Cond):
        return None
    flag, *inputs = operands
    branches = (each.replay(inputs, _both_branches) for each in (node.primitive.then, node.primitive.otherwise))
    return tuple(where(flag, a, b) for a, b in zip(*branches, strict=True))


@dataclass
class _Draft:
    """A layer that later nodes may still add to."""

    name: str
    kind: str
    width: int  # how many outputs it has at each position
    weights: list[Variable] = field(default_factory=list)
    biases: list[Variable] = field(default_factory=list)


class _Survey:
    """One walk along the data's path, which drafts a layer wherever parameters join it."""

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.data = graph.downstream(graph.inputs)
        self.stored = graph.downstream(each.value for each in graph.variables) - self.data
        self.trained: set[Value] = set(graph.outputs)  # has a differentiable path to an output
        self.before_layer: set[Value] = set()
        for node in reversed(graph.nodes):
            if not self.trained.isdisjoint(node.outputs):
                self.trained.update(_differentiable(node))
            if self._is_layer(node) or not self.before_layer.isdisjoint(node.outputs):
                self.before_layer.update(node.inputs)
        self.filters = {node for node in filterbanks(graph) if node.outputs[0] in self.before_layer}
        self.after_layer: set[Value] = set()
        self.filtered: set[Value] = set()
        self.normalising: set[Value] = set()  # has a square root as a factor
        self.owners: dict[Value, _Draft] = {}  # the layer whose result this still is
        self.drafts: list[_Draft] = []
        for node in graph.nodes:
            self._visit(node)

    def _is_layer(self, node: Node) -> bool:
        if self.data.isdisjoint(node.inputs):
            return False
        weighted = type(node.primitive) in (*_KINDS, While) and not self.stored.isdisjoint(node.inputs)
        return weighted or isinstance(node.primitive, Normalize)

    def _visit(self, node: Node) -> None:
        title, result = node.primitive.title, node.outputs[0]
        spreads = title in ("multiply", "divide") or _passes_on(node)
        if _is_root(node) or title == "Normalize" or (spreads and not self.normalising.isdisjoint(node.inputs)):
            self.normalising.add(result)
        if result not in self.data:
            return
        if node in self.filters:
            self.filtered.add(result)
            return
        if not self.filtered.isdisjoint(node.inputs):
            self.filtered.update(node.outputs)
        owner = self._layer(node) if self._is_layer(node) else self._between_layers(node)
        if owner:
            self.owners.update(dict.fromkeys(node.outputs, owner))
        if owner or not self.after_layer.isdisjoint(node.inputs):
            self.after_layer.update(node.outputs)

    def _draft(self, node: Node, kind: str, width: int, weights: list[Variable]) -> _Draft:
        self.drafts.append(_Draft(node.origin, kind, width, weights))
        return self.drafts[-1]

    def _parameters(self, node: Node, operand: Value, *, added: bool = False) -> list[Variable]:
        """The parameters that `operand` of `node` is made of."""
        if operand not in self.stored or self.trained.isdisjoint(node.outputs):
            return []
        return list(_sources(operand, added))

    def _layer(self, node: Node) -> _Draft | None:
        primitive, result = node.primitive, node.outputs[0]
        if isinstance(primitive, Normalize):
            return self._draft(node, "normalisation", 0, [])
        if isinstance(primitive, Scan):
            return self._recurrent(node, primitive)
        if isinstance(primitive, While):  # it has no gradient, and its weights must not be passed over in silence
            found = [each for operand in node.inputs for each in self._parameters(node, operand) if each.value.size > 1]
            return self._draft(node, "recurrent", 0, _without_masks(found))
        if isinstance(primitive, Gather) and node.inputs[1] in self.after_layer and result not in self.before_layer:
            return None  # the model's answer picks from a table of anchors or labels
        weights: list[Variable] = []
        for operand in _differentiable(node):
            found = self._parameters(node, operand)
            # An identity matrix is a fine weight; only in arithmetic on weights are zeros and ones a mask.
            weights += found if _behind_views(operand).node.inputs == () else _without_masks(found)
        on_the_left = isinstance(primitive, MatMul) and node.inputs[0] in self.stored
        return self._draft(node, _KINDS[type(primitive)], result.shape[-2 if on_the_left else -1], weights)

    def _recurrent(self, node: Node, scan: Scan) -> _Draft:
        # An importer hoists the product with the inputs out of the loop, but it is part of the same layer.
        hoisted = (self.owners.get(value) for value in scan.operands(node.inputs).sliced)
        draft = next((each for each in hoisted if each and (each.name, each.kind) == (node.origin, "dense")), None)
        draft = draft or self._draft(node, "", 0, [])
        draft.kind = "recurrent"
        for at, (operand, inside) in enumerate(zip(node.inputs, scan.body.inputs, strict=True)):
            found = self._parameters(node, operand)
            if at < scan.carried:  # exporters store the default state, which is zeros
                draft.biases += [each for each in found if each.evaluate().any()]
            else:
                uses = {reader.primitive.title for reader in _readers(scan.body, inside)}
                found = found if "MatMul" in uses else _without_masks([each for each in found if each.value.size > 1])
                (draft.biases if uses == {"add"} else draft.weights).extend(found)
        return draft

    def _between_layers(self, node: Node) -> _Draft | None:
        """Draft the parameters of any other node, and say whose result it gives."""
        title = node.primitive.title
        flowing = [value for value in node.inputs if value in self.data]
        x, owner = flowing[0], self.owners.get(flowing[0])
        stored = [value for value in node.inputs if value in self.stored]
        if title == "Assemble" and stored and self._is_inner(x):
            tokens = _without_masks([each for value in stored for each in self._parameters(node, value)])
            self._draft(node, "embedding", 0, [each for each in tokens if each.value.size > 1])
        elif title == "add" and stored:
            return self._shift(node, x, owner, _without_masks(self._parameters(node, stored[0], added=True)))
        elif title == "multiply" and stored:
            return self._scale(node, x, owner, _without_masks(self._parameters(node, stored[0])))
        elif title == "add":  # a sum of products shares one bias
            return next((each for value in flowing if (each := self.owners.get(value)) and not each.biases), None)
        elif len(flowing) == 1 and (_passes_on(node) or title in ("multiply", "Assemble")):
            return owner
        return None

    def _is_inner(self, x: Value) -> bool:
        """Before the first layer, elementwise work prepares the input; after the last, it decodes the answer."""
        return x in self.after_layer and x in self.before_layer

    def _shift(self, node: Node, x: Value, owner: _Draft | None, found: list[Variable]) -> _Draft | None:
        awaited = owner is not None and not owner.biases
        found = [each for each in found if each.value.size > 1 or (owner and awaited and owner.width == 1)]
        if not found:
            return owner
        per_channel = all(_is_vector(each.value.shape) for each in found)
        # Both directions of a recurrent layer take their bias from one matrix.
        is_row = all(_is_vector(unbroadcast(value).shape) for value in node.inputs if value is not x)
        if owner and awaited and (per_channel or owner.kind == "normalisation" or (is_row and owner.kind == "dense")):
            owner.biases += found
        elif not self._is_inner(x) and not (owner and owner.kind == "embedding"):
            return None
        elif not per_channel:
            return self._draft(node, "embedding", 0, [each for each in found if not _is_sinusoid(each.evaluate())])
        else:
            owner = owner or self._draft(node, "bias", 0, [])
            owner.biases += found
        return owner

    def _scale(self, node: Node, x: Value, owner: _Draft | None, found: list[Variable]) -> _Draft | None:
        if found and self._is_leak(node, x):
            self._draft(node, "activation", 0, found)
            return None
        # One number is a parameter only as the scale of a one-channel BatchNorm, where it comes with its variance.
        with_variance = any(value in self.normalising for value in node.inputs if value is not x)
        found = [each for each in found if each.value.size > 1 or with_variance or self._is_folded_norm(node, x)]
        if not found:
            return None if with_variance else owner
        width = max(each.value.size for each in found)
        if owner and owner.kind == "normalisation" and _is_identity(owner) and x.node.primitive.title == "Reshape":
            # A group norm is exported as an instance norm with a dummy scale and shift, followed by the real ones.
            owner.name, owner.width, owner.weights, owner.biases = node.origin, width, found, []
            return owner
        if node.outputs[0] in self.normalising or self._is_folded_norm(node, x):
            return self._draft(node, "normalisation", width, found)
        # A table of factors is a window function or a rotary encoding.
        is_layer_scale = self._is_inner(x) and all(_is_vector(each.value.shape) for each in found)
        return self._draft(node, "scale", width, found) if is_layer_scale else None

    def _is_folded_norm(self, node: Node, x: Value) -> bool:
        """Whether this is the product in `x * scale + shift` on a one-channel picture: a BatchNorm, once folded."""
        (result,) = node.outputs
        if x.ndim < 3 or 1 not in (x.shape[1], x.shape[-1]) or x not in self.before_layer:
            return False
        shifts = [
            y for each in self.graph.readers[result] for y in operands_of("add", each.outputs[0]) if y is not result
        ]
        numbers = [_behind_views(y) for y in (*node.inputs, *shifts) if y is not x]
        stored = all(isinstance(y.node.primitive, Variable) and y.size == 1 for y in numbers)
        return len(shifts) == 1 and stored and (x in self.after_layer or x in self.filtered)

    def _is_leak(self, node: Node, x: Value) -> bool:
        """Whether this product is the negative side of a PReLU."""
        chosen = any(x in operands_of("where", each.outputs[0]) for each in self.graph.readers[node.outputs[0]])
        return chosen or x.node.primitive == Clip(-np.inf, 0)


def _differentiable(node: Node) -> Values:
    primitive = node.primitive
    if isinstance(primitive, Elementwise) and FUNCTIONS[primitive.name].gradient is None:
        return ()
    return tuple(value for value in node.inputs if value.dtype.kind == "f")


def _passes_on(node: Node) -> bool:
    return node.primitive.is_view or isinstance(node.primitive, Cast)


def _behind_views(value: Value) -> Value:
    while _passes_on(value.node):
        (value,) = value.node.inputs
    return value


def _readers(graph: Graph, value: Value) -> Iterator[Node]:
    """The nodes that read `value` or a view of it."""
    for node in graph.readers[value]:
        yield from _readers(graph, node.outputs[0]) if _passes_on(node) else [node]


def _is_root(node: Node) -> bool:
    title = node.primitive.title
    return title == "sqrt" or (title == "power" and node.inputs[1].scalar == -0.5)


def _sources(operand: Value, added: bool) -> Iterator[Variable]:
    """The variables that `operand` is computed from.

    Left out are variances and divisors, the frequencies of a position encoding, and a mean taken from what is `added`.
    """
    closed = ("sin", "cos", "negative") if added else ("sin", "cos")
    pending, seen = [operand], set()
    while pending:
        value = pending.pop()
        node, title = value.node, value.node.primitive.title
        if value in seen or value.dtype.kind != "f" or _is_root(node) or title in closed:
            continue
        seen.add(value)
        if isinstance(node.primitive, Variable):
            yield node.primitive
        inputs = _differentiable(node)
        if title == "divide" or (added and title == "subtract"):
            inputs = inputs[:1]
        arithmetic = not (_passes_on(node) or isinstance(node.primitive, Assemble))
        if arithmetic and any(_behind_views(each).size > 1 for each in inputs):
            inputs = tuple(each for each in inputs if _behind_views(each).size > 1)  # the rest are mere numbers
        pending += reversed(inputs)


def _is_vector(shape: Shape) -> bool:
    return sum(length > 1 for length in shape) <= 1


def _without_masks(variables: list[Variable]) -> list[Variable]:
    return [each for each in variables if each.value.size and not _is_mask(each.evaluate())]


def _is_mask(array: Array) -> bool:
    low, high = array.min(), array.max()
    if not (low > MASK_LEVEL and np.isfinite(high)):
        return True
    return not _is_vector(array.shape) and (low, high) == (0, 1) and bool(np.isin(array, (0, 1)).all())


def _is_sinusoid(table: Array) -> bool:
    """Whether a table of positions is the fixed one, with sines and cosines interleaved or in two halves."""
    squares = np.square(table.squeeze())
    if squares.shape[-1] % 2:
        return False
    pairings = [(squares[..., ::2], squares[..., 1::2]), np.split(squares, 2, axis=-1)]
    return any(np.allclose(sines + cosines, 1, atol=1e-3) for sines, cosines in pairings)


def _is_identity(draft: _Draft) -> bool:
    ones = all((each.evaluate() == 1).all() for each in draft.weights)
    return ones and not any(each.evaluate().any() for each in draft.biases)
