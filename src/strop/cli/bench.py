"""`strop bench`."""

from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

import click

import strop
from strop.cli import options
from strop.system.destinations import require_destination


@click.command()
@options.model
@click.option("--train", metavar="WHAT", help="Time a training step of these weights: all, head, last:N and so on.")
@click.option("--batch-size", type=options.COUNT, help="Samples in each call.  [default: 1, or 32 with --train]")
@options.shapes
@click.option("--seconds", type=click.FloatRange(0, 3600), default=1.0, show_default=True, help="How long to time for.")
@click.option("--top", type=options.COUNT, default=20, show_default=True, help="How many kernels to list.")
@click.option("--trace", type=options.FILE, help="Write a Chrome trace here, with a lane for each backend.")
@options.loading
@options.as_json
def bench(
    model_path: Path,
    train: str | None,
    batch_size: int | None,
    shapes: dict[str, list[int]],
    seconds: float,
    top: int,
    trace: Path | None,
    as_json: bool,
    **loading: Any,
) -> None:
    """Time MODEL kernel by kernel, beside this machine's limits."""
    from strop.cli import display
    from strop.training.bench import bench as measure

    if trace:
        require_destination(trace)
    samples = batch_size or (32 if train else 1)
    report = measure(strop.load(model_path, **loading), train, samples, shapes, seconds, trace)
    display.report(report, partial(_as_text, top), as_json)


def _as_text(top: int, report: Mapping[str, Any]) -> None:
    from rich.table import Column, Table

    from strop.cli import display

    limits, kernels = report["limits"], sorted(report["kernels"], key=lambda kernel: -kernel["seconds"])
    each, floor = report["seconds"] * 1e3, report["arithmetic_floor_seconds"] * 1e3
    products, moved = limits["multiply_adds_per_second"] / 1e9, limits["bytes_per_second"] / 1e9
    print(f"One {report['task']} on {report['shapes']}: {each:.4g} ms on {report['threads']} thread(s)")
    print(f"Limits here: {products:.0f} G multiply-adds/s, and {moved:.0f} GB/s from main memory")
    print(f"At that rate its products alone would take {floor:.4g} ms")
    numbers = (Column(title, justify="right") for title in ("µs", "share", "arithmetic", "memory"))
    table = Table(*numbers, "work", Column("node", overflow="fold"), box=None)
    for kernel in kernels[:top]:
        shares = (f"{kernel[key]:.0%}" for key in ("share", "of_arithmetic_limit", "of_memory_limit"))
        table.add_row(f"{kernel['seconds'] * 1e6:.1f}", *shares, kernel["work"], kernel["node"][-60:])
    display.make_console().print(table)
    if rest := kernels[top:]:
        print(f"{len(rest)} more kernels take {sum(kernel['share'] for kernel in rest):.0%}")
