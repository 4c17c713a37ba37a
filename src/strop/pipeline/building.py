"""From a description to linked elements that have agreed on what each link carries."""

from __future__ import annotations

import graphlib
import itertools
import re

from strop.errors import ShapeError, StropError, UnsupportedError, did_you_mean, within
from strop.pipeline import elements as _registered  # noqa: F401 - importing them fills KINDS
from strop.pipeline.caps import BYTES, TENSORS, Caps
from strop.pipeline.description import Node, parse
from strop.pipeline.element import KINDS, Element, Link, Mismatch
from strop.pipeline.runner import Runner

_DISPLAYS = ("autovideosink", "ximagesink", "xvimagesink", "glimagesink", "waylandsink", "kmssink", "fpsdisplaysink")


def build(description: str, runner: Runner) -> None:
    """Fill `runner.elements`, sources first."""
    nodes, links = parse(description)
    made = {node.name: _create(node, runner) for node in nodes}
    # Pads that are asked for by name are taken first.
    outputs = _pads([(made[end.node.name], end.pad) for end, _ in links], "src")
    inputs = _pads([(made[end.node.name], end.pad) for _, end in links], "sink")
    for (source, output), (target, pad) in zip(outputs, inputs, strict=True):
        source.outputs[output] = target.inputs[pad] = Link(source, target, pad)
    for each in made.values():
        each.inputs, each.outputs = dict(sorted(each.inputs.items())), dict(sorted(each.outputs.items()))
        if each.most_inputs and not each.inputs:
            raise StropError(f"Nothing is linked to the input of {each}.", remedy="Is a '!' missing before it?")
        if each.most_outputs and each.needs_output and not each.outputs:
            raise StropError(
                f"The output of {each} is linked to nothing.", remedy="End its chain with '! tensor_sink'."
            )
    runner.elements.extend(_sorted(made))
    for each in runner.elements:
        with within(str(each)):
            each.open()
    for each in reversed(runner.elements):
        with within(str(each)):
            each.wished  # noqa: B018 - settled from the sinks up, so that no long chain of calls is needed
    for each in runner.elements:
        _configure(each)


def _create(node: Node, runner: Runner) -> Element:
    if node.kind in _DISPLAYS:
        remedy = "Write a video with 'filesink location=out.mp4', or take the frames from an appsink."
        raise UnsupportedError(f"Strop has no display, so there is no {node.kind}.", remedy=remedy)
    if node.kind not in KINDS:
        remedy = did_you_mean(node.kind, KINDS, 0.75) or f"The elements are {', '.join(sorted(KINDS))}."
        raise StropError(f"There is no element {node.kind!r}.", remedy=remedy)
    with within(node.name):
        return KINDS[node.kind](node.kind, node.name, runner, node.properties)


def _pads(ends: list[tuple[Element, str]], side: str) -> list[tuple[Element, int]]:
    taken: dict[tuple[Element, int], int] = {}
    for at, (each, name) in sorted(enumerate(ends), key=lambda entry: entry[1][1] in ("", side, f"{side}_%u")):
        most, names = (each.most_outputs, each.output_names) if side == "src" else (each.most_inputs, each.pad_names)
        if name in ("", side, f"{side}_%u"):
            number = next(number for number in itertools.count() if (each, number) not in taken)
        elif name in names:
            number = names.index(name)
        elif match := re.fullmatch(rf"{side}_(\d{{1,3}})", name):
            number = int(match[1])
        else:
            raise StropError(f"{each} has no pad {name!r}.", remedy=f"Use {', '.join(names) or f'{side}_0'}.")
        if number >= most or (each, number) in taken:
            what, remedy = (
                ("output", "A tee makes more.") if side == "src" else ("input", "A tensor_mux joins streams.")
            )
            raise StropError(f"{each} has no free {what} {name}".strip() + ".", remedy=remedy if most else "")
        taken[each, number] = at
    return sorted(taken, key=taken.__getitem__)


def _sorted(made: dict[str, Element]) -> list[Element]:
    order = graphlib.TopologicalSorter({each: [link.source for link in each.inputs.values()] for each in made.values()})
    try:
        order.prepare()
    except graphlib.CycleError as error:
        loop = " ! ".join(each.name for each in error.args[1])
        raise StropError(f"The links make a loop: {loop}.", remedy="Use tensor_reposink and tensor_reposrc.") from None
    # As in the description, as far as the links allow.
    places, ready, done = {each: at for at, each in enumerate(made.values())}, list[Element](), []
    while order.is_active():
        ready = sorted([*ready, *order.get_ready()], key=places.__getitem__)
        done.append(ready.pop(0))
        order.done(done[-1])
    return done


def _configure(each: Element) -> None:
    first = next(iter(each.inputs.values()), None)
    try:
        for pad, link in each.inputs.items():
            if each.takes and link.caps.media not in each.takes:
                remedy = "Put tensor_converter between them." if each.takes == (TENSORS,) else ""
                raise Mismatch(" or ".join(each.takes), remedy=remedy, pad=pad)
        caps = each.configure(first.caps if first else Caps(BYTES))
        for pad, link in each.outputs.items():
            link.caps = each.output_caps(caps, pad)
    except StropError as error:
        if not isinstance(error, Mismatch) or first is None:
            raise type(error)(f"{each}: {error}") from error.__cause__
        link = first if error.pad is None else each.inputs[error.pad]
        problem = f"Cannot link {link.source} to {each}: the first gives {link.caps}, and the second takes"
        raise ShapeError(f"{problem} {error.wanted}.", remedy=error.remedy) from None
