"""Each step's work in words and numbers, for profiles."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping

from strop.backends.cpu.schedule import factors
from strop.compiler.backend import Cost
from strop.compiler.steps import Block, Fill, HostCall, Kernel, Loop, Nest, Step, Test


def costs(block: Block, seconds: Mapping[Step, float], times: int = 1) -> Iterator[Cost]:
    for step in block.steps:
        if isinstance(step, Loop):
            # The steps of a loop that tests a flag are not counted.
            uncounted = any(isinstance(each, Test) for each in step.body.steps)
            yield from costs(step.body, seconds, 0 if uncounted else times * step.length)
        elif isinstance(step, Kernel):
            products = step.nest.points if factors(step.nest) else 0
            yield Cost(step.origin, _describe(step.nest), seconds[step], times * products, times * _moved(step))
        elif isinstance(step, Fill):
            moved = int(step.runs[:, 1].sum()) * step.buffer.dtype.itemsize
            yield Cost(step.origin, "fill", seconds[step], 0, times * moved)
        elif isinstance(step, HostCall):
            yield Cost(step.origin, "host call", seconds[step])


def _describe(nest: Nest) -> str:
    kept, reduced = ("x".join(str(nest.sizes[loop]) for loop in nest.loops(reduced=flag)) for flag in (False, True))
    ops = {term.op for term in nest.terms}
    kind = "product" if factors(nest) else "transform" if nest.mixing else "reduce" if reduced else "map"
    if ops <= {"load", "store"}:
        kind = "copy"
    return f"{kind} {kept or 1} over {reduced}" if reduced else f"{kind} {kept}"


def _moved(kernel: Kernel) -> int:
    total = 0
    for access in kernel.nest.accesses:
        walks = [(size, abs(stride)) for size, stride in zip(kernel.nest.sizes, access.strides, strict=True) if stride]
        # Windows overlap, so the span may be smaller than the number of visits.
        visits, span = math.prod(size for size, _ in walks), 1 + sum((size - 1) * stride for size, stride in walks)
        total += min(visits, span) * access.dtype.itemsize
    return total
