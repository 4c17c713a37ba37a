"""From described layers to graphs."""

from __future__ import annotations

import inspect
from collections.abc import Sequence
from typing import NamedTuple

from strop.errors import ShapeError, StropError, within
from strop.graph import noise
from strop.graph.core import Graph, Input, Value, origin
from strop.graph.types import FLOAT32, Shape, TensorType
from strop.layers.activations import ACTIVATIONS
from strop.layers.context import MOST_VALUES, Layer, Store, Trace
from strop.layers.registry import LayerSpec
from strop.layers.wiring import Port, Wiring


def show(shape: Shape) -> str:
    """One sample's shape, as a file writes it."""
    return ":".join(map(str, shape[1:]))


class Built(NamedTuple):
    inputs: list[Value]
    outputs: dict[Port, Value]
    results: dict[str, Sequence[Value]]  # every layer's, in sorted order
    trace: Trace


class Assembly:
    """Layers joined into a model. Making one checks them all and draws their weights."""

    def __init__(
        self,
        specs: Sequence[LayerSpec],
        store: Store,
        loss: str | None = None,
        input_layers: Sequence[str] = (),
        label_layers: Sequence[str] = (),
    ) -> None:
        """`loss` goes on every output that has none. The lists of layers order the inputs and the outputs."""
        self.wiring, self.store, self._loss = Wiring(specs), store, loss
        wiring = self.wiring
        entries = [name for name in wiring.order if not wiring.sources[name] and wiring.specs[name].common.input_shape]
        entries = [name for name in entries if wiring.specs[name].type.name != "weight"]
        if not entries:
            raise StropError("The model has no input.", remedy="Give a layer an input_shape and no input_layers.")
        self.inputs = {
            Port(name, at): shape[1:]
            for name in _ordered(entries, input_layers, "input_layers")
            for at, shape in enumerate(wiring.specs[name].common.input_shape)
        }
        self._ends = _ordered([name for name in wiring.order if not wiring.readers[name]], label_layers, "label_layers")
        self.example = self.build(store.batch_size, training=True)

    def input_name(self, port: Port) -> str:
        """Inputs and outputs are named after their layers, and other formats need the two to differ."""
        return f"{port}/input" if port.layer in self._ends else str(port)

    def graph(self, samples: int) -> Graph:
        built = self.build(samples, training=False)
        return Graph(built.inputs, built.outputs.values())

    def training_graph(self, samples: int) -> Graph:
        """It also takes the samples' keys and the labels that layers read, and gives the new states."""
        inputs, outputs, _, trace = self.build(samples, training=True)
        assert trace.keys is not None
        return Graph([*inputs, trace.keys, *trace.labels.values()], [*outputs.values(), *trace.updates.values()])

    def build(self, samples: int, training: bool) -> Built:
        wiring = self.wiring
        trace = Trace(self.store, samples, Input(TensorType(noise.KEY, (samples,)))() if training else None)
        inputs = {
            port: Input(TensorType(FLOAT32, (samples, *dims)), self.input_name(port))()
            for port, dims in self.inputs.items()
        }
        results: dict[str, Sequence[Value]] = {}
        for name in wiring.order:
            with within(f"[{name}]"), origin(name):
                operands = [_read(results, port) for port in wiring.sources[name]]
                operands += [x for port, x in inputs.items() if port.layer == name]
                layer = Layer(wiring.specs[name], wiring.owners[name], trace, wiring.wanted(name))
                results[name] = _built(layer, operands)
        outputs = {Port(name, at): y for name in self._ends for at, y in enumerate(results[name])}
        for port, y in outputs.items():
            if self._loss and str(port) not in trace.losses:
                spec = _loss_layer(self._loss, wiring.specs[port.layer])
                layer = Layer(spec, spec, trace, 1)
                layer.name = str(port)
                (ending,) = _built(layer, [y])
                outputs[port] = y if self._loss == "cross" else ending  # then it has the loss's activation already
        return Built(list(inputs.values()), outputs, results, trace)


def _ordered(names: list[str], listed: Sequence[str], key: str) -> list[str]:
    if listed and sorted(listed) != sorted(names):
        raise StropError(f"[model]: Key {key!r}: It lists {list(listed)}, but must list each of {names} once.")
    return list(listed or names)


def _read(results: dict[str, Sequence[Value]], port: Port) -> Value:
    if port.at >= len(results[port.layer]):
        raise StropError(f"Key 'input_layers': It reads {port}, but there are {len(results[port.layer])} output(s).")
    return results[port.layer][port.at]


def _loss_layer(loss: str, last: LayerSpec) -> LayerSpec:
    if loss != "cross":
        return LayerSpec(loss, {})
    if last.common.activation not in ("softmax", "sigmoid"):
        raise StropError(
            f"[model]: Key 'loss': 'cross' needs a softmax or sigmoid activation, and [{last.name}] has none.",
            remedy="Add one, or end the model with a layer of the type cross_softmax or cross_sigmoid.",
        )
    return LayerSpec(f"cross_{last.common.activation}", {})


def _built(layer: Layer, inputs: Sequence[Value]) -> list[Value]:
    """The layer itself, then what its common keys add."""
    common, build = layer.spec.common, layer.spec.type.build
    stated, found = [show(shape) for shape in common.input_shape], [show(x.shape) for x in inputs]
    if stated and found and stated != found:
        raise ShapeError(f"Key 'input_shape': It is {','.join(stated)}, but the layer is given {','.join(found)}.")
    try:
        inspect.signature(build).bind_partial(layer, *inputs)
        if len(inputs) < _least_inputs(layer):
            raise TypeError
    except TypeError:
        raise StropError(
            f"Key 'input_layers': A {layer.spec.type.name} layer cannot take {len(inputs)} input(s)."
        ) from None
    _require_sound(inputs)
    if common.distribute:
        if len(inputs) != 1 or inputs[0].shape[1] != 1:
            raise ShapeError(f"Key 'distribute': It needs one input of 1:H:W, not {','.join(found)}.")
        rows = inputs[0].shape[2]
        inputs = [inputs[0].reshape(layer.samples * rows, 1, 1, -1)]
    results = layer.spec.properties.call(build, layer, *inputs)
    outputs = list(results) if isinstance(results, list | tuple) else [results]
    checked = _require_sound(outputs)
    if common.distribute:
        checked = [y.reshape(layer.samples, 1, rows, -1) for y in checked]
    checked[0] = ACTIVATIONS[common.activation](checked[0])
    if common.flatten:
        checked[0] = checked[0].reshape(checked[0].shape[0], 1, 1, -1)
    return checked


def _least_inputs(layer: Layer) -> int:
    parameters = inspect.signature(layer.spec.type.build).parameters.values()
    return sum(each.kind is each.POSITIONAL_OR_KEYWORD and each.default is each.empty for each in parameters) - 1


def _require_sound(values: Sequence[object]) -> list[Value]:
    checked = []
    for x in values:
        if not isinstance(x, Value) or x.ndim != 4 or x.dtype != FLOAT32 or not x.size:
            raise ShapeError(f"It gives {x!r}.", remedy="A layer must give float32 N:C:H:W tensors made with ops.")
        if x.size // x.shape[0] > MOST_VALUES:
            raise ShapeError(f"A sample of {show(x.shape)} is over the limit of {MOST_VALUES:,} values.")
        checked.append(x)
    return checked
