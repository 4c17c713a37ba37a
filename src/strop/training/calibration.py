"""The range of each tensor of a float model, measured on sample inputs."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

import numpy as np

from strop.compiler.arrange import arrange_weights
from strop.compiler.backend import Backend, Executable, Program
from strop.compiler.recognise import recognise
from strop.compiler.simplify import simplify
from strop.formats.quantizing import Quantizer
from strop.graph import ops
from strop.graph.core import Graph
from strop.graph.types import FLOAT32, Array, TensorType, type_of
from strop.runtime.cache import Cache
from strop.runtime.network import PROGRAMS_KEPT


def calibrate(quantizer: Quantizer, calls: Iterable[Sequence[Array]], backend: Backend) -> dict[str, Array]:
    """The least and the greatest value of each float tensor that could be quantised. A NaN on any call is kept."""
    wanted = dict.fromkeys(name for each in quantizer.operations for name in (*each.data, each.result))

    def build(types: Sequence[TensorType]) -> tuple[list[str], Executable]:
        model, values = quantizer.named_values(types)
        floats = {name: x for name in wanted if (x := values.get(name)) is not None and x.dtype == FLOAT32 and x.size}
        ends = [end(x) for x in floats.values() for end in (ops.min, ops.max)]
        graph = recognise(simplify(Graph(model.inputs, [ops.stack(ends)] if ends else [])))
        arrange_weights(graph)
        return list(floats), backend.compile(Program(graph))

    programs: Cache[tuple[list[str], Executable]] = Cache(PROGRAMS_KEPT)
    ranges: dict[str, Array] = {}
    for arrays in calls if wanted else ():
        types = tuple(map(type_of, arrays))
        names, program = programs.get(types, build, types)
        for name, ends in zip(names, np.reshape(program(*arrays), (-1, 2)), strict=True):
            least, most = ranges.get(name, ends)
            ranges[name] = np.array([np.minimum(least, ends[0]), np.maximum(most, ends[1])])
    return ranges
