"""The backend that generates OpenCL kernels, from the same fused steps and formulas as `cpu`."""

from dataclasses import replace
from typing import Any

from strop.backends.formulas.functions import ELEMENT_TYPES, has_code
from strop.backends.opencl.code import has_cast
from strop.backends.opencl.device import devices, in_use, open_device
from strop.backends.opencl.executable import Arena, DeviceProgram
from strop.backends.opencl.plan import Plan
from strop.compiler.backend import Backend, Config, Precision, Program
from strop.graph.composites import Composite
from strop.graph.control import Cond, While
from strop.graph.core import Node
from strop.graph.elementwise import Bitcast, Cast, Elementwise
from strop.graph.host import Host
from strop.graph.indexing import Gather
from strop.graph.movement import Assemble
from strop.graph.ordering import Argsort
from strop.graph.scan import Scan
from strop.graph.types import BOOL, FLOAT64, Array, TensorType


class OpenClBackend(Backend):
    config = Config("opencl", lambda: list(devices()), on_host=False, whole_batches=True)

    def __init__(self, threads: int, precision: Precision, device: str) -> None:
        super().__init__(threads, precision, device)
        self.config = replace(self.config, supports=self._supports)
        self._device = open_device(device)
        with in_use():
            self._arena = Arena(self._device)

    def _supports(self, node: Node) -> bool:
        primitive, types = node.primitive, [value.dtype for value in (*node.inputs, *node.outputs)]
        if any(each.itemsize not in (1, 2, 4, 8) or each.kind in "OSUc" for each in types):
            return False
        if isinstance(primitive, Host | Argsort) or (FLOAT64 in types and not self._device.has_doubles):
            return False
        if isinstance(primitive, Cast):
            return has_cast(*types)
        if isinstance(primitive, Elementwise) and not has_code(primitive.name):
            return False
        moves = primitive.is_view or isinstance(primitive, Assemble | Gather | Scan | While | Cond | Composite)
        moves = moves or primitive == Elementwise("where") or (isinstance(primitive, Bitcast) and BOOL not in types)
        return moves or ELEMENT_TYPES.issuperset(types)

    def upload(self, array: Array) -> Any:
        with in_use():
            return self._device.upload(array)

    def download(self, tensor: Any, type: TensorType) -> Array:
        with in_use():
            return self._device.download(tensor, type)

    def compile(self, program: Program) -> DeviceProgram:
        plan = Plan(program, self._device.profile, self._supports)
        with in_use():
            return DeviceProgram(program, plan, self._arena)

    def working_memory(self, program: Program) -> int:
        plan = Plan(program, self._device.profile, self._supports)
        return plan.arena_bytes + sum(buffer.nbytes for buffer in plan.lasting)
