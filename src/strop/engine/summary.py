"""A compiled model as a table."""

from strop.formats.nntrainer.file import IniFile
from strop.layers.assembly import show


def summary(file: IniFile) -> str:
    """A row for each layer, in the order in which they run. A shared weight counts at the layer that owns it."""
    assembly, owned = file.assembly, dict.fromkeys(file.assembly.wiring.order, 0)
    for name, variable in file.weights.items():
        owned[name.partition(":")[0]] += variable.value.size
    rows = [("layer", "type", "output", "values", "inputs")]
    for name, results in assembly.example.results.items():
        shapes, sources = ", ".join(show(y.shape) for y in results), ", ".join(map(str, assembly.wiring.sources[name]))
        rows.append((name, assembly.wiring.specs[name].type.name, shapes, f"{owned[name]:,}", sources))
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ["  ".join(f"{x:{side}{n}}" for x, side, n in zip(row, "<<<><", widths, strict=True)) for row in rows]
    trained = sum(each.value.size for each in file.weights.values() if each not in file.training.frozen)
    return "\n".join([*map(str.rstrip, lines), f"{sum(owned.values()):,} values, {trained:,} of them trained"])
