"""One quantised operator with its operands, and the choice of how to compute it.

An operator that only moves elements works on the codes as they are. Those whose rounding matters most have integer
kernels. Any other computes in float32 between a dequantise and a quantise, which a backend fuses with it.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from strop.compiler.integers import centred
from strop.errors import ShapeError
from strop.formats.quantized import Grid
from strop.formats.tflite.registry import Rule
from strop.graph import ops
from strop.graph.core import Value
from strop.graph.types import FLOAT32, INT32

_MOVERS = """BATCH_TO_SPACE_ND BROADCAST_TO CONCATENATION DENSIFY DEPTH_TO_SPACE DILATE DYNAMIC_UPDATE_SLICE
    EMBEDDING_LOOKUP EXPAND_DIMS FILL GATHER GATHER_ND MATRIX_DIAG MATRIX_SET_DIAG MAXIMUM MAX_POOL_2D MINIMUM
    MIRROR_PAD PACK PAD PADV2 REDUCE_MAX REDUCE_MIN RESHAPE RESIZE_NEAREST_NEIGHBOR REVERSE_SEQUENCE REVERSE_V2 SELECT
    SELECT_V2 SLICE SPACE_TO_BATCH_ND SPACE_TO_DEPTH SPLIT SPLIT_V SQUEEZE STRIDED_SLICE TILE TOPK_V2 TRANSPOSE
    UNPACK"""
MOVERS = frozenset(_MOVERS.split())
# They hand their operands to subgraphs or variables, whatever those hold.
_PASSING = ("ASSIGN_VARIABLE", "CALL", "IF", "READ_VARIABLE", "STABLEHLO_COMPOSITE", "WHILE")
# They ignore scales.
_RAW = ("BITCAST", "CAST")
_BOUNDS = {1: (0, np.inf), 2: (-1, 1), 3: (0, 6)}  # of each fused activation that is a clamp


@dataclass(frozen=True)
class Call:
    name: str
    rule: Rule
    options: Mapping[str, Any]
    inputs: Sequence[Value | None]
    grids: Sequence[Grid | None]  # of the inputs
    results: Sequence[Grid | None]  # of the outputs, then of the states
    intermediates: Sequence[Grid | None]

    def apply(self, inputs: Sequence[Value | None], **options: Any) -> Sequence[Value]:
        return self.rule(inputs, {"zero": 0, **self.options, **options})

    def given(self, at: int) -> Value | None:
        return self.inputs[at] if at < len(self.inputs) else None

    def operand(self, at: int) -> tuple[Value, Grid]:
        x, grid = self.inputs[at], self.grids[at]
        if x is None or grid is None:
            raise ShapeError(f"Its input {at} should be quantised like the others.")
        return x, grid

    def steps(self, at: int) -> Value:
        """An input as signed steps from zero."""
        x, grid = self.operand(at)
        return centred(x, grid.zero)

    def scale(self, at: int) -> Any:
        """An input's scale, in float32: LiteRT works some factors out in that type."""
        return self.operand(at)[1].scale.squeeze()[()]

    @property
    def out(self) -> Grid:
        if self.results[0] is None:
            raise ShapeError("Its output should be quantised like its inputs.")
        return self.results[0]

    @property
    def reals(self) -> list[Value | None]:
        return [grid.dequantize(x) if x and grid else x for x, grid in zip(self.inputs, self.grids, strict=True)]

    @property
    def activation(self) -> int:
        return int(self.options.get("fused_activation_function", 0))

    def clamped(self, codes: Value, bounds: tuple[float, float] | None = None) -> Value:
        """Codes of the output, held within its type and the real `bounds` or those of the fused activation."""
        ends = bounds or _BOUNDS.get(self.activation, (-np.inf, np.inf))
        low, high = (self.out.encode(np.array(end, FLOAT32)).item() for end in ends)
        return ops.clip(codes, low, high).astype(self.out.dtype)

    def finish(self, steps: Value, bounds: tuple[float, float] | None = None) -> Sequence[Value]:
        """The output, from its steps."""
        return [self.clamped(steps.astype(INT32) + self.out.zero, bounds)]

    @property
    def only_moves(self) -> bool:
        """Whether the output's codes are among the inputs' codes."""
        out = self.results[0] if self.name in MOVERS else None
        return out is not None and any(self.grids) and all(_same(out, each) for each in self.grids if each)


def _same(a: Grid, b: Grid) -> bool:
    return a is b or (a.dtype == b.dtype and np.array_equal(a.scale, b.scale) and np.array_equal(a.zero, b.zero))


# A kernel gives None for a combination of types that it leaves to float32.
Kernel: TypeAlias = Callable[[Call], Sequence[Value] | None]
_KERNELS: dict[str, Kernel] = {}
_HYBRIDS: dict[str, Kernel] = {}


def kernel(*names: str, hybrid: bool = False) -> Callable[[Kernel], Kernel]:
    """Register a kernel for quantised outputs or, if `hybrid`, for float outputs from quantised weights."""

    def register(function: Kernel) -> Kernel:
        (_HYBRIDS if hybrid else _KERNELS).update(dict.fromkeys(names, function))
        return function

    return register


def on_integers(call: Call) -> Sequence[Value]:
    """The results as they run: codes, wherever the file has them."""
    if call.name in _PASSING or call.name in _RAW:
        return call.apply(call.inputs)
    if call.only_moves:
        first, *others = call.apply(call.inputs, zero=int(call.out.zero.flat[0]), fused_activation_function=0)
        return [call.clamped(first) if call.activation else first, *others]
    special = (_KERNELS if call.results[0] else _HYBRIDS).get(call.name)
    if special and (results := special(call)) is not None:
        return results
    pairs = zip(call.apply(call.reals), call.results, strict=True)
    return [grid.quantize(y) if grid else y for y, grid in pairs]


def on_reals(call: Call) -> Sequence[Value]:
    """The results as they train: real values, rounded wherever the file would round them."""
    if call.name in _PASSING or call.only_moves:
        return call.apply(call.inputs)
    if call.name in _RAW:
        codes = [grid.quantize(x) if x and grid else x for x, grid in zip(call.inputs, call.grids, strict=True)]
        return [grid.dequantize(y) if grid else y for y, grid in zip(call.apply(codes), call.results, strict=True)]
    return [grid.snap(y) if grid else y for y, grid in zip(call.apply(call.inputs), call.results, strict=True)]
