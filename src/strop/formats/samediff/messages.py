"""libnd4j's schema, as far as Strop reads it. Fields are in slot order."""

from __future__ import annotations

from dataclasses import dataclass, field
from enum import IntEnum

from strop.formats.samediff.tables import I8, I32, I64, Bytes, Doubles, Flag, Flags, Ints, Longs, Unread


class VarType(IntEnum):
    VARIABLE = 0
    CONSTANT = 1
    ARRAY = 2  # a node's result
    PLACEHOLDER = 3


class OutputMode(IntEnum):
    IMPLICIT = 0  # the results of the nodes that no other node reads
    EXPLICIT = 1  # the outputs that the graph lists
    EXPLICIT_AND_IMPLICIT = 2
    VARIABLE_SPACE = 3  # every named value
    OPTIMIZED = 4  # as IMPLICIT


class ProfilingMode(IntEnum):
    """What fails a request if a node's result holds it."""

    NONE = 0
    NAN_PANIC = 1
    INF_PANIC = 2
    ANY_PANIC = 3


@dataclass(frozen=True)
class IntPair:
    """A variable's id: its node, and which of that node's results it is."""

    first: I32 = 0
    second: I32 = 0


@dataclass
class LongPair:
    first: I64 = 0
    second: I64 = 0


@dataclass
class FlatArray:
    shape: Longs = None  # rank, lengths, strides, flags, element-wise stride, order
    buffer: Bytes = None
    dtype: I8 = 0
    byte_order: I8 = 0


@dataclass
class FlatVariable:
    id: IntPair = field(default_factory=IntPair)
    name: str = ""
    dtype: I8 = 0
    shape: Longs = None
    ndarray: FlatArray | None = None
    device: I32 = 0
    variable_type: I8 = VarType.VARIABLE
    control_deps: list[str] = field(default_factory=list)


@dataclass
class FlatConfiguration:
    id: I64 = 0
    execution_mode: I8 = 0
    profiling_mode: I8 = ProfilingMode.NONE
    output_mode: I8 = OutputMode.IMPLICIT
    timestats: Flag = False
    footprint_forward: I64 = 0
    footprint_backward: I64 = 0
    direction: I8 = 0  # anything else asks for gradients


@dataclass
class FlatNode:
    id: I32 = 0
    name: str = ""
    op_type: I8 = 0
    op_num: I64 = 0
    properties: Unread = None
    input: Ints = None
    input_paired: list[IntPair] = field(default_factory=list)
    output: Ints = None
    extra_params: Doubles = None
    extra_integer: Longs = None
    extra_bools: Flags = None
    dimensions: Ints = None
    device: I32 = 0
    scope_id: I32 = 0
    scope_name: Unread = None
    output_names: list[str] = field(default_factory=list)
    op_name: str = ""
    output_types: Bytes = None
    scalar: FlatArray | None = None
    control_deps: list[str] = field(default_factory=list)
    var_control_deps: list[str] = field(default_factory=list)


@dataclass
class FlatGraph:
    id: I64 = 0
    variables: list[FlatVariable] = field(default_factory=list)
    nodes: list[FlatNode] = field(default_factory=list)
    outputs: list[IntPair] = field(default_factory=list)
    configuration: FlatConfiguration | None = None
    placeholders: list[str] = field(default_factory=list)


@dataclass
class FlatInferenceRequest:
    id: I64 = 0
    variables: list[FlatVariable] = field(default_factory=list)
    configuration: FlatConfiguration | None = None


@dataclass
class FlatTiming:
    id: I32 = 0
    name: str = ""
    timing: LongPair = field(default_factory=LongPair)  # the outer and the inner time, in nanoseconds


@dataclass
class FlatResult:
    id: I64 = 0
    variables: list[FlatVariable] = field(default_factory=list)
    timing: list[FlatTiming] = field(default_factory=list)
    footprint_forward: I64 = 0


@dataclass
class FlatResponse:
    status: I32 = 0


@dataclass
class FlatDropRequest:
    id: I64 = 0
