"""`strop convert`."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import click

import strop
from strop.cli import options
from strop.system.destinations import require_destination


@click.command()
@options.model
@click.option("-o", "--output", type=options.FILE, required=True, help="The new file. Its suffix names the format.")
@options.shapes
@options.weights
@options.as_json
def convert(model_path: Path, output: Path, shapes: dict[str, list[int]], weights: Path | None, as_json: bool) -> None:
    """Write MODEL as ONNX, or a float MODEL as TFLite."""
    from strop.cli import display

    # Nothing is run, so no code generator is needed.
    model = strop.load(model_path, backends=["reference"], weights=weights)
    model.network.file.require_trained(unless_none=True)
    require_destination(output, sparing=[model_path, *model.network.file.data_files])
    model.save(output, shapes=shapes)
    if model.network.file.is_untrained:
        click.echo(f"{model_path} has no weights file, so {output} holds untrained weights.", err=True)
    written = strop.load(output, backends=["reference"])
    ends = {
        role: [{"name": name, "dtype": str(dtype), "shape": shape} for name, dtype, shape in tensors]
        for role, tensors in (("inputs", written.inputs), ("outputs", written.outputs))
    }
    display.report({"output": str(output), "bytes": output.stat().st_size, **ends}, _as_text, as_json)


def _as_text(report: Mapping[str, Any]) -> None:
    from rich.filesize import decimal

    from strop.runtime.tensors import show_shape

    print(f"Wrote {report['output']} ({decimal(report['bytes'])})")
    for role in ("input", "output"):
        for each in report[f"{role}s"]:
            print(f"  {role} {each['name']}: {each['dtype']} {show_shape(each['shape'])}")
