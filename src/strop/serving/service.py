"""The Open Inference Protocol, apart from its transport. Replies are dicts with the protocol's own field names."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from importlib.metadata import version as installed_version
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from strop.errors import ShapeError, StropError
from strop.formats.base import TensorInfo
from strop.graph.types import Array
from strop.runtime.tensors import in_order
from strop.serving.access import Access
from strop.serving.errors import ServingError
from strop.serving.registry import Registry
from strop.serving.repository import Repository
from strop.serving.served import Answer, Endpoint
from strop.serving.statistics import Metrics
from strop.serving.tensors import datatype_of

Fields: TypeAlias = dict[str, Any]

EXTENSIONS = [
    "binary_tensor_data",
    "classification",
    "model_configuration",
    "model_repository",
    "sequence",
    "statistics",
]


class Request(NamedTuple):
    id: str
    parameters: Mapping[str, Any]
    inputs: Sequence[tuple[str, Array]]
    outputs: Sequence[tuple[str, Mapping[str, Any]]]  # each with its parameters; none means all

    def send_to(self, model: Endpoint, patience: float = math.inf) -> Answer:
        given = dict(self.inputs)
        if len(given) < len(self.inputs):
            raise StropError("An input is given twice.")
        if self.outputs:
            asked = [name for name, _ in self.outputs]
            if len(asked) > len({*asked} & {*model.outputs.names}):
                raise StropError(f"The outputs are {model.outputs.names}, once each, but {asked} were asked for.")
        for name, dtype, _ in model.inputs:
            if dtype.hasobject and name in given and not given[name].dtype.hasobject:
                raise ShapeError(f"{name!r} takes BYTES, not {datatype_of(given[name].dtype)}.")
        arrays = model.inputs.conform(in_order(given, model.inputs.names, "inputs"))
        return model.infer(arrays, self.parameters, patience)

    def chosen(self, model: Endpoint, results: Sequence[Array]) -> list[tuple[str, Array, Mapping[str, Any]]]:
        """The outputs that were asked for, each with its parameters."""
        named = dict(zip(model.outputs.names, results, strict=True))
        if not self.outputs:
            return [(name, y, {}) for name, y in named.items()]
        return [
            (
                name,
                _classes(named[name], count, model.labels) if (count := how.get("classification")) else named[name],
                how,
            )
            for name, how in self.outputs
        ]


def _classes(scores: Array, count: object, labels: Sequence[str] | None) -> Array:
    """The best of each sample's scores, as `score:index` or `score:index:label`."""
    if type(count) is not int or count < 0 or scores.dtype.hasobject:
        raise StropError("`classification` must be a positive whole number, on an output that holds numbers.")
    rows = scores.reshape(len(scores) if scores.ndim > 1 else 1, math.prod(scores.shape[scores.ndim > 1 :]))
    best = np.argsort(-rows.astype(np.float64), kind="stable")[:, :count]
    endings = [f":{label}" for label in labels] if labels and len(labels) == rows.shape[1] else [""] * rows.shape[1]
    texts = [f"{row[at]!s}:{at}{endings[at]}" for row, places in zip(rows, best, strict=True) for at in places]
    return np.array(texts, object).reshape(best.shape if scores.ndim > 1 else -1)


class Service:
    def __init__(self, registry: Registry, repository: Repository, access: Access) -> None:
        self.registry, self.repository, self.access = registry, repository, access
        self.ready = True

    def metadata(self) -> Fields:
        return {"name": "strop", "version": installed_version("strop"), "extensions": EXTENSIONS}

    def model_ready(self, name: str, version: str) -> bool:
        try:
            self.registry.get(name, version)
        except ServingError:
            return False
        return self.ready

    def model_metadata(self, name: str, version: str) -> Fields:
        model = self.registry.get(name, version)

        def describe(info: TensorInfo) -> Fields:
            shape = [-1, *_lengths(info)[1:]] if model.takes_batches else _lengths(info)
            return {"name": info.name, "datatype": datatype_of(info.dtype), "shape": shape}

        return {
            "name": name,
            "versions": [each.version for each in self.registry.versions(name)],
            "platform": model.platform,
            "inputs": list(map(describe, model.inputs)),
            "outputs": list(map(describe, model.outputs)),
            "properties": {"graph_id": str(self.registry.graph_id(name))},
        }

    def model_config(self, name: str, version: str) -> Fields:
        """The largest batch is what fits in a request."""
        model = self.registry.get(name, version)

        def describe(info: TensorInfo) -> Fields:
            datatype = datatype_of(info.dtype).replace("BYTES", "STRING")
            return {"name": info.name, "data_type": f"TYPE_{datatype}", "dims": _lengths(info)[model.takes_batches :]}

        sample = sum(math.prod(n or 1 for n in shape) * dtype.itemsize for _, dtype, shape in model.inputs)
        most = min(max(self.registry.limits.body_bytes // (sample + 1), 1), 1 << 30)
        return {
            "name": name,
            "platform": model.platform,
            "backend": "strop",
            "max_batch_size": most if model.takes_batches else 0,
            "input": list(map(describe, model.inputs)),
            "output": list(map(describe, model.outputs)),
        }

    def _all(self) -> list[Endpoint]:
        return [each for versions in self.registry.snapshot().values() for each in versions]

    def statistics(self, name: str = "", version: str = "") -> Fields:
        models = (
            self._all() if not name else [self.registry.get(name, version)] if version else self.registry.versions(name)
        )
        return {"model_stats": [{"name": m.name, "version": m.version, **m.statistics.report()} for m in models]}

    def metrics(self) -> bytes:
        return Metrics([(each.name, each.version, each.statistics) for each in self._all()]).text()

    def index(self, only_ready: bool) -> list[Fields]:
        """A ready model has a `reason` if its file was replaced by one that failed to load."""
        problems = self.repository.problems
        ready = [
            {"name": each.name, "version": each.version, "state": "READY", "reason": problems.get(each.name, "")}
            for each in self._all()
        ]
        others = [] if only_ready else sorted(set(self.repository.listing()) - {each["name"] for each in ready})
        return ready + [{"name": n, "state": "UNAVAILABLE", "reason": problems.get(n, "unloaded")} for n in others]

    def load(self, name: str, files: Mapping[str, bytes]) -> None:
        self.access.require_changes()
        if files:
            self.repository.upload(name, files)
        else:
            self.repository.load(name)

    def unload(self, name: str) -> None:
        self.access.require_changes()
        self.registry.forget(name)


def _lengths(info: TensorInfo) -> list[int]:
    return [-1 if n is None else int(n) for n in info.shape]
