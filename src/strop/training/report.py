"""One page about a training run. It has no scripts and loads nothing, so it can be mailed or opened anywhere."""

from __future__ import annotations

import base64
import io
from collections.abc import Iterable, Mapping, Sequence
from html import escape
from pathlib import Path
from typing import Any

import numpy as np
from rich.filesize import decimal

from strop.data import Loader
from strop.graph.types import Array
from strop.system.files import atomic_write
from strop.training.review import Answers
from strop.training.trainer import Trainer

Result = Mapping[str, Any]
CLASSES_SHOWN, WORST_SHOWN, THUMBNAIL = 20, 12, 128
# A chart's size, and the edges of its plot.
WIDTH, HEIGHT, LEFT, RIGHT, TOP, BOTTOM = 460, 250, 52, 448, 14, 212

_PAGE = """<!doctype html>
<html lang="en"><head><meta charset="utf-8"><meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'; img-src data:">
<title>{title}</title><style>{style}</style></head>
<body><h1>{title}</h1>
{body}
</body></html>
"""


def write_report(
    path: Path, result: Result, trainer: Trainer, data: Loader, judged: Loader, answers: Answers | None
) -> None:
    """`result` is a `Job`'s, and `answers` are the tuned model's on `judged`."""
    labels = trainer.model.labels or []
    which = "held-back" if result["held_back"] else "training"
    sections = [_overview(result), _section("Learning curves", _curves(result))]
    if answers and answers.truth is not None and answers.chosen is not None:
        note = f"<p>Of {len(answers.rows):,} {which} samples. Rows are true classes, and columns are answers.</p>"
        sections.append(_section("Confusion matrix", note + _confusion(answers.truth, answers.chosen, labels)))
    if answers:
        note = f"<p>The {which} samples with the highest loss. Look for wrong labels among them.</p>"
        sections.append(_section("Worst examples", note + _worst(answers, judged, labels)))
    if result["drift"]:
        sections.append(_section("Classes that the data lacks", _drift(result["drift"], which)))
    sections.append(_section("Memory plan", _memory(trainer, data, result["peak_bytes"])))
    style = Path(__file__).with_name("report.css").read_text(encoding="utf-8")
    page = _PAGE.format(title=escape(f"Training {Path(result['output']).name}"), style=style, body="\n".join(sections))
    with atomic_write(path) as file:
        file.write(page.encode(errors="replace"))  # a file's name need not be Unicode


def _section(title: str, contents: str) -> str:
    return f"<section><h2>{title}</h2>{contents}</section>"


def _table(rows: Iterable[Sequence[str]]) -> str:
    cells = (f"<tr><th>{escape(name)}</th><td>{escape(value)}</td></tr>" for name, value in rows)
    return f'<table class="facts">{"".join(cells)}</table>'


def _number(name: str, value: float) -> str:
    return f"{value:.1%}" if name == "accuracy" else f"{value:.3g}"


def _name(number: int, labels: Sequence[str]) -> str:
    return escape(labels[number] if 0 <= number < len(labels) else str(number))


def _overview(result: Result) -> str:
    epochs, best = len(result["history"]), result["best_epoch"]
    head = {"kept": "its own", "added": "its own, with added classes", "replaced": "new"}[result["head"]]
    cards = "".join(
        f'<div class="card"><span>Held-back {name}, before and after</span>'
        f"<b>{_number(name, result['before'][name])} &rarr; {_number(name, result['after'][name])}</b></div>"
        for name in reversed(result["before"] or {})
    )
    facts = [
        ("Samples", f"{result['samples'] or 0:,} to train on, {result['held_back']:,} held back"),
        ("Saved weights", f"from epoch {best} of {epochs}" if best else "the original ones: no epoch did better"),
        ("Head", head),
        ("Time", f"{result['seconds']:.1f} s"),
    ]
    return f'<div class="row">{cards}</div>{_table(facts)}'


def _curves(result: Result) -> str:
    history, before = result["history"], result["before"] or {}
    charts = []
    for name in ("accuracy", "loss"):
        training = {epoch: each[name] for epoch, each in enumerate(history, 1) if name in each}
        held = {epoch: each[f"val_{name}"] for epoch, each in enumerate(history, 1) if f"val_{name}" in each}
        if training:
            lines = {"training": training, "held": ({0: before[name]} if before else {}) | held}
            charts.append(_chart(name, lines, len(history), result["best_epoch"]))
    key = '<p><i class="training"></i>training, as a running mean <i class="held"></i>held back</p>'
    return f'{key}<div class="row">{"".join(charts)}</div>'


def _chart(name: str, lines: Mapping[str, Mapping[int, float]], epochs: int, best: int) -> str:
    values = [value for line in lines.values() for value in line.values()]
    low = min(0, *values)
    high = 1 if name == "accuracy" else max(*values, low + 1e-9)

    def x(epoch: int) -> str:
        return f"{LEFT + (RIGHT - LEFT) * epoch / epochs:.1f}"

    def y(value: float) -> str:
        return f"{BOTTOM - (BOTTOM - TOP) * (value - low) / (high - low):.1f}"

    parts = [f'<path class="best" d="M{x(best)} {TOP}V{BOTTOM}"><title>saved</title></path>']
    for value in np.linspace(low, high, 5).tolist():
        parts.append(f'<path class="grid" d="M{LEFT} {y(value)}H{RIGHT}"/>')
        parts.append(f'<text x="{LEFT - 6}" y="{y(value)}" dy="4" text-anchor="end">{_number(name, value)}</text>')
    for epoch in range(0, epochs + 1, -(-epochs // 10)):
        parts.append(f'<text x="{x(epoch)}" y="{BOTTOM + 16}" text-anchor="middle">{epoch}</text>')
    parts.append(f'<text x="{(LEFT + RIGHT) // 2}" y="{HEIGHT - 4}" text-anchor="middle">epoch</text>')
    for kind, line in lines.items():
        parts.append(f'<polyline class="{kind}" points="{" ".join(f"{x(e)},{y(v)}" for e, v in line.items())}"/>')
        parts += [
            f'<circle class="{kind}" cx="{x(e)}" cy="{y(v)}" r="3"><title>{_number(name, v)}</title></circle>'
            for e, v in line.items()
        ]
    chart = f'<svg viewBox="0 0 {WIDTH} {HEIGHT}" role="img" aria-label="{name} by epoch">{"".join(parts)}</svg>'
    return f'<figure class="chart"><figcaption>{name.title()}</figcaption>{chart}</figure>'


def _confusion(truth: Array, chosen: Array, labels: Sequence[str]) -> str:
    """The commonest classes; the rest share a row and a column."""
    present, counts = np.unique(np.concatenate([truth, chosen]), return_counts=True)
    shown = np.sort(present[np.argsort(-counts, kind="stable")[:CLASSES_SHOWN]])
    names = [_name(each, labels) for each in shown.tolist()] + ["others"] * (len(present) > len(shown))
    matrix = np.zeros((len(names), len(names)), int)
    rows, columns = (np.where(np.isin(x, shown), np.searchsorted(shown, x), len(shown)) for x in (truth, chosen))
    np.add.at(matrix, (rows, columns), 1)

    def cell(count: int, total: int, right: bool) -> str:
        kind = "right" if right else "wrong"
        return f'<td class="{kind}" style="--share:{count / total:.2f}">{count}</td>' if count else "<td></td>"

    lines = [f"<tr><td></td>{''.join(f'<th><span>{name}</span></th>' for name in names)}</tr>"]
    for at, row in enumerate(matrix.tolist()):
        if total := sum(row):
            cells = (cell(count, total, at == column < len(shown)) for column, count in enumerate(row))
            lines.append(f"<tr><th>{names[at]}</th>{''.join(cells)}</tr>")
    return f'<div class="wide"><table class="confusion">{"".join(lines)}</table></div>'


def _worst(answers: Answers, loader: Loader, labels: Sequence[str]) -> str:
    figures = []
    for at in np.argsort(-answers.losses, kind="stable")[:WORST_SHOWN]:
        row, verdict = int(answers.rows[at]), ""
        if answers.truth is not None and answers.chosen is not None and answers.log_probabilities is not None:
            sure = np.exp(answers.log_probabilities[at, answers.chosen[at]])
            truth, chosen = (_name(int(each[at]), labels) for each in (answers.truth, answers.chosen))
            verdict = f"is <b>{truth}</b><br>answered <b>{chosen}</b>, {sure:.0%}<br>"
        caption = f"{verdict}loss {answers.losses[at]:.3g}<br><small>{escape(loader.producer.name(row))}</small>"
        figures.append(f'<figure class="example">{_thumbnail(loader, row)}<figcaption>{caption}</figcaption></figure>')
    return f'<div class="row">{"".join(figures)}</div>'


def _thumbnail(loader: Loader, row: int) -> str:
    """A picture as the model got it."""
    from PIL import Image

    steps, read = loader.producer.preprocessing, loader.producer.finalize(loader.input_dims, loader.label_dims)
    if steps is None or steps.kind != "image" or not callable(read):
        return ""
    pixels = read(row)[0][..., :: -1 if getattr(steps, "channels", "") == "BGR" else 1]
    picture, file = Image.fromarray(pixels[..., 0] if pixels.shape[-1] == 1 else pixels), io.BytesIO()
    picture.thumbnail((THUMBNAIL, THUMBNAIL))
    picture.save(file, "PNG")
    return f'<img alt="" src="data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}">'


def _drift(drift: Result, which: str) -> str:
    facts = [
        (
            "Their probability, in all",
            f"{drift['probability_before']:.2%} before, {drift['probability_after']:.2%} after",
        ),
        ("Mean change of a log-probability", f"{drift['mean_change']:.2f}"),
        ("The likeliest of them is still the same", f"on {drift['same_favourite']:.0%} of the samples"),
    ]
    furthest = [(each["label"], f"{each['change']:+.2f}") for each in drift["furthest"]]
    return (
        f"<p>The data has no samples of {drift['classes']:,} of the model's classes. These are their outputs on the "
        f"{which} samples. Only samples of their own can show whether the model still knows them.</p>"
        f"{_table(facts)}<p>Those that moved furthest, by the change of their log-probability:</p>{_table(furthest)}"
    )


def _memory(trainer: Trainer, data: Loader, peak: int) -> str:
    first = next(trainer.checked(data).batches())
    sizes = trainer.learner.memory(trainer.learner.arrays(first.inputs, first.targets))
    names = {"weights": "Weights", "moments": "Optimizer's moments", "working": "Activations and gradients"}
    facts = [(name, decimal(sizes[key])) for key, name in names.items()]
    facts += [
        (f"A step on {len(first.rows)} samples", decimal(sizes["total"])),
        ("Whole process, at its peak", decimal(peak)),
    ]
    return _table(facts)
