"""Writes docs/operators.md from the readers' own tables: `python -m scripts.list_operators`."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from pathlib import Path

import onnx
from onnx import defs
from onnx.reference import ops
from onnx.reference.ops import aionnxml

import strop.formats.onnx.importer  # noqa: F401 (fills the table of rules)
from strop.formats.onnx.functions import has_body
from strop.formats.onnx.registry import RULES as ONNX_RULES
from strop.formats.tflite.parser import RULES as TFLITE_RULES
from strop.formats.tflite.rules.detection import HOST_CALLS

PAGE = Path(__file__).resolve().parents[1] / "docs" / "operators.md"
ONNX_RELEASE = "onnx " + ".".join(onnx.__version__.split(".")[:2])
_LOADERS = {"": ops.load_op, "ai.onnx.ml": aionnxml.load_op}

_TEXT = """\
# Operators

`python -m scripts.list_operators` writes this page from the readers' own tables. SameDiff's operators are under
[Serving](serving.md#samediff-graphs), and NNTrainer's layers under [the engine](engine.md#layers).

## ONNX

These run as generated code, apart from the host calls, which run in Python and have no gradient.
[The ONNX page](onnx.md) has the exceptions.

| domain | kind | operators |
|---|---|---|
{onnx}

The standard's other operators come from the installed `onnx` package; this list is that of {release}. Strop compiles an
operator's function body if it has one. Otherwise it hands the node to `onnx.reference`.

| domain | runs as | operators |
|---|---|---|
{standard}

## TFLite and circle

[The TFLite page](tflite.md#operators) says what is refused, and how quantised operators round.

| kind | operators |
|---|---|
{tflite}
"""


def rows(groups: Mapping[tuple[str, ...], Iterable[str]]) -> str:
    return "\n".join(
        f"| {' | '.join(key)} | {' '.join(f'`{name}`' for name in sorted(set(names)))} |"
        for key, names in sorted(groups.items())
    )


def kind_of(rule, on_host: bool) -> str:
    """A rule's kind is the name of its module."""
    module = getattr(rule.function, "func", rule.function).__module__
    return "host calls" if on_host else module.rpartition(".")[2].removesuffix("_microsoft")


def meaning_of(schema: defs.OpSchema) -> str:
    if has_body(schema):
        return "function bodies"
    try:
        _LOADERS[schema.domain](schema.domain, schema.name, schema.since_version)
    except NotImplementedError:
        return "nothing: an error on the first call"
    return "host calls"


def page() -> str:
    own, standard, tflite = defaultdict(list), defaultdict(list), defaultdict(list)
    for (domain, name), versions in ONNX_RULES.items():
        newest = versions[max(versions)]
        own[f"`{domain or 'ai.onnx'}`", kind_of(newest, newest.on_host)].append(name)
    for schema in defs.get_all_schemas():
        if schema.domain in _LOADERS and (schema.domain, schema.name) not in ONNX_RULES:
            standard[f"`{schema.domain or 'ai.onnx'}`", meaning_of(schema)].append(schema.name)
    for name, rule in TFLITE_RULES.items():
        tflite[kind_of(rule, name in HOST_CALLS),].append(name)
    return _TEXT.format(onnx=rows(own), standard=rows(standard), tflite=rows(tflite), release=ONNX_RELEASE)


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
