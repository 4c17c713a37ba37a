"""Send a batch of independent samples through in pieces, so that activations stay in cache."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from strop.graph import ops
from strop.graph.core import Value
from strop.graph.scan import Results, scan

# From some samples, along axis 0, to results for each of them (`stacked`) and totals over them (`summed`).
PieceFunction = Callable[[Sequence[Value]], Results[Value]]


def in_pieces(function: PieceFunction, batch: Sequence[Value], threads: int) -> Results[Value]:
    """What `function(batch)` gives, for a function under which samples do not affect each other."""
    count = batch[0].shape[0]
    piece = count // threads if count % threads == 0 else count
    if piece == count:
        return function(batch)
    pieces = [x.reshape(count // piece, piece, *x.shape[1:]) for x in batch]
    out = scan(lambda _, samples: function(samples), [], pieces, parallel=True)
    return Results(stacked=[ops.reshape(x, (count, *x.shape[2:])) for x in out.stacked], summed=out.summed)
