"""Samples from the rows of a CSV file."""

from __future__ import annotations

import itertools
import math
import os
from array import array
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import TypeAlias

import numpy as np

from strop.data.arrays import Arrays, Tabular
from strop.data.classes import loosely, numbered
from strop.data.examples import Column, Examples
from strop.data.shapes import Dims, class_targets, only_slot, slots
from strop.data.sheets import LABEL_NAMES, TEXT_NAMES, Row, Sheet, is_number, number
from strop.data.storage import Spool, reading
from strop.data.text import TextPreprocessing, next_tokens
from strop.errors import ShapeError, StropError
from strop.graph.types import FLOAT32, INT32, Array
from strop.system.settings import require_count

CELLS_AT_ONCE = 1 << 15
Columns: TypeAlias = str | int | Sequence[str | int] | None  # by name, or by position from 0
_MISSING = {"", "n/a", "#n/a", "na", "nan", "null", "?"}


class Csv(Tabular):
    """A sample in each row: numbers, or text if `preprocessing` is given. The file is parsed once, when this is made.

    `label` names the label's column (by default one called label, class or the like; else the only one of words; else
    the last), or several of numbers, or none with (). `columns` names the inputs, by default all the others. Labels
    that are words are numbered as `ClassFolders` does. Text with no label is given its next tokens as targets.
    With a `window`, that many consecutive rows of one class make a sample [window, columns], or its transpose.
    `expected` are the input columns that the model was trained on; they stand for `columns` if there is a header.
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        preprocessing: TextPreprocessing | None = None,
        labels: Sequence[str] | None = None,
        *,
        label: Columns = None,
        columns: Columns = None,
        window: int | None = None,
        expected: Sequence[str] | None = None,
        header: bool | None = None,
        decimal: str | None = None,
        encoding: str = "utf-8-sig",
    ) -> None:
        self.path, self._text = Path(path), preprocessing
        self.preprocessing = preprocessing
        with reading(self.path):
            named = [each for each in (*_listed(label), *_listed(columns)) if isinstance(each, str)]
            self._sheet = Sheet(self.path, encoding, header, named, prose=preprocessing is not None)
            self.headed = self._sheet.headed
            if columns is None and self.headed:
                columns = expected
            self._targets = self._usual_label(self._find(columns)) if label is None else self._find(label)
            self._inputs = self._usual_inputs() if columns is None else self._find(columns)
            if not self._inputs or set(self._inputs) & set(self._targets):
                raise StropError(f"It needs columns for the inputs besides the label, but has {self._sheet.names}.")
            numeric = [at for at in self._targets if self._sheet.numeric[at]] + ([] if preprocessing else self._inputs)
            self._decimal = self._sheet.decimal_mark(numeric, decimal)
            self._parse(labels)
            if window is not None:
                self.cut(require_count("window", window))

    @property
    def columns(self) -> list[str]:
        """The names of the input columns, or their places from 1 in a file with no header."""
        return [self._sheet.names[at] for at in self._inputs]

    def name(self, index: int) -> str:
        return f"line {self._lines[index]} of {self.path}"

    def examples(self, input_dims: Dims, label_dims: Dims) -> Examples:
        with reading(self.path):
            y = self._y
            if y is not None and y.dtype == np.int64 and (label_dims is None or label_dims):
                y = class_targets(y, only_slot(label_dims, "label", "A label column"))
            if self._text:
                return Arrays(self._x, y).examples(None, label_dims)
            try:
                return Arrays(self._shared_out(input_dims), y).examples(input_dims, label_dims)
            except ShapeError as error:
                shown = ", ".join(self.columns[:12]) + (", ..." if len(self.columns) > 12 else "")
                remedy = f"The input columns are {shown}. Choose others with columns, label or window."
                raise ShapeError(str(error), remedy=remedy) from error

    def _shared_out(self, input_dims: Dims) -> tuple[Array, ...]:
        """Several inputs take the columns from left to right."""
        dims = [[n for n in slot.dim or () if n != 1] for slot in slots(input_dims, "input")]
        if self._x.ndim == 3:
            _, steps, channels = self._x.shape
            return (self._x.swapaxes(1, 2) if steps != channels and dims[0][:1] == [channels] else self._x,)
        sizes = [math.prod(n or 1 for n in dim) for dim in dims]
        return tuple(np.split(self._x, list(itertools.accumulate(sizes[:-1])), axis=1))

    def _find(self, wanted: Columns) -> list[int]:
        names, found = self._sheet.names, []
        for each in _listed(wanted):
            if isinstance(each, str):
                places = [at for at, name in enumerate(names) if loosely(name) == loosely(each)]
            else:
                places = [each % len(names)] if -len(names) <= each < len(names) else []
            if len(places) != 1:
                raise StropError(f"It has {len(places) or 'no'} columns called {each!r}; they are {names[:40]}.")
            found += places
        return found

    def _usual_label(self, inputs: list[int]) -> list[int]:
        sheet = self._sheet
        free = [at for at, name in enumerate(sheet.names) if at not in inputs and not _is_index(name)]
        for name in LABEL_NAMES:
            if any(loosely(sheet.names[at]) == name for at in free):
                return self._find(name)
        words = [at for at in free if not sheet.numeric[at] and not sheet.probe[0].cells[at][:1].isdigit()]
        if not self._text:
            return words if len(words) == 1 else free[-1:]
        free = [at for at in free if loosely(sheet.names[at]) not in TEXT_NAMES]
        if len(free) == len(sheet.names) == 1 or not free:
            return []
        return [min(reversed(free), key=lambda at: len({row.cells[at] for row in sheet.probe}))]

    def _usual_inputs(self) -> list[int]:
        sheet = self._sheet
        free = [at for at, name in enumerate(sheet.names) if at not in self._targets and not _is_index(name)]
        if not self._text:
            return free
        texts = [at for at in free if loosely(sheet.names[at]) in TEXT_NAMES] or [
            at for at in free if not sheet.numeric[at]
        ]
        if len(texts) > 1:
            raise StropError(f"Any of {[sheet.names[at] for at in texts]} could be the text.", remedy="Set columns.")
        return texts

    def _parse(self, labels: Sequence[str] | None) -> None:
        inputs, targets, lines, codes = Spool(), Spool(), array("q"), array("q")
        seen: dict[str, int] = {}
        if self._text and len(self._inputs) > 2:
            raise StropError("A sample is one text or a pair, so at most two columns.")
        for rows in self._chunks():
            lines.extend(row.line for row in rows)
            if self._text:
                texts = [[self._filled(row, at) for at in self._inputs] for row in rows]
                x = self._text.encode([each[0] if len(each) == 1 else each for each in texts])
            else:
                x = self._numbers(rows, self._inputs)
            inputs.write(x.tobytes())
            if len(self._targets) == 1:
                codes.extend(seen.setdefault(self._filled(row, self._targets[0]), len(seen)) for row in rows)
            elif self._targets:
                targets.write(self._numbers(rows, self._targets).tobytes())
            elif self._text:
                targets.write(next_tokens(x).tobytes())
        self._lines, self._x = np.asarray(lines), inputs.array(x.dtype, (len(lines), *x.shape[1:]))
        self._y: Array | None = None
        if len(self._targets) == 1:
            self._y = self._label_values(list(seen), np.asarray(codes), labels)[np.asarray(codes)]
        elif self._targets:
            self._y = targets.array(FLOAT32, (len(lines), len(self._targets)))
        elif self._text:
            self._y = targets.array(INT32, (len(lines), self._text.length))

    def _chunks(self) -> Iterator[list[Row]]:
        rows, size = self._sheet.rows(), CELLS_AT_ONCE // (self._text.length if self._text else len(self._sheet.names))
        while chunk := list(itertools.islice(rows, max(1, size))):
            yield chunk

    def _fault(self, line: int, at: int, problem: str, remedy: str = "") -> StropError:
        return StropError(f"Line {line}, column {self._sheet.names[at]!r}: {problem}.", remedy=remedy)

    def _filled(self, row: Row, at: int) -> str:
        if not row.cells[at]:
            raise self._fault(row.line, at, "the cell is empty", "Fill it in, or delete the row.")
        return row.cells[at].replace("\r\n", "\n")

    def _numbers(self, rows: list[Row], columns: list[int]) -> Array:
        cells = [row.cells[at] for row in rows for at in columns]
        joined = "\0".join(cells)
        # float() is many times faster than the full rules, and agrees with them on all but these.
        if "_" not in joined and (self._decimal == "." or "." not in joined):
            with suppress(ValueError), np.errstate(over="ignore"):
                plain = joined.replace(",", ".").split("\0") if self._decimal == "," else cells
                values = np.array(list(map(float, plain)), np.float32).reshape(len(rows), len(columns))
                if np.isfinite(values).all():
                    return values
        return np.array([[self._number(row, at) for at in columns] for row in rows], np.float32)

    def _number(self, row: Row, at: int) -> float:
        value = number(cell := self._filled(row, at), self._decimal)
        if value is None and is_number(cell):
            raise self._fault(row.line, at, f"{cell!r} does not have the file's decimal mark, {self._decimal!r}")
        if value is None or abs(value) > float(np.finfo(np.float32).max):
            remedy = "Correct it, leave its column out with columns, or for text give a tokenizer.json."
            raise self._fault(row.line, at, f"{cell[:40]!r} is not a number", remedy)
        return value

    def _label_values(self, cells: list[str], codes: Array, labels: Sequence[str] | None) -> Array:
        """What each distinct cell of the label column stands for."""
        known = set(map(loosely, labels or ()))
        named = all(loosely(cell) in known for cell in cells)
        values = [number(cell, self._decimal) for cell in cells]
        if not named and None not in values:
            exact = np.array(values)
            return exact.astype(np.int64 if (exact == exact.round()).all() and abs(exact).max() < 2**53 else np.float32)
        for at, (cell, value) in enumerate(zip(cells, values, strict=True)):
            stray = value is None if self._sheet.numeric[self._targets[0]] else cell.lower() in _MISSING
            if stray and loosely(cell) not in known:
                line = int(self._lines[(codes == at).argmax()])
                raise self._fault(line, self._targets[0], f"{cell[:40]!r} is not like the other labels", "Correct it.")
        self.classes, numbers = numbered(cells, labels)
        spellings: dict[str, int] = {}
        for at, cell in enumerate(cells):
            if numbers[first := spellings.setdefault(loosely(cell), at)] != numbers[at] and not named:
                line, remedy = int(self._lines[(codes == at).argmax()]), "Spell them alike, or list the labels."
                raise self._fault(line, self._targets[0], f"{cell!r} may or may not be {cells[first]!r}", remedy)
        return numbers

    def cut(self, window: int) -> None:
        """Windows follow each other within a run of one label. The last overlaps, so that no row is left out."""
        if self._text or (self._y is not None and self._y.dtype != np.int64):
            raise StropError("Windows need rows of numbers, each with a class or with no label.")
        changes = [] if self._y is None else (np.flatnonzero(np.diff(self._y)) + 1).tolist()
        edges = [0, *changes, len(self._x)]
        starts: list[int] = []
        for start, end in itertools.pairwise(edges):
            if end - start < window:
                raise StropError(
                    f"From line {self._lines[start]}, {end - start} rows have one label, but a sample is {window}.",
                    remedy="Delete those rows, or record for longer.",
                )
            starts += [*range(start, end - window, window), end - window]
        spool, rows = Spool(), Column("rows", self._x, 0)
        for start in starts:
            spool.write(rows.take(np.arange(start, start + window)).tobytes())
        self._x = spool.array(FLOAT32, (len(starts), window, len(self._inputs)))
        self._y, self._lines = None if self._y is None else self._y[starts], self._lines[starts]
        self.overlaps = np.cumsum(np.diff(starts, prepend=-window) >= window)


def _listed(columns: Columns) -> Sequence[str | int]:
    return [columns] if isinstance(columns, str | int) else columns or ()


def _is_index(name: str) -> bool:
    """What R and pandas call their row numbers."""
    return name in ("", "Unnamed: 0")
