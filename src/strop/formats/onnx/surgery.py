"""Editing a model so that its head has another number of classes."""

import itertools
from collections.abc import Mapping

import numpy as np
from onnx import ModelProto, NodeProto, numpy_helper

from strop.formats.common.halves import is_half
from strop.formats.head import Head
from strop.formats.onnx.protos import add_tensor, count_readers, is_op, local_tensors
from strop.formats.onnx.tensors import dtype_of
from strop.formats.onnx.weights import find_copies, untie
from strop.graph.core import Value
from strop.graph.types import Array

# The inputs, as (node, position), that lead from a reader back to a stored tensor.
Route = list[tuple[NodeProto, int]]


def resize_head(model: ModelProto, head: Head, classes: int, values: Mapping[str, Value], keep: bool) -> set[str]:
    """Edit `model`, whose tensors have the given `values`. Returns the names of the tensors that got new data."""
    fresh = {variable.name: array for variable, array in head.fresh(classes, keep).items()}
    # All that were merged with one of the head's tensors part, or the last of them would lose its own name.
    copies = find_copies(model)
    sources = {*fresh, *(copies[name] for name in fresh if name in copies)}
    untie(model, {name for name, source in copies.items() if source in sources})
    editor = _Editor(model, head, classes, values)
    for node in list(model.graph.node):
        if any(values.get(name) in head.results for name in node.output):
            editor.follow_shape(node)
            for position, name in enumerate(node.input):
                if values.get(name) in head.operands:
                    editor.follow_weight([(node, position)], fresh)
    editor.declare_shapes()
    return editor.rewritten


class _Editor:
    """Changes what the head reads, and leaves what other layers read of the same tensors as it was."""

    def __init__(self, model: ModelProto, head: Head, classes: int, values: Mapping[str, Value]) -> None:
        self._model, self._graph, self._head, self._classes = model, model.graph, head, classes
        self._values = dict(values)
        self._axes = {name: head.results[value] for name, value in values.items() if value in head.results}
        self.rewritten: set[str] = set()

    def _producer(self, name: str) -> NodeProto | None:
        """The node that computes `name`, unless it is stored."""
        if name in local_tensors(self._graph):
            return None
        return next((node for node in self._graph.node if name in node.output), None)

    def follow_weight(self, route: Route, fresh: Mapping[str, Array]) -> None:
        """Give new contents to the weight that `route` leads towards, and new shapes to the views of it."""
        reader, position = route[-1]
        name = reader.input[position]
        producer = self._producer(name)
        if producer is not None:
            for at, source in enumerate(producer.input):
                if self._values.get(source) in self._head.operands:
                    self.follow_weight([*route, (producer, at)], fresh)
        elif name in fresh:
            stored = dtype_of(local_tensors(self._graph)[name].data_type)
            dtype = stored if is_half(stored) else fresh[name].dtype
            route = self._unshare(route)
            self._store(route, fresh[name].astype(dtype))
            for node, at in route:
                self._axes[node.input[at]] = self._head.operands[self._values[node.input[at]]]
            for node, _ in route[1:]:
                self.follow_shape(node)

    def follow_shape(self, node: NodeProto) -> None:
        """Where a Reshape, Expand or Resize spells out the number of classes, spell the new one."""
        at = 3 if is_op(node, "Resize") else 1
        if not is_op(node, "Reshape", "Expand", "Resize") or not any(node.input[at:]):
            return
        result, name = self._values[node.output[0]], node.input[at]
        route, element = [(node, at)], self._axes[node.output[0]] - result.ndim + self._values[name].size
        if listed := [axis % result.ndim for each in node.attribute if each.name == "axes" for axis in each.ints]:
            if self._axes[node.output[0]] not in listed:
                return
            element = listed.index(self._axes[node.output[0]])
        # A shape with a free batch axis is put together from pieces.
        while (producer := self._producer(name)) is not None and not is_op(producer, "Constant"):
            if not is_op(producer, "Concat", "Unsqueeze", "Reshape", "Cast", "Identity"):
                return  # it is measured from a tensor, so it follows by itself
            position = 0
            while element >= (size := self._values[producer.input[position]].size):
                position, element = position + 1, element - size
            route.append((producer, position))
            name = producer.input[position]
        shape = np.array(self._values[name].known)
        if element >= 0 and shape.flat[element] == result.shape[self._axes[node.output[0]]]:
            shape.flat[element] = self._classes
            self._store(self._unshare(route), shape)

    def _unshare(self, route: Route) -> Route:
        """Duplicate the part of `route` that other nodes read too."""
        private: Route = []
        node = route[0][0]
        for _, position in route:
            private.append((node, position))
            name = node.input[position]
            producer = self._producer(name)
            if count_readers(self._graph)[name] > 1:
                names = (f"{name}_head{count or ''}" for count in itertools.count())
                node.input[position] = new = next(each for each in names if each not in self._values)
                self._values[new] = self._values[name]
                if len(private) < len(route):
                    assert producer is not None
                    producer = self._duplicate(producer, new)
            node = producer or node
        return private

    def _duplicate(self, node: NodeProto, output: str) -> NodeProto:
        at = list(self._graph.node).index(node) + 1
        self._graph.node.insert(at, node)
        twin: NodeProto = self._graph.node[at]
        twin.name = twin.output[0] = output
        return twin

    def _store(self, route: Route, array: Array) -> None:
        node, position = route[-1]
        name = node.input[position]
        self.rewritten.add(name)
        old = local_tensors(self._graph).get(name)
        if old is not None:
            old.CopyFrom(numpy_helper.from_array(array, old.name))
            return
        if (listing := self._producer(name)) is not None:  # a Constant node that lists its numbers
            self._graph.node.remove(listing)
        add_tensor(self._model, self._graph, numpy_helper.from_array(array, name))

    def declare_shapes(self) -> None:
        for info in (*self._graph.input, *self._graph.output, *self._graph.value_info):
            dims = info.type.tensor_type.shape.dim
            if info.name in self._axes and len(dims) == self._values[info.name].ndim:
                dims[self._axes[info.name]].dim_value = self._classes
