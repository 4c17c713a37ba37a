"""The speed-ups of one run, as bars."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from matplotlib import rc_context
from matplotlib.figure import Figure

from benchmarks.results import Result

PANELS = {
    "train": ("Training step, against PyTorch", ("core", "unseen")),
    "infer": ("Inference at batch 1, against the best peer", ("core", "tflite")),
}


def draw(results: Mapping[str, Sequence[Result]], path: Path) -> None:
    figure = Figure(figsize=(5.5 * len(results), 5), layout="constrained")
    for axes, (task, own) in zip(figure.subplots(1, len(results), squeeze=False)[0], results.items(), strict=True):
        title, suites = PANELS[task]
        shown = {each.name: each.sides["strop"]["speedup"] for each in own if each.suite in suites and each.sides}
        axes.bar_label(axes.barh(list(shown), list(shown.values()), color="#3b6ea5"), fmt="%.1f", padding=3)
        axes.axvline(1, color="black", linewidth=0.8)
        axes.set(title=title, xlabel="times as fast")
        axes.invert_yaxis()
        axes.spines[["top", "right"]].set_visible(False)
    with rc_context({"svg.fonttype": "none"}):
        figure.savefig(path)
