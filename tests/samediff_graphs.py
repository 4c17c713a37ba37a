"""Building small SameDiff graphs, and finding the real ones."""

import numpy as np
import pytest
from onnx_models import CORPUS

from strop.formats.samediff import arrays, tables
from strop.formats.samediff.messages import FlatGraph, FlatNode, FlatVariable, IntPair, VarType

SAMPLES = CORPUS / "samediff"
needs_samples = pytest.mark.skipif(not SAMPLES.is_dir(), reason="set STROP_CORPUS to the folder that holds samediff/")


def op(name, operator, inputs, i=None, t=None, b=None, dimensions=None, scalar=None, results=1):
    """`inputs` are names, separated by spaces. A node's later results are called name:1 and so on."""
    scalar = None if scalar is None else arrays.encode(np.float32(scalar))
    outputs = [f"{name}:{at}" if at else name for at in range(results)]
    arguments = {"extra_integer": i, "extra_params": t, "extra_bools": b, "dimensions": dimensions, "scalar": scalar}
    return FlatNode(name=name, op_name=operator, output_names=outputs, **arguments), inputs.split()


def flat_graph(ops, placeholders, stored=None, outputs=(), graph_id=0):
    """`placeholders` maps names to float32 shapes. They have the ids from 1, then `stored`, then the nodes."""
    stored = stored or {}
    ids = {name: IntPair(at) for at, name in enumerate([*placeholders, *stored], 1)}
    for number, (node, _) in enumerate(ops, len(ids) + 1):
        node.id = number
        ids |= {name: IntPair(number, at) for at, name in enumerate(node.output_names)}
    for node, inputs in ops:
        node.input_paired = [ids[name] for name in inputs]
    variables = [
        FlatVariable(ids[name], name, 5, np.array(shape), variable_type=VarType.PLACEHOLDER)
        for name, shape in placeholders.items()
    ]
    variables += [FlatVariable(ids[name], name, ndarray=arrays.encode(np.asarray(x))) for name, x in stored.items()]
    return tables.write(FlatGraph(graph_id, variables, [node for node, _ in ops], [ids[name] for name in outputs]))
