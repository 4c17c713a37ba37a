"""Compiled kernels on disk: private, bounded, and never trusted without their checksum."""

from __future__ import annotations

import contextlib
import hashlib
import os
from pathlib import Path

import platformdirs

from strop.errors import StropError
from strop.system.files import atomic_write, private_folder

LIMIT_BYTES = 256 << 20
_SUFFIX = ".kernel"
_DIGEST_BYTES = 32


class KernelCache:
    """With no usable folder, it remembers nothing and Strop compiles each time."""

    def __init__(self, root: str | None, limit: int = LIMIT_BYTES) -> None:
        self.folder = private_folder(Path(root or platformdirs.user_cache_dir("strop")) / "kernels")
        self.limit = limit
        self._unchecked = limit  # bytes written since the folder's size was last looked at

    def get(self, key: str) -> bytes | None:
        if self.folder is None:
            return None
        path = self.folder / (key + _SUFFIX)
        try:
            entry = path.read_bytes()
        except OSError:
            return None
        with contextlib.suppress(OSError):
            os.utime(path)  # the least recently used go first
        code = entry[_DIGEST_BYTES:]
        return code if entry[:_DIGEST_BYTES] == _digest(key, code) else None

    def put(self, key: str, code: bytes) -> None:
        if self.folder is None:
            return
        with contextlib.suppress(StropError, OSError):
            with atomic_write(self.folder / (key + _SUFFIX), durable=False) as file:
                file.write(_digest(key, code) + code)
            self._unchecked += len(code)
            if self._unchecked > self.limit // 16:
                self._unchecked = 0
                self._trim(self.folder)

    def _trim(self, folder: Path) -> None:
        entries = [(path.stat(), path) for path in folder.glob("*" + _SUFFIX)]
        room = self.limit * 7 // 8
        for status, path in sorted(entries, key=lambda entry: -entry[0].st_mtime):
            room -= status.st_size
            if room < 0:
                path.unlink(missing_ok=True)


def _digest(key: str, code: bytes) -> bytes:
    return hashlib.sha256(key.encode() + code).digest()
