"""The gst-launch grammar: text in, elements and links out. What the names mean is decided elsewhere."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from strop.errors import StropError

LONGEST = 100_000
MOST_ELEMENTS = 256  # a chain is a nest of calls, two for each element

_QUOTED = r""""(?:[^"\\]|\\.)*"|'[^']*'"""
_MEDIA = r"[A-Za-z][\w-]*/[\w+.-]"
_TOKEN = re.compile(
    rf"""\s*(?:
        (?P<link>!)
      | (?P<group>[()])
      | (?P<key>[A-Za-z][\w-]*(?:::[\w-]+)?)\s*=\s*(?P<value>(?:{_QUOTED})(?=[\s!)]|$)|(?!["'!])(?:\\.|\S)+)
      | (?P<caps>(?=["']?{_MEDIA})(?:{_QUOTED}|[^!"'])+)
      | (?P<reference>\w[\w-]*)\.(?P<pad>[\w%]*)(?![^\s!()])
      | (?P<kind>[A-Za-z][\w-]*)(?![^\s!()])
    )""",
    re.VERBOSE,
)
# What comes along when a command is pasted from a shell.
_SHELL = re.compile(r"\A\ufeff?\s*(?:gst-launch-1\.0(?:\s+-[\w-]+)*)?|\\[ \t]*\r?\n")


@dataclass
class Node:
    kind: str
    properties: dict[str, str] = field(default_factory=dict)
    name: str = ""


class End(NamedTuple):
    """One end of a link. Without a pad's name, it takes any that is free."""

    node: Node
    pad: str = ""


def parse(text: str) -> tuple[list[Node], list[tuple[End, End]]]:
    """Caps between two links become a `capsfilter`."""
    nodes: list[Node] = []
    links: list[tuple[End, End]] = []
    references: list[Node] = []
    last: End | None = None
    linking = False
    for token in _tokens(text):
        if token["link"]:
            if last is None or linking:
                raise _syntax(token.string, token.start("link"), "a link has nothing on its left")
            linking = True
        elif token["key"]:
            if last is None or linking or not last.node.kind:
                raise _syntax(token.string, token.start("key"), "a property must follow its element")
            last.node.properties[token["key"]] = unquoted(token["value"])
        elif not token["group"]:  # brackets only help the reader
            if token["reference"]:
                references.append(node := Node("", name=token["reference"]))
            elif token["caps"]:
                nodes.append(node := Node("capsfilter", {"caps": unquoted(token["caps"].strip())}))
            else:
                nodes.append(node := Node(token["kind"]))
            end = End(node, token["pad"] or "")
            if linking and last:
                links.append((last, end))
            last, linking = end, False
    if linking or not nodes:
        raise StropError("The description ends with '!'." if nodes else "The description has no elements.")
    named = _name(nodes)
    for each in references:
        if each.name not in named:
            raise StropError(f"The description refers to '{each.name}.', but no element has name={each.name}.")
    return nodes, [(End(named[a.node.name], a.pad), End(named[b.node.name], b.pad)) for a, b in links]


def unquoted(value: str) -> str:
    if re.fullmatch(_QUOTED, value):
        value = value[1:-1]
    return re.sub(r"""\\([\\"' ,!()])""", r"\1", value)


def _tokens(text: str) -> Iterator[re.Match[str]]:
    if not isinstance(text, str) or len(text) > LONGEST:
        raise StropError(f"A pipeline's description is a string of at most {LONGEST} characters.")
    text, at = _SHELL.sub(" ", text).strip(), 0
    while at < len(text):
        token = _TOKEN.match(text, at)
        if token is None:
            raise _syntax(text, at, "expected an element, a property=value with closed quotes, caps or '!'")
        yield token
        at = token.end()


def _name(nodes: list[Node]) -> dict[str, Node]:
    if len(nodes) > MOST_ELEMENTS:
        raise StropError(f"A pipeline has at most {MOST_ELEMENTS} elements, not {len(nodes)}.")
    named: dict[str, Node] = {}
    counts: Counter[str] = Counter()
    for node in sorted(nodes, key=lambda node: "name" not in node.properties):
        node.name = node.properties.pop("name", "")
        if node.name in named:
            raise StropError(f"Two elements have name={node.name}.")
        while not node.name or node.name in named:
            node.name = f"{node.kind}{counts[node.kind]}"
            counts[node.kind] += 1
        named[node.name] = node
    return named


def _syntax(text: str, at: int, problem: str) -> StropError:
    return StropError(f"Cannot read the description at {' '.join(text[at : at + 40].split())!r}: {problem}.")
