"""ONNX files."""

from strop.formats.onnx.file import OnnxFile

__all__ = ["OnnxFile"]
