"""Which elements would turn the tensors that a link gives into those that it must take."""

import itertools

from strop.formats.base import TensorInfo
from strop.pipeline.dimensions import dimensions_of, fitted, squeezed, with_rank
from strop.runtime.tensors import TensorsInfo


def mending(given: TensorsInfo, wanted: TensorsInfo) -> str:
    if len(given) != len(wanted):
        how = "Join streams with tensor_mux" if len(given) < len(wanted) else "Choose some with tensor_demux"
        return f"{how}, to make {len(wanted)} tensor{'s' * (len(wanted) > 1)}."
    steps, advice = [], ""
    for at, (x, y) in enumerate(zip(given, wanted, strict=True)):
        which = f" apply={at}" if len(given) > 1 else ""
        shape = tuple(n or 1 for n in x.shape)
        if fitted(shape, y.shape) is None:
            if order := _transposition(shape, y):
                steps.append(f"tensor_transform mode=transpose option={order}{which}")
            else:
                advice = advice or _resizing(shape, y)
        if (x.dtype.name, y.dtype.name) == ("uint8", "int8"):
            steps.append(f"tensor_transform mode=arithmetic option=typecast:int8,add:-128{which}")
        elif x.dtype.kind != "f" and y.dtype.kind == "f":
            scale = {"uint8": 255, "int16": 32768}.get(x.dtype.name, 1)
            steps.append(f"tensor_transform mode=arithmetic option=typecast:{y.dtype},div:{scale}{which}")
            advice = advice or "Use the scale that the model was trained with."
        elif x.dtype != y.dtype:
            steps.append(f"tensor_transform mode=typecast option={y.dtype}{which}")
    return f"Put '{' ! '.join(steps)}' between them. {advice}".strip() if steps else advice


def _transposition(shape: tuple[int, ...], wanted: TensorInfo) -> str:
    lengths = with_rank(shape, 4)[::-1]
    if len(lengths) != 4:
        return ""
    # The usual ones come first, because a square picture would fit a mirrored one as well.
    for order in ((1, 2, 0, 3), (2, 0, 1, 3), *((*each, 3) for each in itertools.permutations(range(3)))):
        if fitted(tuple(lengths[axis] for axis in order)[::-1], wanted.shape) is not None:
            return ":".join(map(str, order))
    return ""


def _resizing(shape: tuple[int, ...], wanted: TensorInfo) -> str:
    if (size := picture_size(dimensions_of(wanted.shape))) and len(shape) >= 3:
        caps = ",".join(f"{field}={n}" for field, n in zip(("width", "height"), size[1:], strict=True) if n)
        pixels = {1: "GRAY8", 3: "RGB", 4: "RGBA"}[size[0]]
        return f"Put 'videoconvert ! videoscale ! video/x-raw,format={pixels},{caps}' before tensor_converter."
    if len(squeezed(shape)) <= 1 == len(lengths := squeezed(wanted.shape)):
        return f"For a window of {lengths[0]} values, use tensor_aggregator or tensor_converter frames-per-tensor."
    return "No transform changes the number of values."


def picture_size(dimensions: tuple[int | None, ...]) -> tuple[int, int | None, int | None] | None:
    """The channels, width and height, if these look like a picture's in either layout."""
    if len(dimensions) < 3:
        return None
    first, second, third = dimensions[:3]
    if first in (1, 3, 4) and third != 1:
        return first, second, third
    return (third, first, second) if third in (1, 3, 4) and second != 1 else None
