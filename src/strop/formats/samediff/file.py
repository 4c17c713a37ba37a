"""An opened SameDiff graph: its weights, and its bytes as they were, for writing back."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np

from strop.errors import StropError, UnsupportedError, within
from strop.formats.base import ModelFile, TensorInfo
from strop.formats.common.halves import is_half, widen_array
from strop.formats.limits import require_file_size, require_tensor_size
from strop.formats.samediff import tables
from strop.formats.samediff.arrays import decode, dtype_of, stored_bytes
from strop.formats.samediff.importer import Wiring
from strop.formats.samediff.messages import FlatGraph, FlatVariable, VarType
from strop.graph import ops
from strop.graph.core import Constant, Graph, Input, Value, Variable
from strop.graph.types import FLOAT32, TensorType
from strop.system.files import atomic_write

# Two trial calls show which axes of the outputs are free: the length of free axes, and what the inputs hold.
_TRIALS = ((1, 224, 1), (2, 256, 2))


class SameDiffFile(ModelFile):
    """The inputs are the placeholders. The outputs are those that it lists, or else those that no node reads."""

    def __init__(self, path: Path, source: bytes | None = None) -> None:
        """A `source` that is given stands for the file's contents."""
        self.path, self.labels = path, None
        with within(str(path)):
            self._source = _read(path) if source is None else source
            flat = tables.read(FlatGraph, self._source)
            if not flat.nodes:
                raise StropError("It has no nodes.", remedy="Save the graph with SameDiff's asFlatFile.")
            self.id, self.configuration, self.wiring = flat.id, flat.configuration, Wiring(flat)
            self._take_sources(set(flat.placeholders))
            self._dtypes = {self.wiring.names[each.id]: dtype_of(each.dtype) for each in flat.variables if each.dtype}
            self.unread = self.wiring.unread()
            self.outputs = self._describe(self.wiring.explicit or self.unread)

    def _take_sources(self, placeholders: set[str]) -> None:
        sources = self.wiring.sources
        placeholders |= {name for name, each in sources.items() if each.variable_type == VarType.PLACEHOLDER}
        fixed, inputs = self.wiring.fixed(placeholders), []
        self.weights, self._stored = {}, dict[str, Value]()
        for name, variable in sources.items():
            with within(f"variable {name!r}"):
                if name in placeholders or not variable.ndarray:
                    inputs.append(_declared(name, variable))
                if not variable.ndarray:
                    continue
                array = widen_array(decode(variable.ndarray))
            trained = array.ndim or variable.variable_type == VarType.VARIABLE
            if trained and array.dtype.kind == "f" and array.size and name not in fixed and name not in placeholders:
                self.weights[name] = Variable(name, array)
            self._stored[name] = self.weights[name].value if name in self.weights else Constant(array)()
        self.inputs = inputs

    def _describe(self, names: Sequence[str]) -> list[TensorInfo]:
        """The file has no shapes for results. One that no trial reaches is described as a vector of any length."""
        trials = []
        for samples, length, fill in _TRIALS:
            with suppress(StropError):
                given = {}
                for name, dtype, declared in self.inputs:
                    shape = [(length if axis else samples) if n is None else n for axis, n in enumerate(declared)]
                    given[name] = ops.full(shape, fill, dtype)
                trials.append(self.values_by_name(given))

        def describe(name: str) -> TensorInfo:
            found = [values[name] for values in trials if name in values]
            if not found:
                return TensorInfo(name, self._dtypes.get(name, FLOAT32), (None,))
            lengths = zip(found[0].shape, found[-1].shape, strict=False)
            return TensorInfo(name, found[0].dtype, tuple(a if a == b else None for a, b in lengths))

        return [describe(name) for name in names]

    def values_by_name(self, given: Mapping[str, Value]) -> dict[str, Value]:
        """A placeholder that is not given has the array that the file stores for it, if any."""
        values = self.wiring.build(self._stored, given)
        halves = {name: dtype for name, dtype in self._dtypes.items() if is_half(dtype) and name in values}
        return values | {name: values[name].astype(dtype) for name, dtype in halves.items()}

    def graph(self, types: Sequence[TensorType]) -> Graph:
        inputs = {info.name: Input(each, info.name)() for each, info in zip(types, self.inputs, strict=True)}
        with within(str(self.path)):
            values = self.values_by_name(inputs)
            if dead := [info.name for info in self.outputs if info.name not in values]:
                raise StropError(f"The output {dead[0]!r} lies on the side of a conditional that was not taken.")
        return Graph(inputs.values(), [values[info.name] for info in self.outputs])

    def replace_head(
        self, classes: int, labels: list[str] | None, types: Sequence[TensorType], keep: bool = False
    ) -> None:
        raise UnsupportedError(f"Cannot replace the head of {self.path}.", remedy="Save the model as .onnx first.")

    def save(self, path: Path) -> None:
        if path.suffix.lower() != ".fb":
            raise UnsupportedError(
                f"Cannot save {self.path} as {path}.", remedy="Use a name that ends in .fb or .onnx."
            )
        original = np.frombuffer(self._source, np.uint8)
        edited, written = original.copy(), dict[int, bytes]()
        for name, weight in self.weights.items():
            flat = self.wiring.sources[name].ndarray
            if flat is not None and flat.buffer is not None:
                start, raw = flat.buffer.ctypes.data - original.ctypes.data, stored_bytes(weight.read(), flat)
                if written.setdefault(start, raw) != raw:
                    raise UnsupportedError(f"{name!r} shares its bytes with another weight.", remedy="Save as .onnx.")
                edited[start : start + len(raw)] = np.frombuffer(raw, np.uint8)
        with atomic_write(path) as file:
            file.write(edited.data)


def _declared(name: str, variable: FlatVariable) -> TensorInfo:
    """A placeholder with no shape takes that of its stored array, or else is a vector of any length."""
    dtype = dtype_of(variable.dtype or (variable.ndarray.dtype if variable.ndarray else 0))
    if variable.shape is None:
        return TensorInfo(name, dtype, decode(variable.ndarray).shape if variable.ndarray else (None,))
    lengths = variable.shape.tolist()
    require_tensor_size([max(n, 1) for n in lengths], dtype.itemsize)
    return TensorInfo(name, dtype, tuple(n if n > 0 else None for n in lengths))


def _read(path: Path) -> bytes:
    try:
        require_file_size(path)
        return path.read_bytes()
    except OSError as error:
        raise StropError(f"Cannot read it: {error.strerror or error}.") from error
