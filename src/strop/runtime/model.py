"""`load` and `Model`."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import Future
from numbers import Integral
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self, get_args

from numpy.typing import ArrayLike

from strop.compiler.backend import Backend, Precision
from strop.errors import StropError, within
from strop.formats import open_file
from strop.formats.base import ModelFile, Normalization
from strop.formats.head import find_head
from strop.graph.types import Array
from strop.runtime import convert
from strop.runtime.background import Background, Closed
from strop.runtime.cache import building
from strop.runtime.network import Network
from strop.runtime.placement import Placement, Wishes, choose_backend
from strop.runtime.preprocessing import declared_preprocessing, settled_preprocessing
from strop.runtime.state import Streams
from strop.runtime.tensors import TensorsData, TensorsInfo, in_order, show_shape
from strop.runtime.weights import Weights
from strop.system.cpus import usable_cpus
from strop.system.deadline import time_limit
from strop.system.settings import require_amount, require_count

if TYPE_CHECKING:
    from strop.data.preprocessing import Preprocessing
    from strop.data.settings import Setting
    from strop.runtime.executors import ExecutorName

PRECISIONS = get_args(Precision)
LONGEST_TIMEOUT = 1e9  # in nanoseconds it still fits 64 bits
Inputs = Mapping[str, ArrayLike] | TensorsData | tuple[ArrayLike, ...]


def load(
    path: str | os.PathLike[str] | ModelFile,
    *,
    threads: int | None = None,
    precision: Precision = "auto",
    backends: Sequence[str] | None = None,
    placement: Placement = None,
    executor: ExecutorName | None = None,
    stateful: bool | None = None,
    signature: str | None = None,
    weights: str | os.PathLike[str] | None = None,
) -> Model:
    """Open a model file. Nothing is compiled until the model is first called or trained.

    `threads` defaults to the CPUs that this process may use. `backends` is in order of preference, and is
    `["cpu"]` unless an nnpackage says otherwise. `placement` is "auto", or maps operators, patterns on nodes' names
    and nodes' indices to backends. `executor` is "linear" or "dataflow".
    `stateful` says whether state lasts from call to call; by default only a streaming model's does. `signature`
    chooses one of a TFLite file's entry points. `weights` is the .bin file of an INI model.
    """
    if precision not in PRECISIONS:
        raise StropError(f"There is no precision called {precision!r}.", remedy=f"Choose one of {list(PRECISIONS)}.")
    if stateful not in (None, True, False):
        raise StropError(f"`stateful` must be True, False or None, not {stateful!r}.")
    threads = usable_cpus() if threads is None else require_count("threads", threads)
    stored = None if weights is None else Path(weights)
    file = path if isinstance(path, ModelFile) else open_file(Path(path), signature, stored)
    return Model(file, choose_backend(file, Wishes(backends, placement, executor), threads, precision), stateful)


def load_async(path: str | os.PathLike[str], **settings: Any) -> Future[Model]:
    """`load`, on another thread."""
    background = Background()
    future = background.submit(lambda: load(path, **settings))
    background.close(wait=False)
    return future


class Model:
    """A loaded model file. It may be called from many threads, and after `fork`."""

    def __init__(self, file: ModelFile, backend: Backend, stateful: bool | None = None) -> None:
        self._stateful = stateful
        self._background = Background()
        self._adopt(Network(file, backend))
        self.weights = Weights(file)

    def _adopt(self, network: Network) -> None:
        first = network.file.first_state(bool(self._stateful)) if self._stateful in (None, True) else {}
        self.network = network
        self._runner = Streams(network, first) if first else network
        self._state_names = list(first)

    @property
    def inputs(self) -> TensorsInfo:
        return self.network.inputs

    @property
    def outputs(self) -> TensorsInfo:
        return self.network.outputs

    @property
    def labels(self) -> list[str] | None:
        """The classes' names, if the file has them."""
        labels = self.network.file.labels
        return None if labels is None else list(labels)

    @labels.setter
    def labels(self, labels: Iterable[str]) -> None:
        """Name the classes as they are. The weights do not change."""
        names, lengths = _as_labels(labels, distinct=False), {n for each in self.outputs for n in each.shape}
        scores = [each.shape[1:] or each.shape for each in self.outputs]
        single = len(names) == 2 and any(set(shape) <= {1, None} for shape in scores)
        if len(names) not in lengths and not single and not any(None in shape for shape in scores):
            shapes = ", ".join(show_shape(each.shape) for each in self.outputs)
            raise StropError(f"{len(names)} labels do not fit the outputs {shapes}.", remedy="Give one for each class.")
        self.network.file.labels = names

    @property
    def preprocessing(self) -> Preprocessing | None:
        """How a file becomes the inputs, if the model says: `model(*model.preprocessing("cat.jpg"))`. It is saved."""
        return declared_preprocessing(self.network)

    @preprocessing.setter
    def preprocessing(self, setting: Setting) -> None:
        self.network.file.preprocessing = None if setting is None else self.preprocessing_for(None, setting).to_json()

    def preprocessing_for(self, kind: str | None, setting: Setting = None) -> Preprocessing:
        """For "image", "sound" or "text" data, or for the kind that `setting` tells, which overrides the file."""
        return settled_preprocessing(self.network, kind, setting)

    @property
    def signatures(self) -> list[str]:
        """The entry points that `load(signature=...)` can choose from."""
        return list(self.network.file.signatures)

    @property
    def normalization(self) -> dict[str, Normalization]:
        """The mean and deviation that the file says an input is normalised with, by its name. Calls do not apply it."""
        return {self.inputs[at].name: each for at, each in self.network.file.normalization.items()}

    def reset_state(self) -> None:
        """Forget all earlier calls."""
        if isinstance(self._runner, Streams):
            self._runner.reset()

    def __call__(self, *inputs: ArrayLike) -> Any:
        """Run on inputs in file order. Returns an array, or a tuple of them if the model has several outputs."""
        if self.network.file.pending:
            self._catch_up()
        outputs = self._runner.attempt(inputs) or self._runner.run(self.network.inputs.conform(inputs))
        return outputs[0] if len(outputs) == 1 else tuple(outputs)

    def run(self, inputs: Inputs, *, timeout: float | None = None) -> dict[str, Array]:
        """Run on inputs by name. Returns the outputs by name, in file order.

        After `timeout` seconds the run stops with a TimeoutError, and the model is as it was before.
        """
        if timeout is not None:
            with time_limit(require_amount("The timeout", timeout, below=LONGEST_TIMEOUT)):
                return self.run(inputs)
        network, given = self.network, self._in_order(inputs)
        outputs = self._runner.attempt(given) or self._runner.run(network.inputs.conform(given))
        return dict(zip(network.outputs.names, outputs, strict=True))

    def invoke(self, inputs: Inputs, *, timeout: float | None = None) -> TensorsData:
        """`run`, with the outputs as a `TensorsData`."""
        return TensorsData(self.run(inputs, timeout=timeout))

    def run_async(self, inputs: Inputs, *, timeout: float | None = None) -> Future[dict[str, Array]]:
        """`run` on a copy of the inputs, on another thread. Runs keep their order, and each is timed from its start."""
        arrays = tuple([array.copy() for array in self.inputs.conform(self._in_order(inputs))])
        return self._background.submit(lambda: self.run(arrays, timeout=timeout))

    def prepare(self, inputs: TensorsInfo | Mapping[str, Sequence[int]] | None = None) -> TensorsInfo:
        """Compile for inputs of these shapes, and return the outputs that they give. Others keep their declared shape.

        An axis whose length depends on the data is None.
        """
        info = inputs if isinstance(inputs, TensorsInfo) else self.inputs
        for name, shape in inputs.items() if isinstance(inputs, Mapping) else ():
            info = info.replace(name, shape=shape)
        return self._runner.prepare([array.shape for array in self._in_order(info.zeros())])

    def close(self) -> None:
        """Wait for the runs that `run_async` has taken, and free the model. Any later use is an error."""
        self._background.close()
        if not isinstance(self.network, Closed):
            closed: Any = Closed(self.network.file.path)
            self.network = self._runner = self.weights = closed

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _in_order(self, inputs: Inputs) -> tuple[Any, ...]:
        network = self.network
        if (aliases := network.file.aliases) and isinstance(inputs, Mapping) and inputs.keys() == aliases.keys():
            inputs = inputs if inputs.keys() == set(network.inputs.names) else {aliases[n]: inputs[n] for n in inputs}
        if network.file.pending:
            self._catch_up()
        return tuple(in_order(inputs, network.inputs.names, "inputs"))

    def replace_head(self, classes: int | Iterable[str]) -> None:
        """Give the last layer fresh weights for new classes: their labels, or how many there are."""
        labels = None if isinstance(classes, Integral) else _as_labels(classes)
        count = require_count("The number of classes", classes if labels is None else len(labels))
        self._resize_head(count, labels, keep=False)

    def add_classes(self, classes: int | Iterable[str]) -> None:
        """Give the last layer more classes: their labels or, if the model has none, how many. The old ones stay."""
        old = self.labels
        if (old is None) != isinstance(classes, Integral):
            remedy = "Give the new labels." if old else "Give a count, or set model.labels first."
            raise StropError(f"The model's classes have {'' if old else 'no '}labels.", remedy=remedy)
        added = [] if old is None else _as_labels(classes)
        if known := set(added) & set(old or ()):
            raise StropError(f"The model already has the class {min(known)!r}.")
        count = require_count("The number of classes to add", classes if old is None else len(added))
        with building, within(f"Cannot add classes to {self.network.file.path}"):
            width = find_head(self.network.training.graph(self.network.example_types)).classes
            if width == 1 or len(old or range(width)) != width:
                raise StropError(f"Its head has {width} scores, not one for each class.", remedy="Replace the head.")
        self._resize_head(width + count, old and old + added, keep=True)

    def _resize_head(self, count: int, labels: list[str] | None, keep: bool) -> None:
        with building:
            old = self.network
            old.file.catch_up()
            old.file.replace_head(count, labels, old.example_types, keep)
            self._adopt(Network(old.file, old.backend))
            self.network.has_new_head = not keep

    def _catch_up(self) -> None:
        with building:
            self.network.file.catch_up()

    def save(self, path: str | os.PathLike[str], *, shapes: Mapping[str, Sequence[int]] | None = None) -> None:
        """Write the model, atomically. In its own format it differs from the original only where it was changed.

        Another suffix converts it, and then `shapes` can fix the shapes of inputs, by name.
        """
        self._catch_up()
        self.network.backend.release()  # writing needs memory of its own
        convert.save(self.network, Path(path), shapes or {}, self._state_names)

    def __repr__(self) -> str:
        if isinstance(self.network, Closed):
            return f"<strop.Model {self.network.closed_path}: closed>"
        return f"<strop.Model {self.network.file.path}: {self.inputs.names} -> {self.outputs.names}>"


def _as_labels(classes: object, distinct: bool = True) -> list[str]:
    labels = list(classes) if isinstance(classes, Iterable) and not isinstance(classes, str) else [None]
    if not all(isinstance(label, str) for label in labels):
        raise StropError(f"Cannot make a head for {classes!r}.", remedy="Give a list of labels, or a count.")
    if distinct and len(set(labels)) < len(labels):
        raise StropError(f"The label {max(labels, key=labels.count)!r} is given more than once.")
    return [str(label) for label in labels]
