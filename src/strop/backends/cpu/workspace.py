"""The memory that the programs of one backend share."""

from __future__ import annotations

import os
import threading
import weakref
from collections.abc import Hashable

from strop.backends.cpu.plan import Panels
from strop.backends.cpu.schedule import SCRATCH_BYTES
from strop.compiler.steps import Buffer
from strop.graph.types import Array, aligned_empty


class Workspace:
    """One arena serves all of a model's programs, so they take turns: whoever holds `lock`."""

    def __init__(self, threads: int) -> None:
        self.lock = threading.Lock()
        self.scratch = aligned_empty(threads * SCRATCH_BYTES)
        self.arena = aligned_empty(0)
        self.address = self.arena.ctypes.data
        self.panels: weakref.WeakValueDictionary[Hashable, Array] = weakref.WeakValueDictionary()
        _workspaces.add(self)

    def reserve(self, size: int) -> None:
        with self.lock:
            if size > self.arena.size:
                self.arena = aligned_empty(size)
                self.address = self.arena.ctypes.data

    def lasting(self, buffer: Buffer) -> Array:
        array = aligned_empty(buffer.nbytes)
        return (
            self.panels.setdefault(buffer.identity, array) if isinstance(buffer, Panels) and buffer.identity else array
        )


_workspaces: weakref.WeakSet[Workspace] = weakref.WeakSet()


def _release_workspaces() -> None:
    """The thread that held a lock when the process forked does not exist in the child."""
    for workspace in _workspaces:
        workspace.lock = threading.Lock()


os.register_at_fork(after_in_child=_release_workspaces)
