"""How much a model file may ask for. Each limit is far above real models, and is checked before allocating."""

import math
from collections.abc import Sequence
from pathlib import Path

from strop.errors import ShapeError, StropError

FILE_BYTES = 1 << 31  # the most that protobuf or FlatBuffers can address; larger models keep their data outside
TENSOR_BYTES = 1 << 32
TABLE_ELEMENTS = 1 << 26  # of what a reader works out itself: a range, a table of positions
AXES = 32
NODES = 1_000_000
UNROLLED_STEPS = 4095  # of a loop whose shapes change, so that each step is built by itself
NESTING = 24  # branches, loops and functions inside each other

_REMEDY = "If the file is not damaged, split the model."


def require_file_size(path: Path) -> None:
    if (size := path.stat().st_size) > FILE_BYTES:
        raise StropError(f"It has {size:,} bytes, and the limit is {FILE_BYTES:,}.", remedy=_REMEDY)


def require_tensor_size(shape: Sequence[int], itemsize: int) -> None:
    """An empty tensor counts as if its empty axes had length 1, because work is planned along the others."""
    if len(shape) > AXES:
        raise ShapeError(f"A tensor has {len(shape)} axes, and the limit is {AXES}.")
    if min(shape, default=0) < 0:
        raise ShapeError(f"The shape {list(shape)} has a negative length.")
    if (size := math.prod(max(int(n), 1) for n in shape) * itemsize) > TENSOR_BYTES:
        raise ShapeError(
            f"A tensor of the shape {list(shape)} needs {size:,} bytes, and the limit is {TENSOR_BYTES:,}.",
            remedy="If the file is not damaged, use smaller inputs.",
        )


def require_table_size(*shape: int) -> None:
    if math.prod(max(int(n), 1) for n in shape) > TABLE_ELEMENTS:
        raise ShapeError(f"It needs a table of the shape {list(shape)}, and the limit is {TABLE_ELEMENTS:,} elements.")


def require_node_count(count: int) -> None:
    if count > NODES:
        raise StropError(f"It has more than {NODES:,} nodes, which is the limit.", remedy=_REMEDY)


def require_unrolled_steps(steps: int) -> None:
    if steps > UNROLLED_STEPS:
        raise StropError(
            f"Its shapes change from step to step, for more than {UNROLLED_STEPS:,} steps, which is the limit.",
            remedy="If it does end, export it with a state of fixed shape.",
        )


def require_nesting(depth: int) -> None:
    if depth > NESTING:
        raise StropError(f"Its branches, loops and functions lie more than {NESTING} deep, which is the limit.")
