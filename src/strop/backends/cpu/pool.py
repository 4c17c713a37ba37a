"""The process's worker threads. They live in generated code, and never touch Python."""

from __future__ import annotations

import ctypes
import os
import threading
from functools import cache

import numpy as np

from strop.backends.cpu import driver, jit
from strop.backends.cpu.targets import Target
from strop.errors import StropError
from strop.system.threads import create_semaphore, start_thread

MAX_THREADS = 1024


def _immortal(thing: object) -> None:
    """Workers outlive the interpreter, so what they use must too."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(thing))


class Pool:
    """One team at a time uses the workers: whoever holds `lock`."""

    def __init__(self, target: Target) -> None:
        code = jit.load(target, driver.driver)
        self._serve = code.addresses["serve"]
        self.launch = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.py_object)(code.addresses["launch"])
        words = np.zeros((MAX_THREADS + 1) * driver.ROW, np.int64)
        self._rows = words[-words.ctypes.data // 8 % driver.ROW :][: MAX_THREADS * driver.ROW].reshape(-1, driver.ROW)
        self.address = self._rows.ctypes.data
        _immortal((code, words))
        self._forget_workers()
        os.register_at_fork(after_in_child=self._forget_workers)

    def _forget_workers(self) -> None:
        self.lock = threading.Lock()
        self.threads = 1
        self._rows[0] = 0
        self._rows[0, driver.PATIENCE] = driver.PATIENT

    def grow(self, threads: int) -> None:
        if threads > MAX_THREADS:
            raise StropError(f"Strop runs on at most {MAX_THREADS} threads, not {threads}.")
        while self.threads < threads:
            row = self._rows[self.threads]
            row[:] = 0
            row[driver.NUMBER] = self.threads
            create_semaphore(row[driver.SEMAPHORE :].ctypes.data)
            start_thread(self._serve, row.ctypes.data)
            self.threads += 1


@cache
def shared_pool(target: Target) -> Pool:
    return Pool(target)
