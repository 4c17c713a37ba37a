"""Seeded random graphs on small odd shapes, to reach the combinations that nobody thinks of listing."""

import math

import numpy as np
from cases import Case, normal

from strop.graph import ops
from strop.graph.core import Graph, Input
from strop.graph.scan import Results, flat
from strop.graph.types import FLOAT32, TensorType

LENGTHS = (1, 2, 3, 4, 5, 6, 7, 17)
MAX_SIZE = 4000


class Grower:
    """Each `grow_` method makes a value from `x`. All are continuous and keep numbers small, to bound rounding."""

    def __init__(self, seed):
        self.random = np.random.default_rng(seed)
        self.inputs = []
        self.values = []

    def pick(self, options):
        return options[self.random.integers(len(options))]

    def number(self, low, high):
        return int(self.random.integers(low, high + 1))

    def axes(self, x):
        return [axis for axis in range(x.ndim) if self.number(0, 1)] or [self.number(0, x.ndim - 1)]

    def fresh(self, *shape):
        self.inputs.append(Input(TensorType(FLOAT32, shape))())
        return self.inputs[-1]

    def shaped(self, *shape):
        """An earlier value where one fits, which makes the graph a DAG; else a new input, perhaps transposed."""
        fitting = [value for value in self.values if value.size == math.prod(shape)]
        if fitting and self.number(0, 2):
            return self.pick(fitting).reshape(*shape)
        order = self.random.permutation(len(shape)) if self.number(0, 2) == 0 else range(len(shape))
        return ops.transpose(self.fresh(*(shape[axis] for axis in order)), np.argsort(order))

    def window(self, x):
        sizes = [self.number(1, 3) for _ in x.shape[1:-1]]
        strides, dilations = ([self.number(1, 2) for _ in sizes] for _ in range(2))
        # Dilate only where every window still covers some of the data.
        dilations = [d if n > (k - 1) * d else 1 for n, k, d in zip(x.shape[1:-1], sizes, dilations, strict=True)]
        padding = [(self.number(0, k - 1), k - 1) for k in sizes]
        return ops.sliding_window(sizes, strides, dilations, padding)

    def grow_reshape(self, x):
        shape, rest = [], x.size
        for _ in range(self.number(0, 3)):
            shape.append(self.pick([n for n in range(1, rest + 1) if rest % n == 0]))
            rest //= shape[-1]
        return x.reshape(*self.random.permutation([*shape, rest]))

    def grow_transpose(self, x):
        return ops.transpose(x, self.random.permutation(x.ndim))

    def grow_slice(self, x):
        key = [slice(None)] * x.ndim
        for axis in self.axes(x):
            key[axis] = slice(self.number(0, x.shape[axis] - 1), None, self.pick((1, 1, 2, 3, -1, -2)))
        return x[tuple(key)]

    def grow_broadcast(self, x):
        x = ops.expand_dims(x, self.number(0, x.ndim)) if x.ndim < 4 else x
        return ops.broadcast_to(x, [self.number(1, 3) if n == 1 else n for n in x.shape])

    def grow_unary(self, x):
        return self.pick((ops.tanh, ops.sigmoid, ops.sin, ops.negative, ops.gelu, ops.silu, ops.erf))(x)

    def grow_clip(self, x):
        return ops.clip(x, -0.3, self.pick((0.7, math.inf)))

    def grow_binary(self, x):
        other = self.shaped(*(n if self.number(0, 3) else 1 for n in x.shape))
        return self.pick((x + other, other - x, x * ops.tanh(other), x / (2 + ops.sin(other))))

    def grow_choice(self, x):
        other = self.fresh(*x.shape[self.number(0, x.ndim - 1) :])
        return self.pick((ops.maximum(x, other), ops.where(other > 0, x, other)))

    def grow_reduce(self, x):
        reduced = self.pick((ops.mean, ops.mean, ops.max))(x, self.axes(x), keepdims=bool(self.number(0, 1)))
        return reduced if reduced.ndim else reduced[None]

    def grow_composite(self, x):
        axes = self.axes(x)
        return self.pick((ops.softmax(x, axes), ops.log_softmax(x, axes), ops.normalize(x, axes, 0.5)))

    def grow_matmul(self, x):
        stack, n = x.shape[:-2] if self.number(0, 1) else (), self.pick(LENGTHS)
        if x.ndim > 1 and self.number(0, 2) == 0:
            return self.shaped(*stack, n, x.shape[-2]) @ x / x.shape[-2]
        return x @ self.shaped(*stack, x.shape[-1], n) / x.shape[-1]

    def grow_conv(self, x):
        x = x if x.ndim > 2 else x.reshape(1, -1, x.shape[-1])
        groups = self.pick([1, *(n for n in range(1, x.shape[-1] + 1) if x.shape[-1] % n == 0)])
        window, outputs = self.window(x), groups * self.pick(LENGTHS if groups == 1 else (1, 1, 2))
        filters = self.shaped(*window.size, x.shape[-1] // groups, outputs)
        return ops.conv(x, filters, window, groups) / (filters.size // outputs)

    def grow_pool(self, x):
        x = x if x.ndim > 2 else x.reshape(1, -1, x.shape[-1])
        return self.pick((ops.max_pool, ops.average_pool))(x, self.window(x))

    def grow_concatenate(self, x):
        axis = self.number(0, x.ndim - 1)
        other = self.shaped(*x.shape[:axis], self.pick((1, 3, x.shape[axis])), *x.shape[axis + 1 :])
        return ops.concatenate(self.pick(([x, other], [other, x], [x, other, x])), axis)

    def grow_pad(self, x):
        return ops.pad(x, [(self.number(0, 2), self.number(0, 1)) for _ in x.shape], self.pick((0, 0.5)))

    def grow_take(self, x):
        axis = self.number(0, x.ndim - 1)
        return ops.take(x, ops.constant(self.random.integers(x.shape[axis], size=self.number(1, 5))), axis)

    def grow_scan(self, x):
        x = x[:7] if x.ndim > 1 else x[:7, None]
        start, weights = self.shaped(*x.shape[1:]), self.shaped(x.shape[-1], x.shape[-1])

        def step(carried, sliced):
            state = ops.tanh(carried[0] @ weights / x.shape[-1] + sliced[0])
            return Results([state], [state[::-1] + carried[0]], [state * sliced[0] / x.shape[0]])

        return self.pick(flat(ops.scan(step, [start], [x], reverse=bool(self.number(0, 1)))))


def random_case(seed: int) -> Case:
    grower = Grower(seed)
    steps = [getattr(grower, name) for name in sorted(vars(Grower)) if name.startswith("grow_")]
    steps += [grower.grow_reshape, grower.grow_transpose, grower.grow_slice, grower.grow_binary] * 2
    values = grower.values
    values.append(grower.fresh(*(grower.pick(LENGTHS) for _ in range(grower.number(1, 4)))))
    for _ in range(grower.number(3, 12)):
        grown = grower.pick(steps)(values[-1] if grower.number(0, 4) else grower.pick(values))
        if grown.size <= MAX_SIZE and grown.shape[-1] <= 200:
            values.append(grown)
    graph = Graph(grower.inputs, [values[-1], grower.pick(values)][: grower.number(1, 2)])
    return Case(f"random graph {seed}", graph, tuple(normal(*x.shape)(grower.random) for x in graph.inputs))
