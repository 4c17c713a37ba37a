"""Which axis of each input holds the samples. Files do not say, so it is read from the shapes they declare."""

from collections.abc import Sequence
from typing import NamedTuple

from strop.errors import ShapeError
from strop.formats.base import TensorInfo
from strop.graph.types import Shape
from strop.runtime.tensors import fits, show_shape

Declared = Sequence[int | None]


class SampleAxes(NamedTuple):
    samples: int  # how many the call holds
    axes: tuple[int | None, ...]  # None for an input that all samples share
    declared: int | None  # the batch size in the file, or None if that is free


def leading_input(inputs: Sequence[TensorInfo]) -> int:
    """The input that says most about the batch: scalars and vectors are often settings."""
    return max(range(len(inputs)), key=lambda at: min(len(inputs[at].shape), 2))


def may_be_time_major(shape: Declared) -> bool:
    """In an image, a second axis of length 1 is a channel."""
    return len(shape) in (2, 3) and shape[0] != 1 and shape[1] in (1, None)


def batch_axis(shape: Declared, length: int | None) -> int | None:
    """The first of the first two axes that has the batch's declared `length`."""
    return next((axis for axis, n in enumerate(shape[: 2 if len(shape) <= 3 else 1]) if n == length), None)


def find_sample_axes(inputs: Sequence[TensorInfo], shapes: Sequence[Shape], time_major: bool) -> SampleAxes:
    """Where `shapes`, which have the declared ranks, hold their samples."""
    if not any(shapes):
        return SampleAxes(1, (None,) * len(inputs), 1)
    lead = leading_input(inputs)
    declared, samples = inputs[lead].shape[time_major], shapes[lead][time_major]

    def axis_of(info: TensorInfo, shape: Shape) -> int | None:
        # A recurrent state is [layers, batch, width], often with one layer.
        if info.shape[:2] == (declared, declared) and len(shape) == 3 and shape[1] == samples:
            return int(time_major or shape[0] != samples)
        axis = batch_axis(info.shape, declared)
        if axis is not None and shape[axis] != samples and (declared != 1 or shape == (1,)):
            return None  # a setting, or a free axis that is not the batch
        return axis

    axes = [
        int(time_major) if at == lead else axis_of(*pair) for at, pair in enumerate(zip(inputs, shapes, strict=True))
    ]
    return SampleAxes(samples, tuple(axes), declared)


def require_ranks(inputs: Sequence[TensorInfo], shapes: Sequence[Shape]) -> None:
    for info, shape in zip(inputs, shapes, strict=True):
        if len(shape) != len(info.shape):
            lacks_batch = fits(shape, info.shape[1:])
            raise _mismatch(info, shape, "Add the batch axis, as in x[None]." if lacks_batch else "")


def require_shapes(inputs: Sequence[TensorInfo], shapes: Sequence[Shape], found: SampleAxes) -> None:
    """Only a batch that the file fixed at 1 may differ from what is declared, and by the same in every input."""
    for info, shape, axis in zip(inputs, shapes, found.axes, strict=True):
        stretched = axis if found.declared == 1 else None
        if not fits(shape, [None if at == stretched else n for at, n in enumerate(info.shape)]):
            raise _mismatch(info, shape, "" if stretched is None else f"Only axis {axis}, the batch, may differ.")
        if axis is not None and shape[axis] != found.samples:
            other = inputs[leading_input(inputs)].name
            raise ShapeError(f"Input {info.name!r} has {shape[axis]} samples, but {other!r} has {found.samples}.")
    if found.samples == 0 and found.declared != 0 and not inputs[leading_input(inputs)].dtype.hasobject:
        raise ShapeError(f"Input {inputs[leading_input(inputs)].name!r} has no samples.")


def _mismatch(info: TensorInfo, shape: Shape, remedy: str) -> ShapeError:
    problem = f"Input {info.name!r} has the shape {list(shape)}, but the model takes {show_shape(info.shape)}."
    return ShapeError(problem, remedy=remedy)
