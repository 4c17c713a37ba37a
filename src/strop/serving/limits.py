"""How much clients may ask of a server."""

import time
from dataclasses import dataclass, fields
from typing import Any

from strop.compiler.backend import Backend, Executable, Program
from strop.serving.errors import ServingError, Status
from strop.system.settings import require_count


@dataclass(frozen=True)
class Limits:
    body_bytes: int = 64 << 20  # of one request, both as it is sent and once it is decompressed
    connections: int = 512  # on each port
    queue: int = 256  # requests that wait for one model
    compilations: int = 120  # for one model in a minute
    run_seconds: int = 60
    idle_seconds: int = 120  # for a connection to finish its next request, and between the steps of a sequence
    sequences: int = 1024  # that one model keeps state for
    models: int = 256

    def __post_init__(self) -> None:
        for each in fields(self):
            require_count(f"The limit on {each.name}", getattr(self, each.name))


class Rationed:
    """Stands for a backend, with a limit on how often it compiles. A minute's ration may be used at once."""

    def __init__(self, backend: Backend, per_minute: int) -> None:
        self._backend, self._per_minute = backend, per_minute
        self._earned_by = time.monotonic() - 60  # when all that has been used is paid for

    @property
    def share_left(self) -> float:
        return min(1, (time.monotonic() - self._earned_by) / 60)

    def require_ration(self) -> None:
        if self.share_left * self._per_minute < 1:
            raise ServingError(
                f"New input shapes have made this model compile {self._per_minute} times in a minute, its limit.",
                Status.TOO_MANY,
                remedy="Pad inputs to a few shapes, or try again shortly.",
            )

    def compile(self, program: Program) -> Executable:
        self.require_ration()
        self._earned_by = max(self._earned_by, time.monotonic() - 60) + 60 / self._per_minute
        return self._backend.compile(program)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._backend, name)
