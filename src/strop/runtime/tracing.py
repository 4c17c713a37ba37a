"""A profile in Chrome's trace format, which Perfetto and chrome://tracing show."""

from __future__ import annotations

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from strop.compiler.backend import Cost
from strop.system.files import atomic_write


def write_trace(path: Path, costs: Sequence[Cost], backend: str) -> None:
    """A lane for each backend. Costs that do not say are on `backend`, and follow the one before."""
    lanes = {name: at for at, name in enumerate(dict.fromkeys(cost.backend or backend for cost in costs), 1)}
    events: list[dict[str, Any]] = [
        {"ph": "M", "name": "thread_name", "pid": 1, "tid": at, "args": {"name": name}} for name, at in lanes.items()
    ]
    end = 0.0
    for cost in costs:
        start = end if cost.start is None else cost.start
        end = start + cost.seconds
        where = {"pid": 1, "tid": lanes[cost.backend or backend], "ts": start * 1e6, "dur": cost.seconds * 1e6}
        events.append({"ph": "X", "name": cost.origin, **where, "args": {"work": cost.work}})
    with atomic_write(path) as file:
        file.write(json.dumps({"traceEvents": events, "displayTimeUnit": "ms"}).encode())
