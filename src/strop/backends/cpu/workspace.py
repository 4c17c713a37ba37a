"""The memory that the programs of one backend share."""

from __future__ import annotations

import os
import threading
import weakref
from collections.abc import Hashable

import numpy as np

from strop.backends.cpu.plan import Panels, Plan
from strop.backends.cpu.schedule import SCRATCH_BYTES
from strop.compiler.steps import Buffer
from strop.graph.types import Array, aligned_empty
from strop.system.paging import paged_memory
from strop.system.usage import drop_pages


class Arena:
    def __init__(self, paged: bool) -> None:
        self.paged, self.size, self.address = paged, 0, 0

    def grow(self, size: int) -> None:
        if size > self.size:
            self._memory = np.frombuffer(paged_memory(size), np.uint8) if self.paged else aligned_empty(size)
            self.size, self.address = size, self._memory.ctypes.data


class Workspace:
    """One arena serves all of a model's programs, so they take turns: whoever holds `lock`."""

    def __init__(self, threads: int) -> None:
        self.lock = threading.Lock()
        self.scratch = aligned_empty(threads * SCRATCH_BYTES)
        self.arena, self.paged_arena = Arena(paged=False), Arena(paged=True)
        self.most_resident = 0  # of either, in any program's run
        self.panels: weakref.WeakValueDictionary[Hashable, Array] = weakref.WeakValueDictionary()
        _workspaces.add(self)

    def reserve(self, plan: Plan) -> Arena:
        arena = self.paged_arena if plan.paged else self.arena
        with self.lock:
            arena.grow(plan.arena_bytes)
            self.most_resident = max(self.most_resident, plan.resident_bytes)
        return arena

    def release(self) -> None:
        """Nothing in the arena lasts from one run to the next. The caller holds the lock."""
        drop_pages(self.arena.address, self.arena.size)

    def lasting(self, buffer: Buffer) -> Array:
        array = aligned_empty(buffer.nbytes)
        return (
            self.panels.setdefault(buffer.identity, array) if isinstance(buffer, Panels) and buffer.identity else array
        )


_workspaces: weakref.WeakSet[Workspace] = weakref.WeakSet()


def _release_workspaces() -> None:
    """A child lacks the thread that held a lock when the process forked, and must not share its parent's file."""
    for workspace in _workspaces:
        workspace.lock = threading.Lock()
        workspace.paged_arena.size = 0


os.register_at_fork(after_in_child=_release_workspaces)
