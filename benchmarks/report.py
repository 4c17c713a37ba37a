"""Results as Markdown tables, and the ratios that summarise them."""

import statistics
from collections.abc import Iterator, Sequence

from benchmarks.results import OURS, Result

RATIOS = {
    "speedup": "speed-up",
    "memory_share": "share",
    "cold_memory_share": "cold share",
}
UNITS = RATIOS | {
    "milliseconds": "ms",
    "error": "error",
    "peak_megabytes": "MB",
    "cold_peak_megabytes": "cold MB",
    "startup_seconds": "s",
    "cold_startup_seconds": "cold s",
}
TABLES = {
    "train": {
        "time of one Adam step": ["milliseconds", "speedup", "error"],
        "peak memory of the process": ["peak_megabytes", "cold_peak_megabytes", "memory_share", "cold_memory_share"],
        "from load to the end of the first step": ["startup_seconds", "cold_startup_seconds"],
    },
    "infer": {"time of one call": ["milliseconds", "speedup", "error"]},
}
TITLES = {"train": "Training", "infer": "Inference"}


def add_ratios(result: Result) -> None:
    """Compare each of Strop's sides with the best peer for that figure."""
    peers = [figures for side, figures in result.sides.items() if side not in OURS]
    for figures in (figures for side, figures in result.sides.items() if side in OURS):
        figures["speedup"] = min(peer["milliseconds"] for peer in peers) / figures["milliseconds"]
        if "peak_megabytes" in figures:
            smallest = min(peer["peak_megabytes"] for peer in peers)
            figures["memory_share"] = figures["peak_megabytes"] / smallest
            figures["cold_memory_share"] = figures["cold_peak_megabytes"] / smallest


def by_suite(results: Sequence[Result]) -> dict[str, list[Result]]:
    suites: dict[str, list[Result]] = {}
    for result in results:
        suites.setdefault(result.suite, []).append(result)
    return suites


def geometric_means(results: Sequence[Result]) -> dict[str, dict[str, float]]:
    """Each ratio's mean by side. There are none if a workload crashed, since a mean of the rest would mislead."""
    if any(result.crash for result in results):
        return {}
    return {
        side: {
            key: statistics.geometric_mean(result.sides[side][key] for result in results)
            for key in RATIOS
            if key in figures
        }
        for side, figures in results[0].sides.items()
        if side in OURS
    }


def markdown(task: str, results: Sequence[Result]) -> Iterator[str]:
    """The paragraphs of one task's report."""
    for suite, members in by_suite(results).items():
        for caption, keys in TABLES[task].items():
            yield f"## {TITLES[task]}, {suite} models: {caption}"
            yield table(members, keys)


def table(results: Sequence[Result], keys: Sequence[str]) -> str:
    measured = {side: figures for result in results for side, figures in result.sides.items()}
    columns = [(side, key) for key in keys for side, figures in measured.items() if key in figures]
    columns = [(side, key) for side, key in columns if key != "error" or side in OURS]

    def cells(sides: dict[str, dict[str, float]]) -> list[str]:
        return [number(sides[side][key]) if key in sides.get(side, {}) else "" for side, key in columns]

    rows = [["workload", "batch", *(f"{side} {UNITS[key]}" for side, key in columns)]]
    rows += [[result.name, "failed" if result.crash else str(result.batch), *cells(result.sides)] for result in results]
    if any(means := cells(geometric_means(results))):
        rows.append(["geometric mean", "", *means])

    first, *widths = (max(map(len, column)) for column in zip(*rows, strict=True))
    rows.insert(1, ["-" * first, *(":".rjust(width, "-") for width in widths)])
    return "\n".join(
        "| " + " | ".join([name.ljust(first), *map(str.rjust, rest, widths)]) + " |" for name, *rest in rows
    )


def number(value: float) -> str:
    """Three significant digits, without an exponent for large values."""
    return f"{value:.0f}" if isinstance(value, int) or value >= 99.95 else f"{value:#.3g}" if value else "0"
