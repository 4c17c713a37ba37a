"""Ray, for one job that is too large for one machine: data-parallel `fit`, and batch inference over Ray Data."""

from __future__ import annotations

import os
import secrets
import site
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np

from strop.errors import ShapeError, StropError, needing
from strop.fleet.parcel import Parcel
from strop.fleet.shares import Crew, Replica, Share
from strop.graph.types import Array
from strop.runtime.model import Model
from strop.system.cpus import usable_cpus
from strop.system.settings import require_count
from strop.training.fitting import History
from strop.training.trainer import Trainer

with needing("ray", "strop.fleet.ray"):
    import ray


def start(cpus: int | None = None) -> None:
    """Join the cluster that RAY_ADDRESS names, or else start Ray here, on loopback. If Ray is running, do nothing."""
    if ray.is_initialized():
        return
    if os.environ.get("RAY_ADDRESS", "local") != "local":
        with patch.dict(os.environ, RAY_USAGE_STATS_ENABLED="0"):
            ray.init()
        return
    cpus = usable_cpus() if cpus is None else require_count("cpus", cpus)
    workers = {"env_vars": {"HOME": str(Path.home())}}
    quiet = {
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # despite its name, this keeps Ray on loopback under Linux too
        # Even with statistics off, Ray asks the clouds' metadata addresses where it runs, if it finds that its home
        # folder has no cluster file. Only its workers get a home that it could look in.
        "HOME": os.devnull,
        "PYTHONUSERBASE": site.getuserbase(),
        "RAY_AUTH_TOKEN": os.environ.get("RAY_AUTH_TOKEN") or secrets.token_hex(),  # it would keep one in that folder
    }
    with patch.dict(os.environ, quiet), patch("ray._private.ray_constants.ENABLE_RAY_CLUSTER", False):
        ray.init("local", num_cpus=cpus, include_dashboard=False, runtime_env=workers)


def fit(
    trainer: Trainer, data: Any = None, *, workers: int, threads: int | None = None, restarts: int = 3, **options: Any
) -> History:
    """`trainer.fit(data, **options)`, with each batch shared among `workers` processes. The result is the same.

    Each has `threads` CPUs, by default its part of the cluster's. One that dies is started again, `restarts` times.
    """
    if not isinstance(trainer, Trainer):
        raise StropError(f"{trainer!r} is not a trainer.", remedy="Pass a strop.Trainer.")
    workers, restarts = require_count("workers", workers), require_count("restarts", restarts, least=0)
    threads = None if threads is None else require_count("threads", threads)
    start()
    with _Actors(trainer, workers, threads or _even_part(workers), restarts):
        return trainer.fit(data, **options)


def _even_part(workers: int) -> int:
    """The most CPUs that each worker can have, given that a worker cannot span two machines."""
    machines = [int(node["Resources"].get("CPU", 0)) for node in ray.nodes() if node["Alive"]]
    for threads in range(max(machines), 0, -1):
        if sum(cpus // threads for cpus in machines) >= workers:
            return threads
    remedy = "Ask for fewer, or give `threads` to wait until the cluster has grown."
    raise StropError(f"Ray has {sum(machines)} CPUs, which is too few for {workers} workers.", remedy=remedy)


class _Worker:
    _replica: Replica | None = None

    def work(self, stored: list[Any], share: Share, tensors: Mapping[str, Array]) -> list[Array]:
        """Ray fetches no reference that is in a list, so the replica travels only to a worker that has just started."""
        replica: Replica = self._replica or ray.get(stored)[0]
        self._replica = replica
        return replica.work(share, tensors)


class _Actors(Crew):
    def __init__(self, trainer: Trainer, size: int, threads: int, restarts: int) -> None:
        super().__init__(trainer, size, threads)
        self._restarts = restarts
        self._actors: list[Any] = []

    def hire(self, replica: Replica) -> None:
        kind = ray.remote(num_cpus=self.threads, max_restarts=self._restarts, max_task_retries=-1)(_Worker)
        self._stored = [ray.put(replica)]
        self._actors = [kind.remote() for _ in range(self.size)]

    def publish(self, tensors: dict[str, Array]) -> None:
        self._tensors = ray.put(tensors)

    def work(self, shares: Sequence[Share]) -> list[list[Array]]:
        pairs = zip(self._actors, shares, strict=False)
        calls = [actor.work.remote(self._stored, share, self._tensors) for actor, share in pairs]
        try:
            return list(ray.get(calls))
        except ray.exceptions.RayTaskError as error:
            raise error.cause from error
        except ray.exceptions.RayActorError as error:
            remedy = "With a checkpoint folder, the same call carries on from the last checkpoint."
            raise StropError(
                f"A Ray worker has died, with all {self._restarts} restarts used.", remedy=remedy
            ) from error

    def __exit__(self, *_: object) -> None:
        super().__exit__()
        for actor in self._actors:
            ray.kill(actor)


def predict(
    model: Model,
    dataset: ray.data.Dataset,
    columns: str | Sequence[str] | None = None,
    *,
    batch_size: int = 256,
    workers: int | None = None,
    threads: int = 1,
) -> ray.data.Dataset:
    """A lazy dataset in which the model's outputs, under their names, take the place of its inputs.

    `columns` holds the inputs, in file order; by default they have the inputs' names. Other columns are kept.
    With no number of `workers`, Ray adds them as the work needs.
    """
    if not isinstance(dataset, ray.data.Dataset):
        raise StropError(f"A {type(dataset).__name__} is not a Ray dataset.", remedy="Make one with ray.data.")
    parcel, names = Parcel(model), model.inputs.names
    columns = names if columns is None else [columns] if isinstance(columns, str) else list(columns)
    if len(columns) != len(names):
        raise StropError(f"The columns {columns} do not match the inputs {names}.", remedy="Name one for each.")
    return dataset.map_batches(
        _Predictor,
        fn_constructor_args=(parcel, columns, require_count("threads", threads)),
        batch_size=require_count("batch_size", batch_size),
        batch_format="numpy",
        zero_copy_batch=True,
        num_cpus=threads,
        compute=ray.data.ActorPoolStrategy(size=None if workers is None else require_count("workers", workers)),
    )


class _Predictor:
    def __init__(self, parcel: Parcel, columns: Sequence[str], threads: int) -> None:
        self._model, self._columns = parcel.open(threads), columns

    def __call__(self, batch: Mapping[str, Array]) -> dict[str, Array]:
        if missing := [name for name in self._columns if name not in batch]:
            remedy = f"Choose `columns` from {list(batch)}."
            raise StropError(f"The dataset has no column {missing[0]!r}.", remedy=remedy)
        inputs = [_dense(batch[name], name) for name in self._columns]
        outputs = self._model.run(tuple(inputs))
        kept = {name: x for name, x in batch.items() if name not in self._columns}
        for name, y in outputs.items():
            if name in kept:
                raise StropError(
                    f"The dataset already has a column {name!r}, as an output is called.", remedy="Rename it."
                )
            if y.shape[:1] != inputs[0].shape[:1]:
                raise ShapeError(f"Output {name!r} has the shape {list(y.shape)}, not a row for each sample.")
        return kept | outputs


def _dense(column: Any, name: str) -> Array:
    """Lists, as Parquet and JSON hold them, arrive as arrays of arrays."""
    array = np.asarray(column)
    if array.dtype != object or not array.ndim:
        return array
    rows = [_dense(each, name) for each in array]
    if len({each.shape for each in rows}) != 1:
        raise ShapeError(f"The lists in column {name!r} differ in length.", remedy="Pad them, or use batch_size=1.")
    return np.stack(rows)
