"""Finding one's way around the protobuf messages."""

from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import TypeVar

from google.protobuf.message import DecodeError, Message
from onnx import FunctionProto, GraphProto, ModelProto, NodeProto, TensorProto, helper

from strop.errors import StropError
from strop.formats import limits

Proto = TypeVar("Proto", bound=Message)


def read_model(path: Path) -> ModelProto:
    try:
        limits.require_file_size(path)
        model = ModelProto.FromString(path.read_bytes())
    except OSError as error:
        raise StropError(f"It cannot be read: {error.strerror or error}.") from error
    except (DecodeError, UnicodeDecodeError):
        model = ModelProto()
    # Opsets come after the graph, so a file that was cut between two fields still lacks them.
    if not (model.graph.output and model.opset_import):
        raise StropError("It is empty, cut short or not an ONNX model.", remedy="Copy or export it again.")
    if not all(isinstance(name, str) for name in _names(model)):  # protobuf gives bytes for what is not UTF-8
        raise StropError("It is damaged: some of its names are not text.", remedy="Copy or export it again.")
    return model


def _names(model: ModelProto) -> Iterator[object]:
    yield from opsets_of(model)
    yield from (domain for each in model.functions for domain in opsets_of(each))
    yield from (name for each in model.functions for name in (*each.input, *each.output))
    for top in (model.graph, *(GraphProto(node=each.node) for each in model.functions)):
        for _, graph in all_graphs(top):
            yield from (each.name for group in (graph.input, graph.output, graph.initializer) for each in group)
            yield from (each.values.name for each in graph.sparse_initializer)
            for node in graph.node:
                yield from (node.op_type, node.domain, *node.input, *node.output)
                yield from (each.name for each in node.attribute)


def detached(message: Proto) -> Proto:
    """A copy. Holding on to any part of a parsed file would keep all of it in memory."""
    return type(message).FromString(message.SerializeToString())


def opsets_of(holder: ModelProto | FunctionProto) -> dict[str, int]:
    return {domain_of(each.domain): each.version for each in holder.opset_import}


def domain_of(name: str) -> str:
    return "" if name == "ai.onnx" else name


def is_op(node: NodeProto, *op_types: str) -> bool:
    return node.op_type in op_types and not domain_of(node.domain)


def name_of(node: NodeProto) -> str:
    return str(node.name or next(filter(None, node.output), ""))


def label_of(node: NodeProto) -> str:
    return f"{name_of(node)} ({node.op_type})"


def subgraphs(node: NodeProto, scope: str) -> Iterator[tuple[str, str, GraphProto]]:
    """Each graph attribute's name, scope and graph. A scope is the prefix that makes a graph's names unique."""
    for attribute in node.attribute:
        if attribute.HasField("g"):
            yield attribute.name, f"{scope}{next(filter(None, node.output), '')}/{attribute.name}/", attribute.g


def all_graphs(graph: GraphProto, scope: str = "") -> Iterator[tuple[str, GraphProto]]:
    yield scope, graph
    for node in graph.node:
        for _, inner_scope, inner in subgraphs(node, scope):
            yield from all_graphs(inner, inner_scope)


def constant_tensor(node: NodeProto) -> TensorProto | None:
    """The tensor of a Constant node, which is stored just as an initializer is."""
    if is_op(node, "Constant") and len(node.output) == 1 and [each.name for each in node.attribute] == ["value"]:
        tensor: TensorProto = node.attribute[0].t
        return tensor
    return None


def local_tensors(graph: GraphProto) -> dict[str, TensorProto]:
    tensors = {tensor.name: tensor for tensor in graph.initializer}
    return tensors | {node.output[0]: each for node in graph.node if (each := constant_tensor(node)) is not None}


def stored_tensors(graph: GraphProto) -> dict[str, TensorProto]:
    """The initializers and constants of `graph` and of the graphs inside it, by scope and name."""
    return {scope + name: tensor for scope, each in all_graphs(graph) for name, tensor in local_tensors(each).items()}


def count_readers(graph: GraphProto) -> Counter[str]:
    readers: Counter[str] = Counter()
    for _, each in all_graphs(graph):
        readers.update(name for node in each.node for name in node.input)
        readers.update(output.name for output in each.output)
    return readers


def add_tensor(model: ModelProto, graph: GraphProto, tensor: TensorProto) -> None:
    """Store `tensor` under its name in `graph`, which is part of `model`."""
    if model.ir_version >= 4:
        graph.initializer.append(tensor)
    else:  # initializers had to be inputs too, and the inputs should stay as they are
        graph.node.insert(0, helper.make_node("Constant", [], [tensor.name], value=tensor))


def leave_training_mode(model: ModelProto) -> None:
    """Make BatchNorm use its stored statistics, unless the new ones are read, and Dropout drop nothing."""
    switched_off = {
        scope + name
        for scope, graph in all_graphs(model.graph)
        for name, tensor in local_tensors(graph).items()
        if tensor.data_type == TensorProto.BOOL and not any(tensor.raw_data) and not any(tensor.int32_data)
    }
    for scope, graph in all_graphs(model.graph):
        readers = count_readers(graph)
        for node in graph.node:
            if is_op(node, "BatchNormalization") and not any(readers[name] for name in node.output[1:] if name):
                del node.output[1:]
                for attribute in node.attribute:
                    if attribute.name == "training_mode" and attribute.i:
                        attribute.i = 0
            elif is_op(node, "Dropout") and any(node.input[2:]) and scope + node.input[2] not in switched_off:
                del node.input[2:]
