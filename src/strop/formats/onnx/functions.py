"""Operators that are defined by other operators: a model's own functions, and those in ONNX's schemas."""

from collections.abc import Iterable, Mapping, Sequence

from onnx import (
    IR_VERSION,
    AttributeProto,
    FunctionProto,
    GraphProto,
    NodeProto,
    TypeProto,
    ValueInfoProto,
    checker,
    defs,
    helper,
    shape_inference,
)

from strop.errors import StropError
from strop.formats import limits
from strop.formats.onnx.protos import all_graphs, detached, domain_of
from strop.formats.onnx.registry import Anything, TensorList
from strop.formats.onnx.tensors import type_proto
from strop.graph.types import FLOAT32, TensorType

FunctionKey = tuple[str, str, str]


def key_of(node: NodeProto) -> FunctionKey:
    return domain_of(node.domain), node.op_type, node.overload


def require_bounded(main: GraphProto, functions: Mapping[FunctionKey, FunctionProto]) -> list[FunctionProto]:
    """Count the nodes as if every call were written out, without doing so. Returns the functions that are called."""
    sizes: dict[FunctionKey, int] = {}

    def size(top: GraphProto, depth: int) -> int:
        limits.require_nesting(depth)  # this stops a function that calls itself, too
        keys = [key_of(node) for _, graph in all_graphs(top) for node in graph.node]
        for key in keys:
            if key in functions and key not in sizes:
                sizes[key] = size(GraphProto(node=functions[key].node), depth + 1)
        total = sum(1 + sizes.get(key, 0) for key in keys)
        limits.require_node_count(total)
        return total

    size(main, 0)
    return [functions[key] for key in sizes]


def require_valid(node: NodeProto, schema: defs.OpSchema, opsets: Mapping[str, int]) -> None:
    """ONNX's own code trusts a node to match its schema."""
    if any(each.HasField("g") for each in node.attribute):  # the checker cannot see the names around such a graph
        required = {name for name, each in schema.attributes.items() if each.required}
        if required <= {each.name for each in node.attribute} and len(node.input) >= schema.min_input:
            return
    context = checker.C.CheckerContext()
    context.ir_version, context.opset_imports = IR_VERSION, {schema.domain: opsets[schema.domain]}
    plain = detached(node)
    plain.domain = schema.domain
    try:
        checker.check_node(plain, context)
    except (checker.ValidationError, ValueError) as error:
        raise StropError(f"It is not a valid node: {error}") from error


def _type_of(x: Anything) -> TypeProto:
    if isinstance(x, TensorList):
        return helper.make_sequence_type_proto(type_proto(x.items[0].type if x.items else TensorType(FLOAT32, ())))
    return TypeProto() if x is None else type_proto(x.type)


def find_schema(node: NodeProto, opsets: Mapping[str, int]) -> defs.OpSchema | None:
    try:
        return defs.get_schema(node.op_type, opsets.get(domain_of(node.domain), 0), domain_of(node.domain))
    except (defs.SchemaError, TypeError):  # a damaged file's names may not be text
        return None


def has_body(schema: defs.OpSchema) -> bool:
    return bool(schema.has_function or schema.has_context_dependent_function)  # type: ignore[attr-defined]


def schema_function(node: NodeProto, opsets: Mapping[str, int], inputs: Sequence[Anything]) -> FunctionProto:
    """The standard's definition of `node`, which may depend on the types of its inputs."""
    schema, opset = find_schema(node, opsets), opsets[domain_of(node.domain)]
    assert schema is not None
    found: dict[int, bool] = dict.fromkeys(schema.function_opset_versions, False)  # type: ignore[attr-defined]
    found |= dict.fromkeys(schema.context_dependent_function_opset_versions, True)  # type: ignore[attr-defined]
    version = max((each for each in found if each <= opset), default=min(found))
    if found[version]:
        types = [_type_of(x).SerializeToString() for x in inputs]
        types += [b""] * (len(node.input) - len(types))
        try:
            data = schema.get_context_dependent_function_with_opset_version(version, node.SerializeToString(), types)  # type: ignore[attr-defined]
        except (RuntimeError, checker.ValidationError, shape_inference.InferenceError) as error:
            raise StropError(f"It is not a valid node: {error}") from error
    else:
        data = schema.get_function_with_opset_version(version)  # type: ignore[attr-defined]
    function = FunctionProto.FromString(data)
    if not function.node:
        raise StropError("ONNX does not define it for these attributes and inputs.")
    function.attribute_proto.extend(
        _renamed(each.default_value, name) for name, each in schema.attributes.items() if each.default_value.type
    )
    return function


def _renamed(attribute: AttributeProto, name: str) -> AttributeProto:
    copy = detached(attribute)
    copy.name = name
    return copy


def _untyped(names: Iterable[str]) -> list[ValueInfoProto]:
    return [ValueInfoProto(name=name) for name in names]


def instantiate(function: FunctionProto, call: NodeProto) -> GraphProto:
    """The body of `function` with the attributes of `call`. It takes the inputs that the call gives."""
    if any(call.input[len(function.input) :]) or any(call.output[len(function.output) :]):
        raise StropError(f"Its function takes {len(function.input)} inputs and gives {len(function.output)} outputs.")
    given = [name for name, actual in zip(function.input, call.input, strict=False) if actual]
    wanted = [name for name, actual in zip(function.output, call.output, strict=False) if actual]
    absent = set(function.input).difference(given)
    values = {each.name: each for each in (*function.attribute_proto, *call.attribute)}
    body = GraphProto(node=function.node, input=_untyped(given), output=_untyped(wanted))
    for _, graph in list(all_graphs(body)):
        for node in graph.node:
            node.input[:] = ["" if name in absent else name for name in node.input]
            for attribute in [each for each in node.attribute if each.ref_attr_name]:
                if attribute.ref_attr_name in values:
                    attribute.CopyFrom(_renamed(values[attribute.ref_attr_name], attribute.name))
                else:
                    node.attribute.remove(attribute)
    return body
