"""`strop quantize`."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import click

import strop
from strop.cli import options


@click.command(short_help="Write a float MODEL as int8.")
@options.model
@click.argument("data", type=options.FILE, required=False)
@click.option("-o", "--output", type=options.FILE, required=True, help="The new file, in the format of MODEL.")
@click.option("--weights-only", is_flag=True, help="Keep float arithmetic, and use DATA only to compare the files.")
@click.option("--validation", type=options.FILE, help="Compare the two files on this data.  [default: DATA]")
@click.option("--samples", type=options.COUNT, default=512, show_default=True, help="How many to calibrate on.")
@click.option("--preprocessing", metavar="SETTING", help="How pictures, sounds or text become inputs, such as 0..1.")
@options.loading
@options.as_json
def quantize(model_path: Path, data: Path | None, output: Path, as_json: bool, **settings: Any) -> None:
    """Write a float MODEL as int8: its weights alone, or its arithmetic too, calibrated on DATA."""
    from strop.cli import display

    display.report(strop.quantize(model_path, output, data, **settings), _as_text, as_json)


def _as_text(report: Mapping[str, Any]) -> None:
    from rich.filesize import decimal

    before, after = report["before"], report["after"]
    layers = (
        f"{report['integer_layers']} layers compute in integers" if report["integer_layers"] else "float arithmetic"
    )
    print(f"Wrote {report['output']}: {report['weights']} weights in int8, {layers}.")
    share = after["bytes"] / before["bytes"]
    print(f"  size      {decimal(before['bytes'])} -> {decimal(after['bytes'])} ({share:.0%} of it)")
    if "accuracy" in before:
        points = 100 * (after["accuracy"] - before["accuracy"])
        print(f"  accuracy  {before['accuracy']:.2%} -> {after['accuracy']:.2%} ({points:+.2f} points)")
    if "loss" in before:
        print(f"  loss      {before['loss']:.4g} -> {after['loss']:.4g}")
    if report["error"] is not None:
        print(f"  outputs   differ by {report['error']:.2%} in norm")
    if "loss" not in before:
        print("To see the change in accuracy, give labelled data with --validation.")
