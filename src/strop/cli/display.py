"""Reports go to standard output as text or JSON. Progress goes to standard error."""

from __future__ import annotations

import json
import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np
from rich import progress as bars
from rich.console import Console
from rich.filesize import decimal
from rich.table import Column, Table

from strop.graph.types import Array
from strop.runtime.tensors import show_shape
from strop.training.fitting import Listener, Progress

Report = Mapping[str, Any]
ROWS_SHOWN = 10


def report(contents: Report, as_text: Callable[[Report], None], as_json: bool) -> None:
    if as_json:
        print(json.dumps(contents, default=_listed))
    else:
        as_text(contents)


@contextmanager
def progress_bar(epochs: int, quiet: bool) -> Iterator[Listener]:
    """A bar if there is a terminal to draw it on and, unless `quiet`, a line that stays after each pass."""
    console = make_console(stderr=True)
    columns = [
        bars.TextColumn("{task.description}"),
        bars.BarColumn(),
        bars.MofNCompleteColumn(),
        bars.TimeRemainingColumn(),
        bars.TextColumn("{task.fields[metrics]}"),
    ]
    # Drawing holds the interpreter, which training needs between steps, so draw seldom.
    bar = bars.Progress(
        *columns, console=console, transient=True, refresh_per_second=4, disable=not console.is_terminal
    )
    task = bar.add_task("Compiling", total=None, metrics="")
    drawn = -math.inf

    def listen(at: Progress) -> None:
        nonlocal drawn
        if at.done != at.total and bar.get_time() < drawn + 0.2:
            return
        drawn = bar.get_time()
        title = {None: "Evaluation", 0: "Frozen layers"}.get(at.epoch) or f"Epoch {at.epoch}/{epochs}"
        # A new pass restarts the estimate of the time left.
        show: Callable[..., None] = bar.update if title == bar.tasks[0].description else bar.reset
        show(task, description=title, completed=at.done, total=at.total, metrics=metrics_text(at.metrics))
        if at.done == at.total and at.metrics and not quiet:
            console.print(f"{title:<12} {metrics_text(at.metrics)}")

    with bar:
        yield listen


def summary(model: Report) -> None:
    console = make_console()
    tensors = _table("", "name", "type", "shape")
    for kind in ("input", "output"):
        for each in model[f"{kind}s"]:
            tensors.add_row(kind, each["name"], each["dtype"], show_shape(each["shape"]))
    layers = _table("layer", "kind", "weight", "shape", "trained")
    for layer in model["layers"]:
        for at, weight in enumerate(layer["weights"]):
            heading = ("", "") if at else (layer["name"], layer["kind"])
            layers.add_row(*heading, weight["name"], show_shape(weight["shape"]), "yes" if weight["trained"] else "no")
    console.print(tensors, "", layers, "")
    if calls := model["host_calls"]:
        print(f"These nodes run as host calls, in Python, and have no gradient: {', '.join(calls)}.")
    if labels := model["labels"]:
        print(f"{len(labels)} labels: {', '.join(labels[:ROWS_SHOWN])}{', ...' * (len(labels) > ROWS_SHOWN)}")
    print(f"{model['parameters']:,} parameters, of which {model['trainable_parameters']:,} would be trained.")
    if step := model["step"]:
        sizes = {name: decimal(size) for name, size in step["bytes"].items()}
        print(f"An Adam step on {', '.join(map(show_shape, step['shapes']))} needs {sizes['total']}:", end=" ")
        print(f"{sizes['weights']} of weights, {sizes['moments']} of moments and {sizes['working']} to work in.")
    else:
        print(f"No training step can be planned. {model['obstacle']}")


def demo_introduction() -> None:
    print("A small ONNX model sorts photographs of clothes (Fashion-MNIST, by Zalando) into ten kinds.")
    print("Its camera has been replaced by one that is upside down and catches glare. Fine-tuning the file:\n")


def demo(result: Report) -> None:
    accuracy = _table(f"Accuracy on {result['held_back']:,} held-back pictures", "")
    accuracy.add_row("old camera", f"{result['accuracy_old_camera']:.1%}")
    accuracy.add_row("new camera, before", f"{result['accuracy_before']:.1%}")
    accuracy.add_row("new camera, after saving and reloading", f"{result['accuracy_after']:.1%}", style="bold green")
    make_console().print("", accuracy, "")
    print(f"Training: {result['samples']:,} pictures, {result['epochs']} epochs, {result['seconds']:.1f} s", end=" ")
    print(f"with compiling; {result['samples_per_second']:,.0f} pictures a second after it.")
    print(f"Inference: {result['inference_seconds'] * 1e6:,.0f} microseconds for one picture.")
    print(f"Peak memory of the whole process: {decimal(result['peak_bytes'])}.")


def make_console(stderr: bool = False) -> Console:
    # Names come from model files, and brackets in them are not markup. A pipe gets whole lines.
    console = Console(stderr=stderr, markup=False, emoji=False, highlight=False)
    if not console.is_terminal:
        console.width = 1000
    return console


def _table(*headings: str) -> Table:
    return Table(*(Column(heading, overflow="fold") for heading in headings), box=None, pad_edge=False)


def metrics_text(metrics: Report) -> str:
    return "  ".join(f"{name} {x:.2%}" if "accuracy" in name else f"{name} {x:.4g}" for name, x in metrics.items())


def _listed(array: Array | np.generic) -> Any:
    """JSON has no NaN or infinity, so they become null."""
    array = np.asarray(array)
    return np.where(np.isfinite(array), array.astype(object), np.array(None)).tolist()
