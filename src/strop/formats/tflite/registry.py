"""The table of operator rules. A rule's signature is its whole schema, and it works on real values.

Positional parameters are the operator's inputs, and the annotation says what the rule gets: a `Value`, a `Setting`, a
`Static` or a `State`. Keyword-only parameters are its options, in snake case. It may also ask for `outputs`, the
tensors that the operator declares; `run`, through which it reaches subgraphs and resource variables; and `zero`, the
number that stands for 0 when a rule that only moves elements is given quantised codes.
An option that a rule does not name must have its default value, or the file is refused when it is opened.
"""

import inspect
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import Annotated, Any, TypeAlias, TypeVar, get_args

from strop.errors import StropError, UnsupportedError
from strop.formats.base import contents
from strop.graph.core import Value
from strop.graph.types import Array

# An input whose contents decide the graph's structure, so they must be known when it is built.
Static: TypeAlias = Annotated[Array, "static"]
# An input that may be computed at run time, but is never a weight: a bound, an exponent.
Setting: TypeAlias = Annotated[Value, "setting"]
# An input that the operator updates. Its new contents follow the rule's results, in the order of the inputs.
State: TypeAlias = Annotated[Value, "state"]

Function = TypeVar("Function", bound=Callable[..., Value | Sequence[Value]])

_CONTEXT = ("outputs", "run", "zero")
# These say how a quantised kernel does its arithmetic, not what the operator means.
_ARITHMETIC_OPTIONS = {"asymmetric_quantize_inputs", "pot_scale_int16", "quantized_bias_type"}


class Rule:
    """How an operator becomes graph."""

    def __init__(self, function: Callable[..., Value | Sequence[Value]], states: Sequence[int] = ()) -> None:
        self.function = function
        self._states = states

    @cached_property
    def _inputs(self) -> list[inspect.Parameter]:
        parameters = inspect.signature(self.function).parameters.values()
        return [each for each in parameters if each.kind is not each.KEYWORD_ONLY]

    @cached_property
    def _keywords(self) -> dict[str, inspect.Parameter]:
        parameters = inspect.signature(self.function).parameters.values()
        return {each.name: each for each in parameters if each.kind is each.KEYWORD_ONLY}

    def _input(self, position: int) -> inspect.Parameter:
        return self._inputs[min(position, len(self._inputs) - 1)]

    def _is(self, position: int, kind: Any) -> bool:
        annotation = self._input(position).annotation if self._inputs else None
        return bool(annotation == kind or kind in get_args(annotation))

    def is_static(self, position: int) -> bool:
        return self._is(position, Static)

    def is_setting(self, position: int) -> bool:
        return self._is(position, Static) or self._is(position, Setting) or self.is_state(position)

    def is_state(self, position: int) -> bool:
        return self._is(position, State) or position in self._states

    def check(self, present: Sequence[bool], options: Mapping[str, Any], defaults: Mapping[str, Any]) -> None:
        """Refuse an operator that the rule would misread. `present` says which inputs are not left out."""
        variadic = any(each.kind is each.VAR_POSITIONAL for each in self._inputs)
        if any(present[len(self._inputs) :]) and not variadic:
            raise StropError(f"It has {len(present)} inputs, but takes at most {len(self._inputs)}.")
        for position in range(max(len(present), len(self._inputs) - variadic)):
            parameter = self._input(position)
            optional = parameter.default is None or self._is(position, type(None))
            if not optional and not any(present[position : position + 1]):
                raise StropError(f"Its input {position} ({parameter.name}) is missing.")
        for name, value in options.items():
            if name not in self._keywords and name not in _ARITHMETIC_OPTIONS and value != defaults.get(name):
                raise UnsupportedError(f"Strop does not support its option {name}={value!r}.")
        for name, parameter in self._keywords.items():
            if parameter.default is parameter.empty and name not in {*options, *_CONTEXT}:
                raise StropError(f"Its option {name!r} is missing.")

    def __call__(self, inputs: Sequence[Value | None], keywords: Mapping[str, Any]) -> Sequence[Value]:
        arguments = [contents(x) if x is not None and self.is_static(at) else x for at, x in enumerate(inputs)]
        arguments += [None] * sum(each.kind is not each.VAR_POSITIONAL for each in self._inputs[len(inputs) :])
        results = self.function(*arguments, **{name: keywords[name] for name in self._keywords if name in keywords})
        return (results,) if isinstance(results, Value) else results


RULES: dict[str, Rule] = {}


def tflite_rule(*names: str, states: Sequence[int] = ()) -> Callable[[Function], Function]:
    """Make a function the meaning of these builtin or custom operators. `states` marks those among `*inputs`."""

    def register(function: Function) -> Function:
        RULES.update(dict.fromkeys(names, Rule(function, states)))
        return function

    return register
