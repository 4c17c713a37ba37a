"""From a path to the producer that reads it for a given model."""

from __future__ import annotations

import json
import os
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from strop.data.arrays import Arrays
from strop.data.augment import channels_last
from strop.data.classes import loosely
from strop.data.files import IDX_NAME, Idx, NumpyFile
from strop.data.folders import ClassFolders, Listing, PictureArrays
from strop.data.images import ImagePreprocessing
from strop.data.preprocessing import VERSION
from strop.data.producer import Producer
from strop.data.settings import Setting, preprocessing_for, settings_of
from strop.data.shapes import Dim
from strop.data.tables import Csv
from strop.data.text import TextPreprocessing
from strop.errors import StropError

if TYPE_CHECKING:
    from strop.formats.base import TensorInfo

TABLE_SUFFIXES = (".csv", ".tsv", ".txt")


class OpenedData(NamedTuple):
    """`Loader(producer, input_dims)` gives batches with class numbers as their targets."""

    producer: Producer
    input_dims: dict[str, Dim]
    # Samples in each class that occurs, in the order of their numbers. A class with no name is called by its number.
    # Empty if the targets are not classes.
    found: dict[str, int]
    skipped: Sequence[str]  # files in a folder that are not samples

    @property
    def classes(self) -> list[str] | None:
        """The names by number: the `labels` given if they cover the data, else its own, and None if it has none."""
        return self.producer.classes

    @property
    def description(self) -> str | None:
        """JSON to store in the tuned model, and to pass as `declared` when opening more data for it.

        That of a table of numbers names its columns, so that they are found again in any order.
        """
        producer = self.producer
        if producer.preprocessing:
            return producer.preprocessing.to_json()
        if (
            isinstance(producer, Csv)
            and producer.headed
            and len(set(map(loosely, producer.columns))) == len(producer.columns)
        ):
            return json.dumps({"version": VERSION, "kind": "table", "columns": producer.columns})
        return None


def open_data(
    path: str | os.PathLike[str],
    inputs: Sequence[TensorInfo],
    labels: Sequence[str] | None = None,
    *,
    preprocessing: Setting = None,
    declared: Setting = None,
    **table: Any,
) -> OpenedData:
    """Open a folder of classes, or a .npz, .npy, .csv or IDX file, for a model with these `inputs` and `labels`.

    Where the data names classes that `labels` lacks, it is numbered by its own names, so compare `classes` with
    `labels` before using the model's head. `preprocessing` and `declared` are as for `preprocessing_for`; what they
    came to is `producer.preprocessing`. `table` holds options for `Csv`.
    """
    path = Path(path)
    dims: dict[str, Dim] = {each.name: each.shape[1:] for each in inputs}
    suffix, skipped = path.suffix.lower(), []
    if not path.exists():
        raise StropError(f"Cannot read {path}: No such file or directory.")
    if table and suffix not in TABLE_SUFFIXES:
        raise StropError(f"The options {list(table)} are for CSV files, which {path} is not.")
    producer: Producer
    if path.is_dir():
        listing = Listing(path)
        steps = None if listing.kind == "array" else preprocessing_for(inputs, listing.kind, preprocessing, declared)
        producer = ClassFolders(listing, steps, labels)
        skipped = producer.skipped
    elif suffix in TABLE_SUFFIXES:
        producer = _table(path, inputs, labels, preprocessing, declared, table)
    elif suffix in (".npz", ".npy"):
        # Arrays are in the model's own layout, which may be time-major, so their shapes are left for it to judge.
        producer, dims = NumpyFile(path), dict.fromkeys(dims)
        x, y = producer.pair(dims, None)
        if _are_pixels(x, inputs, settings_of(declared) | settings_of(preprocessing)) and y:
            producer = _pictures(x[0], y[0], inputs, preprocessing, declared)
    elif IDX_NAME.search(path.name):
        producer = Idx(path)
        if producer.x.dtype == np.uint8 and producer.x.ndim > 2 and len(inputs[0].shape) > 2:
            producer = _pictures(producer.x, producer.y, inputs, preprocessing, declared)
    else:
        raise StropError(
            f"Cannot tell what kind of data {path} is.",
            remedy="Give a folder with a folder for each class, or a .csv, .npz, .npy or IDX file.",
        )
    if preprocessing is not None and producer.preprocessing is None:
        raise StropError(f"{path} holds numbers that go in as they are.", remedy="Leave the preprocessing out.")
    return OpenedData(producer, dims, _found(producer, dims), skipped)


def _table(
    path: Path,
    inputs: Sequence[TensorInfo],
    labels: Sequence[str] | None,
    setting: Setting,
    declared: Setting,
    options: dict[str, Any],
) -> Csv:
    if "tokenizer" in settings_of(declared) | settings_of(setting):
        steps = preprocessing_for(inputs, "text", setting, declared)
        assert isinstance(steps, TextPreprocessing)
        return Csv(path, steps, labels, **options)
    table = Csv(path, None, labels, expected=settings_of(declared).get("columns"), **options)
    # A model of [steps, channels], with a column for each channel, takes several rows at a time.
    lengths = [n for n in inputs[0].shape[1:] if n != 1]
    if "window" not in options and len(inputs) == 1 and len(lengths) == 2 and len(table.columns) in lengths:
        lengths.remove(len(table.columns))
        if lengths[0]:
            table.cut(lengths[0])
    return table


def _are_pixels(x: Sequence[Any], inputs: Sequence[TensorInfo], settings: dict[str, Any]) -> bool:
    """Bytes for a model that is known to want them scaled are pictures, not its own input."""
    scaled = bool(settings.keys() & {"mean", "std"})
    return scaled and len(x) == 1 and x[0].dtype == np.uint8 and x[0].ndim > 2 and inputs[0].dtype != np.uint8


def _pictures(x: Any, y: Any, inputs: Sequence[TensorInfo], setting: Setting, declared: Setting) -> Producer:
    steps = preprocessing_for(inputs, "image", setting, declared)
    assert isinstance(steps, ImagePreprocessing)
    pixels = channels_last(x) if x.ndim == 4 else x[..., None]
    if pixels.shape[1:] != (steps.height, steps.width, steps.depth):
        return PictureArrays(x, y, steps)
    ready = Arrays(pixels[..., ::-1] if steps.channels == "BGR" else pixels, y)
    ready.preprocessing = steps
    return ready


def _found(producer: Producer, dims: dict[str, Dim]) -> dict[str, int]:
    if isinstance(producer, NumpyFile):  # only the targets are looked at, whatever axis the inputs count samples on
        y = producer.arrays.get("y")
        numbers = Arrays(None, y).class_numbers(None, None) if y is not None and y.size and y.ndim else None
    else:
        numbers = producer.class_numbers(dims, None)
    if numbers is None:
        return {}
    present, counts = (each.tolist() for each in np.unique(numbers, return_counts=True))
    return {producer.classes[at] if producer.classes else str(at): n for at, n in zip(present, counts, strict=True)}
