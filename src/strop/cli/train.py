"""`strop train` and `strop eval`."""

import filecmp
import signal
import sys
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import click

import strop
from strop.cli import options
from strop.errors import StropError
from strop.system.destinations import require_destination

OPTIMIZERS = {"sgd": "SGD", "adam": "Adam", "adamw": "AdamW"}
LOADING = ("threads", "precision", "backends", "placement", "executor", "weights")
TRAINING = ("loss", "train", "memory_budget", "clip_norm", "label_smoothing", "ignore_index")
FITTING = ("epochs", "batch_size", "seed", "patience")
TABLE = ("label", "columns", "window", "header", "encoding")


def _validation(_context: click.Context, _option: click.Parameter, value: str | None) -> Path | float | None:
    if value is None or Path(value).exists():
        return None if value is None else Path(value)
    try:
        return float(value.removesuffix("%")) / (100 if value.endswith("%") else 1)
    except ValueError:
        return Path(value)


def _reading(command: options.Command) -> options.Command:
    for option in (
        click.option("--encoding", help="CSV: the file's encoding.  [default: UTF-8]"),
        click.option("--header/--no-header", default=None, help="CSV: whether row 1 is names.  [default: detected]"),
        click.option("--window", type=options.COUNT, help="CSV: rows in a sample.  [default: from the model]"),
        click.option("--column", "columns", multiple=True, metavar="NAME", help="CSV: an input column; repeat it."),
        click.option("--label-column", "label", multiple=True, metavar="NAME", help="CSV: the target's column."),
        options.labels,
        options.preprocessing,
    ):
        command = option(command)
    return command


def _given(settings: Mapping[str, Any], names: tuple[str, ...]) -> dict[str, Any]:
    return {name: settings[name] for name in names if settings.get(name) not in (None, ())}


def _tell(message: str) -> None:
    click.echo(message, err=True)


@click.command()
@options.model
@click.argument("data", type=options.FILE, required=False)
@click.option("-o", "--output", type=options.FILE, help="Where to write the tuned model.  [INI: its .bin file]")
@click.option("--overwrite", is_flag=True, help="Allow the output to be MODEL itself, or an INI's earlier weights.")
@click.option("--report", type=options.FILE, help="Write a page about the run to this HTML file.")
@_reading
@click.option("--add-classes", is_flag=True, help="Keep the model's classes, and add those that it lacks.")
@click.option("--new-head", is_flag=True, help="Replace the model's classes with the data's, or with --labels.")
@click.option(
    "--validation",
    metavar="DATA|PART",
    callback=_validation,
    help="Chooses the best epoch: more data, a part such as 0.1, or 0 for none.  [default: 0.1; 0.2 of small data]",
)
@click.option("--epochs", type=options.COUNT, help="Passes over the data.  [default: the file's own, or 5]")
@click.option("--batch-size", type=options.COUNT, help="Samples in each step.  [default: the file's own, or 32]")
@click.option("--patience", type=options.COUNT, help="Stop after this many epochs with no better validation.")
@options.train
@options.loss
@click.option("--augment", is_flag=True, help="Mirror and shift pictures at random.")
@click.option("--balance", is_flag=True, help="Weigh the classes so that each counts the same.")
@click.option("--label-smoothing", type=float, help="For a cross-entropy.")
@click.option("--ignore-index", type=int, help="A label that counts for nothing.  [default: -100]")
@click.option("--optimizer", type=click.Choice(list(OPTIMIZERS)), help="[default: a recipe for deployed models]")
@click.option("--lr", type=float, help="The learning rate.  [default: the recipe's, or 0.001 for a named optimizer]")
@click.option("--momentum", type=float, help="For --optimizer sgd.")
@click.option("--weight-decay", type=float, help="For a named --optimizer.")
@click.option("--schedule", type=click.Choice(["constant", "linear", "cosine"]), help="How the rate falls.")
@click.option("--warmup", type=float, help="Steps over which the rate rises, or that part of the run if below 1.")
@click.option("--clip-norm", type=float, help="Shorten longer gradients to this norm.")
@click.option("--seed", type=click.IntRange(min=0), help="Decides the split and the order.  [default: 0]")
@click.option(
    "--checkpoint", type=options.FILE, help="Keep checkpoints here.  [default: OUTPUT.checkpoint, until done]"
)
@click.option("--restart", is_flag=True, help="Discard the checkpoint instead of resuming it.")
@click.option("--memory-budget", metavar="SIZE", help="A bound on the whole process's memory, such as 256MB.")
@options.weights
@options.loading
@options.as_json
def train(model_path: Path, data: Path | None, output: Path | None, as_json: bool, **settings: Any) -> None:
    """Fine-tune MODEL on DATA, and write it back.

    DATA is a folder with a folder for each class, or a CSV, NumPy or IDX file. Ctrl-C leaves a checkpoint, and the
    same command resumes it.
    """
    from strop.cli import display
    from strop.data import Augment
    from strop.training import checkpoints, job

    _require_agreement(settings)
    if output is None and model_path.suffix.lower() != ".ini":
        raise click.UsageError("Missing option '-o' / '--output'.")
    if output is not None:
        _require_destinations(model_path, data, output, settings)
    model = strop.load(model_path, **_given(settings, LOADING))
    for written in filter(None, [settings["report"], None if settings["overwrite"] else output]):
        require_destination(written, sparing=model.network.file.data_files)
    best_output = None
    if output is None:
        file = model.network.file
        output, best_output = file.training.output or model_path.with_suffix(".bin"), file.training.best_output
        for written in filter(None, [output, best_output]):
            _require_destinations(model_path, data, written, settings)
            if not settings["overwrite"]:
                _require_nothing_lost(written, file.data_files)
    head = "add" if settings["add_classes"] else "new" if settings["new_head"] else None
    work = job.Job(
        model,
        data,
        output,
        job.Reading(settings["preprocessing"], settings["labels"], head, _given(settings, TABLE)),
        learning_rate=settings["lr"],
        training=_given(settings, TRAINING) | _optimizer(settings),
        fitting=_given(settings, FITTING) | {"augment": Augment() if settings["augment"] else None},
        tell=_tell,
        best_output=best_output,
        **{name: settings[name] for name in ("validation", "balance", "checkpoint", "restart", "report")},
    )
    usual = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        with display.progress_bar(settings["epochs"] or model.network.file.training.epochs, as_json) as progress:
            result = work.run(progress)
    except (KeyboardInterrupt, SystemExit) as stop:
        kept = (work.folder / checkpoints.NAME).exists()
        _tell(f"Stopped. The same command resumes from {work.folder}." if kept else "Stopped before training began.")
        sys.exit(getattr(stop, "code", 128 + signal.SIGINT))
    finally:
        signal.signal(signal.SIGTERM, usual)
    display.report(result, _training_text, as_json)


def _require_agreement(settings: Mapping[str, Any]) -> None:
    if settings["momentum"] is not None and settings["optimizer"] != "sgd":
        raise click.UsageError("--momentum needs --optimizer sgd.")
    if settings["weight_decay"] is not None and settings["optimizer"] is None:
        raise click.UsageError("--weight-decay needs --optimizer.")
    if settings["add_classes"] and settings["new_head"]:
        raise click.UsageError("Give --add-classes or --new-head, not both.")


def _require_destinations(model: Path, data: Path | None, output: Path, settings: Mapping[str, Any]) -> None:
    if model.suffix.lower() == ".ini":
        if output.suffix.lower() not in (".bin", ".ini", ".onnx", ".tflite"):
            raise StropError(f"{output} must end with .bin, .ini, .onnx or .tflite.")
    elif output.suffix.lower() != model.suffix.lower():
        raise StropError(f"{output} must end as {model} does, because a model is written back in its own format.")
    inputs = [each for each in (data, settings["validation"]) if isinstance(each, Path)]
    require_destination(output, sparing=inputs)
    if not settings["overwrite"]:
        own = filter(None, [model, settings["weights"]])
        require_destination(output, sparing=own, remedy="Choose another name, or pass --overwrite.")
        if output.suffix.lower() == ".ini" and settings["weights"]:  # its weights are written beside it
            remedy = "Choose another name, or pass --overwrite."
            require_destination(output.with_suffix(".bin"), sparing=[settings["weights"]], remedy=remedy)
    if report := settings["report"]:
        if report.resolve() == output.resolve():
            raise StropError(f"The report and the model cannot both be written to {output}.")
        require_destination(report, sparing=[model, *inputs])


def _require_nothing_lost(path: Path, sources: Iterable[Path]) -> None:
    """A file that the command line does not name may be replaced only if the run goes on from what it holds."""
    if path.exists() and not any(filecmp.cmp(path, each, shallow=False) for each in sources):
        raise StropError(
            f"{path} already exists, and this run does not start from it.",
            remedy=f"Choose another name with -o, or pass --overwrite; --weights {path} goes on from it.",
        )


def _optimizer(settings: Mapping[str, Any]) -> dict[str, Any]:
    from strop.training.schedules import Decay

    chosen = {}
    if name := settings["optimizer"]:
        chosen["optimizer"] = getattr(strop, OPTIMIZERS[name])(**_given(settings, ("momentum", "weight_decay")))
    if settings["schedule"] or settings["warmup"] is not None:
        chosen["schedule"] = Decay(settings["schedule"] or ("constant" if name else "linear"), settings["warmup"] or 0)
    return chosen


def _training_text(result: Mapping[str, Any]) -> None:
    from strop.cli.display import metrics_text

    epochs, best = len(result["history"]), result["best_epoch"]
    weights = (
        f"the weights of epoch {best} of {epochs}" if best else "the weights that it began with: no epoch did better"
    )
    print(f"Wrote {result['output']} after {result['seconds']:.1f} s, with {weights}.")
    if result["resumed_steps"]:
        print(f"It resumed from a checkpoint of {result['resumed_steps']:,} steps.")
    if result["before"]:
        print(f"On {result['held_back'] or 'the'} held-back samples:")
        print(f"  before  {metrics_text(result['before'])}\n  after   {metrics_text(result['after'])}")
    if drift := result["drift"]:
        moved = f"moved by {drift['mean_change']:.2f} on average"
        print(f"The log-probabilities of the {drift['classes']} classes that the data lacks {moved}.")


@click.command("eval")
@options.model
@options.data
@_reading
@options.batch_size
@options.loss
@click.option("--ignore-index", type=int, help="A label that counts for nothing.  [default: -100]")
@options.weights
@options.loading
@options.as_json
def evaluate(model_path: Path, data: Path, batch_size: int, as_json: bool, **settings: Any) -> None:
    """Print the loss and accuracy of MODEL on DATA."""
    from strop.cli import display
    from strop.training import job

    trainer = strop.Trainer(strop.load(model_path, **_given(settings, LOADING)), **_given(settings, TRAINING))
    trainer.model.network.file.require_trained()
    reading = job.Reading(settings["preprocessing"], settings["labels"], table=_given(settings, TABLE))
    with display.progress_bar(0, quiet=True) as progress:
        metrics = job.evaluate(trainer, data, reading, batch_size, _tell, progress)
    display.report(metrics, lambda _: print(display.metrics_text(metrics)), as_json)
