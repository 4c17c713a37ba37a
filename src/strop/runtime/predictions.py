"""`strop run` on what people have: pictures, sound clips, texts and the rows of a table."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from strop.data import Loader, TextPreprocessing, kind_of, open_data
from strop.data.opening import TABLE_SUFFIXES
from strop.data.settings import Setting
from strop.errors import StropError
from strop.graph.types import Array
from strop.runtime.model import Model
from strop.runtime.preprocessing import declaration

Named = tuple[str, dict[str, Array]]  # a sample's name, and its outputs as a batch of one


def on_files(model: Model, paths: Sequence[Path], setting: Setting = None) -> Iterator[Named]:
    """Each sample is run alone, as an application would run it. A folder stands for the samples in it."""
    steps = {}
    for path in paths:
        if path.is_dir():
            inside = (each for each in path.rglob("*") if each.is_file() and not each.name.startswith("."))
            if not (found := sorted(filter(kind_of, inside))):
                raise StropError(f"{path} holds no pictures, WAV clips or texts.")
            yield from on_files(model, [each for each in found if kind_of(each) != "text"] or found, setting)
        elif kind := kind_of(path):
            if kind not in steps:
                steps[kind] = model.preprocessing_for(kind, setting)
            yield str(path), _outputs(model, steps[kind](path))
        elif path.suffix.lower() in TABLE_SUFFIXES:
            yield from _on_table(model, path, setting)
        else:
            remedy = "Give pictures, WAV clips, .txt or .csv files, or one .npy or .npz file."
            raise StropError(f"Cannot tell what kind of data {path} is.", remedy=remedy)


def on_texts(model: Model, texts: Sequence[str], setting: Setting = None) -> Iterator[Named]:
    for text in texts:
        steps = model.preprocessing_for("text", setting)
        assert isinstance(steps, TextPreprocessing)
        yield text, _outputs(model, steps.finish(steps.encode([text])))


def _on_table(model: Model, path: Path, setting: Setting) -> Iterator[Named]:
    def opened(**table: Any) -> Loader:
        data = open_data(path, model.inputs, preprocessing=setting, declared=declaration(model.network), **table)
        return Loader(data.producer, data.input_dims, batch_size=1)

    try:
        loader = opened()
    except StropError as labelled:
        try:
            loader = opened(label=())
        except StropError:
            raise labelled from None
    for batch in loader:
        yield loader.producer.name(int(batch.rows[0])), _outputs(model, batch.inputs)


def _outputs(model: Model, inputs: Sequence[Array]) -> dict[str, Array]:
    """In real values."""
    model.reset_state()
    outputs = model.run(dict(zip(model.inputs.names, inputs, strict=True)))
    grids = quantization.outputs if (quantization := model.network.file.quantization) else {}
    return {name: grids[at].decode(y) if at in grids else y for at, (name, y) in enumerate(outputs.items())}


def ranking(outputs: dict[str, Array], labels: Sequence[str] | None, most: int) -> list[dict[str, Any]] | None:
    """The best classes of a sample, if its only output, or the one that the labels fit, is a row of scores."""
    rows = [y.ravel() for y in outputs.values() if y.dtype.kind == "f" and y.size in y.shape and y.size > 1]
    rows = [row for row in rows if len(row) == len(labels)] if labels else rows[: len(outputs) == 1]
    if not rows:
        return None
    best = np.argsort(-rows[0], kind="stable")[:most].tolist()
    return [{"class": at, "label": labels[at] if labels else None, "score": rows[0][at]} for at in best]
