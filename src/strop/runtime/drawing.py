"""Where a model's nodes run, as plain data and as a drawing for Graphviz."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from strop.compiler.backend import Backend, Program
from strop.compiler.partition import Move, Partition, Stage, Tensor
from strop.errors import UnsupportedError
from strop.formats.base import ContentsNeeded
from strop.graph.core import Value, trace
from strop.runtime.mixed import MixedBackend
from strop.runtime.network import Network
from strop.runtime.profile import example_inputs
from strop.runtime.tuning import TunedBackend

_COLOURS = ("#dbe9f6", "#fde5c8", "#d9f0d3", "#ecdcf2", "#f6d9d9")


def partition_of(network: Network) -> Partition | None:
    """That of a call on one sample."""
    backend = network.backend
    try:
        shapes = network.example_shapes()
        batch = network.batch(shapes)
        program = Program(trace(lambda *inputs: batch.predict(inputs, backend.threads), batch.types))
    except ContentsNeeded:
        problem = f"The graph of {network.file.path} depends on the values of its inputs, so it has no one placement."
        raise UnsupportedError(problem, remedy="See a run with `strop bench --trace`.") from None
    if isinstance(backend, TunedBackend):
        choice = backend.recall(program) or backend.tune(program, example_inputs(network, shapes))
        return backend.partition(program, choice.rule)
    return _as_mixed(backend).partition(program)


def _as_mixed(backend: Backend) -> MixedBackend:
    return backend if isinstance(backend, MixedBackend) else MixedBackend({backend.config.id: backend}, lambda _: None)


def placed_graph(network: Network) -> dict[str, Any]:
    """Boxes, which are inputs, outputs, moves and the nodes of each stage, and the edges between their numbers."""
    partition = partition_of(network)
    boxes: list[dict[str, Any]] = []
    edges: dict[tuple[int, int], str] = {}
    makers: dict[Tensor, int] = {}

    def add(kind: str, name: str, **more: Any) -> int:
        boxes.append({"kind": kind, "name": name, **more})
        return len(boxes) - 1

    def add_stage(stage: Stage) -> None:
        number = len({box["stage"] for box in boxes if "stage" in box})
        names = dict.fromkeys(map(str, stage.nodes))
        own = {name: add("node", name, stage=number, backend=stage.backend) for name in names}
        known = {x.value: (makers[x], str(x.type)) for x in stage.reads}
        known |= {y: (own[str(node)], str(y.type)) for node in stage.nodes for y in node.outputs}

        def sources(x: Value) -> list[tuple[int, str]]:
            while x.node.primitive.is_view and x not in known:
                (x,) = x.node.inputs
            return [known[x]] if x in known else []

        for node in stage.nodes:
            for box, type in (each for x in node.inputs for each in sources(x)):
                if box != own[str(node)]:
                    edges[box, own[str(node)]] = type
        makers.update({x: box for x in stage.writes for box, _ in sources(x.value)})

    inputs = [add("input", name) for name in network.inputs.names]
    if partition:
        makers.update(zip(partition.inputs, inputs, strict=False))
        for step in partition.steps:
            if isinstance(step, Stage):
                add_stage(step)
            elif step.source in makers:
                makers[step.target] = add("layout change" if step.changes_layout else "copy", _destination(step))
                edges[makers[step.source], makers[step.target]] = str(step.source.type)
        for name, tensor in zip(network.outputs.names, partition.outputs, strict=False):
            box = add("output", name)
            edges |= {(makers[tensor], box): str(tensor.type)} if tensor in makers else {}
    return {"boxes": boxes, "edges": [{"from": a, "to": b, "type": type} for (a, b), type in edges.items()]}


def _destination(move: Move) -> str:
    return f"to {move.target.type}" if move.changes_layout else f"to {move.target.memory or 'the host'}"


def as_dot(graph: Mapping[str, Any]) -> str:
    lines, colours = ["digraph model {", "  node [shape=box, style=filled, fillcolor=white];"], dict[str, str]()
    for at, box in enumerate(graph["boxes"]):
        if box["kind"] == "node":
            colour = colours.setdefault(box["backend"], _COLOURS[len(colours) % len(_COLOURS)])
            title = _quoted(f"stage {box['stage']}: {box['backend']}")
            around = f'subgraph cluster_{box["stage"]} {{ label={title}; bgcolor="{colour}";'
            lines.append(f"  {around} n{at} [label={_quoted(box['name'])}]; }}")
        else:
            shape = "ellipse" if box["kind"] in ("input", "output") else "hexagon"
            lines.append(f"  n{at} [shape={shape}, label={_quoted(box['kind'] + ' ' + box['name'])}];")
    lines += [f"  n{edge['from']} -> n{edge['to']} [label={_quoted(edge['type'])}];" for edge in graph["edges"]]
    return "\n".join([*lines, "}"])


def _quoted(text: str) -> str:
    """A name stays text, whatever it holds."""
    printable = "".join(each if each.isprintable() else " " for each in text)
    return '"' + printable.replace("\\", "\\\\").replace('"', '\\"').replace("&", "&amp;") + '"'
