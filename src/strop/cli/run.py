"""`strop run`."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

import strop
from strop.cli import options
from strop.system.destinations import require_destination

if TYPE_CHECKING:
    from strop.graph.types import Array

ROWS_SHOWN = 10


@click.command(short_help="Run MODEL on pictures, sounds, texts, tables or arrays.")
@options.model
@click.argument("data", type=options.FILE, nargs=-1)
@click.option("--text", "texts", multiple=True, help="A text to run, for a model that has a tokenizer; repeat it.")
@click.option("-o", "--output", type=options.FILE, help="Write the outputs, by name, to this .npz file.")
@click.option("--top", type=options.COUNT, default=5, show_default=True, help="How many of the best classes to print.")
@options.preprocessing
@options.labels
@options.weights
@options.loading
@options.as_json
def run(
    model_path: Path,
    data: Sequence[Path],
    texts: Sequence[str],
    output: Path | None,
    top: int,
    preprocessing: str | None,
    labels: list[str] | None,
    as_json: bool,
    **loading: Any,
) -> None:
    """Run MODEL on DATA: pictures, WAV clips, texts, folders of them or CSV rows; or one .npy or .npz file."""
    import numpy as np

    from strop.cli import display
    from strop.data import npz
    from strop.runtime import predictions

    if not (data or texts):
        raise click.UsageError("Give DATA or --text.")
    model = strop.load(model_path, **loading)
    model.network.file.require_trained()
    if output:
        require_destination(output, sparing=[model_path, *model.network.file.data_files, *data])
    if labels:
        model.labels = labels
    if len(data) == 1 and not texts and data[0].suffix.lower() in (".npy", ".npz"):
        inputs = npz.pick(npz.read_arrays(data[0]), model.inputs.names, "x", data[0])
        outputs = model.run(dict(zip(model.inputs.names, inputs, strict=True)))
        if output:
            npz.write_arrays(output, outputs)
        display.report(outputs, lambda _: _arrays_text(outputs, model.labels), as_json)
        return
    found = [*predictions.on_files(model, data, preprocessing), *predictions.on_texts(model, texts, preprocessing)]
    if output:
        joined = {name: np.concatenate([np.atleast_1d(each[name]) for _, each in found]) for name in found[0][1]}
        npz.write_arrays(output, joined)
    samples = [{"name": name, "top": predictions.ranking(y, model.labels, top), "outputs": y} for name, y in found]
    display.report({"samples": samples}, _samples_text, as_json)


def _samples_text(report: Mapping[str, Any]) -> None:
    for sample in report["samples"]:
        click.echo(click.format_filename(sample["name"]))
        if sample["top"] is None:
            _arrays_text(sample["outputs"], None)
        for each in sample["top"] or ():
            print(f"  {each['score']:7.3f} ", each["label"] or f"class {each['class']}")


def _arrays_text(arrays: Mapping[str, Array], labels: Sequence[str] | None) -> None:
    import numpy as np

    from strop.runtime.tensors import show_shape

    for name, array in arrays.items():
        print(f"{name}: {array.dtype} {show_shape(array.shape)}")
        if labels and array.shape[1:] == (len(labels),):
            for sample, scores in enumerate(array[:ROWS_SHOWN]):
                best = ", ".join(f"{labels[at]} {scores[at]:.3g}" for at in np.argsort(scores)[::-1][:3])
                print(f"  sample {sample}: {best}")
            if len(array) > ROWS_SHOWN:
                print(f"  and {len(array) - ROWS_SHOWN} more; -o or --json gives them all")
        else:
            print(np.array2string(array, precision=4, suppress_small=True, threshold=200, max_line_width=120))
