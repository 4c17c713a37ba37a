import numpy as np
import pytest
from cases import generator, lstm, normal

from strop.compiler.independence import samples_are_independent
from strop.compiler.simplify import simplify
from strop.graph import ops
from strop.graph.core import FOLD_LIMIT, Variable, trace
from strop.graph.indexing import ScatterAdd
from strop.graph.scan import Results
from strop.graph.types import FLOAT32, TensorType

T, C = 6, 4  # multiples of the traced batch sizes, so that shapes alone give nothing away
W = Variable("w", normal(C, C)(generator("w"))).value
GATES = Variable("gates", normal(1, 4)(generator("gates"))).value


def size(x):
    return x.shape[0]


def time_major(x):
    return x.transpose(1, 0, 2)


def heads(x):
    """[N, T, C] as [N * 2, T, C / 2]."""
    return x.reshape(size(x), T, 2, -1).transpose(0, 2, 1, 3).reshape(-1, T, C // 2)


def running(x, combine):
    out = ops.scan(lambda state, step: Results([new := combine(state[0], step[0])], [new]), [ops.zeros_like(x[0])], [x])
    return out.stacked[0]


INDEPENDENT = {
    "identity": lambda x: x,
    "dense": lambda x: ops.softmax(ops.relu(x @ W + W[0])),
    "rows in time order": lambda x: time_major((time_major(x).reshape(-1, C) @ W).reshape(T, -1, C)),
    "weights on the left": lambda x: W @ x.transpose(0, 2, 1),
    "attention": lambda x: (ops.softmax(heads(x) @ heads(x).transpose(0, 2, 1)) @ heads(x)).reshape(size(x), -1),
    "flattened": lambda x: ops.exp(x.reshape(-1)).reshape(size(x), T, C),
    "conv and pool": lambda x: ops.max_pool(ops.conv(x, W[None]), ops.sliding_window([2])),
    "conv on frames": lambda x: ops.conv(x.reshape(-1, C, 1), W[:, None]).reshape(size(x), -1),
    "reductions": lambda x: (ops.normalize(x, (1, 2)), ops.argmax(x), ops.mean(x, (1, 2))),
    "slice and pad": lambda x: ops.pad(x[:, ::-2], [(0, 0), (1, 2), (0, 0)]),
    "class token": lambda x: ops.concatenate([ops.broadcast_to(W[0], (size(x), 1, C)), x], 1),
    "lookup": lambda x: ops.take(W, ops.argmax(x)),
    "lookup in itself": lambda x: ops.take_along_axis(x, ops.argmax(x, keepdims=True), 2),
    "scatter": lambda x: ScatterAdd(2, (size(x), T, 9))(x, x.astype(int)),
    "tiled constant": lambda x: (x.reshape(-1, C) + np.tile(np.arange(T), size(x))[:, None]).reshape(*x.shape),
    "constant output": lambda x: ops.full((size(x), 2), 1),
    "constant folded in one trace": lambda x: ops.exp(ops.full((size(x), FOLD_LIMIT // 2), 1)) + x[:, 0, :1],
    "lstm": lambda x: lstm(time_major(x), GATES),
    "running sum": lambda x: time_major(running(time_major(x), ops.add)),
}
DEPENDENT = {
    "mean over the batch": lambda x: x - ops.mean(x, 0),
    "mean over merged rows": lambda x: ops.normalize(x.reshape(-1, C), 0).reshape(*x.shape),
    "largest of all": lambda x: x / ops.max(x),
    "softmax over the batch": lambda x: ops.softmax(x, 0),
    "division by the batch size": lambda x: x / size(x),
    "clip to the batch size": lambda x: ops.clip(x, 0, size(x)),
    "pad with the batch size": lambda x: ops.pad(x, [(0, 0), (0, 1), (0, 0)], size(x)),
    "slice at the batch size": lambda x: x[:, size(x)],
    "filled with the batch size": lambda x: x + ops.full(x.shape, size(x)),
    "counting the samples": lambda x: x * ops.sum(ops.broadcast_to(W[0], (size(x), C)), 0),
    "gram matrix": lambda x: x[:, 0] @ x[:, 0].transpose(1, 0),
    "row sums of a gram matrix": lambda x: ops.sum(x[:, 0] @ x[:, 0].transpose(1, 0), 1),
    "outer sum": lambda x: ops.max(x[:, None] + x, 1),
    "position": lambda x: x + ops.positions(x, 0, FLOAT32),
    "weights by position": lambda x: x + W[: size(x), None],
    "first sample": lambda x: x - x[0],
    "reversed": lambda x: x[::-1],
    "rolled": lambda x: ops.concatenate([x[1:], x[:1]]),
    "lookup among samples": lambda x: ops.take(x, ops.argmax(x[:, 0, :2])),
    "reshape for a transpose": lambda x: time_major(x).reshape(*x.shape),
    "rows in two orders": lambda x: (x.reshape(-1, C) + time_major(x).reshape(-1, C)).reshape(*x.shape),
    "window over the batch": lambda x: ops.conv(x.reshape(1, -1, C), W[None]).reshape(*x.shape),
    "loop over the batch": lambda x: running(x, ops.add),
    "mixing inside a loop": lambda x: time_major(running(time_major(x), lambda a, b: a[::-1] + b)),
    "different structure": lambda x: ops.exp(x) if size(x) == 2 else ops.sin(x),
    "samples not leading": time_major,
    "no samples": lambda x: W[:2],
}


def independent(function, prepare):
    return samples_are_independent(*(prepare(trace(function, [TensorType(FLOAT32, (n, T, C))])) for n in (2, 3)))


@pytest.mark.parametrize("prepare", [lambda graph: graph, simplify], ids=["as traced", "simplified"])
@pytest.mark.parametrize("name", INDEPENDENT | DEPENDENT)
def test_verdict(name, prepare):
    assert independent((INDEPENDENT | DEPENDENT)[name], prepare) == (name in INDEPENDENT)


def test_an_input_without_samples_is_refused():
    graphs = [trace(ops.add, [TensorType(FLOAT32, (n, C)), TensorType(FLOAT32, (1, C))]) for n in (2, 3)]
    assert not samples_are_independent(*graphs)
