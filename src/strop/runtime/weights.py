"""A model's weights as the user sees them."""

from collections.abc import Iterator, Mapping

import numpy as np
from numpy.typing import ArrayLike

from strop.errors import ShapeError, StropError
from strop.formats.base import ModelFile
from strop.graph.core import Variable
from strop.graph.types import Array
from strop.runtime.cache import building
from strop.runtime.tensors import as_array


class UnknownWeightError(StropError, KeyError):
    """Also a KeyError, as a mapping's users expect."""

    __str__ = StropError.__str__  # KeyError's own would put the message in quotes


class Weights(Mapping[str, Array]):
    """Every stored parameter, in the file's names and layouts. A read is a read-only snapshot."""

    def __init__(self, file: ModelFile) -> None:
        self._file = file

    def __getitem__(self, name: str) -> Array:
        snapshot = self._variable(name).read()
        snapshot.flags.writeable = False
        return snapshot

    def __setitem__(self, name: str, contents: ArrayLike) -> None:
        variable = self._variable(name)
        array = as_array(contents, variable.value.dtype, name)
        if array.shape != variable.value.shape:
            raise ShapeError(f"Weight {name!r} has the shape {list(variable.value.shape)}, not {list(array.shape)}.")
        quantization = self._file.quantization
        if quantization and name in quantization.weights and not np.isfinite(array).all():
            raise ShapeError(f"Weight {name!r} is quantised, so it cannot hold NaN or infinity.")
        with building:  # a build may be moving this weight
            variable.assign(array)

    def __contains__(self, name: object) -> bool:
        return name in self._file.weights

    def __iter__(self) -> Iterator[str]:
        return iter(self._file.weights)

    def __len__(self) -> int:
        return len(self._file.weights)

    def _variable(self, name: str) -> Variable:
        if name not in self:
            raise UnknownWeightError(f"{self._file.path} has no weight {name!r}.", remedy="See list(model.weights).")
        with building:
            self._file.catch_up()
        return self._file.weights[name]
