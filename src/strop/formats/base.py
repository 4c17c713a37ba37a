"""What every format offers the rest of Strop, and how an importer gets at contents that decide a shape."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from pathlib import Path
from types import MappingProxyType
from typing import Any, NamedTuple

from strop.errors import ShapeError, UnsupportedError
from strop.formats.quantized import Quantization
from strop.graph.core import Graph, Input, Value, Variable
from strop.graph.parameters import Treatment
from strop.graph.types import Array, DType, TensorType


class TensorInfo(NamedTuple):
    """An input or output as the file declares it. A free axis is None."""

    name: str
    dtype: DType
    shape: tuple[int | None, ...]


class Normalization(NamedTuple):
    """The model expects (raw - mean) / deviation, with one number in all or one for each channel."""

    mean: Array
    deviation: Array


@dataclass(frozen=True)
class Records:
    """Data that a file names: raw float32 samples, whatever the suffix."""

    path: Path


@dataclass
class Learned:
    """How far an optimizer has come."""

    steps: int = 0
    epochs: int = 0
    moments: dict[Variable, list[Variable]] = field(default_factory=dict)
    stored: dict[Variable, list[Array]] = field(default_factory=dict)  # moments read from a file, until a step is built


class Live(NamedTuple):
    """How a model differs in training, where it draws random numbers or keeps statistics.

    After the model's inputs, `graph` takes each sample's random key and then the `labelled` targets, one-hot. After
    its outputs, it gives the new contents of `updated`.
    """

    graph: Callable[[Sequence[TensorType]], Graph]
    updated: tuple[Variable, ...]
    labelled: tuple[int, ...]
    step: Variable  # the count of steps and the run's seed, which decide the keys

    def reseed(self, seed: int) -> None:
        pair = self.step.read()
        pair[1] = seed % (1 << 32)
        self.step.assign(pair)


class TrainingDefaults(NamedTuple):
    """What a trainer uses for each setting that its user leaves out. None leaves the choice to Strop."""

    optimizer: tuple[str, Mapping[str, Any]] | None = None  # the class's name, and its keywords
    loss: str | Mapping[str, Any] | None = None  # for the first output, or as `Trainer` takes it
    sums_losses: bool = False  # whether the loss is summed over a batch of `batch_size`, not averaged
    epochs: int = 5
    batch_size: int = 32
    train: str | Sequence[str] = "all"
    schedule: Callable[[int, int | None], float] | None = None  # for its optimizer; see `training.schedules`
    clip_norm: float | None = None
    data: Callable[[], tuple[Any, Any]] | None = None  # opens what `fit` takes as data, and as validation or None
    frozen: Collection[Variable] = ()  # left out of `train`
    treatments: Mapping[Variable, Treatment] = MappingProxyType({})  # a penalty is part of its loss; the rest are not
    output: Path | None = None  # where `strop train` writes
    best_output: Path | None = None  # where it also writes, if validation chose the weights
    learned: Learned | None = None  # its optimizer's state, if the file keeps that


class ModelFile(ABC):
    """An opened file. It owns the weights; graphs read them and trainers update them in place."""

    path: Path
    inputs: Sequence[TensorInfo]
    outputs: Sequence[TensorInfo]
    weights: dict[str, Variable]  # every stored parameter, in the file's names and layouts
    labels: list[str] | None  # the classes' names, if the file has them
    preprocessing: str | None = None  # as JSON. `save` writes it and the labels as they are then
    pending: Callable[[], None] | None = None  # a change that a trainer has put off until the weights are used
    quantization: Quantization | None = None
    halves: Mapping[Variable, DType] = MappingProxyType({})  # float32 weights, and the types that saving rounds them to
    normalization: Mapping[int, Normalization] = MappingProxyType({})  # by the input's position
    training = TrainingDefaults()
    live: Live | None = None
    backend_settings: Mapping[str, str] = MappingProxyType({})  # an nnpackage's BACKENDS and the like
    signatures: Sequence[str] = ()  # the entry points that the file offers
    signature: str | None = None  # the one that was asked for
    aliases: Mapping[str, str] = MappingProxyType({})  # other names under which inputs may be given

    @abstractmethod
    def graph(self, types: Sequence[TensorType]) -> Graph:
        """The model for inputs of these types.

        Each input is an `Input` with the name that it has in `inputs`; `contents` tells them from a loop's by that.
        What the format knows must not be trained, such as running statistics, is read through `stop_gradient`.
        """

    def real_graph(self, types: Sequence[TensorType]) -> Graph:
        """What training differentiates: `graph` on the master weights, with real values in place of integers."""
        return self.graph(types)

    @property
    def data_files(self) -> set[Path]:
        """The files beside the model that hold some of its tensors."""
        return set()

    @property
    def is_untrained(self) -> bool:
        """Whether its weights were drawn by initialisers when it was opened, and not read."""
        return False

    @property
    def is_headless(self) -> bool:
        """Whether it gives features and has no classes, so that `replace_head` adds a layer."""
        return False

    def require_trained(self, unless_none: bool = False) -> None:
        """For callers that only use the weights: refuse drawn ones, or only if trained ones may lie unread."""
        return

    def values_by_name(self, given: Mapping[str, Value]) -> dict[str, Value]:
        """Each value that the file names, producers first. `given` has the inputs, and may stand in for any others.

        As it stands, this knows the inputs, the weights and the outputs.
        """
        graph = self.graph([given[info.name].type for info in self.inputs])
        read = {name: each.value for name, each in self.weights.items() if each.value in graph.readers}
        sources = {info.name: x for info, x in zip(self.inputs, graph.inputs, strict=True)} | read
        values = {name: standing_in(given, name, x) for name, x in sources.items()}
        outputs = zip(self.outputs, Graph(sources.values(), graph.outputs)(*values.values()), strict=True)
        return values | {info.name: standing_in(given, info.name, y) for info, y in outputs}

    def catch_up(self) -> None:
        if self.pending:
            self.pending()
            self.pending = None

    def node_labels(self) -> list[str]:
        """The origin that each node gives its part of the graph, as `name (operator)`, in the file's order."""
        return []

    def host_calls(self) -> list[str]:
        """The nodes that run in Python instead of on a backend. They have no gradient."""
        return []

    def first_state(self, everything: bool) -> dict[str, Array]:
        """What the model remembers before its first call: `everything`, or only what a streaming model must keep."""
        return {}

    def step(self, inputs: Sequence[Value], state: Mapping[str, Value]) -> tuple[Sequence[Value], Mapping[str, Value]]:
        """The outputs and the new state, from some or all of the old. `graph` always starts from the first state."""
        return self.graph([x.type for x in inputs])(*inputs), state

    @abstractmethod
    def replace_head(
        self, classes: int, labels: list[str] | None, types: Sequence[TensorType], keep: bool = False
    ) -> None:
        """Give the last layer `classes` outputs and fresh weights. `types` are inputs that the model accepts.

        With `keep`, the old classes come first and keep their weights.
        """

    @abstractmethod
    def save(self, path: Path) -> None:
        """Write the file atomically, with the weights as they are now."""


def standing_in(given: Mapping[str, Value], name: str, own: Value) -> Value:
    """What `given` has in place of the file's `own` value, in the same element type; or else `own`."""
    x = given.get(name, own)
    if x.dtype != own.dtype and not x.dtype.kind == own.dtype.kind == "f":
        raise ShapeError(f"{name!r} holds {own.dtype} values, but is given {x.dtype}.")
    return x.astype(own.dtype)


class ContentsNeeded(UnsupportedError):
    """The graph's structure depends on the values of the model's inputs, and none are at hand."""


_answer: ContextVar[Callable[[Value], Array | None] | None] = ContextVar("answer", default=None)


def known_contents(x: Value) -> Array | None:
    """What `x` holds now, unless that depends on the model's inputs."""
    if x.known is not None:
        return x.known
    graph = Graph([], [x])
    return None if any(isinstance(node.primitive, Input) for node in graph.nodes) else graph.evaluate()[0]


def contents(x: Value) -> Array:
    """What `x` holds, for an importer that cannot go on without it: a Reshape's target, a count of non-zeros.

    If that depends on the model's inputs, the runtime computes it with a program of its own, and keeps what the
    importer goes on to build for the next call that gives the same answer. So ask for little (a count, never the
    data), and ask the same questions whenever the answers so far are the same.

    Inside the body of a loop there is no one answer, and `ContentsNeeded` is raised; the importer may then unroll the
    loop. Otherwise let that error pass, with its type: it is how the runtime learns that the model needs its help.
    """
    array, answer = known_contents(x), _answer.get()
    if array is None and answer is not None:
        array = answer(x)
    if array is None:
        raise ContentsNeeded(
            "A shape or a setting depends on the values of the model's inputs.",
            remedy="Such a model can be run but not trained, and only outside loops that cannot be unrolled.",
        )
    return array


@contextmanager
def answering(answer: Callable[[Value], Array | None] | None) -> Iterator[None]:
    """Let `answer` serve `contents` inside. None keeps a branch that may not be taken from computing anything."""
    token = _answer.set(answer)
    try:
        yield
    finally:
        _answer.reset(token)
