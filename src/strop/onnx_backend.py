"""Strop behind the standard `onnx.backend` interface. The module itself can be passed wherever a backend is due."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from onnx import ModelProto, NodeProto, defs, helper
from onnx.backend.base import Backend, BackendRep, namedtupledict

from strop.backends import create_backend
from strop.errors import StropError
from strop.formats.common.dynamic import boxed
from strop.formats.onnx import OnnxFile
from strop.formats.onnx.protos import detached
from strop.formats.onnx.tensors import type_proto
from strop.graph.types import type_of
from strop.runtime.model import Model
from strop.runtime.tensors import in_order
from strop.system.cpus import usable_cpus


class StropRep(BackendRep):
    """A prepared model. Sequences go in and come out as lists."""

    def __init__(self, model: Model, sequences: set[str]) -> None:
        self.model, self._sequences = model, sequences

    def run(self, inputs: Any, **kwargs: Any) -> tuple[Any, ...]:
        """`inputs` is a list in the model's order, a dict, or a lone array. The results can be read by name too."""
        takes, gives = self.model.inputs.names, self.model.outputs.names
        given = in_order(tuple(inputs) if isinstance(inputs, list) else inputs, takes, "inputs")
        feeds = {name: boxed(x) if name in self._sequences else x for name, x in zip(takes, given, strict=True)}
        results = self.model.run(feeds)
        values = [list(results[name]) if name in self._sequences else results[name] for name in gives]
        return namedtupledict("Outputs", gives)(*values)


class StropBackend(Backend):
    @classmethod
    def supports_device(cls, device: str) -> bool:
        return device.partition(":")[0] == "CPU"

    @classmethod
    def prepare(
        cls, model: ModelProto, device: str = "CPU", *, backend: str = "cpu", threads: int | None = None, **_: Any
    ) -> StropRep:
        """`backend` and `threads` are Strop's own. External data is looked for in the working folder."""
        if not cls.supports_device(device):
            raise StropError(f"Strop does not run ONNX's device {device!r}.", remedy="Use 'CPU'.")
        file = OnnxFile(Path("model.onnx"), detached(model))
        return StropRep(Model(file, create_backend(backend, threads or usable_cpus())), file.sequences)

    @classmethod
    def run_node(
        cls, node: NodeProto, inputs: Any, device: str = "CPU", outputs_info: Sequence[Any] | None = None, **kwargs: Any
    ) -> tuple[Any, ...]:
        names = list(filter(None, node.input))
        feeds = inputs if isinstance(inputs, Mapping) else dict(zip(names, inputs, strict=True))
        takes = [helper.make_value_info(name, type_proto(type_of(np.asarray(x)))) for name, x in feeds.items()]
        gives = [helper.make_empty_tensor_value_info(name) for name in node.output if name]
        opset = helper.make_opsetid(node.domain, kwargs.pop("opset_version", defs.onnx_opset_version()))
        model = helper.make_model(helper.make_graph([node], "node", takes, gives), opset_imports=[opset])
        return cls.prepare(model, device, **kwargs).run(feeds)


is_compatible = StropBackend.is_compatible
prepare = StropBackend.prepare
run_model = StropBackend.run_model
run_node = StropBackend.run_node
supports_device = StropBackend.supports_device
