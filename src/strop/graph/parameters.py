"""Weights whose part in their model is declared, so that it need not be read from the graph."""

from typing import Literal, NamedTuple

from strop.graph.core import Variable
from strop.graph.types import Array

Role = Literal["weight", "bias", "state"]  # state, such as a running mean, is never trained


class Treatment(NamedTuple):
    """What happens to a weight's gradient before the optimizer sees it, in this order."""

    limit: float | None = None  # on the joint norm of all gradients that have a limit
    penalty: float = 0  # adds this times the weight, and half this times the weight's norm to the loss
    decay: float = 0  # adds this times the weight


class Parameter(Variable):
    def __init__(self, name: str, array: Array, layer: str, kind: str, role: Role) -> None:
        super().__init__(name, array)
        self.layer, self.kind, self.role = layer, kind, role

    @property
    def title(self) -> str:
        return Variable.__name__
