"""Keeping data on disk, so that a process's memory does not grow with it."""

import math
import mmap
import os
import shutil
import tempfile
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO

import numpy as np

from strop.errors import StropError
from strop.graph.types import Array, DType, Shape, TensorType, type_of
from strop.system.files import private_folder
from strop.system.forks import ForkSafeLock

CACHE_BYTES = 1 << 30
SPOOL_IN_MEMORY = 1 << 22


@contextmanager
def reading(name: object) -> Iterator[None]:
    """Put a file's name on whatever goes wrong inside. Decoders raise errors of every type on damaged files."""
    try:
        yield
    except StropError as error:
        if str(name) in str(error):
            raise
        raise type(error)(f"Cannot read {name}: {error}") from error
    except Exception as error:
        raise StropError(
            f"Cannot read {name}: {str(getattr(error, 'strerror', None) or error).rstrip('.')}."
        ) from error


def mapped(file: IO[bytes], dtype: DType, shape: Shape, offset: int = 0) -> Array:
    """A read-only array that outlives `file`. `Column.take` hands back the pages that it touches."""
    size, found = math.prod(shape) * dtype.itemsize, os.fstat(file.fileno()).st_size - offset
    if found < size:
        raise StropError(f"It is cut short: {found} bytes of data, where {size} are due.")
    if not size:
        return np.empty(shape, dtype)
    return np.ndarray(shape, dtype, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ), offset)


def _scratch_folder() -> Path:
    import platformdirs

    # /tmp is often held in memory.
    return private_folder(platformdirs.user_cache_path("strop")) or Path(tempfile.gettempdir())


class Spool:
    """An array written piece by piece. Past a few megabytes it moves to a nameless file."""

    def __init__(self) -> None:
        self._file = tempfile.SpooledTemporaryFile(SPOOL_IN_MEMORY, dir=str(_scratch_folder()))  # noqa: SIM115
        weakref.finalize(self, self._file.close)

    def write(self, data: bytes) -> None:
        try:
            self._file.write(data)
            self._file.flush()
        except OSError as error:
            remedy = "Free some space, or set XDG_CACHE_HOME."
            raise StropError(f"Unpacking into {_scratch_folder()} failed: {error.strerror}.", remedy=remedy) from error

    def array(self, dtype: DType, shape: Shape) -> Array:
        if self._file.tell() > SPOOL_IN_MEMORY:
            return mapped(self._file, dtype, shape)
        self._file.seek(0)
        return np.frombuffer(self._file.read(), dtype).reshape(shape)


def unpacked(file: IO[bytes], dtype: DType, shape: Shape) -> Array:
    """The next array in a compressed stream."""
    spool, left = Spool(), math.prod(shape) * dtype.itemsize
    while left:
        if not (piece := file.read(min(left, 1 << 20))):
            raise StropError(f"It is cut short by {left} bytes.")
        spool.write(piece)
        left -= len(piece)
    file.read(1)  # reaching the end checks the sum
    return spool.array(dtype, shape)


class SampleCache:
    """Decoded samples of one type, in a nameless file: the system keeps it in memory while there is room to spare.

    It holds the first samples that fit in `limit` bytes and in a quarter of the free disk. Epochs visit samples in
    random order, so evicting some for others would gain nothing.
    """

    def __init__(self, count: int, limit: int) -> None:
        self._limit, self._held, self._lock = limit, bytearray(count), ForkSafeLock()
        self._store: tuple[int, TensorType] | None = None

    def get(self, index: int, decode: Callable[[int], Array]) -> Array:
        if self._store and self._held[index]:
            descriptor, kind = self._store
            data = os.pread(descriptor, kind.nbytes, index * kind.nbytes)
            return np.frombuffer(data, kind.dtype).reshape(kind.shape)
        sample = decode(index)
        if (index + 1) * sample.nbytes <= self._limit:
            with suppress(OSError):  # with a full disk, samples are decoded each time
                written = os.pwrite(self._descriptor(sample), sample.tobytes(), index * sample.nbytes)
                self._held[index] = written == sample.nbytes
        return sample

    def _descriptor(self, sample: Array) -> int:
        with self._lock:
            if self._store is None:
                folder = _scratch_folder()
                self._limit = min(self._limit, shutil.disk_usage(folder).free // 4)
                file = tempfile.TemporaryFile(dir=folder)  # noqa: SIM115
                weakref.finalize(self, file.close)
                self._store = file.fileno(), type_of(sample)
            return self._store[0]
