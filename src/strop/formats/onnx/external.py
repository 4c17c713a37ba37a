"""Tensors whose bytes lie in files beside the model."""

import errno
import itertools
import re
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

import numpy as np
from onnx import ModelProto, TensorProto

from strop.errors import StropError
from strop.formats.onnx.protos import read_model, stored_tensors
from strop.graph.types import Array
from strop.system.files import atomic_write

_ALIGNMENT = 64


def is_external(tensor: TensorProto) -> bool:
    return bool(tensor.data_location == TensorProto.EXTERNAL)


def _entries(tensor: TensorProto) -> dict[str, str]:
    return {entry.key: entry.value for entry in tensor.external_data}


class ExternalData:
    """The data files of the model at `path`."""

    def __init__(self, path: Path) -> None:
        self._path = path.absolute()
        self.files_read: set[Path] = set()

    def read(self, tensor: TensorProto, size: int) -> Array:
        """The tensor's `size` bytes."""
        entries = _entries(tensor)
        location = entries.get("location", "")
        try:
            file = self._locate(location)
            offset, length = int(entries.get("offset", 0)), int(entries.get("length", size))
            if not file.is_file():
                raise FileNotFoundError(errno.ENOENT, "there is no such file")
            if length != size or not 0 <= offset <= file.stat().st_size - size:
                raise StropError(f"It needs {size} bytes, which {location!r} does not hold at offset {offset}.")
            self.files_read.add(file)
            return np.fromfile(file, np.uint8, size, offset=offset)
        except (OSError, RuntimeError, TypeError, ValueError) as error:
            raise StropError(
                f"Its data file {location!r} cannot be read: {getattr(error, 'strerror', error)}.",
                remedy="Keep that file beside the model.",
            ) from error

    def _locate(self, location: str) -> Path:
        file = (self._path.parent / location).resolve()
        # Download caches make both files links into one store, so the folder that the model really lies in counts too.
        folders = (self._path.parent.resolve(), self._path.resolve().parent)
        if not any(map(file.is_relative_to, folders)):
            raise StropError(
                f"Its data file {location!r} lies outside the model's folder.", remedy="Keep it beside the model."
            )
        return file

    def save(self, model: ModelProto, tensors: Iterable[tuple[TensorProto, bytes]], path: Path) -> None:
        """Write `model` with `tensors` in a data file of its own.

        Two files cannot be replaced at once, so the data always goes to an unused name, and replacing the model is the
        one step that switches over.
        """
        stale = self._owned_by(path)
        names = (f"{path.name}.{count}.data" if count else f"{path.name}.data" for count in itertools.count())
        data = next(file for file in map(path.with_name, names) if not (file.exists() or file.is_symlink()))
        with atomic_write(data) as file:
            for tensor, contents in tensors:
                file.write(bytes(-file.tell() % _ALIGNMENT))
                del tensor.external_data[:]
                for key, value in {"location": data.name, "offset": file.tell(), "length": len(contents)}.items():
                    tensor.external_data.add(key=key, value=str(value))
                file.write(contents)
        try:
            with atomic_write(path) as file:
                file.write(model.SerializeToString())
        except StropError:
            data.unlink()
            raise
        for old in stale:
            with suppress(OSError):
                old.unlink()

    def _owned_by(self, path: Path) -> set[Path]:
        """The data files that the model now at `path` reads and that are named after it, so go when it goes."""
        try:
            tensors = stored_tensors(read_model(path).graph).values()
        except StropError:
            return set()
        pattern = re.compile(re.escape(path.name) + r"(\.\d+)?\.data")
        locations = {_entries(tensor).get("location", "") for tensor in tensors}
        files = {path.with_name(name) for name in locations if pattern.fullmatch(name)}
        is_original = path.resolve() == self._path.resolve()
        return {file for file in files if is_original or file.resolve() not in self.files_read}
