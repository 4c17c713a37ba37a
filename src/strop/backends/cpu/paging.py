"""Keep a plan's resident memory within a window, when its arena is a file.

Before a step that would take what has been touched past the window, the process lets go of the whole arena. Pages that
are needed again come back from the file, usually by way of the system's cache.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from strop.compiler.memory import MemoryPlan
from strop.compiler.steps import Block, Buffer, Cursor, Loop, Step

# The system may map more than is touched: up to a huge page at each end of a buffer.
_OVERSHOOT = 2 << 20


@dataclass(eq=False)
class Release(Step):
    def touches(self) -> Iterator[tuple[Buffer, bool]]:
        return iter(())


def insert_releases(block: Block, memory: MemoryPlan, window: float) -> int:
    """Returns the most that will be resident, which is more than `window` if one kernel needs more."""
    steps, block.steps = block.steps, []
    touched: dict[Buffer | Loop, int] = {}
    most = 0
    for step in steps:
        needs: dict[Buffer | Loop, int] = {buffer: _resident(buffer) for buffer, _ in step.touches()}
        if isinstance(step, Loop):
            needs[step] = memory.bytes_of(step) + _OVERSHOOT
        if touched and sum((touched | needs).values()) > window:
            block.steps.append(Release("paging"))
            touched = {}
        block.steps.append(step)
        if isinstance(step, Loop) and step.threads == 1 and sum(needs.values()) > window:
            most = max(most, insert_releases(step.body, memory.bodies[step], window))
        else:
            touched |= needs
            most = max(most, sum(touched.values()))
    block.steps.append(Release("paging"))
    return most


def _resident(buffer: Buffer) -> int:
    """The bytes of the arena that using the buffer brings in."""
    if isinstance(buffer, Cursor):
        whole = _resident(buffer.parent.root)
        return min(whole, buffer.nbytes + _OVERSHOOT) if abs(buffer.per_step) >= buffer.size else whole
    return buffer.nbytes + min(_OVERSHOOT, 4 * buffer.nbytes) if buffer in buffer.block.buffers else 0
