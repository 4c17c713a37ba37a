"""Arguments and options that several commands share."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import click

Command = TypeVar("Command", bound=Callable[..., Any])

# Files are left for the library to open, which words their errors once for every caller.
FILE = click.Path(path_type=Path, readable=False)
COUNT = click.IntRange(min=1)


def _train_setting(_: click.Context, _option: click.Parameter, values: tuple[str, ...]) -> str | list[str] | None:
    return values[0] if len(values) == 1 else list(values) or None


def _labels(_context: click.Context, _option: click.Parameter, value: str | None) -> list[str] | None:
    if value is None:
        return None
    from strop.data.classes import parse_labels

    return parse_labels(value)


def _placement(_context: click.Context, _option: click.Parameter, values: tuple[str, ...]) -> object:
    if values in ((), ("auto",)):
        return next(iter(values), None)
    rules: dict[str | int, str] = {}
    for value in values:
        nodes, _, backend = (part.strip() for part in value.rpartition("="))
        if not nodes:
            raise click.BadParameter(f"{value!r} is not like Conv=opencl. `auto` must stand alone.")
        rules[int(nodes) if nodes.isdecimal() and len(nodes) < 10 else nodes] = backend
    return rules


def _shapes(_context: click.Context, _option: click.Parameter, values: tuple[str, ...]) -> dict[str, list[int]]:
    shapes = {}
    for value in values:
        name, _, lengths = value.rpartition("=")
        numbers = [each.strip() for each in lengths.split(",")]
        if not name or not all(map(str.isdecimal, numbers)):
            raise click.BadParameter(f"{value!r} is not of the form NAME=1,224,224,3.")
        shapes[name] = list(map(int, numbers))
    return shapes


model = click.argument("model_path", metavar="MODEL", type=FILE)
data = click.argument("data", type=FILE)
weights = click.option("--weights", type=FILE, help="The .bin file of an INI model.")
as_json = click.option("--json", "as_json", is_flag=True, help="Print one JSON object instead of text.")
batch_size = click.option("--batch-size", type=COUNT, default=32, show_default=True, help="Samples in each step.")
threads = click.option("--threads", type=COUNT, help="Threads to use.  [default: every usable CPU]")
labels = click.option(
    "--labels", metavar="FILE|A,B,...", callback=_labels, help="The names of the model's classes, in its order."
)
preprocessing = click.option(
    "--preprocessing",
    metavar="SETTING",
    help="0..1, -1..1, 0..255, imagenet, mlperf_kws, a tokenizer.json, or JSON.  [default: the file's own]",
)
loss = click.option(
    "--loss",
    metavar="NAME",
    help="cross_entropy, binary_cross_entropy, mse, mae or huber.  [default: chosen from the model and the targets]",
)
shapes = click.option(
    "--shape",
    "shapes",
    metavar="NAME=N,N,...",
    multiple=True,
    callback=_shapes,
    help="Fix the shape of an input; repeat it for several.",
)
train = click.option(
    "--train",
    metavar="WHAT",
    multiple=True,
    callback=_train_setting,
    help="all, head, biases, last:N, lora:RANK, or a pattern on weight names; repeat it for several.  [default: all]",
)


def loading(command: Command) -> Command:
    """The keywords of `strop.load`."""
    precision = click.option("--precision", default="auto", show_default=True, help="auto, float32 or bfloat16.")
    backends = click.option(
        "--backend",
        "backends",
        metavar="NAME",
        multiple=True,
        callback=lambda _context, _option, names: names or None,
        help="One of those in `strop inspect --backends`; repeat it, in order of preference.  [default: cpu]",
    )
    placement = click.option(
        "--place",
        "placement",
        metavar="NODES=BACKEND",
        multiple=True,
        callback=_placement,
        help="Put an operator, a pattern on names or a node's index on a backend; repeat it for several. Or `auto`.",
    )
    executor = click.option("--executor", metavar="NAME", help="linear or dataflow.  [default: linear]")
    return threads(precision(backends(placement(executor(command)))))
