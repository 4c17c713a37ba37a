"""A compiled program: kernels that are queued in order, with loops and branches driven from the host."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyopencl as cl

from strop.backends.opencl.device import Device, in_use, kernel_name
from strop.backends.opencl.kernels import checks_indices, fill_kernel, nest_kernel
from strop.backends.opencl.plan import Plan
from strop.compiler.backend import Cost, Executable, Program
from strop.compiler.memory import MemoryPlan
from strop.compiler.steps import Argument, Block, Buffer, Cursor, Fill, HostCall, Kernel, Loop, Step, Stored, Test, View
from strop.errors import StropError
from strop.graph.control import FLAG
from strop.graph.core import Variable
from strop.graph.indexing import out_of_range
from strop.graph.types import INT64, Array, TensorType
from strop.system.deadline import check_deadline, deadline
from strop.system.signals import deferred_signals

_FAULT = TensorType(INT64, (3,))  # the first kernel to meet an index out of range, that index, and its axis's length
_MOST_QUEUED = 512  # launches, so that a long loop neither fills the driver's memory nor ignores Ctrl-C


class Arena:
    """The memory that all of a model's programs share."""

    def __init__(self, device: Device) -> None:
        self.device, self.buffer = device, device.allocate(0)

    def reserve(self, size: int) -> None:
        if size > self.buffer.size:
            self.buffer = self.device.allocate(size)


@dataclass
class _Launch:
    kernel: cl.Kernel
    size: tuple[int]
    group: tuple[int]
    operands: Sequence[tuple[Buffer, int]]
    moves: bool  # whether an operand lies somewhere else each time
    kept: object = None  # what its other arguments point to
    arena: cl.Buffer | None = None  # the one that its arguments were last set for


class DeviceProgram(Executable):
    def __init__(self, program: Program, plan: Plan, arena: Arena) -> None:
        self._program, self._plan, self._arena, self._device = program, plan, arena, arena.device
        device, steps = arena.device, [x for b in (plan.setup, plan.main) for step in b.steps for x in step.walk()]
        # Where each buffer starts: in a buffer of the device or, under None, in the arena.
        self._places: dict[Buffer, tuple[cl.Buffer | None, int]] = {}
        self._arguments: Sequence[cl.Buffer] = ()
        self._residents = {each: device.resident(each) for each in (*program.graph.variables, *program.updated)}
        for buffer in {buffer for step in steps for buffer in _buffers(step)}:
            if isinstance(buffer, Stored):
                source = buffer.source
                held = self._residents[source].buffer if isinstance(source, Variable) else device.upload(source)
                self._places[buffer] = held, 0
        self._places |= {buffer: (device.allocate(buffer.nbytes), 0) for buffer in plan.lasting}
        for memory in plan.memory.values():
            self._place(memory, 0)
        arena.reserve(plan.arena_bytes)

        self._checking = [step for step in steps if isinstance(step, Kernel) and checks_indices(step.nest)]
        self._fault = device.upload(np.zeros(_FAULT.shape, INT64))
        sources: dict[Step, str] = {x: fill_kernel(x.buffer.dtype) for x in steps if isinstance(x, Fill)}
        sources |= {kernel: nest_kernel(kernel.nest, tiling) for kernel, tiling in plan.tilings.items()}
        self._built = device.build(sources.values())
        self._launches = {step: self._launch(step, source) for step, source in sources.items()}
        self._commit = next((step for step in plan.main.steps if step.commits), None)
        read = (x.source for step in plan.setup.steps for x, _ in step.touches() if isinstance(x, Stored))
        self._frozen = list({x for x in read if isinstance(x, Variable)})
        self._prepared: list[int] | None = None  # the versions of those, when the setup last ran
        self._committing = False
        self._queued: list[tuple[Step, cl.Event]] = []
        self._seconds: Counter[Step] | None = None

    def _place(self, memory: MemoryPlan, start: int) -> None:
        for item, offset in memory.offsets.items():
            if isinstance(item, Loop):
                self._place(memory.bodies[item], start + offset)
            else:
                self._places[item] = None, start + offset

    def _launch(self, step: Step, source: str) -> _Launch:
        device, kernel, table = self._device, cl.Kernel(self._built[source], kernel_name(source)), None
        others: list[Any] = []
        if isinstance(step, Kernel):
            operands, items = step.operands, self._plan.tilings[step].items(step.nest)
            if checks_indices(step.nest):
                others = [self._fault, np.int64(self._checking.index(step) + 1)]
        else:
            assert isinstance(step, Fill)
            most = device.profile.run
            runs = [(at, min(most, a + n - at)) for a, n in step.runs.tolist() for at in range(a, a + n, most)]
            operands, items, table = [(step.buffer, 0)], len(runs), device.upload(np.array(runs, INT64))
            others = [np.array(step.value, step.buffer.dtype).tobytes(), table, np.int64(items)]
        for at, argument in enumerate(others, 2 * len(operands)):
            kernel.set_arg(at, argument)
        largest = kernel.get_work_group_info(cl.kernel_work_group_info.WORK_GROUP_SIZE, device.queue.device)
        group = min(device.profile.group, largest)
        moves = any(isinstance(buffer.root, Argument | Cursor) for buffer, _ in operands)
        return _Launch(kernel, (max(1, math.ceil(items / group)) * group,), (group,), operands, moves, table)

    def __call__(self, *inputs: Array) -> list[Array]:
        given, wanted = [TensorType(x.dtype, x.shape) for x in inputs], [x.type for x in self._program.graph.inputs]
        if given != wanted:
            raise ValueError(f"The program needs {', '.join(map(str, wanted))}, not {', '.join(map(str, given))}.")
        with in_use():
            results = self.on_tensors(list(map(self._device.upload, inputs)))
            return [
                self._device.download(x, y.type) for x, y in zip(results, self._program.graph.outputs, strict=False)
            ]

    def on_tensors(self, tensors: Sequence[Any]) -> list[Any]:
        program, device = self._program, self._device
        with in_use():
            results = [device.allocate(y.type.nbytes) for y in program.graph.outputs[: program.returned]]
            self._arguments = [*tensors, *results]
            try:
                self._prepare()
                self._run(self._plan.main)
                self._settle()
            except BaseException:
                device.write(self._fault, np.zeros(_FAULT.shape, INT64))
                raise
            finally:
                self._arguments, self._queued = (), []
                if self._committing:
                    self._committing = False
                    device.keep(program.updated)
        return results

    def _prepare(self) -> None:
        for variable, resident in self._residents.items():
            if resident.version != variable.version:
                self._device.refresh(variable, resident)
        versions = [self._residents[variable].version for variable in self._frozen]
        if versions != self._prepared:
            self._prepared = None
            self._run(self._plan.setup)
            if self._queued:
                self._settle()
            self._prepared = versions

    def _run(self, block: Block) -> bool:
        """Returns False if the block's test ended it."""
        for at, step in enumerate(block.steps):
            if step is self._commit:
                self._run_to_the_end(block.steps[at:])
                break
            if not self._step(step):
                return False
        return True

    def _run_to_the_end(self, steps: Sequence[Step]) -> None:
        """A fault, a timeout or Ctrl-C must stop all changes to variables or none."""
        if self._checking or deadline.get():
            self._settle()
        with deferred_signals():
            self._committing = True
            for step in steps:
                self._step(step)

    def _step(self, step: Step) -> bool:
        device = self._device
        if launch := self._launches.get(step):
            if launch.moves or launch.arena is not self._arena.buffer:
                self._bind(launch)
            event = cl.enqueue_nd_range_kernel(device.queue, launch.kernel, launch.size, launch.group)
            self._queued.append((step, event))
            if not self._committing and len(self._queued) >= (8 if deadline.get() else _MOST_QUEUED):
                self._settle()
        elif isinstance(step, Loop):
            self._loop(step)
        elif isinstance(step, Test):
            self._settle()
            return bool(self._read(step.flag, FLAG)) == step.wanted
        else:
            assert isinstance(step, HostCall)
            self._settle()
            arrays = [self._read(view, x.type) for view, x in zip(step.inputs, step.node.inputs, strict=True)]
            for (buffer, layout), result in zip(step.outputs, step.node.evaluate(*arrays), strict=True):
                if result.size:
                    held, start = self._address(buffer, layout.offset)
                    device.write(held, result, start)
        return True

    def _loop(self, loop: Loop) -> None:
        known = (x for x in loop.cursors if x.parent.root in self._places or isinstance(x.parent.root, Argument))
        starts = {cursor: self._address(cursor.parent, 0) for cursor in known}
        for at in range(loop.length)[:: -1 if loop.reverse else 1]:
            for cursor, (held, start) in starts.items():
                self._places[cursor] = held, start + at * cursor.per_step * cursor.dtype.itemsize
            if not self._run(loop.body):
                break

    def _address(self, buffer: Buffer, element: int) -> tuple[cl.Buffer, int]:
        """The device's buffer, and the offset in bytes."""
        root = buffer.root
        held, start = (self._arguments[root.position], 0) if isinstance(root, Argument) else self._places[root]
        return self._arena.buffer if held is None else held, start + element * buffer.dtype.itemsize

    def _bind(self, launch: _Launch) -> None:
        for at, (buffer, element) in enumerate(launch.operands):
            held, start = self._address(buffer, element)
            launch.kernel.set_arg(2 * at, held)
            launch.kernel.set_arg(2 * at + 1, np.int64(start // buffer.dtype.itemsize))
        launch.arena = self._arena.buffer

    def _read(self, view: View, type: TensorType) -> Array:
        if not type.size:
            return np.empty(type.shape, type.dtype)
        held, start = self._address(view.buffer, view.layout.offset)
        return self._device.download(held, type, start)

    def _settle(self) -> None:
        """Wait for what is queued, and raise what went wrong."""
        self._device.queue.finish()
        if self._seconds is not None:
            for step, event in self._queued:
                self._seconds[step] += event.profile.end - event.profile.start
        self._queued = []
        number, index, length = self._device.download(self._fault, _FAULT).tolist() if self._checking else (0, 0, 0)
        if number:
            raise StropError(f"{self._checking[number - 1].origin}: {out_of_range(index, length)}")
        if not self._committing:
            check_deadline()

    def profile(self, *inputs: Array, runs: int = 10) -> list[Cost]:
        nanoseconds = Counter[Step]()
        with in_use():
            self._seconds = nanoseconds
            try:
                for _ in range(runs):
                    self(*inputs)
            finally:
                self._seconds = None
        return [Cost(step.origin, _work(step), total / 1e9 / runs) for step, total in nanoseconds.items()]


def _buffers(step: Step) -> list[Buffer]:
    if isinstance(step, Loop):
        return [cursor.parent.root for cursor in step.cursors]
    return [buffer for buffer, _ in step.touches()]


def _work(step: Step) -> str:
    return "kernel " + "x".join(map(str, step.nest.sizes)) if isinstance(step, Kernel) else "fill"
