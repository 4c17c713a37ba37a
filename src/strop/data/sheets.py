"""The table in a CSV file, as spreadsheets save it: its separator, its header and its way of writing numbers."""

import csv
import itertools
import re
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from strop.data.classes import loosely
from strop.data.preprocessing import require_choice
from strop.errors import StropError

LABEL_NAMES = ("label", "labels", "target", "class", "sentiment", "category")
TEXT_NAMES = ("text", "sentence", "review", "message")
PROBE_ROWS, PROBE_CHARACTERS = 200, 1 << 20
_BLANKS = "\0 \t\r\n\xa0\u202f\u200b\ufeff"
_SIGNS = str.maketrans("\u2212\uff0d\uff0e\uff0c", "--.,")
_TRUTH = {"true": 1.0, "false": 0.0}
_NUMBER = {
    mark: re.compile(
        rf"[+-]?(([1-9]\d{{0,2}}([{other}'\u2019\s]\d{{3}})+|\d+)([{mark}]\d*)?|[{mark}]\d+)([eE][+-]?\d+)?"
    )
    for mark, other in (".,", ",.")
}


class Row(NamedTuple):
    line: int
    cells: list[str]


def number(cell: str, decimal: str) -> float | None:
    """The value of a cell, if it is a number with that decimal mark. Thousands may be grouped."""
    text = cell.translate(_SIGNS)
    if text.endswith("%"):
        value = number(text.rstrip("%" + _BLANKS), decimal)
        return None if value is None else value / 100
    if not _NUMBER[decimal].fullmatch(text):
        return _TRUTH.get(text.lower())
    return float(re.sub(rf"[^\deE+\-{decimal}]", "", text).replace(",", "."))


def is_number(cell: str) -> bool:
    return any(number(cell, mark) is not None for mark in ".,")


class Sheet:
    """The layout is settled from the first rows. Every later row must keep to it."""

    def __init__(self, path: Path, encoding: str, header: bool | None, named: Collection[str], prose: bool) -> None:
        """`named` are columns that the user expects in the header. With `prose`, spaces never separate cells."""
        self.path, self._encoding = path, encoding
        self.separator = self._choose_separator("\t;|," if prose else "\t;|, ", prose)
        probe = list(self._probe(self.separator))
        if not probe:
            raise StropError("It has no rows.")
        usual = _usual_width(probe)
        filled = Counter(at for row in probe for at, cell in enumerate(row.cells) if cell)
        wide = [row for row in probe if len(row.cells) >= usual]
        self._kept = sorted({at for row in wide for at, cell in enumerate(row.cells[:usual]) if cell} or filled)
        table = [Row(line, [cells[at] if at < len(cells) else "" for at in self._kept]) for line, cells in probe]
        # An unnamed first column is an index, so a header may lack that cell.
        full = next((at for at, row in enumerate(table) if all(row.cells[1:]) and any(row.cells)), 0)
        first, rest = table[full], table[full + 1 :]
        self.numeric = [
            2 * sum(is_number(row.cells[at]) for row in (rest or [first])[:25]) > len(rest[:25])
            for at in range(len(first.cells))
        ]
        self.headed = self._is_header(first.cells, rest, named) if header is None else header
        self.names = first.cells if self.headed else [str(at + 1) for at in range(len(first.cells))]
        # Titles above the table are passed over. With no header, a short row of numbers is a damaged sample.
        suspects = [row for row in table[:full] if any(map(is_number, row.cells))]
        self.probe = rest if self.headed else [*suspects, first, *rest]
        if not self.probe:
            raise StropError("It has a header, but no samples.")

    def rows(self) -> Iterator[Row]:
        """The samples, each with a cell for each of `names`."""
        width, plain = len(self._kept), self._kept[-1] == len(self._kept) - 1
        for line, cells in self._rows(self.separator, strict=True):
            if line < self.probe[0].line:
                continue
            kept = cells[:width] if plain else [cells[at] for at in self._kept if at < len(cells)]
            if len(kept) < width or len(cells) - cells.count("") != len(kept) - kept.count(""):
                raise StropError(
                    f"Line {line} has {len(cells) - cells.count('')} cells, but the table has {width} columns."
                )
            if not (self.headed and kept == self.names):  # files joined end to end repeat their header
                yield Row(line, kept)

    def decimal_mark(self, columns: Sequence[int], given: str | None) -> str:
        """That of the first number which can be read in only one way."""
        if given is not None:
            require_choice("decimal", given, (".", ","))
            return given
        doubtful = None
        for line, cells in self.rows():
            for cell in (cells[at] for at in columns if "." in cells[at] or "," in cells[at]):
                marks = [mark for mark in ".," if number(cell, mark) is not None]
                if len(marks) == 1 or (marks and "." in cell and self.separator != ";"):
                    return marks[0]
                doubtful = doubtful or (marks and f"{cell!r} on line {line}")
        if doubtful:
            raise StropError(
                f"{doubtful} could have a decimal mark or a thousands separator.",
                remedy="Set decimal to '.' or ',', or save the numbers without separators.",
            )
        return "."

    def _is_header(self, cells: list[str], rest: list[Row], named: Collection[str]) -> bool:
        if len(cells) > 2 and [cell for cell in cells if cell] == list(map(str, range(len(cells) - cells.count("")))):
            return True  # what pandas writes for columns with no names
        recurs = [any(row.cells[at] == cell for row in rest if row.cells != cells) for at, cell in enumerate(cells)]
        known = {*LABEL_NAMES, *TEXT_NAMES, *map(loosely, named)}
        if any(loosely(cell) in known and not again for cell, again in zip(cells, recurs, strict=True)):
            return True
        if any(recurs):
            return False
        if any(self.numeric):
            return not any(is_number(cell) for cell, numeric in zip(cells, self.numeric, strict=True) if numeric)
        raise StropError(
            f"Cannot tell whether {[cell[:40] for cell in cells[:8]]} is a header or a sample.",
            remedy="Call the columns 'text' and 'label' in the first row, or set header.",
        )

    def _choose_separator(self, candidates: str, prose: bool) -> str:
        """The one that splits the most rows alike. Commas may be decimal marks, so they lose a tie."""
        with self.path.open(encoding=self._encoding, errors="replace") as file:
            first = file.readline(PROBE_CHARACTERS).rstrip("\n").strip('"')
        if hint := re.match("sep=(.)", first, re.IGNORECASE):
            return hint[1]
        if prose and loosely(first) in TEXT_NAMES:
            return ","

        def agreement(separator: str) -> float:
            rows = list(self._probe(separator))
            width = _usual_width(rows)
            share = sum(len(row.cells) == width for row in rows) / len(rows) if width > 1 else 0
            return share / 2 if separator == " " else share

        return max(candidates, key=agreement)

    def _probe(self, separator: str) -> Iterator[Row]:
        characters = 0
        for at, row in enumerate(itertools.islice(self._rows(separator, strict=False), PROBE_ROWS)):
            yield row
            if (characters := characters + sum(map(len, row.cells))) > PROBE_CHARACTERS and at > 10:
                return

    def _rows(self, separator: str, strict: bool) -> Iterator[Row]:
        with self.path.open(encoding=self._encoding, newline="") as file:
            reader, line = csv.reader(file, delimiter=separator, skipinitialspace=True, strict=strict), 1
            try:
                for raw in reader:
                    cells = [cell.strip(_BLANKS) for cell in raw]
                    if any(cells) and not (line == 1 and cells[0].lower().startswith("sep=")):
                        yield Row(line, cells)
                    line = reader.line_num + 1
            except UnicodeError as error:
                remedy = "Save it as 'CSV UTF-8', or set the encoding."
                raise StropError(f"It is not {self._encoding.removesuffix('-sig')} text.", remedy=remedy) from error
            except csv.Error as error:
                if strict:  # otherwise the separator on trial is wrong, or a later reading will say
                    raise StropError(f"Line {line}: {error}.", remedy="Look for a stray or unclosed quote.") from error


def _usual_width(rows: Sequence[Row]) -> int:
    counts = Counter(len(row.cells) for row in rows)
    return max(counts, key=lambda width: (counts[width], width), default=0)
