"""A quantised file as float layers between Quantize and Dequantize, the form in which other runtimes take it."""

from __future__ import annotations

import dataclasses

import numpy as np

from strop.formats.quantized import Quantization
from strop.graph import ops
from strop.graph.composites import Clip
from strop.graph.core import Graph, Node, Value, Values, Variable, behind_views
from strop.graph.movement import Assemble
from strop.graph.quantization import Dequantize, FakeQuantize, Quantize
from strop.graph.scan import Scan

_UINT8, _INT8, _INT16, _UINT16 = map(np.dtype, ("uint8", "int8", "int16", "uint16"))


def between_codes(graph: Graph, quantization: Quantization) -> Graph:
    """A graph for training, but on the stored integers instead of the masters, and with the file's own output types.

    The graph that runs is no use here: it spells out one runtime's integer arithmetic.
    """
    quantization.settle()
    stored = {each.master: each.grid.dequantize(each.codes.value) for each in quantization.weights.values()}
    live = {grid.live_scale: ops.constant(grid.scale) for grid in quantization.activations}
    replaced: dict[Variable, Value] = stored | live
    rounded = set(stored.values())

    def rule(node: Node, operands: Values) -> Value | Values | None:
        primitive = node.primitive
        if isinstance(primitive, Variable):
            return replaced.get(primitive)
        if isinstance(primitive, Scan):
            return dataclasses.replace(primitive, body=primitive.body.rewrite(rule)).apply(*operands)
        if isinstance(primitive, FakeQuantize):
            is_weight = behind_views(operands[0]) in rounded
            return operands[0] if is_weight else _snapped(primitive.low, primitive.high, *operands)
        if isinstance(primitive, Assemble) and primitive.fill == 0 and (grid := _common_grid(operands)):
            low, high, scale, zero = grid
            return _through_codes(low, high, primitive(*operands), ops.constant(scale), ops.constant(zero))
        if isinstance(primitive, Dequantize) and operands[0] in graph.inputs and operands[0].dtype == _INT8:
            return _through_codes(-128, 127, primitive(*operands), operands[1], operands[2])
        return None

    outputs = list(graph.rewrite(rule).outputs)
    for at, grid in quantization.outputs.items():
        rounding = Quantize(grid.dtype, grid.low, grid.high)
        outputs[at] = _codes_of(outputs[at], rounding, *grid.operands()) or rounding(outputs[at], *grid.operands())
    return Graph(graph.inputs, outputs)


def _snapped(low: int, high: int, x: Value, scale: Value, zero: Value) -> Value | None:
    """ONNX Runtime runs a layer on integers only if nothing but a plain ReLU lies between it and its Quantize."""
    clip = x.node.primitive
    if isinstance(clip, Clip) and scale.scalar is not None and zero.scalar is not None:
        least, most = np.rint(np.array([clip.low, clip.high]) / scale.scalar) + zero.scalar
        if least > low or most < high:
            x = clip(_through_codes(low, high, x.node.inputs[0], scale, zero) or x)
        elif clip.high < np.inf:
            (x,) = x.node.inputs
    return _through_codes(low, high, x, scale, zero)


def _common_grid(parts: Values) -> tuple[int, int, float, float] | None:
    """The range, scale and zero point, if all the parts come from codes that have the same."""
    grids = set()
    for part in parts:
        source = behind_views(part).node
        if not isinstance(source.primitive, Dequantize) or not isinstance(source.inputs[0].node.primitive, Quantize):
            return None
        rounding = source.inputs[0].node.primitive
        grids.add((rounding.low, rounding.high, source.inputs[1].scalar, source.inputs[2].scalar))
    return grids.pop() if len(grids) == 1 and None not in next(iter(grids)) else None


def _through_codes(low: int, high: int, x: Value, scale: Value, zero: Value) -> Value | None:
    """Eight-bit codes become unsigned: on x86, ONNX Runtime's integer kernels take no other activations."""
    if scale.known is None or high - low >= 1 << 16:  # a scale that is measured on each call stays arithmetic
        return None
    dtype = _UINT8 if high - low < 1 << 8 else _INT16 if low < 0 else _UINT16
    shift = 128 if dtype == _UINT8 and low < 0 else 0
    return Dequantize()(Quantize(dtype, low + shift, high + shift)(x, scale, zero + shift), scale, zero + shift)


def _codes_of(y: Value, rounding: Quantize, *settings: Value) -> Value | None:
    """The codes that `y` is dequantised from, if rounding it again would give just those."""
    source = behind_views(y)
    if not isinstance(source.node.primitive, Dequantize):
        return None
    codes, *own = source.node.inputs
    same = all(a.scalar is not None and a.scalar == b.scalar for a, b in zip(own, settings, strict=True))
    return Graph([source], [y])(codes)[0] if same and codes.dtype == rounding.dtype else None
