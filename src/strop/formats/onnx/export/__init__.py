"""Write any graph as a new ONNX model."""

from strop.formats.onnx.export.drafts import Draft, draft, to_model

__all__ = ["Draft", "draft", "to_model"]
