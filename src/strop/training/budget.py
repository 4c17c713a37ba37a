"""Keep the whole process within a memory budget: by smaller pieces, then by recomputing, then by paging to a file."""

from __future__ import annotations

import dataclasses
import math
import re
from collections.abc import Callable, Iterator, Mapping
from numbers import Real
from typing import NamedTuple

from strop.compiler.backend import Backend, Program
from strop.compiler.pieces import Split
from strop.errors import StropError
from strop.system.usage import free_memory, resident_memory, trim_heap

# For what is not counted: the code of kernels, Python's own objects, and the next batches on their way.
_MARGIN = 10 << 20
_SEGMENTS = (2, 4, 8, 16)


class BudgetError(StropError):
    """A program does not fit in the memory that it may have."""

    megabytes = 0  # that would do for that program


class Approach(NamedTuple):
    split: Split
    segments: int = 1  # more than one if activations are computed again on the way back


def parse_budget(budget: object) -> int | None:
    """Bytes, from a number of them or from text such as "256MB". A kilobyte is 1,000 bytes, and a KiB 1,024."""
    if budget is None:
        return None
    if isinstance(budget, Real) and not isinstance(budget, bool) and 1 <= float(budget) < math.inf:
        return int(float(budget))
    found = re.fullmatch(r"(\d+(?:\.\d+)?) *(?:([kmgt])(i)?)?b?", str(budget).strip().lower())
    if not found or not isinstance(budget, str):
        raise StropError(f"Cannot read {budget!r} as a memory budget.", remedy='Write it like "256MB" or "1.5GiB".')
    return int(float(found[1]) * (1024 if found[3] else 1000) ** " kmgt".index(found[2] or " "))


def within_budget(
    build: Callable[[Approach], Program],
    splits: Mapping[Split, float],
    backend: Backend,
    budget: int | None,
    spare: int,
    backward: bool = True,
) -> Program:
    """The quickest program that fits, with `spare` bytes left for the caller.

    `splits` are ranked by speed, each with a rough figure for its memory. With no budget, the limit is what is free.
    """
    best: tuple[int, Program] | None = None
    for approach in _approaches(splits):
        if approach.segments > 1 and not backward:
            break  # there is no way back to recompute on
        program = build(approach)
        limit, taken = _limits(backend, budget, spare)
        program = dataclasses.replace(program, room=limit - taken)
        needed = backend.working_memory(program)
        if _limits(backend, budget, spare)[1] + max(needed, backend.compiling_memory()[1]) <= limit:
            return program
        if best is None or needed < best[0]:
            best = needed, program
    assert best is not None
    limit, taken = _limits(backend, budget, spare)
    program = dataclasses.replace(best[1], room=limit - taken - _MARGIN // 2, may_page=True)
    needed = max(backend.working_memory(program), backend.compiling_memory()[1])
    if taken + needed <= limit:
        return program
    smallest = math.ceil((taken + needed + _MARGIN) / 1e6)
    if budget is None:
        problem = f"This step needs the process to have {smallest}MB, but only {limit // 10**6}MB are to be had."
        refusal = BudgetError(problem, remedy="Train fewer layers, or free some memory.")
    else:
        problem = f"The memory budget of {budget / 1e6:.0f}MB cannot be met."
        remedy = f"The smallest that would do is {smallest}MB. Raise it, or train fewer layers."
        refusal = BudgetError(problem, remedy=remedy)
    refusal.megabytes = smallest
    raise refusal


def _limits(backend: Backend, budget: int | None, spare: int) -> tuple[int, int]:
    """The most that the process may hold, and what it will hold besides the backend's working memory."""
    if budget is not None:
        backend.release()
        trim_heap()
    resident = resident_memory()
    taken = resident + spare + _MARGIN + backend.compiling_memory()[0]
    return resident + free_memory() * 9 // 10 if budget is None else budget, taken


def _approaches(splits: Mapping[Split, float]) -> Iterator[Approach]:
    """Planning takes time, so each split that is tried is much smaller than the last."""
    smallest, ceiling = min(splits, key=splits.__getitem__), math.inf
    for split, held in splits.items():
        if held < ceiling or split == smallest:
            yield Approach(split)
            ceiling = 0.7 * held
        if split == smallest:
            break
    yield from (Approach(smallest, count) for count in _SEGMENTS)
