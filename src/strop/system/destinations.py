"""Checking where a result will go before the long work of making it."""

import tempfile
from collections.abc import Iterable
from pathlib import Path

from strop.errors import StropError
from strop.system.files import require_replaceable


def require_destination(path: Path, *, sparing: Iterable[Path] = (), remedy: str = "Choose another name.") -> None:
    """Refuse a path that cannot be written, or that is one of `sparing` under any name."""
    try:
        require_replaceable(path)
        if path.exists() and any(each.exists() and each.samefile(path) for each in sparing):
            raise StropError(f"Writing {path} would overwrite an input.", remedy=remedy)
        tempfile.TemporaryFile(dir=path.resolve().parent).close()
    except OSError as error:
        raise StropError(f"Cannot write {path}: {error.strerror or error}.") from error
