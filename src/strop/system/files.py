"""Writing files so that a crash or a full disk never leaves half of one."""

import os
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from strop.errors import StropError

DRAFTS = ".strop-*.tmp"  # a process that is killed while it writes leaves one behind


@contextmanager
def atomic_write(path: Path, *, durable: bool = True) -> Iterator[BinaryIO]:
    """A file that replaces `path` once the block ends without error. `durable` also survives a power cut."""
    target = path.resolve()  # write through a link, not over it
    draft = target.with_name(DRAFTS.replace("*", secrets.token_hex(8)))
    try:
        require_replaceable(path)
        file = draft.open("xb")
        try:
            with file:
                if target.is_file():
                    shutil.copymode(target, draft)
                yield file
                if durable:
                    file.flush()
                    os.fsync(file.fileno())
            draft.replace(target)
        finally:
            draft.unlink(missing_ok=True)
        if durable:
            _sync_folder(target.parent)
    except OSError as error:
        raise StropError(f"Cannot write {path}: {error.strerror or error}.") from error


def require_replaceable(path: Path) -> None:
    """A rename would put a file in the place of a pipe or a device."""
    if path.exists() and not path.is_file():
        raise StropError(f"Cannot write {path}: it is not an ordinary file.", remedy="Give a file's name.")


def _sync_folder(folder: Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def private_folder(path: Path) -> Path | None:
    """The folder, made if need be; None if that fails, or if anyone else could put files into it."""
    try:
        path.mkdir(mode=0o700, parents=True, exist_ok=True)
        status = path.stat()
    except OSError:
        return None
    return path if status.st_uid == os.geteuid() and not status.st_mode & 0o022 else None
