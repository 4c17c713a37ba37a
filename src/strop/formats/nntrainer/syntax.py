"""INI text as the iniparser library reads it, which differs from `configparser` in quotes, comments and long lines."""

import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import TypeAlias

from strop.errors import StropError

Sections: TypeAlias = dict[str, dict[str, str]]

MOST_BYTES = 16 << 20

_VALUE = re.compile(r"""(?:"([^"]*)"|'([^']*)')\s*(?:[#;].*)?|([^#;]*).*""")


def read_text(path: Path) -> str:
    try:
        with path.open("rb") as file:
            stored = file.read(MOST_BYTES + 1)
    except OSError as error:
        raise StropError(f"It cannot be read: {error.strerror}.") from error
    if len(stored) > MOST_BYTES:
        raise StropError(f"It has more than {MOST_BYTES:,} bytes, which is the limit for an INI file.")
    if b"\0" in stored:
        raise StropError("It is UTF-16, or not text at all.", remedy="Save it as UTF-8.")
    return stored.decode("utf-8-sig", "surrogateescape")  # a comment may be in any encoding


def parse(text: str) -> Sections:
    """A repeated section joins the first, and a repeated key keeps its last value."""
    sections: Sections = {}
    section = None
    for number, line in _lines(text):
        key, equals, value = line.partition("=")
        if header := re.fullmatch(r"\[([^\]]+)\]\s*(?:[#;].*)?", line):
            section = sections.setdefault(header[1].strip().lower(), {})
        elif not (equals and key.strip()):
            raise StropError(f"Line {number}, {line[:60]!r}, is neither a [section] nor 'key = value'.")
        elif section is None:
            raise StropError(f"Line {number}, {line[:60]!r}, comes before any [section].")
        else:
            match = _VALUE.fullmatch(value.strip())
            assert match
            section[key.strip().lower()] = (match[1] or match[2] or match[3] or "").strip()
    return sections


def _lines(text: str) -> Iterator[tuple[int, str]]:
    """Those that are not blank or comments, with any that end in a backslash joined to the next."""
    begun: list[str] = []
    for number, raw in enumerate([*re.split(r"\r\n?|\n", text.removesuffix("\x1a")), ""], start=1):
        line = raw.strip()
        if not begun and line.startswith(("#", ";")):
            continue
        begun.append(line.removesuffix("\\"))
        if not line.endswith("\\"):
            if joined := "".join(begun):
                yield number + 1 - len(begun), joined
            begun = []


def unparse(sections: Mapping[str, Mapping[str, str]]) -> str:
    def quoted(value: str) -> str:
        if re.search(r"[\r\n]", value) or {'"', "'"} <= set(value):
            raise StropError(f"An INI file cannot hold the value {value!r}.")
        mark = "'" if '"' in value else '"'
        return f"{mark}{value}{mark}" if re.search(r"""[#;"']|\\$""", value) else value

    return "\n".join(
        f"[{name}]\n" + "".join(f"{key} = {quoted(value)}\n" for key, value in keys.items())
        for name, keys in sections.items()
    )
