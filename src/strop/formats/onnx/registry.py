"""The table of operator rules. A rule's signature is its whole schema.

Positional parameters are the node's inputs, and the annotation says what the rule gets: a `Value`, a `Setting`, a
`Static`, a `TensorType`, a `TensorList` or `Anything`. Keyword-only parameters are its attributes, apart from
`outputs`, which asks for the number of results that the node names, and `anchor`, which asks for some value that is new
on each call or step of a loop. A node that does not fit the signature is refused when the file is opened.
"""

import inspect
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, TypeAlias, TypeVar, Union, get_args, get_origin

from onnx import AttributeProto, SparseTensorProto, TypeProto

from strop.errors import ShapeError, StropError, UnsupportedError
from strop.formats.base import contents
from strop.graph.core import Value, Values
from strop.graph.types import Array, TensorType


@dataclass(frozen=True)
class TensorList:
    """A sequence of tensors, whose length and shapes are known when the graph is built."""

    items: Values


# What a name may stand for. None is an optional that is empty.
Anything: TypeAlias = Annotated[Value | TensorList | None, "anything"]
Results: TypeAlias = Value | TensorList | Sequence[Anything]
# An input whose contents decide the graph's structure, so they must be known when it is built.
Static: TypeAlias = Annotated[Array, "static"]
# An input that may be computed at run time, but is never a weight: a bound, an exponent.
Setting: TypeAlias = Annotated[Value, "setting"]
Ints: TypeAlias = Sequence[int]
Floats: TypeAlias = Sequence[float]
Strings: TypeAlias = Sequence[str]
Subgraph: TypeAlias = Callable[..., Sequence[Anything]]

_ATTRIBUTE_TYPES: dict[Any, int] = {
    int: AttributeProto.INT,
    float: AttributeProto.FLOAT,
    str: AttributeProto.STRING,
    Ints: AttributeProto.INTS,
    Floats: AttributeProto.FLOATS,
    Strings: AttributeProto.STRINGS,
    Array: AttributeProto.TENSOR,
    SparseTensorProto: AttributeProto.SPARSE_TENSOR,
    TypeProto: AttributeProto.TYPE_PROTO,
    Subgraph: AttributeProto.GRAPH,
}

_CONTEXT = ("outputs", "anchor")

Function = TypeVar("Function", bound=Callable[..., Results])


class Rule:
    """How one version of an operator becomes graph."""

    def __init__(self, function: Callable[..., Results], on_host: bool = False) -> None:
        self.on_host = on_host
        self.function = function

    @cached_property
    def _parameters(self) -> list[inspect.Parameter]:
        return [
            each.replace(annotation=_without_none(each.annotation))
            for each in inspect.signature(self.function, eval_str=True).parameters.values()
        ]

    @cached_property
    def _inputs(self) -> list[inspect.Parameter]:
        return [each for each in self._parameters if each.kind is not each.KEYWORD_ONLY]

    @cached_property
    def _keywords(self) -> dict[str, inspect.Parameter]:
        return {each.name: each for each in self._parameters if each.kind is each.KEYWORD_ONLY}

    def _input(self, position: int) -> inspect.Parameter:
        return self._inputs[min(position, len(self._inputs) - 1)]

    def is_setting(self, position: int) -> bool:
        return self._input(position).annotation in (Static, Setting)

    def reads_contents(self, position: int) -> bool:
        return self._input(position).annotation is not TensorType

    def check(self, inputs: Sequence[str], attributes: Sequence[AttributeProto]) -> None:
        """Refuse a node that the rule would misread. An input that is left out has an empty name."""
        variadic = any(each.kind is each.VAR_POSITIONAL for each in self._inputs)
        if len(inputs) > len(self._inputs) and not variadic:
            raise StropError(f"It has {len(inputs)} inputs, but takes at most {len(self._inputs)}.")
        for position in range(max(len(inputs), len(self._inputs))):
            parameter = self._input(position)
            optional = parameter.default is not parameter.empty or (variadic and position >= len(inputs) > 0)
            if not optional and not any(inputs[position : position + 1]):
                raise StropError(f"Its input {position} ({parameter.name}) is missing.")
        for attribute in attributes:
            self._check_attribute(attribute)
        given = {*_CONTEXT, *(attribute.name for attribute in attributes)}
        for name, parameter in self._keywords.items():
            if parameter.default is parameter.empty and name not in given:
                raise StropError(f"Its attribute {name!r} is missing.")

    def _check_attribute(self, attribute: AttributeProto) -> None:
        name = attribute.name
        if name not in self._keywords or name in _CONTEXT:
            raise UnsupportedError(
                f"Strop does not know its attribute {name!r}.", remedy="Export the model again, at opset 7 or later."
            )
        annotation = self._keywords[name].annotation
        choices = get_args(annotation) if get_origin(annotation) is Literal else ()
        expected = _ATTRIBUTE_TYPES[type(choices[0]) if choices else annotation]
        if attribute.type != expected:
            found, wanted = map(AttributeProto.AttributeType.Name, (attribute.type, expected))
            raise StropError(f"Its attribute {name!r} is {found}, where {wanted} is needed.")
        chosen = attribute.i if expected == AttributeProto.INT else attribute.s.decode(errors="replace")
        if choices and chosen not in choices:
            raise UnsupportedError(
                f"Strop does not support {name}={chosen!r}.", remedy=f"It supports {', '.join(map(repr, choices))}."
            )

    def __call__(
        self, inputs: Sequence[Anything], attributes: Mapping[str, Any], outputs: int, anchor: Anything = None
    ) -> Sequence[Anything]:
        arguments = [_argument(self._input(at), x) for at, x in enumerate(inputs)]
        context = {name: x for name, x in zip(_CONTEXT, (outputs, anchor), strict=True) if name in self._keywords}
        results = self.function(*arguments, **attributes, **context)
        return (results,) if isinstance(results, Value | TensorList) else results


def _without_none(annotation: Any) -> Any:
    if get_origin(annotation) in (Union, UnionType):
        (annotation,) = (each for each in get_args(annotation) if each is not NoneType)
    return annotation


def _argument(parameter: inspect.Parameter, x: Anything) -> Anything | Array | TensorType:
    if parameter.annotation == Anything or (x is None and parameter.default is None):
        return x
    wanted = TensorList if parameter.annotation is TensorList else Value
    if not isinstance(x, wanted):
        raise ShapeError(f"Its input {parameter.name!r} must be a {'tensor' if wanted is Value else 'sequence'}.")
    if isinstance(x, Value) and parameter.annotation is TensorType:
        return x.type
    return contents(x) if isinstance(x, Value) and parameter.annotation == Static else x


RULES: dict[tuple[str, str], dict[int, Rule]] = defaultdict(dict)


def onnx_rule(
    op_type: str, *, since: int = 1, domain: str = "", on_host: bool = False
) -> Callable[[Function], Function]:
    """Make a function the meaning of `op_type` from opset `since` until that operator's next rule."""

    def register(function: Function) -> Function:
        RULES[domain, op_type][since] = Rule(function, on_host)
        return function

    return register


def find_rule(domain: str, op_type: str, opset: int) -> Rule | None:
    versions = RULES.get((domain, op_type), {})
    return versions.get(max((since for since in versions if since <= opset), default=0))
