"""What a layer type builds with, besides `ops`: weights, random numbers, state and a loss."""

from __future__ import annotations

import math
import zlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

import numpy as np

from strop.errors import ShapeError
from strop.graph import noise, ops
from strop.graph.core import Input, Value, Variable
from strop.graph.parameters import Parameter, Role, Treatment
from strop.graph.types import FLOAT32, Array, Shape, TensorType
from strop.layers.initializers import Initializer, initial
from strop.layers.registry import LayerSpec, WeightKeys

T = TypeVar("T")

MOST_VALUES = 1 << 30  # in all of a model's weights, and in one sample of any tensor


class Loss(NamedTuple):
    function: str | Callable[[Value, Value], Value]  # as `Trainer` takes it
    weight: float


class Declared(NamedTuple):
    """A weight, and what its layer says about it."""

    variable: Parameter
    trained: bool
    has_moments: bool  # in a .bin file, where a weight under LoRA has them although it never moves
    treatment: Treatment


@dataclass
class Store:
    """What lasts from one trace of a model to the next."""

    seed: int
    batch_size: int
    weights: dict[str, Declared] = field(default_factory=dict)
    held: dict[str, Any] = field(default_factory=dict)  # by the layer's name
    values: int = 0  # in all the weights drawn

    def fresh(self, name: str, shape: Shape, initializer: Initializer) -> Array:
        self.values += math.prod(shape)
        if self.values > MOST_VALUES:
            raise ShapeError(f"With {name!r} the model has {self.values:,} weights, and the limit is {MOST_VALUES:,}.")
        return initial(initializer, shape, np.random.default_rng([self.seed, zlib.crc32(name.encode())]))


@dataclass
class Trace:
    """What the layers have asked for in one pass through a model."""

    store: Store
    samples: int
    keys: Value | None  # of each sample's random numbers; None outside training
    is_live: bool = False  # whether a layer has asked if it is training
    uses: list[tuple[str, str]] = field(default_factory=list)  # a layer's name and a weight's, in order
    updates: dict[Variable, Value] = field(default_factory=dict)
    labels: dict[str, Value] = field(default_factory=dict)  # inputs, by the layer's name
    losses: dict[str, Loss] = field(default_factory=dict)


def _kind(type_name: str) -> str:
    """What `strop inspect` calls such layers in any format."""
    kinds = {"conv": "convolution", "fully": "dense", "normalization": "normalisation"}
    kinds |= dict.fromkeys(("rnn", "lstm", "gru"), "recurrent")
    return next((kind for word, kind in kinds.items() if word in type_name), type_name)


class Layer:
    """One layer while it is being built. It is built anew for each batch size, and for training."""

    def __init__(self, spec: LayerSpec, owner: LayerSpec, trace: Trace, wanted: int) -> None:
        """`owner` is the layer whose weights this one uses, and `wanted` how many of its outputs are read."""
        self.spec, self.wanted = spec, wanted
        self.name, self.samples, self.batch_size = spec.name, trace.samples, trace.store.batch_size
        self.keys = owner.properties.call(WeightKeys)
        self._owner, self._trace = owner, trace
        self._draws = 0

    @property
    def training(self) -> bool:
        """Whether this is the graph of a training step. A model in which no layer asks needs only one graph."""
        self._trace.is_live = True
        return self._trace.keys is not None

    def weight(
        self, name: str, shape: Sequence[int], initializer: Initializer | None = None, *, frozen: bool = False
    ) -> Value:
        """A weight, which by default starts as the layer's `weight_initializer` says."""
        return self.parameter(name, shape, initializer or self.keys.weight_initializer, "weight", frozen=frozen)

    def bias(self, name: str, shape: Sequence[int], *, frozen: bool = False) -> Value:
        """A bias, or zeros if the layer has `disable_bias`."""
        if self.keys.disable_bias:
            return ops.full(shape, 0)
        return self.parameter(name, shape, self.keys.bias_initializer, "bias", frozen=frozen)

    def state(self, name: str, shape: Sequence[int], initializer: Initializer = "zeros") -> Value:
        """Stored like a weight, but changed only by `update`."""
        return ops.stop_gradient(self.parameter(name, shape, initializer, "state"))

    def update(self, name: str, value: Value) -> None:
        """Give a state its contents for after this training step."""
        variable = self._trace.store.weights[f"{self._owner.name}:{name}"].variable
        self._trace.updates[variable] = value.reshape(*variable.value.shape)

    def parameter(
        self, name: str, shape: Sequence[int], initializer: Initializer, role: Role, *, frozen: bool = False
    ) -> Value:
        """It is stored with four axes, and returned in `shape`."""
        owner, store, keys = self._owner, self._trace.store, self.keys
        name, stored = f"{owner.name}:{name}", (*[1] * (4 - len(shape)), *shape)
        if len(stored) > 4 or min(stored) < 1:
            raise ShapeError(f"The weight {name!r} cannot have the shape {list(shape)}.")
        if name not in store.weights:
            variable = Parameter(name, store.fresh(name, stored, initializer), owner.name, _kind(owner.type.name), role)
            learns = owner.common.trainable and role != "state"
            penalty = keys.weight_regularizer_constant * (role == "weight" and keys.weight_regularizer == "l2norm")
            decay = keys.bias_decay if role == "bias" else keys.weight_decay
            treatment = Treatment(owner.common.clip_grad_by_norm or None, penalty, decay)
            store.weights[name] = Declared(variable, learns and not frozen, learns, treatment)
        variable = store.weights[name].variable
        if variable.value.shape != stored:
            raise ShapeError(f"It needs {name!r} in the shape {list(stored)}, not {list(variable.value.shape)}.")
        self._trace.uses.append((self.name, name))
        return self._trace.updates.get(variable, variable.value).reshape(*shape)

    def uniform(self, shape: Sequence[int]) -> Value:
        """Random numbers from 0 up to 1, new in each step. Only in training; the samples lie along axis 0."""
        keys = self._trace.keys
        assert keys is not None, "random numbers are drawn only where `layer.training` is true"
        self._draws += 1
        stream = f"{self._trace.store.seed} {self.name} {self._draws}"
        return noise.uniform(keys, stream, (shape[0] // self.samples, *shape[1:])).reshape(*shape)

    def dropout_mask(self, shape: Sequence[int], rate: float) -> Value:
        """Factors that drop each element with this probability in training, and keep the mean."""
        if rate <= 0.001 or not self.training:
            return ops.full(shape, 1)
        return ops.where(self.uniform(shape) < rate, 0.0, 1 / (1 - rate))

    def label(self, shape: Sequence[int]) -> Value:
        """The batch's targets for this layer's output, one-hot. Only in training."""
        return self._trace.labels.setdefault(self.name, Input(TensorType(FLOAT32, tuple(shape)))())

    def loss(self, function: str | Callable[[Value, Value], Value], weight: float = 1) -> None:
        """Put a loss on this layer's output."""
        self._trace.losses[self.name] = Loss(function, weight)

    def once(self, make: Callable[[], T]) -> T:
        """What `make` gave when the layer was first built."""
        held: Mapping[str, T] = self._trace.store.held
        return held[self.name] if self.name in held else self._trace.store.held.setdefault(self.name, make())
