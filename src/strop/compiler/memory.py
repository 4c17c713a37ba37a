"""Give each buffer an offset in one arena, reusing memory whose contents nobody needs any more."""

from __future__ import annotations

from strop.compiler.steps import Block, Buffer, Loop
from strop.graph.types import CACHE_LINE


def aligned(size: int) -> int:
    return -(-size // CACHE_LINE) * CACHE_LINE


class MemoryPlan:
    """Offsets, in bytes, for a block's buffers. A loop's body has a plan of its own, and a copy for each thread."""

    def __init__(self, block: Block) -> None:
        self.offsets: dict[Buffer | Loop, int] = {}
        self.bodies = {step: MemoryPlan(step.body) for step in block.steps if isinstance(step, Loop)}
        self.size = 0
        lives: dict[Buffer | Loop, tuple[int, int]] = {}
        for time, step in enumerate(block.steps):
            if isinstance(step, Loop):
                lives[step] = (time, time)
            for buffer, _ in step.touches():
                if buffer in block.buffers:
                    lives[buffer] = (lives.get(buffer, (time,))[0], time)
        self._place(lives, len(block.steps))

    def bytes_of(self, item: Buffer | Loop) -> int:
        return self.bodies[item].size * item.threads if isinstance(item, Loop) else aligned(item.nbytes)

    def _place(self, lives: dict[Buffer | Loop, tuple[int, int]], steps: int) -> None:
        """Largest first, each at the lowest offset that is clear of all that is alive at the same time."""
        # Placed items are filed under stretches of time, so that a long program is not searched whole for each.
        stretch = 64
        placed: list[list[tuple[int, int, int, int]]] = [[] for _ in range(steps // stretch + 1)]
        for item in sorted(lives, key=lambda item: -self.bytes_of(item)):
            (first, last), size = lives[item], self.bytes_of(item)
            nearby = placed[first // stretch : last // stretch + 1]
            offset = 0
            for low, high in sorted({(a, b) for each in nearby for a, b, t0, t1 in each if t0 <= last and first <= t1}):
                if offset + size <= low:
                    break
                offset = max(offset, high)
            self.offsets[item] = offset
            self.size = max(self.size, offset + size)
            for each in nearby:
                each.append((offset, offset + size, first, last))
