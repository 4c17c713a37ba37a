"""Model files: each format is read to a graph and written back. A format's quirks end here."""

from pathlib import Path

from strop.errors import StropError, UnsupportedError
from strop.formats.base import ModelFile


def open_file(path: str | Path) -> ModelFile:
    """Open a model in the format that its suffix names."""
    path = Path(path)
    if path.is_dir():
        raise StropError(f"{path} is a folder, not a model file.", remedy="Name the .onnx file inside it.")
    if not path.exists():
        raise StropError(f"There is no file {path}.")
    if path.suffix.lower() == ".onnx":
        from strop.formats.onnx import OnnxFile  # a format's libraries are slow to import

        return OnnxFile(path)
    raise UnsupportedError(f"{path} is not in a format that Strop reads.", remedy="Use an ONNX file, named *.onnx.")
