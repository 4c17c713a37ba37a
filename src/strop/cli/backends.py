"""What `strop inspect` shows of backends."""

from collections.abc import Mapping
from typing import Any

from strop.backends import backend_names, report
from strop.cli import display
from strop.runtime.model import Model


def list_backends(as_json: bool) -> None:
    display.report({"backends": [report(name)._asdict() for name in backend_names()]}, _as_text, as_json)


def draw(model: Model, as_json: bool) -> None:
    from strop.runtime.drawing import as_dot, placed_graph

    display.report(placed_graph(model.network), lambda graph: print(as_dot(graph)), as_json)


def _as_text(listing: Mapping[str, Any]) -> None:
    for each in listing["backends"]:
        print(f"{each['name']:<12}", each["problem"] or f"usable, {each['layout'].replace('_', ' ')}")
        for at, device in enumerate(each["devices"]):
            print(f"{'':<12} {each['name']}:{at} is {device}")
