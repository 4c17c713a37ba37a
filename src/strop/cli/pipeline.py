"""`strop pipeline`."""

from __future__ import annotations

import contextlib
import json
import math
import threading
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import click

from strop.errors import StropError
from strop.system.signals import deferred_signals

if TYPE_CHECKING:
    from strop.pipeline import Frame

MOST_VALUES = 1024


@click.command(short_help="Run a stream through models, from a gst-launch DESCRIPTION.")
@click.argument("description", nargs=-1, required=True)
@click.option("--seconds", type=click.FloatRange(min=0), default=math.inf, help="Stop after this long.")
@click.option("--full", is_flag=True, help=f"Print the values of tensors that have more than {MOST_VALUES}, too.")
@click.option("--json", "as_json", is_flag=True, help="Leave out the table on standard error.")
def pipeline(description: tuple[str, ...], seconds: float, full: bool, as_json: bool) -> None:
    """Run the gst-launch DESCRIPTION, and print a line of JSON for each frame at a tensor_sink or appsink.

    The last line has each element's frames, drops and latency.
    """
    from strop.pipeline import Pipeline

    turn = threading.Lock()

    def printer(sink: str) -> Callable[[Frame], None]:
        def show(frame: Frame) -> None:
            contents = {"tensors": list(frame)} if frame.result is None else {"result": frame.result}
            line = json.dumps({"sink": sink, "time": frame.time and frame.time / 1e9, **_plain(contents, full)})
            with turn:
                print(line, flush=True)

        return show

    with Pipeline(" ".join(description)) as stream:
        for node in stream.nodes:
            if node.kind == "appsrc":
                raise StropError(f"Only Python can push frames into {node}.", remedy="Use filesrc or a test source.")
            if node.kind in ("tensor_sink", "appsink"):
                stream.sink(node.name).listen(printer(node.name))
        # A signal ends the run as the end of the stream would, with files completed and the figures printed.
        with deferred_signals() as signals:
            stream.start()
            deadline = time.monotonic() + seconds
            try:
                while not signals and (left := deadline - time.monotonic()) > 0 and not stream.wait(min(left, 0.1)):
                    pass
            except StropError as error:
                if isinstance(error.__cause__, BrokenPipeError):  # click knows what to do when a reader has left
                    raise error.__cause__ from None
                raise
            finally:
                stream.close()
                with contextlib.suppress(BrokenPipeError):
                    _report({name: each._asdict() for name, each in stream.stats().items()}, as_json)
            signals.clear()


def _report(stats: dict[str, dict[str, Any]], as_json: bool) -> None:
    print(json.dumps({"elements": stats}), flush=True)
    if not as_json:
        width = max(map(len, ["element", *stats]))
        click.echo(f"{'element':<{width}}  {'frames':>9}  {'drops':>9}  {'latency':>12}", err=True)
        for name, each in stats.items():
            click.echo(
                f"{name:<{width}}  {each['frames']:>9}  {each['drops']:>9}  {each['latency_us']:>9.1f} µs", err=True
            )


def _plain(value: Any, full: bool) -> Any:
    """As JSON can hold it. NaN and infinity become null."""
    if hasattr(value, "dtype"):
        values = {"values": _plain(value.tolist(), full)} if full or value.size <= MOST_VALUES else {}
        return {"dtype": value.dtype.name, "shape": value.shape, **values}
    if isinstance(value, dict) or hasattr(value, "_asdict"):
        fields = value if isinstance(value, dict) else value._asdict()
        return {name: _plain(each, full) for name, each in fields.items()}
    if isinstance(value, list | tuple):
        return [_plain(each, full) for each in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
