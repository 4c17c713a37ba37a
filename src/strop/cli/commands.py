"""The commands. Each imports what it needs when it runs, so that `strop --help` is instant."""

import time
from pathlib import Path
from typing import Any

import click

import strop
from strop.cli import options
from strop.errors import StropError
from strop.system.destinations import require_destination

OPTIMIZERS = {"sgd": "SGD", "adam": "Adam", "adamw": "AdamW"}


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
@options.model
@options.data
@click.option("-o", "--output", type=options.FILE, required=True, help="Where to write the tuned model.")
@click.option("--overwrite", is_flag=True, help="Allow the output to be MODEL itself.")
@click.option("--validation", type=options.FILE, help="Data to evaluate after each epoch.")
@click.option("--epochs", type=options.COUNT, help="Passes over the data.  [default: the file's own, or 5]")
@click.option("--batch-size", type=options.COUNT, help="Samples in each step.  [default: the file's own, or 32]")
@options.train
@options.loss
@click.option(
    "--optimizer", type=click.Choice(list(OPTIMIZERS)), help="[default: Adam with a recipe for deployed models]"
)
@click.option("--lr", type=float, help="The learning rate.  [default: 0.002, or 0.001 for a named optimizer]")
@click.option("--momentum", type=float, help="For --optimizer sgd.")
@click.option("--weight-decay", type=float, help="For a named --optimizer.")
@click.option("--classes", type=options.COUNT, help="First replace the head with one for this many classes.")
@click.option("--labels", metavar="A,B,...", help="First replace the head with one for these classes.")
@click.option("--seed", type=int, default=0, show_default=True, help="Decides the order of the samples.")
@options.loading
@options.as_json
def train(
    model_path: Path,
    data: Path,
    output: Path,
    overwrite: bool,
    validation: Path | None,
    epochs: int | None,
    batch_size: int | None,
    train: str | list[str] | None,
    loss: str | None,
    optimizer: str | None,
    lr: float | None,
    momentum: float | None,
    weight_decay: float | None,
    classes: int | None,
    labels: str | None,
    seed: int,
    as_json: bool,
    **loading: Any,
) -> None:
    """Fine-tune MODEL on DATA, a .npz file of x and y, and write it back."""
    from strop.cli import display

    if momentum is not None and optimizer != "sgd":
        raise click.UsageError("--momentum needs --optimizer sgd.")
    if weight_decay is not None and optimizer is None:
        raise click.UsageError("--weight-decay needs --optimizer.")
    if classes and labels:
        raise click.UsageError("Give --classes or --labels, not both.")
    if output.suffix.lower() != model_path.suffix.lower():
        raise StropError(f"{output} must end as {model_path} does, because a model is written back in its own format.")
    require_destination(output, sparing=filter(None, [data, validation]))
    if not overwrite:
        require_destination(output, sparing=[model_path], remedy="Choose another name, or pass --overwrite.")

    start = time.perf_counter()
    model = strop.load(model_path, **loading)
    if head := classes or (labels and [label.strip() for label in labels.split(",")]):
        model.replace_head(head)
    given = {name: x for name, x in {"momentum": momentum, "weight_decay": weight_decay}.items() if x is not None}
    trainer = strop.Trainer(model, loss, getattr(strop, OPTIMIZERS[optimizer])(**given) if optimizer else None, train)
    if lr is not None:
        trainer.learning_rate = lr
    with display.progress_bar(epochs or trainer.defaults.epochs, quiet=as_json) as progress:
        history = trainer.fit(data, epochs, batch_size, validation, seed=seed, progress=progress)
    model.save(output)
    report = {"output": str(output), "history": history, "seconds": time.perf_counter() - start}
    display.report(report, display.training, as_json)


@main.command("eval")
@options.model
@options.data
@options.batch_size
@options.loss
@options.loading
@options.as_json
def evaluate(model_path: Path, data: Path, batch_size: int, loss: str | None, as_json: bool, **loading: Any) -> None:
    """Print the loss and accuracy of MODEL on DATA, a .npz file of x and y."""
    from strop.cli import display

    trainer = strop.Trainer(strop.load(model_path, **loading), loss)
    with display.progress_bar(0, quiet=True) as progress:
        metrics = trainer.evaluate(data, batch_size, progress)
    display.report(metrics, display.evaluation, as_json)


@main.command()
@options.model
@options.data
@click.option("-o", "--output", type=options.FILE, help="Write the outputs, by name, to this .npz file.")
@options.loading
@options.as_json
def run(model_path: Path, data: Path, output: Path | None, as_json: bool, **loading: Any) -> None:
    """Run MODEL on DATA, a .npy file or a .npz file of x."""
    from strop.cli import display
    from strop.data import npz

    if output:
        require_destination(output, sparing=[model_path, data])
    model = strop.load(model_path, **loading)
    inputs = npz.pick(npz.read_arrays(data), model.inputs.names, "x", data)
    outputs = model.run(dict(zip(model.inputs.names, inputs, strict=True)))
    if output:
        npz.write_arrays(output, outputs)
    display.report(outputs, lambda _: display.outputs(outputs, model.labels), as_json)


@main.command()
@options.model
@options.train
@options.batch_size
@options.loading
@options.as_json
def inspect(model_path: Path, train: str | list[str] | None, batch_size: int, as_json: bool, **loading: Any) -> None:
    """Show the tensors and layers of MODEL, and a training step's memory."""
    from strop.cli import display
    from strop.training.summary import summarise

    display.report(summarise(strop.load(model_path, **loading), train or "all", batch_size), display.summary, as_json)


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
