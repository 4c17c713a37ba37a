"""A model on its way to a machine that shares no disk with this one."""

from __future__ import annotations

import tempfile
from pathlib import Path

from strop.errors import StropError
from strop.runtime.model import Model, load


class Parcel:
    """The files that `model.save` writes now."""

    def __init__(self, model: Model) -> None:
        if not isinstance(model, Model):
            raise StropError(f"{model!r} is not a model.", remedy="Pass what strop.load returns.")
        file = model.network.file
        self._name, self._signature = f"model{file.path.suffix}", file.signature
        self._precision = model.network.backend.precision
        with tempfile.TemporaryDirectory() as folder:
            model.save(Path(folder, self._name))
            self._files = {x.relative_to(folder): x.read_bytes() for x in Path(folder).rglob("*") if x.is_file()}

    def open(self, threads: int) -> Model:
        """Its samples never share state, since no one knows which of them it will get."""
        with tempfile.TemporaryDirectory() as folder:
            for name, contents in self._files.items():
                Path(folder, name).parent.mkdir(parents=True, exist_ok=True)
                Path(folder, name).write_bytes(contents)
            path = Path(folder, self._name)
            return load(path, threads=threads, precision=self._precision, signature=self._signature, stateful=False)
