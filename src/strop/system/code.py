"""Memory for machine code, and the C library's functions for that code to call."""

import ctypes
import mmap
import os
from functools import cache

from strop.errors import StropError

_libc = ctypes.CDLL(None, use_errno=True)


class ExecutableMemory:
    """Page-aligned, and never writable and executable at once. Linux syncs the instruction cache when it changes."""

    def __init__(self, code: bytes) -> None:
        self._pages = mmap.mmap(-1, len(code), flags=mmap.MAP_PRIVATE)
        self._pages.write(code)
        self.address = ctypes.addressof(ctypes.c_char.from_buffer(self._pages))
        if _libc.mprotect(ctypes.c_void_p(self.address), ctypes.c_size_t(len(code)), mmap.PROT_READ | mmap.PROT_EXEC):
            problem = f"This system does not let Strop run generated code: {os.strerror(ctypes.get_errno())}."
            raise StropError(problem, remedy="Pass backends=['reference'].")


@cache
def library_function(name: str) -> int:
    """The address of a function of the C or maths library, both of which Python has loaded."""
    return ctypes.cast(_libc[name], ctypes.c_void_p).value or 0
