"""A program as a session of ONNX Runtime."""

from __future__ import annotations

import json
import re
import tempfile
import threading
import time
from collections import Counter
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from strop.compiler.backend import Backend, Cost, Executable, Program
from strop.errors import DeadlineError, StropError, UnsupportedError
from strop.formats.onnx.export import draft
from strop.graph.core import Graph, Variable, last_change
from strop.graph.types import Array
from strop.system.deadline import check_deadline, deadline
from strop.system.forks import PerProcess
from strop.system.signals import deferred_signals

# After this many runs with no change, weights become the session's own again, which lets it pack them.
_SETTLING_RUNS = 200
_SETTINGS = {
    "session.force_spinning_stop": "1",  # other backends need the processor between its runs
    "session.disable_quant_qdq": "1",  # its integer kernels round differently from the file's
}
_FLOAT32_OPTIONS = {"CUDAExecutionProvider": {"use_tf32": "0"}}


class SessionProgram(Executable):
    """Weights are initializers, but for those that are changing: they are fed as inputs."""

    def __init__(self, program: Program, backend: Backend, lock: PerProcess[threading.Lock]) -> None:
        self._program, self._backend, self._lock = program, backend, lock
        self._variables = program.graph.variables
        self._versions = [each.version for each in self._variables]
        self._checked, self._quiet = last_change[0], 0
        self._feed([each for each in self._variables if each in program.updated])

    def _feed(self, fed: list[Variable]) -> None:
        graph = self._program.graph
        graph = Graph([*graph.inputs, *(each.value for each in fed)], graph.outputs)
        session = PerProcess(partial(_open, graph, self._backend))
        session.get()
        self._graph, self._fed, self._session = graph, fed, session
        self._names = [f"input_{at}" for at in range(len(graph.inputs))]

    def _follow_changes(self) -> None:
        updated = self._program.updated
        if self._checked is not last_change[0]:
            latest, versions = last_change[0], [each.version for each in self._variables]
            moved = [x for x, old, new in zip(self._variables, self._versions, versions, strict=True) if old != new]
            if not set(moved) <= set(self._fed):
                self._feed(list(dict.fromkeys([*self._fed, *moved])))
            self._checked, self._versions, self._quiet = latest, versions, 0 if moved else self._quiet
        self._quiet += 1
        if self._quiet == _SETTLING_RUNS and self._fed and not updated:
            self._feed([])

    def __call__(self, *inputs: Array) -> list[Array]:
        program = self._program
        with self._lock.get():
            self._follow_changes()
            results = self._run(self._session.get(), inputs)
            if program.updated:
                with deferred_signals():
                    for variable, contents in zip(program.updated, results[program.returned :], strict=True):
                        variable.assign(contents)
        return results[: program.returned]

    def _run(self, session: Any, inputs: tuple[Array, ...]) -> list[Array]:
        arrays = [*inputs, *(np.asarray(each.evaluate(), order="C") for each in self._fed)]
        options, timer = None, None
        if limit := deadline.get():
            from onnxruntime import RunOptions

            check_deadline()
            options = RunOptions()
            timer = threading.Timer((limit - time.monotonic_ns()) / 1e9, setattr, (options, "terminate", True))
            timer.start()
        try:
            results: list[Array] = session.run(None, dict(zip(self._names, arrays, strict=True)), options)
        except Exception as error:  # its errors have no common base
            if options and options.terminate:
                raise DeadlineError from None
            raise StropError(f"ONNX Runtime could not run the model: {error}") from error
        finally:
            if timer:
                timer.cancel()
        return results

    def profile(self, *inputs: Array, runs: int = 10) -> list[Cost]:
        with self._lock.get(), tempfile.TemporaryDirectory() as folder:
            session = _open(self._graph, self._backend, Path(folder) / "profile")
            for _ in range(1 + runs):
                self._run(session, inputs)
            events = json.loads(Path(session.end_profiling()).read_bytes())
        warm = min(event["ts"] + event["dur"] for event in events if event["name"] == "model_run")
        # A node that it has fused or rewritten is named after the old one, or after that one's result.
        nodes = draft(self._graph).model.graph.node
        origins = {name: re.sub(r"(?<=\))_\d+$", "", node.name) for node in nodes for name in (node.name, *node.output)}
        microseconds, origin = Counter[tuple[str, str]](), next(iter(origins.values()))
        for event in events:
            operator, name = event.get("args", {}).get("op_name"), event["name"].removeprefix("fused ")
            if name.endswith("_kernel_time") and event["ts"] >= warm and operator not in ("Scan", "Loop", "If"):
                # One that it has added, such as a change of layout, is put down to the node before.
                origin = origins.get(max(filter(name.startswith, origins), key=len, default=""), origin)
                microseconds[origin, operator] += event["dur"]
        return [Cost(origin, operator, total / 1e6 / runs) for (origin, operator), total in microseconds.items()]


def _open(graph: Graph, backend: Backend, profile: Path | None = None) -> Any:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = backend.threads, 4
    for key, value in _SETTINGS.items():
        options.add_session_config_entry(key, value)
    if profile:
        options.enable_profiling, options.profile_file_prefix = True, str(profile)
    provider = backend.device, {} if backend.precision == "bfloat16" else _FLOAT32_OPTIONS.get(backend.device, {})
    model = draft(graph).to_model().SerializeToString()
    remedy = "Choose another execution provider, or place that node on another backend."
    try:
        session = onnxruntime.InferenceSession(model, options, [provider], enable_fallback=False)
    except Exception as error:
        raise UnsupportedError(f"ONNX Runtime refuses the model: {error}", remedy=remedy) from error
    if session.get_providers()[0] != backend.device:
        raise UnsupportedError(f"ONNX Runtime could not start {backend.device}.", remedy="Check that its driver loads.")
    return session
