"""Matrix products."""

import math
from collections import Counter
from typing import NamedTuple

from strop.errors import ShapeError
from strop.formats.onnx.registry import onnx_rule
from strop.graph import ops
from strop.graph.core import Value


@onnx_rule("MatMul")
def matmul(a: Value, b: Value) -> Value:
    return a @ b


@onnx_rule("Gemm", since=7)
def gemm(
    a: Value,
    b: Value,
    c: Value | None = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Value:
    """From opset 29, `a` may be a vector or a stack of matrices."""
    if b.ndim != 2:
        raise ShapeError(f"Its second operand must be a matrix, not {b.type}.")
    y = (ops.moveaxis(a, -1, -2) if transA and a.ndim > 1 else a) @ (b.transpose(1, 0) if transB else b)
    y = y if alpha == 1 else y * alpha
    if c is None or beta == 0:
        return y
    return y + ops.broadcast_to(c if beta == 1 else c * beta, y.shape)


class _Term(NamedTuple):
    """A tensor with a letter for each axis."""

    x: Value
    letters: list[str]

    def length(self, letter: str) -> int:
        return self.x.shape[self.letters.index(letter)]

    def arranged(self, *groups: list[str]) -> Value:
        """The tensor with one axis for each group of letters."""
        ordered = ops.transpose(self.x, [self.letters.index(letter) for group in groups for letter in group])
        return ops.reshape(ordered, [math.prod(map(self.length, group)) for group in groups])

    def keeping(self, wanted: set[str]) -> "_Term":
        """Take the diagonal where a letter repeats, and sum over the letters that are not wanted."""
        x, gone = self.x, []
        for axis, letter in enumerate(self.letters):
            first = self.letters.index(letter)
            if first != axis:
                x = ops.where(ops.equal(ops.positions(x, first), ops.positions(x, axis)), x, 0)
            if first != axis or letter not in wanted:
                gone.append(axis)
        return _Term(ops.sum(x, gone), [letter for axis, letter in enumerate(self.letters) if axis not in gone])


def _contract(a: _Term, b: _Term, wanted: set[str]) -> _Term:
    """Multiply two terms as stacks of matrices, summing over the shared letters that are not wanted."""
    a, b = a.keeping(wanted.union(b.letters)), b.keeping(wanted.union(a.letters))
    lengths = {letter: term.length(letter) for term in (a, b) for letter in term.letters if term.length(letter) != 1}
    a, b = (_Term(ops.broadcast_to(x, [lengths.get(each, 1) for each in letters]), letters) for x, letters in (a, b))
    stack = [letter for letter in a.letters if letter in b.letters and letter in wanted]
    depth = [letter for letter in a.letters if letter in b.letters and letter not in wanted]
    rows = [letter for letter in a.letters if letter not in b.letters]
    columns = [letter for letter in b.letters if letter not in a.letters]
    letters = stack + rows + columns
    product = a.arranged(stack, rows, depth) @ b.arranged(stack, depth, columns)
    return _Term(ops.reshape(product, [lengths.get(letter, 1) for letter in letters]), letters)


def _spelled_out(subscripts: str, rank: int) -> list[str]:
    """A letter for each axis. Those of the ellipsis are numbers, counted from its end so that they broadcast."""
    before, ellipsis, after = subscripts.partition("...")
    hidden = rank - len(before) - len(after)
    if hidden < 0 or (hidden and not ellipsis):
        raise ShapeError(f"The subscripts {subscripts!r} do not describe {rank} axes.")
    return [*before, *map(str, range(-hidden, 0)), *after]


@onnx_rule("Einsum", since=12)
def einsum(*operands: Value, equation: str) -> Value:
    left, arrow, right = equation.replace(" ", "").partition("->")
    terms = [_Term(x, _spelled_out(each, x.ndim)) for x, each in zip(operands, left.split(","), strict=True)]
    uses = Counter(letter for term in terms for letter in term.letters)
    if not arrow:
        right = "..." + "".join(sorted(letter for letter, count in uses.items() if count == 1 and letter.isalpha()))
    hidden = sum(not letter.isalpha() for letter in uses) if "..." in right else 0
    letters = _spelled_out(right, len(right.replace("...", "")) + hidden)
    total = terms.pop(0)
    while terms:
        term = terms.pop(0)
        total = _contract(total, term, set(letters).union(*(later.letters for later in terms)))
    return total.keeping(set(letters)).arranged(*([letter] for letter in letters))
