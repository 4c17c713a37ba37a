"""The zip of label and vocabulary files that may follow a model in its file."""

import copy
import io
import zipfile
import zlib
from collections.abc import Mapping
from typing import IO, Any, NamedTuple

from strop.errors import StropError

MAX_ARCHIVE_BYTES = 1 << 28
ZIP_ERRORS = (zipfile.BadZipFile, zlib.error, EOFError, OSError, RuntimeError, ValueError)


class Archive(NamedTuple):
    entries: tuple[zipfile.ZipInfo, ...]
    files: Mapping[str, bytes]

    def replacing(self, files: Mapping[str, bytes]) -> "Archive":
        added = (zipfile.ZipInfo(name) for name in files if name not in self.files)
        return Archive((*self.entries, *added), {**self.files, **files})

    def append_to(self, file: IO[bytes]) -> None:
        """A zip counts its offsets from the start of the whole file, so it cannot just be copied."""
        with zipfile.ZipFile(file, "w") as zipped:
            for entry in self.entries:
                zipped.writestr(copy.copy(entry), self.files[entry.filename])


def read_archive(data: Any) -> Archive | None:
    """The zip at the end of `data`, if there is one."""
    try:
        zipped = zipfile.ZipFile(_Reader(data))
    except ZIP_ERRORS:
        return None
    entries = tuple(zipped.infolist())
    if sum(entry.file_size for entry in entries) > MAX_ARCHIVE_BYTES:
        raise StropError(f"Its appended zip would unpack to more than {MAX_ARCHIVE_BYTES >> 20} MB.")
    try:
        return Archive(entries, {entry.filename: zipped.open(entry).read(entry.file_size) for entry in entries})
    except ZIP_ERRORS as error:
        raise StropError(f"Its appended zip is damaged ({error}).", remedy="Copy or export it again.") from error


class _Reader(io.BytesIO):
    """A file over bytes that it does not copy."""

    def __init__(self, data: Any) -> None:
        self._data, self._position = data, 0

    def tell(self) -> int:
        return self._position

    def seek(self, offset: int, whence: int = 0) -> int:
        self._position = max(0, offset + (0, self._position, len(self._data))[whence])
        return self._position

    def read(self, size: int | None = -1) -> bytes:
        chunk = bytes(memoryview(self._data)[self._position :][: None if size is None or size < 0 else size])
        self._position += len(chunk)
        return chunk
