"""The group, and the short commands. Each imports what it needs when it runs, so that `strop --help` is instant."""

from pathlib import Path
from typing import Any

import click

import strop
from strop.cli import options
from strop.errors import StropError
from strop.system.destinations import require_destination


class Commands(click.Group):
    def invoke(self, ctx: click.Context) -> Any:
        """A user's mistake is one line and exit status 1, with no traceback."""
        try:
            return super().invoke(ctx)
        except StropError as error:
            raise click.ClickException(" ".join(str(error).split())) from error
        except MemoryError as error:
            raise click.ClickException(f"Out of memory. {error}") from error


@click.group(cls=Commands, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 120})
@click.version_option(package_name="strop", prog_name="strop")
def main() -> None:
    """Run and fine-tune a deployed neural-network file on this machine."""


@main.command()
@click.argument("model_path", metavar="[MODEL]", type=options.FILE, required=False)
@click.option("--backends", "lists_backends", is_flag=True, help="List the backends, and why any is not usable here.")
@click.option("--graph", is_flag=True, help="Print the placed graph, for Graphviz: strop inspect ... | dot -Tsvg")
@options.train
@options.batch_size
@options.weights
@options.loading
@options.as_json
def inspect(
    model_path: Path | None,
    lists_backends: bool,
    graph: bool,
    train: str | list[str] | None,
    batch_size: int,
    as_json: bool,
    **loading: Any,
) -> None:
    """Show MODEL's tensors and layers, and a training step's memory."""
    from strop.cli import backends, display
    from strop.training.summary import summarise

    if lists_backends == (model_path is not None):
        raise click.UsageError("Give either MODEL or --backends. To choose a model's backend, use --backend.")
    if model_path is None:
        backends.list_backends(as_json)
    elif graph:
        backends.draw(strop.load(model_path, **loading), as_json)
    else:
        display.report(summarise(strop.load(model_path, **loading), train, batch_size), display.summary, as_json)


@main.command()
@click.option("-o", "--output", type=options.FILE, help="Keep the tuned model here.")
@options.threads
@options.as_json
def demo(output: Path | None, threads: int | None, as_json: bool) -> None:
    """Repair a small model whose camera has changed. Needs no files or network."""
    from strop.cli import display
    from strop.demo import EPOCHS, run_demo

    if output:
        require_destination(output)
    if not as_json:
        display.demo_introduction()
    with display.progress_bar(EPOCHS, quiet=as_json) as progress:
        report = run_demo(output, threads, progress)
    display.report(report, display.demo, as_json)
