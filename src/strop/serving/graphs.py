"""libnd4j's GraphServer: four calls, whose messages are FlatBuffers."""

from __future__ import annotations

import math
import time
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from weakref import WeakKeyDictionary

import numpy as np

from strop.compiler.backend import Cost
from strop.errors import ShapeError, StropError, UnsupportedError, within
from strop.formats.samediff import arrays, tables
from strop.formats.samediff.file import SameDiffFile
from strop.formats.samediff.messages import (
    FlatConfiguration,
    FlatDropRequest,
    FlatInferenceRequest,
    FlatResponse,
    FlatResult,
    FlatTiming,
    FlatVariable,
    IntPair,
    LongPair,
    OutputMode,
    ProfilingMode,
)
from strop.graph.types import Array, type_of
from strop.runtime.tensors import TensorsInfo, fits, show_shape
from strop.serving.access import Access
from strop.serving.errors import ServingError, Status
from strop.serving.named import Question, Values, plan_for
from strop.serving.registry import Registry, Source
from strop.serving.served import Endpoint, ServedModel, awaited

# Upstream's C++ server, its Java client and its later schema each name the service in their own way.
SERVICES = [f"{package}.graph.GraphInferenceServer" for package in ("nd4j", "org.nd4j", "sd")]


class _Outline:
    """A model in GraphServer's terms. Other formats have no ids, so inputs count from 1, and outputs follow them."""

    def __init__(self, model: Endpoint) -> None:
        file = model.file if isinstance(model, ServedModel) else None
        names = dict.fromkeys([*model.inputs.names, *model.outputs.names, *(file.weights if file else ())])
        self.names = {IntPair(at): name for at, name in enumerate(names, 1)}
        self.explicit = self.implicit = tuple(model.outputs.names)
        self.configuration, self.optional = FlatConfiguration(), set[str]()
        if isinstance(file, SameDiffFile):
            self.names, self.explicit, self.implicit = file.wiring.names, (*file.wiring.explicit,), (*file.unread,)
            self.configuration = file.configuration or self.configuration
            self.optional = {name for name, each in file.wiring.sources.items() if each.ndarray}
        self.ids = {name: pair for pair, name in self.names.items()}

    def wanted(self, mode: int) -> tuple[str, ...] | None:
        match mode:
            case OutputMode.IMPLICIT | OutputMode.OPTIMIZED:
                return self.implicit
            case OutputMode.EXPLICIT:
                return self.explicit
            case OutputMode.EXPLICIT_AND_IMPLICIT:
                return tuple(dict.fromkeys(self.explicit + self.implicit))
            case OutputMode.VARIABLE_SPACE:
                return None
        raise StropError(f"There is no output mode {mode}.")

    def bind(self, variables: Sequence[FlatVariable], inputs: TensorsInfo) -> dict[str, Array]:
        """A name wins over an id. Inputs are made to fit as in any call."""
        given = {}
        for each in variables:
            name = each.name or self.names.get(each.id)
            if name is None:
                raise StropError(f"The graph has no variable ({each.id.first}, {each.id.second}).")
            if each.ndarray is None or name in given:
                raise StropError(f"The variable {name!r} has no array, or is given twice.")
            with within(f"variable {name!r}"):
                given[name] = arrays.decode(each.ndarray)
        if missing := [name for name in inputs.names if name not in given and name not in self.optional]:
            raise StropError(f"The input {missing[0]!r} is missing.", remedy=f"The inputs are {inputs.names}.")
        present = [given.get(name, np.empty(0, dtype)) for name, dtype, _ in inputs]
        return given | {n: x for n, x in zip(inputs.names, inputs.conform(present), strict=True) if n in given}


class GraphService:
    def __init__(self, registry: Registry, access: Access) -> None:
        self._registry, self._access = registry, access
        self._outlines: WeakKeyDictionary[Endpoint, _Outline] = WeakKeyDictionary()

    def methods(self) -> dict[str, Callable[[bytes], bytes]]:
        methods: dict[str, Callable[[bytes], bytes]] = {
            "RegisterGraph": partial(self._store, self._registry.register),
            "ReplaceGraph": partial(self._store, self._registry.replace),
            "ForgetGraph": self._forget,
            "InferenceRequest": self._infer,
        }
        return {f"/{service}/{name}": method for service in SERVICES for name, method in methods.items()}

    def _store(self, store: Callable[[str, Source], str], raw: bytes) -> bytes:
        self._access.require_changes()
        file = SameDiffFile(Path("graph.fb"), raw)
        store(self._registry.name_for(file.id), file)
        return tables.write(FlatResponse())

    def _forget(self, raw: bytes) -> bytes:
        self._access.require_changes()
        self._registry.forget(self._registry.name_for(tables.read(FlatDropRequest, raw).id))
        return tables.write(FlatResponse())

    def _infer(self, raw: bytes) -> bytes:
        started, succeeded, request = time.perf_counter(), False, tables.read(FlatInferenceRequest, raw)
        model = self._registry.get(self._registry.name_for(request.id))
        try:
            outline = self._outlines.get(model) or self._outlines.setdefault(model, _Outline(model))
            reply, succeeded = tables.write(_answer(model, outline, request)), True
        finally:
            model.statistics.answered(started, succeeded)
        return reply


def _answer(model: Endpoint, outline: _Outline, request: FlatInferenceRequest) -> FlatResult:
    settings = request.configuration or outline.configuration
    if settings.direction:
        raise UnsupportedError("Only the forward direction is served.")
    if not 0 <= settings.profiling_mode <= ProfilingMode.ANY_PANIC:
        raise StropError(f"There is no profiling mode {settings.profiling_mode}.")
    given, wanted = outline.bind(request.variables, model.inputs), outline.wanted(settings.output_mode)
    results, costs = _run(model, given, None if settings.profiling_mode else wanted, settings.timestats)
    _require_finite(results, settings.profiling_mode)
    chosen = results if wanted is None else {name: results[name] for name in wanted if name in results}
    if not chosen:
        raise ServingError("The graph has no outputs in this output mode.", Status.INTERNAL)
    variables = []
    for name, y in chosen.items():
        flat = arrays.encode(y)
        variables.append(FlatVariable(outline.ids.get(name, IntPair()), name, flat.dtype, np.array(y.shape), flat, -1))
    return FlatResult(request.id, variables, _timings(costs, outline.ids))


def _run(model: Endpoint, given: Mapping[str, Array], wanted: tuple[str, ...] | None, timed: bool) -> Values:
    """A plain request shares the programs and batches of the other protocol."""
    # A SameDiff placeholder of unknown rank is declared as a vector.
    unranked = any(info.shape == (None,) and given[info.name].ndim != 1 for info in model.inputs if info.name in given)
    if given.keys() == {*model.inputs.names} and wanted == (*model.outputs.names,) and not (timed or unranked):
        results = awaited(model.infer([given[name] for name in model.inputs.names], {}))
        return Values(dict(zip(model.outputs.names, results, strict=True)))
    if not isinstance(model, ServedModel):
        raise UnsupportedError(f"{model.name!r} is not a graph, so it takes only its inputs and gives its outputs.")
    for name, _, shape in model.inputs:
        if name in given and shape != (None,) and not fits(given[name].shape, shape):
            raise ShapeError(f"Input {name!r} has the shape {list(given[name].shape)}, not {show_shape(shape)}.")
    names = sorted(given)
    question = Question(tuple((name, type_of(given[name])) for name in names), wanted, timed)
    plan = partial(plan_for, model.file, model.backend)
    values: Values = awaited(model.runner.submit(question, plan, [given[name] for name in names], math.inf))
    return values


def _require_finite(results: Mapping[str, Array], mode: int) -> None:
    checks = [(ProfilingMode.NAN_PANIC, np.isnan, "NaN"), (ProfilingMode.INF_PANIC, np.isinf, "an infinity")]
    for name, y in results.items() if mode else ():
        for bit, check, what in checks:
            if mode & bit and y.dtype.kind in "fV" and check(y).any():
                raise ServingError(f"{name!r} is the first variable that holds {what}.", Status.INTERNAL)


def _timings(costs: Sequence[Cost], ids: Mapping[str, IntPair]) -> list[FlatTiming]:
    """Nodes that were fused have one time between them. No time passes outside a kernel, so both figures are equal."""
    nanoseconds: Counter[str] = Counter()
    for cost in costs:
        if cost.origin != "Constant":  # copying one to the results is no node's work
            nanoseconds[cost.origin.rpartition(" (")[0] or cost.origin] += round(cost.seconds * 1e9)
    return [FlatTiming(ids.get(name, IntPair()).first, name, LongPair(n, n)) for name, n in nanoseconds.items()]
