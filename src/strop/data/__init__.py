"""Examples to train and evaluate on: producers give samples, and a `Loader` cuts them into batches."""

from strop.data.arrays import Arrays
from strop.data.augment import Augment
from strop.data.files import Idx, NumpyFile, RawFile
from strop.data.folders import ClassFolders, PictureArrays
from strop.data.images import ImagePreprocessing
from strop.data.loader import Batch, Loader
from strop.data.objects import Callback, Indexed, RandomOneHot, Stream, as_producer
from strop.data.opening import OpenedData, open_data
from strop.data.preprocessing import Preprocessing
from strop.data.producer import Producer
from strop.data.settings import PRESETS, kind_of, preprocessing_for, preprocessing_from_json
from strop.data.sound import SoundPreprocessing
from strop.data.tables import Csv
from strop.data.text import TextPreprocessing

__all__ = [
    "PRESETS",
    "Arrays",
    "Augment",
    "Batch",
    "Callback",
    "ClassFolders",
    "Csv",
    "Idx",
    "ImagePreprocessing",
    "Indexed",
    "Loader",
    "NumpyFile",
    "OpenedData",
    "PictureArrays",
    "Preprocessing",
    "Producer",
    "RandomOneHot",
    "RawFile",
    "SoundPreprocessing",
    "Stream",
    "TextPreprocessing",
    "as_producer",
    "kind_of",
    "open_data",
    "preprocessing_for",
    "preprocessing_from_json",
]
