"""The memory that this process uses, and how much more it may have."""

import ctypes
import mmap
import re
from collections.abc import Iterable
from pathlib import Path

from strop.system.groups import group_folders, read

_libc = ctypes.CDLL(None)


def peak_memory() -> int:
    """The most bytes that have been resident. `getrusage` would count those of the process that started this one."""
    return _figure(Path("/proc/self/status"), "VmHWM:") << 10


def resident_memory() -> int:
    return _figure(Path("/proc/self/status"), "VmRSS:") << 10


def free_memory(folders: Iterable[Path] | None = None) -> int:
    """What the machine has left, or the container if that is less. Cached files that nobody is using count as free."""
    free = _figure(Path("/proc/meminfo"), "MemAvailable:") << 10
    for folder in group_folders("memory") if folders is None else folders:
        for names in (("memory.max", "memory.current"), ("memory.limit_in_bytes", "memory.usage_in_bytes")):
            limit, used = (read(folder / name) for name in names)
            if limit.isdigit() and used.isdigit():
                free = min(free, int(limit) - int(used) + _figure(folder / "memory.stat", "inactive_file"))
    return free


def _figure(path: Path, name: str) -> int:
    found = re.search(rf"^{name}\s*(\d+)", read(path), re.MULTILINE)
    return int(found[1]) if found else 0


def drop_pages(address: int, size: int) -> None:
    """Give back the whole pages of a range. Those of a file keep their contents; others read as zero afterwards."""
    start = -(-address // mmap.PAGESIZE) * mmap.PAGESIZE
    if (length := (address + size - start) // mmap.PAGESIZE * mmap.PAGESIZE) > 0:
        _libc.madvise(ctypes.c_void_p(start), ctypes.c_size_t(length), mmap.MADV_DONTNEED)


def drop_library_code(name: str) -> None:
    """Give back the pages of a library's code. They come back by themselves if it is called again."""
    for start, stop in re.findall(rf"^(\w+)-(\w+) r-xp .*{name}", read(Path("/proc/self/maps")), re.MULTILINE):
        drop_pages(int(start, 16), int(stop, 16) - int(start, 16))


def trim_heap() -> None:
    """glibc keeps freed memory unless it is asked for it."""
    if hasattr(_libc, "malloc_trim"):
        _libc.malloc_trim(0)
