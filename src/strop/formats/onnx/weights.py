"""Which stored tensors are weights, and which of them only look like one tensor."""

from collections.abc import Collection, Mapping

from onnx import ModelProto, TensorProto

from strop.formats.onnx.blocks import Block
from strop.formats.onnx.protos import (
    add_tensor,
    all_graphs,
    constant_tensor,
    count_readers,
    is_op,
    local_tensors,
    stored_tensors,
)

_FLOATS = (TensorProto.FLOAT, TensorProto.DOUBLE, TensorProto.FLOAT16, TensorProto.BFLOAT16)
_PRODUCTS = ("Conv", "ConvTranspose", "Gemm", "MatMul")
_LAYERS = (*_PRODUCTS, "BatchNormalization", "InstanceNormalization", "LayerNormalization", "PRelu")


def may_be_weight(tensor: TensorProto) -> bool:
    return tensor.data_type in _FLOATS and len(tensor.dims) > 0 and 0 not in tensor.dims


def find_numbers(model: ModelProto) -> set[str]:
    """The Constant nodes that hold one number of a formula, such as an epsilon, whatever their rank.

    Some exporters keep weights in Constant nodes too, so one that a layer reads or that is added to a product is not.
    """
    numbers = set()
    for scope, graph in all_graphs(model.graph):
        products = {name for node in graph.node if is_op(node, *_PRODUCTS) for name in node.output}
        weights: set[str] = set()
        for node in reversed(graph.node):
            passes_on = is_op(node, "Reshape", "Unsqueeze", "Identity") and not weights.isdisjoint(node.output)
            if passes_on or is_op(node, *_LAYERS) or (is_op(node, "Add") and not products.isdisjoint(node.input)):
                weights.update(node.input)
            elif (tensor := constant_tensor(node)) and set(tensor.dims) == {1} and node.output[0] not in weights:
                numbers.add(scope + node.output[0])
    return numbers


def find_copies(model: ModelProto) -> dict[str, str]:
    """Exporters store equal tensors once, and give the others their names with Identity nodes.

    Maps each such name to the one that it copies. An Identity that is a tensor's only reader is just another name.
    """
    copies = {}
    for scope, graph in all_graphs(model.graph):
        readers = count_readers(graph)
        sources = {name: name for name, tensor in local_tensors(graph).items() if may_be_weight(tensor)}
        for node in graph.node:
            if is_op(node, "Identity") and len(node.input) == len(node.output) == 1 and node.input[0] in sources:
                name, source = node.output[0], sources[node.input[0]]
                if readers[node.input[0]] > 1:
                    copies[scope + name] = scope + source
                sources[name] = name if scope + name in copies else source
    return copies


def with_copies(tensors: Mapping[str, TensorProto], copies: Mapping[str, str]) -> dict[str, TensorProto]:
    """`tensors`, and under the name of each copy the tensor that holds its data."""
    extended = dict(tensors)
    for name, source in copies.items():
        extended[name] = extended[source]
    return extended


def untie(model: ModelProto, names: Collection[str]) -> None:
    """Replace the Identity nodes that give `names` by hollow tensors."""
    tensors = with_copies(stored_tensors(model.graph), find_copies(model))
    for scope, graph in list(all_graphs(model.graph)):
        identities = (node for node in graph.node if is_op(node, "Identity") and node.output)
        for node in [node for node in identities if scope + node.output[0] in names]:
            tensor = TensorProto()
            tensor.CopyFrom(tensors[scope + node.output[0]])
            tensor.name = node.output[0]
            graph.node.remove(node)
            add_tensor(model, graph, tensor)


def find_settings(block: Block) -> set[str]:
    """The names that decide an operator's setting, such as Resize's scales, directly or through other nodes."""
    found: set[str] = set()
    _settings(block, set(), False, found)
    return found


def _settings(block: Block, outer_varying: set[str], outputs_needed: bool, found: set[str]) -> set[str]:
    """Add the block's own settings to `found`, and return those that it reads from outside."""
    varying = {*outer_varying, *block.inputs}
    for step in block.steps:
        if not varying.isdisjoint(step.reads_contents):
            varying.update(step.outputs)
    needed = set(block.outputs) - varying if outputs_needed else set()
    for step in reversed(block.steps):
        feeds_setting = not needed.isdisjoint(step.outputs)
        needed |= {name for at, name in enumerate(step.inputs) if step.rule.is_setting(at) and name not in varying}
        if feeds_setting:
            needed |= step.reads_contents
        for inner in (each for each in step.blocks.values() if each.stored or each.captures):
            needed |= _settings(inner, varying, feeds_setting, found)
    found.update(block.scope + name for name in needed.intersection(block.stored))
    return needed & block.captures
