"""Graphs that hold Python objects: strings, lists and dicts. NumPy works on those, and the backend does the rest."""

from __future__ import annotations

import numpy as np

from strop.compiler.arrange import arrange_weights
from strop.compiler.backend import Backend, Executable, Program
from strop.compiler.recognise import recognise
from strop.compiler.simplify import simplify
from strop.graph.core import Graph, Node, Value, trace
from strop.graph.types import Array

_USER_DEFINED = 2


def _is_foreign(value: Value) -> bool:
    """Objects, and the types that libraries add to NumPy, such as bfloat16."""
    return value.dtype.hasobject or value.dtype.isbuiltin == _USER_DEFINED


def holds_objects(graph: Graph) -> bool:
    return any(_is_foreign(value) for value in graph.readers)


def compile_imported(graph: Graph, backend: Backend) -> Executable:
    """A program for a graph that comes straight from an importer."""
    if holds_objects(graph):
        return _Alternating(graph, backend)
    graph = recognise(simplify(graph))
    arrange_weights(graph)
    return backend.compile(Program(graph))


def _needs_python(node: Node) -> bool:
    return any(_is_foreign(value) for value in (*node.inputs, *node.outputs))


class _Alternating(Executable):
    """Takes turns: a program for all that can be computed so far, then the nodes on objects that waited for it."""

    def __init__(self, graph: Graph, backend: Backend) -> None:
        self._graph = graph
        self._turns: list[tuple[Graph, Executable | None]] = []
        rounds = dict.fromkeys(graph.inputs, 0)
        waiting: dict[int, list[Node]] = {}
        for node in graph.nodes:
            latest = max((rounds[x] for x in node.inputs), default=0)
            if _needs_python(node):
                waiting.setdefault(latest, []).append(node)
            rounds.update(dict.fromkeys(node.outputs, latest + _needs_python(node)))
        self._held = list(graph.inputs)
        for _, nodes in sorted(waiting.items()):
            self._add([x for node in nodes for x in node.inputs], backend)
            self._add([y for node in nodes for y in node.outputs], None)
        self._add(list(graph.outputs), backend)

    def _add(self, wanted: list[Value], backend: Backend | None) -> None:
        held = set(self._held)
        if outputs := [x for x in dict.fromkeys(wanted) if x not in held]:
            readers = Graph(self._held, outputs).readers
            part = Graph([x for x in self._held if readers[x]], outputs)
            program = compile_imported(trace(part, [x.type for x in part.inputs]), backend) if backend else None
            self._turns.append((part, program))
            self._held += outputs

    def __call__(self, *inputs: Array) -> list[Array]:
        held = dict(zip(self._graph.inputs, inputs, strict=True))
        for part, program in self._turns:
            arrays = [np.require(held[x], requirements=["C", "A"]) for x in part.inputs]
            held.update(zip(part.outputs, (program or part.evaluate)(*arrays), strict=True))
        return [held[y].copy() for y in self._graph.outputs]
