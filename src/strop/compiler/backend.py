"""What a backend offers: it turns a program into something that can be called."""

from __future__ import annotations

import timeit
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Literal, NamedTuple

from strop.graph.core import Graph, Variable
from strop.graph.types import Array

# The error that a backend may make, so plain float32 arithmetic meets all three.
Precision = Literal["auto", "float32", "bfloat16"]


@dataclass(frozen=True)
class Program:
    """A graph whose last outputs are the new contents of `updated`. The graph reads only their old contents."""

    graph: Graph
    updated: tuple[Variable, ...] = ()

    @property
    def returned(self) -> int:
        """How many of the graph's outputs go to the caller."""
        return len(self.graph.outputs) - len(self.updated)


class Cost(NamedTuple):
    """What one kernel takes in a run, over all the times that it is called."""

    origin: str  # the model's own name for the node
    work: str
    seconds: float  # of the wall clock, as if the threads were evenly busy
    products: float = 0  # float32 multiply-adds, or instructions' worth of narrower ones
    moved: float = 0  # the bytes that it must read and write


class Executable(ABC):
    @abstractmethod
    def __call__(self, *inputs: Array) -> list[Array]:
        """Run once, from any thread. Inputs have the program's types and are not kept; results are new arrays.

        An index out of range raises a StropError.
        """

    def attempt(self, inputs: tuple[object, ...]) -> list[Array] | None:
        """Run if `inputs`, which nobody has checked, are just what the program takes. None says nothing was done."""
        return None

    def profile(self, *inputs: Array, runs: int = 10) -> list[Cost]:
        """Run `runs` times, and tell where the time of one run goes."""
        return [Cost("the model", "all", timeit.timeit(lambda: self(*inputs), number=runs) / runs)]


class Backend(ABC):
    def __init__(self, threads: int, precision: Precision = "auto") -> None:
        self.threads = threads
        self.precision = precision

    @abstractmethod
    def compile(self, program: Program) -> Executable: ...

    @abstractmethod
    def working_memory(self, program: Program) -> int:
        """The bytes that a run needs besides its variables, inputs and results. Cheaper than compiling."""
