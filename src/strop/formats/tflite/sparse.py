"""Where the elements that a sparse constant stores lie in its dense form."""

import math

import numpy as np

from strop.formats.tflite.schema import Table, numbers
from strop.graph.types import Array, Shape

MAX_SPARSITY = 1000  # dense elements for each stored one, beyond the first million


def stored_positions(sparsity: Table, shape: Shape, count: int) -> Array:
    """The flat dense position of each of the `count` stored elements. Raises ValueError if the tables disagree.

    The tensor is cut into blocks along the axes in `blockMap`, which adds an axis for each. `traversalOrder` nests
    all those axes into a tree, in which a level lists either all of a parent's children or only some (CSR).
    """
    order, blocked, levels = numbers(sparsity.traversalOrder), numbers(sparsity.blockMap), sparsity.dimMetadata
    if sorted(order) != list(range(len(shape) + len(blocked))) or math.prod(shape) > (1 << 20) + MAX_SPARSITY * count:
        raise ValueError("its sparsity does not fit its shape")
    lengths = list(shape)
    strides = [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
    for axis in blocked:
        block = levels[order.index(len(lengths))].denseSize
        if block < 1 or lengths[axis] % block:
            raise ValueError(f"blocks of {block} do not tile axis {axis}")
        lengths.append(block)
        strides.append(strides[axis])
        lengths[axis] //= block
        strides[axis] *= block
    positions = np.zeros(1, np.int64)
    for axis, level in zip(order, levels, strict=True):
        if level.format == 0:
            positions = (positions[:, None] + np.arange(lengths[axis]) * strides[axis]).ravel()
            continue
        children = np.diff(np.asarray(level.arraySegments.values, np.int64))
        indices = np.asarray(() if level.arrayIndices.values is None else level.arrayIndices.values, np.int64)
        inside = ((indices >= 0) & (indices < lengths[axis])).all() and (children <= lengths[axis]).all()
        if not inside or children.sum() != indices.size:
            raise ValueError("its sparse indices are out of range")
        positions = np.repeat(positions, children.astype(np.int64)) + indices * strides[axis]
    if positions.size != count:
        raise ValueError(f"it stores {count} elements, but its sparsity lists {positions.size}")
    return positions
