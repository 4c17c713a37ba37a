"""A run's whole state in one safetensors file, from which it carries on bit for bit.

Shuffling and augmentation are functions of the seed, the epoch and the sample, so the position is their whole state.
"""

from __future__ import annotations

import json
import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from strop.data import Loader
from strop.data.producer import digest
from strop.data.storage import reading
from strop.errors import StropError
from strop.graph.core import Variable
from strop.graph.types import Array
from strop.system.files import DRAFTS, atomic_write
from strop.training.learner import Learner
from strop.training.objective import Metrics
from strop.training.snapshots import Snapshot

VERSION = 1
NAME = "checkpoint.safetensors"
_START_AGAIN = "Use another folder, or delete this one to start again (strop train --restart)."


@dataclass
class Position:
    """Where a run stands."""

    history: list[Metrics] = field(default_factory=list)  # of the epochs that are over
    batches: int = 0  # those done in the epoch after them
    samples: int = 0
    totals: list[float] = field(default_factory=list)
    steps: int = 0
    epoch_steps: int | None = None  # a stream's is known after its first epoch
    before: Metrics | None = None  # the validation's metrics at the start
    best: int = 0  # the epoch with the best validation, or 0 for the start
    stopped: bool = False  # by a callback
    rate: float = 0


class Checkpoint:
    """Make it before the run changes any weight: it tells models apart by the weights that they begin with."""

    def __init__(self, folder: Path, learner: Learner, data: Loader, held_back: Loader | None, rate: float) -> None:
        self.path, self._learner = folder / NAME, learner
        assert learner.plan is not None
        state, objective, self._trained = learner.state, learner.objective, learner.plan.trained
        changing = learner.changing()
        self._variables = {f"weights/{name}": each for name, each in changing.items()}
        for weight in self._trained:
            own = [*state.moments_of(weight), *([state.strides[weight]] if weight in state.strides else [])]
            self._variables |= {f"optimizer/{each.name}": each for each in own}
        file = learner.network.file
        self._origin, self._rate = _digest(self._trained), rate
        self._identity = {
            "choice of weights to train": digest([list(changing)]),
            "model": digest([file.labels, _digest(x for x in file.weights.values() if x.name not in changing)]),
            "batch size": data.batch_size,
            "seed": [data.seed, data.shuffle],  # before the data, whose split it changes
            "data": digest([data.fingerprint(), held_back.fingerprint() if held_back else None]),
            "augmentation": repr(data.augment),
            "optimizer": repr([type(state.optimizer).__name__, asdict(state.optimizer) | {"lr": 0}, state.clip_norm]),
            "loss": repr([[(getattr(x.loss, "__name__", ""), x.weight) for x in objective.terms], objective.options]),
        }
        try:
            folder.mkdir(parents=True, exist_ok=True)
            for draft in folder.glob(DRAFTS):  # left by a run that was killed
                draft.unlink()
        except OSError as error:
            raise StropError(f"Cannot keep checkpoints in {folder}: {error.strerror}.") from error

    def save(self, position: Position, best: Snapshot | None) -> None:
        self._learner.claim_weights()
        self._learner.origins.add(self._origin)
        about = {"identity": self._identity, "origin": self._origin, "rate": self._rate, "position": asdict(position)}
        metadata = {"strop_checkpoint": str(VERSION), "run": json.dumps(about | {"steps": self._learner.state.steps})}
        layout = dict(self._variables)
        if best:
            layout |= {f"best/{name}": each for name, each in self._learner.changing().items()}

        def arrays() -> Iterator[Array]:
            yield from (each.evaluate() for each in self._variables.values())
            yield from (array for _, array in (best.items() if best else ()))

        with atomic_write(self.path) as file:
            _write_safetensors(file, layout, arrays(), metadata)

    def resume(self) -> tuple[Position, Snapshot | None] | None:
        """Take up the run that the folder holds, if it holds one. A refusal changes nothing."""
        try:
            with reading(self.path):
                return self._resumed() if self.path.exists() else None
        except StropError as error:
            raise StropError(str(error), remedy=_START_AGAIN) from error

    def _resumed(self) -> tuple[Position, Snapshot | None]:
        from safetensors import safe_open

        learner, changing = self._learner, self._learner.changing()
        with safe_open(self.path, "numpy") as file:
            metadata, names = file.metadata() or {}, set(file.keys())
            if (version := metadata.get("strop_checkpoint")) != str(VERSION):
                problem = f"has version {version}, not {VERSION}" if version else "is not one of Strop's checkpoints"
                raise StropError(f"{self.path} {problem}.")
            run = json.loads(metadata["run"])
            for what in self._identity:
                if run["identity"][what] != self._identity[what]:
                    raise self._foreign(what)
            kept = ["weights", "best"] if any(name.startswith("best/") for name in names) else ["weights"]
            ends = (digest(file.get_tensor(f"{group}/{each.name}") for each in self._trained) for group in kept)
            if run["origin"] not in {self._origin, *learner.origins} and self._origin not in ends:
                raise self._foreign("model")
            position = Position(**run["position"])
            stored = Snapshot(self._variables.values(), map(file.get_tensor, self._variables))
            best = None
            if "best" in kept:
                best = Snapshot(changing.values(), (file.get_tensor(f"best/{name}") for name in changing))
        learner.restore(stored)
        learner.state.steps, self._origin = run["steps"], run["origin"]
        if self._rate != run["rate"]:  # the user has chosen another since
            position.rate = self._rate
        return position, best

    def _foreign(self, what: str) -> StropError:
        other = "other" if what in ("data", "augmentation") else "another"
        return StropError(f"{self.path} is from a run with {other} {what}.")


def _digest(variables: Iterable[Variable]) -> str:
    return digest(each.evaluate() for each in variables)


def _write_safetensors(
    file: BinaryIO, layout: Mapping[str, Variable], arrays: Iterable[Array], metadata: Mapping[str, str]
) -> None:
    """One tensor at a time. The library's writer would hold two more copies of them all."""
    header: dict[str, Any] = {"__metadata__": metadata}
    end = 0
    for name, variable in layout.items():
        value = variable.value
        span = [end, end := end + value.type.nbytes]
        kind = f"{value.dtype.kind.upper()}{8 * value.dtype.itemsize}"
        header[name] = {"dtype": kind, "shape": value.shape, "data_offsets": span}
    text = json.dumps(header).encode()
    text = text.ljust(math.ceil(len(text) / 8) * 8)
    file.write(len(text).to_bytes(8, "little") + text)
    for array in arrays:
        file.write(np.ascontiguousarray(array).data)
