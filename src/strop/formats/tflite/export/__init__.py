"""Write a float inference graph as a new TFLite file."""

from strop.formats.tflite.export.model import save_graph

__all__ = ["save_graph"]
