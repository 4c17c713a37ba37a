"""NumPy's .npz and .npy files. Nothing in them is ever unpickled."""

import tokenize
import zipfile
import zlib
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from strop.errors import StropError
from strop.graph.types import Array
from strop.system.files import atomic_write

# NumPy lets each of its parsers' own errors through, and allocates whatever size a header claims.
_DAMAGE = (ValueError, EOFError, RuntimeError, MemoryError, zipfile.BadZipFile, zlib.error, tokenize.TokenError)


def read_arrays(path: Path) -> dict[str, Array]:
    """The arrays by name. The one array of a .npy file is called `x`."""
    try:
        with path.open("rb") as file:
            if not file.read(6).startswith((b"PK", b"\x93NUMPY")):
                raise StropError(f"{path} is not a .npz file.", remedy="Make one with numpy.savez(path, x=x, y=y).")
            file.seek(0)
            loaded = np.load(file, allow_pickle=False)
            return {"x": loaded} if isinstance(loaded, np.ndarray) else dict(loaded)
    except OSError as error:
        raise StropError(f"Cannot read {path}: {error.strerror or error}.") from error
    except _DAMAGE as error:
        raise StropError(f"Cannot read {path}, which is damaged or holds more than numbers: {error}") from error


def pick(arrays: Mapping[str, Array], names: Sequence[str], usual: str, path: Path) -> tuple[Array, ...]:
    """The arrays called `names`. If only one is wanted, the `usual` name, x or y, comes first."""
    if len(names) == 1 and usual in arrays:
        return (arrays[usual],)
    if missing := [name for name in names if name not in arrays]:
        wanted = f"{usual!r} or {names[0]!r}" if len(names) == 1 and names[0] != usual else repr(missing[0])
        raise StropError(f"{path} has no array called {wanted}; it has {list(arrays)}.")
    return tuple(arrays[name] for name in names)


def write_arrays(path: Path, arrays: Mapping[str, Array]) -> None:
    """As numpy.savez, which cannot take an array called `file`."""
    with atomic_write(path) as file, zipfile.ZipFile(file, "w") as archive:
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as entry:
                np.save(entry, array, allow_pickle=False)
