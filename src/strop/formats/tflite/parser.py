"""From the schema's tables to subgraphs of operators, each matched with its rule and checked once."""

from __future__ import annotations

import re
import struct
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple

import numpy as np
from flatbuffers import flexbuffers

import strop.formats.tflite.rules  # noqa: F401 (fills the table of rules)
from strop.errors import StropError, UnsupportedError, within
from strop.formats.tflite.container import Container
from strop.formats.tflite.registry import RULES, Rule
from strop.formats.tflite.schema import Table, enum_names, generated, numbers, reading, text
from strop.formats.tflite.tensors import Tensor, describe

_CUSTOM = 32


@dataclass(frozen=True, eq=False)
class Operator:
    label: str
    name: str  # such as CONV_2D
    rule: Rule
    inputs: tuple[Tensor | None, ...]
    outputs: tuple[Tensor, ...]
    intermediates: tuple[Tensor, ...]  # they only hold the scales inside a quantised LSTM
    options: dict[str, Any]
    table: Table

    @property
    def states(self) -> list[Tensor]:
        """The inputs that it updates."""
        return [x for at, x in enumerate(self.inputs) if x is not None and self.rule.is_state(at)]


@dataclass(frozen=True, eq=False)
class Subgraph:
    tensors: tuple[Tensor, ...]
    inputs: tuple[Tensor, ...]
    outputs: tuple[Tensor, ...]
    operators: tuple[Operator, ...]


class Signature(NamedTuple):
    subgraph: int
    inputs: dict[str, Tensor]
    outputs: dict[str, Tensor]


def parse(container: Container, prefix: str) -> list[Subgraph]:
    model = container.model
    names = [_operator_name(code) for code in model.operatorCodes or ()]
    tensors = _describe_tensors(container, prefix)
    subgraphs = []
    missing = defaultdict(list)
    for table, own in zip(model.subgraphs, tensors, strict=True):
        operators: list[Operator] = []
        for operator in table.operators or ():
            (name,), outputs = _pick(names, [operator.opcodeIndex], "operator code"), _pick(own, operator.outputs)
            title = outputs[0].name if outputs else f"#{len(operators)}"
            if name in RULES:
                with within(f"operator {title} ({name})"):
                    operators.append(_operator(f"{title} ({name})", name, operator, own, outputs))
            else:
                missing[name].append(title)
        subgraphs.append(Subgraph(own, _pick(own, table.inputs), _pick(own, table.outputs), tuple(operators)))
    if missing:
        listed = ", ".join(
            f"{name} (at {at[0]!r}" + (f" and {len(at) - 1} more)" if at[1:] else ")") for name, at in missing.items()
        )
        raise UnsupportedError(
            f"Strop does not support these operators: {listed}.",
            remedy="Convert the model again with builtin operators only, or without that part.",
        )
    return subgraphs


def read_signatures(model: Table, subgraphs: Sequence[Subgraph]) -> dict[str, Signature]:
    signatures = {}
    for table in model.signatureDefs or ():
        with within(f"signature {text(table.signatureKey)!r}"):
            (subgraph,) = _pick(subgraphs, [table.subgraphIndex], "subgraph")
            inputs, outputs = (
                {text(entry.name): _pick(subgraph.tensors, [entry.tensorIndex])[0] for entry in side or ()}
                for side in (table.inputs, table.outputs)
            )
        signatures[text(table.signatureKey)] = Signature(table.subgraphIndex, inputs, outputs)
    return signatures


def find_settings(subgraphs: Sequence[Subgraph]) -> set[Tensor]:
    """The tensors that decide an operator's setting or a variable's first contents, directly or through others."""
    operators = [operator for subgraph in subgraphs for operator in subgraph.operators]
    varying = {x for subgraph in subgraphs for x in subgraph.inputs}
    for operator in operators:
        reads_data = operator.name == "READ_VARIABLE" or operator.states or not varying.isdisjoint(operator.inputs)
        if reads_data and operator.name not in ("SHAPE", "RANK"):
            varying.update(operator.outputs)
    found: set[Tensor] = set()
    for operator in reversed(operators):
        feeds_setting = operator.name not in ("SHAPE", "RANK") and not found.isdisjoint(operator.outputs)
        for at, x in enumerate(operator.inputs):
            if x is not None and x not in varying and (feeds_setting or operator.rule.is_setting(at)):
                found.add(x)
    return found


def _describe_tensors(container: Container, prefix: str) -> list[tuple[Tensor, ...]]:
    """Names may be missing or repeated. Those tensors get their place appended."""
    model, taken = container.model, {prefix}

    def described(subgraph: int) -> Iterator[Tensor]:
        for index, table in enumerate(model.subgraphs[subgraph].tensors or ()):
            name = prefix + text(table.name)
            while name in taken:
                name += f"#{subgraph}.{index}"
            taken.add(name)
            with within(f"tensor {name!r}"):
                yield describe(table, (subgraph, index), name, container.holds_data(table.buffer))

    return [tuple(described(at)) for at in range(len(model.subgraphs))]


def _pick(items: Sequence[Any], indices: Any, what: str = "tensor") -> tuple[Any, ...]:
    for index in numbers(indices):
        if not 0 <= index < len(items):
            raise StropError(f"It refers to {what} {index}, but has only {len(items)}.")
    return tuple(items[index] for index in numbers(indices))


def _operator_name(code: Table) -> str:
    # Old files fill only the deprecated field, and circle's own operators are negative.
    old, new = code.deprecatedBuiltinCode, code.builtinCode
    number = old if old < 0 else new if new < 0 else max(old, new)
    if number == _CUSTOM:
        return f"custom:{text(code.customCode)}"
    return enum_names("BuiltinOperator").get(number, f"builtin {number}")


def _operator(label: str, name: str, table: Table, tensors: Sequence[Tensor], outputs: tuple[Tensor, ...]) -> Operator:
    inputs = [None if index == -1 else _pick(tensors, [index])[0] for index in numbers(table.inputs)]
    while inputs and inputs[-1] is None:
        inputs.pop()
    given = table.builtinOptions or table.builtinOptions2
    options, defaults = (_fields(given), _defaults(type(given).__name__)) if given else ({}, {})
    if name.startswith("custom:") and table.customOptions is not None:
        with reading("Its table of options"):
            options = _custom_options(name, bytes(table.customOptions))
    RULES[name].check([x is not None for x in inputs], options, defaults)
    return Operator(
        label, name, RULES[name], tuple(inputs), outputs, _pick(tensors, table.intermediates), options, table
    )


def _fields(options: Table) -> dict[str, Any]:
    return {
        _snake_case(name): tuple(value.tolist()) if isinstance(value, np.ndarray) else value
        for name, value in vars(options).items()
    }


@cache
def _defaults(options: str) -> dict[str, Any]:
    return _fields(generated(options)())


@cache
def _snake_case(name: str) -> str:
    return re.sub("[A-Z]", lambda capital: f"_{capital[0].lower()}", name)


def _custom_options(name: str, raw: bytes) -> dict[str, Any]:
    if name == "custom:Convolution2DTransposeBias":  # a C struct, in which SAME is 1 and VALID is 2
        padding, stride_w, stride_h = struct.unpack_from("<3i", raw)
        return {"padding": padding - 1, "stride_w": stride_w, "stride_h": stride_h}
    fields = flexbuffers.GetRoot(raw).AsMap
    # Nested values can refer to each other, and no supported operator has any.
    return {
        key.AsKey: value.Value if value.IsNumeric or value.IsBool else "..."
        for key, value in ((fields.Keys[at], fields.Values[at]) for at in range(len(fields)))
        if not key.AsKey.startswith("_")  # TensorFlow's notes to its own converter
    }
