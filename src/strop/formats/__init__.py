"""Model files: each format is read to a graph and written back. A format's quirks end here."""

from pathlib import Path

from strop.errors import StropError, UnsupportedError
from strop.formats.base import ModelFile


def open_file(path: str | Path, signature: str | None = None, weights: str | Path | None = None) -> ModelFile:
    """Open a model in the format that its suffix names. A format's libraries are slow to import, so each waits."""
    path = Path(path)
    suffix = path.suffix.lower()
    if not path.exists():
        raise StropError(f"There is no file {path}.")
    if weights is not None and suffix != ".ini":
        raise StropError(f"{path} holds its own weights.", remedy="`weights` is for the .bin file of an INI model.")
    if path.is_dir() or suffix in (".zip", ".nnpkg", ".nnpackage"):
        from strop.formats.nnpackage import Package

        return Package(path, signature)
    if suffix in (".tflite", ".lite", ".circle"):
        from strop.formats.tflite import TfliteFile

        return TfliteFile(path, signature)
    if signature is not None:
        raise StropError(f"{path} has no signature {signature!r}.", remedy="Only TFLite and circle files have any.")
    if suffix == ".ini":
        from strop.formats.nntrainer import IniFile

        return IniFile.open(path, None if weights is None else Path(weights))
    if suffix == ".onnx":
        from strop.formats.onnx import OnnxFile

        return OnnxFile(path)
    if suffix == ".fb":
        from strop.formats.samediff.file import SameDiffFile

        return SameDiffFile(path)
    raise UnsupportedError(
        f"{path} is not in a format that Strop reads.",
        remedy="Use a .onnx, .tflite, .circle, .ini or .fb file, or an nnpackage.",
    )
