"""TFLite and circle files. circle extends TFLite's schema, so one reader serves both."""

from strop.formats.tflite.file import TfliteFile

__all__ = ["TfliteFile"]
