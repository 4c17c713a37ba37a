"""Write any graph as a new ONNX model."""

from strop.formats.onnx.export.draft import Draft, draft, to_model

__all__ = ["Draft", "draft", "to_model"]
