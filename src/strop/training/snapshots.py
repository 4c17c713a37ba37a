"""Copies of variables that cost no memory."""

from collections.abc import Iterable, Iterator

import numpy as np

from strop.data.examples import Column
from strop.data.storage import Spool
from strop.graph.core import Variable
from strop.graph.types import Array


class Snapshot:
    """What some variables hold now, or the `contents` given for them. Past a few megabytes it is kept on disk."""

    def __init__(self, variables: Iterable[Variable], contents: Iterable[Array] | None = None) -> None:
        self._variables, spool = list(variables), Spool()
        for array in (each.evaluate() for each in self._variables) if contents is None else contents:
            spool.write(array.tobytes())
        self._bytes = spool.array(np.dtype(np.uint8), (sum(each.value.type.nbytes for each in self._variables),))

    def items(self) -> Iterator[tuple[Variable, Array]]:
        start = 0
        for variable in self._variables:
            value = variable.value
            stored = self._bytes[None, start : (start := start + value.type.nbytes)]
            yield variable, Column("", stored, 0).take(np.zeros(1, int)).view(value.dtype).reshape(value.shape)
