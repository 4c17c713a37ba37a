"""NNTrainer's files: a model described in an INI file, and its weights in a .bin file."""

from strop.formats.nntrainer.file import IniFile

__all__ = ["IniFile"]
