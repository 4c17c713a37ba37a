"""placement="auto": time each program on each backend, and on the best mixture, at its first call."""

from __future__ import annotations

import hashlib
import itertools
import json
import math
import os
import platform
import time
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from importlib.metadata import version
from typing import NamedTuple, TypeVar

import numpy as np

from strop.backends.cpu.cache import KernelCache
from strop.compiler.backend import Backend, Config, Cost, Executable, Program
from strop.compiler.partition import nested_nodes
from strop.compiler.pieces import WHOLE_BYTES
from strop.compiler.simplify import simplify
from strop.errors import DeadlineError, StropError, UnsupportedError
from strop.graph import ops
from strop.graph.batching import vectorize
from strop.graph.core import Graph, Node, Value, Values, Variable, trace
from strop.graph.scan import Scan
from strop.graph.types import Array, type_of
from strop.runtime.cache import building
from strop.runtime.executors import ExecutorName
from strop.runtime.mixed import MixedBackend, is_loop_over_pieces, node_label

T = TypeVar("T")

_FORMAT = 1  # of what is remembered
_ROUNDS, _BUDGET_SECONDS = 7, 3
_BURST_CALLS, _SHORTEST_BURST, _LONGEST_BURST = 32, 0.005, 0.3
_MARGIN = 1.03  # by which a later choice must beat an earlier one
_HOPELESS = 3  # times slower than the best
_PROBE_BYTES = 1 << 20


class Choice(NamedTuple):
    default: str
    nodes: Mapping[str, str]  # the labels of those that go elsewhere

    def rule(self, label: str) -> str:
        return self.nodes.get(label, self.default)


class TunedBackend(MixedBackend):
    # Programs come in the pieces that `cpu` likes, and are put together again for backends that want whole batches.
    config = Config("auto")

    def __init__(self, backends: Mapping[str, Backend], executor: ExecutorName) -> None:
        super().__init__(backends, lambda _: None, executor)

    def compile(self, program: Program) -> Executable:
        remembered = self.recall(program)
        return self.compile_choice(remembered, program) if remembered else _Untried(self, program)

    def shaped(self, choice: Choice, program: Program) -> Program:
        if not choice.nodes and not self.backends[choice.default].config.whole_batches:
            return program
        return Program(simplify(program.graph.rewrite(_without_pieces)), program.updated)

    def compile_choice(self, choice: Choice, program: Program) -> Executable:
        with building:
            return self.compile_by(choice.rule, self.shaped(choice, program))

    def recall(self, program: Program) -> Choice | None:
        entry = _cache().get(self._key(program))
        return Choice(*json.loads(entry)) if entry else None

    def _key(self, program: Program) -> str:
        """All that the timings depend on, but the numbers in the weights."""
        nodes = (inner for node in program.graph.nodes for inner in nested_nodes(node))
        structure = [(node.origin, node.primitive.title, *(str(x.type) for x in node.inputs)) for node in nodes]
        devices = [(name, each.device) for name, each in self.backends.items()]
        setting = (_FORMAT, version("strop"), platform.node(), self.threads, self.precision, self.executor, devices)
        return hashlib.sha256(repr((setting, len(program.updated), structure)).encode()).hexdigest()

    def tune(self, program: Program, inputs: Sequence[Array]) -> Choice:
        trial, choices, compiled, failure = _with_copies_of_state(program), {}, {}, None
        for name in self.backends:
            try:
                choices[name] = Choice(name, {})
                executable = self.compile_choice(choices[name], trial)
                executable(*inputs)
                compiled[name] = executable
            except DeadlineError:
                raise
            except StropError as error:  # a backend that cannot take the model loses; a bad input fails on them all
                failure = failure or error
        if failure and not compiled:
            raise failure
        seconds = _race({name: partial(each, *inputs) for name, each in compiled.items()})
        best = _winner(seconds)
        choice = choices[best]
        with suppress(UnsupportedError):
            if mixture := self._mixture(trial, {name: compiled[name] for name in seconds}, seconds, inputs):
                rivals = {False: compiled[best], True: self.compile_choice(mixture, trial)}
                choice = mixture if _winner(_race({key: partial(x, *inputs) for key, x in rivals.items()})) else choice
        _cache().put(self._key(program), json.dumps(choice).encode())
        return choice

    def _mixture(
        self,
        program: Program,
        compiled: Mapping[str, Executable],
        seconds: Mapping[str, float],
        inputs: Sequence[Array],
    ) -> Choice | None:
        """The quickest way through the nodes in order, paying for a copy at each change of backend, if it promises."""
        crossing = _bytes_crossing(program.graph.rewrite(_without_pieces))
        if len(compiled) < 2 or len(crossing) < 2:
            return None
        costs = {
            name: _by_node(each.profile(*inputs, runs=3), seconds[name], crossing) for name, each in compiled.items()
        }
        copies = {name: _copy_cost(self.backends[name]) for name in compiled}
        passes = 3 if program.updated else 1  # forwards, the gradient, and what the gradient needs
        total, path = cheapest_path(
            costs, crossing, lambda size, a, b: passes * sum(copies[x][0] + size * copies[x][1] for x in (a, b))
        )
        if total > 0.9 * min(seconds.values()) or len(set(path.values())) == 1:
            return None
        default = Counter(path.values()).most_common(1)[0][0]
        return Choice(default, {label: name for label, name in path.items() if name != default})


class _Untried(Executable):
    """Timing needs real inputs, so it waits for the first call."""

    def __init__(self, backend: TunedBackend, program: Program) -> None:
        self._backend, self._program = backend, program
        self._chosen: Executable | None = None

    def _settled(self, inputs: Sequence[Array]) -> Executable:
        if self._chosen is None:
            with building:
                if self._chosen is None:
                    self._chosen = self._backend.compile_choice(
                        self._backend.tune(self._program, inputs), self._program
                    )
                    self.attempt = self._chosen.attempt  # type: ignore[method-assign]  # no call in between from now on
        return self._chosen

    def __call__(self, *inputs: Array) -> list[Array]:
        return self._settled(inputs)(*inputs)

    def profile(self, *inputs: Array, runs: int = 10) -> list[Cost]:
        return self._settled(inputs).profile(*inputs, runs=runs)


def cheapest_path(
    costs: Mapping[str, Mapping[str, float]], crossing: Mapping[str, int], switch: Callable[[int, str, str], float]
) -> tuple[float, dict[str, str]]:
    """Viterbi's algorithm. `crossing` has the nodes in order, each with the bytes that a cut ahead of it would copy."""
    totals, steps = dict.fromkeys(costs, 0.0), []
    for label, size in crossing.items():
        ways = {b: min((totals[a] + (a != b) * switch(size, a, b), a) for a in costs) for b in costs}
        totals = {name: total + costs[name][label] for name, (total, _) in ways.items()}
        steps.append((label, ways))
    name, path = min(totals, key=totals.__getitem__), {}
    for label, ways in reversed(steps):
        path[label], name = name, ways[name][1]
    return min(totals.values()), path


def _cache() -> KernelCache:
    return KernelCache(os.environ.get("STROP_CACHE"))


def _race(calls: Mapping[T, Callable[[], object]]) -> dict[T, float]:
    """Each one's quickest call over interleaved bursts, without the hopeless. Other work only ever adds time.

    On a busy machine a team of threads can stall for dozens of calls, so a burst is many calls unless they are long.
    """
    best, began = dict.fromkeys(calls, math.inf), time.perf_counter()
    for turn in range(_ROUNDS):
        for key, call in calls.items():
            start = time.perf_counter()
            for count in itertools.count(1):
                before = time.perf_counter()
                call()
                best[key] = min(best[key], (now := time.perf_counter()) - before)
                if now - start > (_SHORTEST_BURST if count >= _BURST_CALLS else _LONGEST_BURST):
                    break
        if turn and time.perf_counter() - began > _BUDGET_SECONDS:
            break
    return {key: seconds for key, seconds in best.items() if seconds <= _HOPELESS * min(best.values())}


def _winner(seconds: Mapping[T, float]) -> T:
    return next(key for key, each in seconds.items() if each <= _MARGIN * min(seconds.values()))


def _by_node(profile: Sequence[Cost], seconds: float, labels: Mapping[str, int]) -> dict[str, float]:
    """A run's time, shared out. What the profile puts down to no node of the file is spread over them all."""
    own = dict.fromkeys(labels, 1e-12)
    for cost in profile:
        if (label := node_label(cost.origin)) in own:
            own[label] += cost.seconds
    scale = seconds / sum(own.values())
    return {label: each * scale for label, each in own.items()}


def _bytes_crossing(graph: Graph) -> dict[str, int]:
    """For each of the file's nodes, in order, the bytes that earlier ones give to it or to later ones."""
    varying = graph.downstream(graph.inputs)
    nodes = [x for x in graph.nodes if x.outputs[0] in varying and x.origin and x.origin == node_label(x.origin)]
    places = {label: at for at, label in enumerate(dict.fromkeys(node.origin for node in nodes))}
    steps = np.zeros(len(places) + 1, np.int64)
    for y in (y for node in nodes for y in node.outputs):
        first = places[y.node.origin]
        last = max([first, *(places.get(reader.origin, first) for reader in graph.readers[y])])
        steps[first + 1] += y.type.nbytes
        steps[last + 1] -= y.type.nbytes
    return dict(zip(places, steps.cumsum().tolist(), strict=False))


def _copy_cost(backend: Backend) -> tuple[float, float]:
    """The seconds to get a tensor into or out of a stage: for any, and for each byte."""
    probes = [np.zeros((side, side), np.float32) for side in (2, int((_PROBE_BYTES / 4) ** 0.5))]
    programs = (Program(trace(lambda x: x.transpose(1, 0), [type_of(x)])) for x in probes)
    small, large = (_race({0: partial(backend.compile(p), x)})[0] for p, x in zip(programs, probes, strict=True))
    return small / 2, max(large - small, 0) / 2 / _PROBE_BYTES


def _with_copies_of_state(program: Program) -> Program:
    """Trial runs must not train the model."""
    copies = {each: Variable(each.name, each.read()) for each in program.updated}
    for each, copy in copies.items():
        copy.arrange(np.argsort([-stride for stride in each.array.strides], kind="stable").tolist())
    graph = program.graph.rewrite(
        lambda node, _: copies[x].value if isinstance(x := node.primitive, Variable) and x in copies else None
    )
    return Program(graph, tuple(copies.values()))


def _without_pieces(node: Node, operands: Values) -> Sequence[Value] | None:
    """A loop over the pieces of a batch as one pass over them all, if that is not too large."""
    scan = node.primitive
    if not isinstance(scan, Scan) or not is_loop_over_pieces(node):
        return None
    if scan.length * Program(scan.body).unplanned_bytes > 4 * WHOLE_BYTES:  # about a quarter is alive at once
        return None
    batched = [at < scan.sliced for at in range(len(operands))]
    results = scan.results(vectorize(scan.body, scan.length, batched, operands))
    return [*results.stacked, *(ops.sum(x, 0) for x in results.summed)]
