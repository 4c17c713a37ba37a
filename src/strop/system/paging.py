"""Memory that lives in a file, so that the process can let go of its pages and find them again."""

import mmap
import os
import tempfile

import platformdirs

from strop.errors import StropError
from strop.system.files import private_folder

# Generated code declares this by name.
ADVISE, LET_GO = "madvise", mmap.MADV_DONTNEED


def paged_memory(size: int) -> mmap.mmap:
    """The file has no name, and its room on the disk is claimed at once."""
    # On many boards the temporary folder is itself memory, so the cache's comes first.
    folder = private_folder(platformdirs.user_cache_path("strop")) or tempfile.gettempdir()
    try:
        with tempfile.TemporaryFile(dir=folder) as file:
            os.posix_fallocate(file.fileno(), 0, size)
            return mmap.mmap(file.fileno(), size)
    except OSError as error:
        problem = f"Cannot page {size >> 20} MB to a file in {folder}: {error.strerror}."
        raise StropError(problem, remedy="Free some room there, or raise the memory budget.") from error
