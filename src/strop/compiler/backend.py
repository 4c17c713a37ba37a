"""What a backend offers: it turns a program into something that can be called."""

from __future__ import annotations

import math
import timeit
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from strop.graph.core import Graph, Node, Variable
from strop.graph.types import Array, TensorType

# The error that a backend may make, so plain float32 arithmetic meets all three.
Precision = Literal["auto", "float32", "bfloat16"]
OperandLayout = Literal["channels_last", "channels_first"]


@dataclass(frozen=True)
class Config:
    """What the manager and the partitioner need to know of a backend."""

    id: str
    # Called once a process. It gives the devices to choose from, best first, or raises a StropError that says why not.
    initialize: Callable[[], Sequence[str]] = tuple
    layout: OperandLayout = "channels_last"  # of the images that pass between it and other backends
    supports: Callable[[Node], bool] = lambda node: True  # nodes in the bodies of loops are asked about one by one
    on_host: bool = True  # whether its tensors are NumPy arrays
    whole_batches: bool = False  # whether it wants many samples at once, not pieces that fit in a processor's cache


@dataclass(frozen=True)
class Program:
    """A graph whose last outputs are the new contents of `updated`. The graph reads only their old contents."""

    graph: Graph
    updated: tuple[Variable, ...] = ()
    room: float = math.inf  # the working memory, in bytes, beyond which slower but smaller methods are worth it
    may_page: bool = False  # whether those include a file

    @property
    def returned(self) -> int:
        """How many of the graph's outputs go to the caller."""
        return len(self.graph.outputs) - len(self.updated)

    @property
    def unplanned_bytes(self) -> int:
        """The working memory if nothing were ever freed: an upper bound, but for loop bodies."""
        computed = [node for node in self.graph.nodes if node.inputs and not node.primitive.is_view]
        return sum(value.type.nbytes for node in computed for value in node.outputs)


UNDIVIDED = "the model"  # the origin of a cost that its backend does not share out among nodes


class Cost(NamedTuple):
    """What one kernel takes in a run, over all the times that it is called."""

    origin: str  # the model's own name for the node
    work: str
    seconds: float  # of the wall clock, as if the threads were evenly busy
    products: float = 0  # float32 multiply-adds, or instructions' worth of narrower ones
    moved: float = 0  # the bytes that it must read and write
    backend: str = ""  # where a program runs on several, which one this is on
    start: float | None = None  # and when it begins, in seconds since the start of the run


class Executable(ABC):
    @abstractmethod
    def __call__(self, *inputs: Array) -> list[Array]:
        """Run once, from any thread. Inputs have the program's types and are not kept; results are new arrays.

        An index out of range raises a StropError.
        """

    def attempt(self, inputs: tuple[object, ...]) -> list[Array] | None:
        """Run if `inputs`, which nobody has checked, are just what the program takes. None says nothing was done."""
        return None

    def on_tensors(self, tensors: Sequence[Any]) -> list[Any]:
        """Run as one stage of several, from and to the backend's own tensors."""
        return self(*tensors)

    def profile(self, *inputs: Array, runs: int = 10) -> list[Cost]:
        """Run `runs` times, and tell where the time of one run goes."""
        return [Cost(UNDIVIDED, "all", timeit.timeit(lambda: self(*inputs), number=runs) / runs)]


class Backend(ABC):
    config: Config

    def __init__(self, threads: int, precision: Precision = "auto", device: str = "") -> None:
        """`device` is one of those that `config.initialize` gave, if it gave any."""
        self.device = device
        self.threads = threads
        self.precision = precision

    def upload(self, array: Array) -> Any:
        """A tensor of the backend's own. Only one that is not `on_host` needs this and `download`."""
        return array

    def download(self, tensor: Any, type: TensorType) -> Array:
        array: Array = tensor
        return array

    @abstractmethod
    def compile(self, program: Program) -> Executable: ...

    @abstractmethod
    def working_memory(self, program: Program) -> int:
        """The bytes that runs need, from `release` on, besides variables, inputs and results. Nothing is compiled."""

    def compiling_memory(self) -> tuple[int, int]:
        """The bytes that compiling may add to the process for good, and those that it may take besides for a while."""
        return 0, 0

    def release(self) -> None:  # noqa: B027
        """Give back what is kept only to make the next run quicker."""
