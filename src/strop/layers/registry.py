"""Layer types by name, and a layer as it is described before it is built."""

from __future__ import annotations

import copy
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Annotated, Literal, NamedTuple, TypeAlias, TypeVar

from strop.errors import StropError
from strop.graph.core import Value
from strop.graph.types import Shape
from strop.layers.activations import Activation
from strop.layers.initializers import Initializer
from strop.layers.properties import Amount, Name, Names, Properties, choice, keys_of, nearest, several, shape

Builder: TypeAlias = Callable[..., Value | Sequence[Value]]
B = TypeVar("B", bound=Builder)

TensorDtype: TypeAlias = Annotated[str, partial(choice, choices=("fp32", "fp16"))]


def _layer_name(text: str) -> str:
    if not re.fullmatch(r"[^\W_][-\w./]*", text):
        raise StropError(f"{text!r} cannot be a layer's name.", remedy="Use letters, digits and - _ . /")
    return text.lower()


@dataclass(frozen=True, kw_only=True)
class CommonKeys:
    """Valid on every layer. `weight_dtype` and `packed` say how weights are stored; the keys after them do nothing."""

    name: Annotated[str, _layer_name] = ""
    input_layers: Names = ()
    input_shape: Annotated[tuple[Shape, ...], partial(several, parse=shape)] = ()
    activation: Activation = "none"
    flatten: bool = False
    trainable: bool = True
    shared_from: Name = ""
    distribute: bool = False
    clip_grad_by_norm: Amount | None = None
    weight_dtype: TensorDtype | None = None
    packed: bool = True
    input_dtype: TensorDtype = "fp32"
    loss_scale: Amount = 1
    engine: Literal["cpu", "gpu", "qnn"] = "cpu"
    print: bool = False


@dataclass(frozen=True, kw_only=True)
class DecayKeys:
    weight_decay: Amount = 0
    bias_decay: Amount = 0


@dataclass(frozen=True, kw_only=True)
class WeightKeys(DecayKeys):
    weight_initializer: Initializer = "xavier_uniform"
    bias_initializer: Initializer = "zeros"
    disable_bias: bool = False
    weight_regularizer: Literal["none", "l2norm"] = "none"
    weight_regularizer_constant: Amount = 1


class LayerType(NamedTuple):
    name: str
    build: Builder
    declarations: tuple[Callable[..., object], ...]  # of its keys, besides the common ones
    is_loss: bool = False


LAYER_TYPES: dict[str, LayerType] = {}


def register_layer(name: str, *, keys: Sequence[Callable[..., object]] = (WeightKeys,)) -> Callable[[B], B]:
    """Make `build(layer, *inputs, **properties)` a layer type. It returns one N:C:H:W value, or several.

    Its keyword-only parameters are the type's properties; `keys` declares further ones. A later type with the same
    name replaces this one.
    """

    def register(build: B) -> B:
        keys_of(build)
        LAYER_TYPES[name.lower()] = LayerType(name.lower(), build, (*keys, build))
        return build

    return register


class LayerSpec:
    """A layer's type and properties."""

    def __init__(self, type_name: str, texts: Mapping[str, str]) -> None:
        name = str(type_name).lower()
        if name not in LAYER_TYPES:
            own = "A type of your own needs strop.layers.register_layer or register_loss first."
            remedy = _RENAMED.get(name) or f"{nearest(name, LAYER_TYPES)} {own}".strip()
            raise StropError(f"There is no layer type {type_name!r}.", remedy=remedy)
        self.type = LAYER_TYPES[name]
        self.properties = Properties(CommonKeys, *self.type.declarations)
        self.properties.update(texts)

    @property
    def name(self) -> str:
        return str(self.properties["name"])

    @property
    def common(self) -> CommonKeys:
        return self.properties.call(CommonKeys)

    def changed(self, **texts: str) -> LayerSpec:
        """A copy with these properties set."""
        other = copy.copy(self)
        other.properties = copy.copy(self.properties)
        other.properties.update(texts)
        return other


_RENAMED = {
    old: f"It is from an early NNTrainer, and is now called {new!r}."
    for old, new in {
        "output": "multiout",
        "inputlayer": "input",
        "fullyconnectedlayer": "fully_connected",
        "batchnormalizationlayer": "batch_normalization",
        "outputlayer": "fully_connected",
    }.items()
}
