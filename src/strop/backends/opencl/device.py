"""An OpenCL device: its queue, its compiled kernels, and the copies of variables that live on it."""

from __future__ import annotations

import hashlib
import os
import warnings
import weakref
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache, partial

import numpy as np
import pyopencl as cl

from strop.backends.opencl.tiles import cpu_profile, gpu_profile
from strop.errors import StropError
from strop.graph.core import Variable, changed
from strop.graph.types import Array, TensorType
from strop.system.forks import ForkSafeLock

# One for all devices, since a run on one may have to fetch a variable from another.
_lock = ForkSafeLock()
_PROCESS = os.getpid()
_PRELUDE = "#ifdef cl_khr_fp64\n#pragma OPENCL EXTENSION cl_khr_fp64 : enable\n#endif\n"


@contextmanager
def in_use() -> Iterator[None]:
    if os.getpid() != _PROCESS:
        raise StropError(
            "OpenCL does not work in a process that was forked after it began.",
            remedy="Start the process with 'spawn', or use OpenCL only after the fork.",
        )
    with _lock:
        try:
            yield
        except cl.Error as error:
            remedy = "If it is short of memory, use a smaller batch; or choose another backend."
            raise StropError(f"The OpenCL device failed: {error}.", remedy=remedy) from error


@cache
def devices() -> dict[str, cl.Device]:
    """By name, with GPUs first."""
    try:
        found = [device for platform in cl.get_platforms() for device in platform.get_devices()]
    except cl.Error:
        found = []
    if not found:
        raise StropError("it finds no OpenCL device. Install the board's OpenCL driver, or Debian's pocl-opencl-icd")
    found.sort(key=lambda device: not device.type & cl.device_type.GPU)
    names = [device.name.strip() for device in found]
    return {f"{name} #{at}" if names.count(name) > 1 else name: found[at] for at, name in enumerate(names)}


class Resident:
    """A variable's copy on the device, in the same order of elements as on the host."""

    def __init__(self, buffer: cl.Buffer) -> None:
        self.buffer = buffer
        self.version = -1


class Device:
    def __init__(self, device: cl.Device) -> None:
        self.context = cl.Context([device])
        self.queue = cl.CommandQueue(self.context, properties=cl.command_queue_properties.PROFILING_ENABLE)
        self.has_doubles = "cl_khr_fp64" in device.extensions
        if device.type & cl.device_type.CPU:
            self.profile = cpu_profile(device.max_compute_units, device.native_vector_width_float)
        else:
            self.profile = gpu_profile(device.max_compute_units, device.max_work_group_size)
        exact = device.single_fp_config & cl.device_fp_config.CORRECTLY_ROUNDED_DIVIDE_SQRT
        self._options = ["-w", "-cl-denorms-are-zero", *["-cl-fp32-correctly-rounded-divide-sqrt"] * bool(exact)]
        self._programs: weakref.WeakValueDictionary[str, cl.Program] = weakref.WeakValueDictionary()
        self._residents: weakref.WeakKeyDictionary[Variable, Resident] = weakref.WeakKeyDictionary()

    def build(self, sources: Iterable[str]) -> dict[str, cl.Program]:
        """The program that holds each kernel. New ones are built together, which is much quicker than one by one."""
        found = {source: self._programs.get(source) for source in sources}
        missing = [source for source, program in found.items() if program is None]
        if missing:
            text = _PRELUDE + "\n".join(f"kernel void {kernel_name(source)}{source}" for source in missing)
            with warnings.catch_warnings(action="ignore", category=cl.CompilerWarning):
                built = cl.Program(self.context, text).build(self._options)
            self._programs.update(dict.fromkeys(missing, built))
        return {source: self._programs[source] for source in found}

    def allocate(self, nbytes: int) -> cl.Buffer:
        return cl.Buffer(self.context, cl.mem_flags.READ_WRITE, max(nbytes, 1))

    def upload(self, array: Array) -> cl.Buffer:
        if not array.size:
            return self.allocate(0)
        return cl.Buffer(self.context, cl.mem_flags.READ_WRITE | cl.mem_flags.COPY_HOST_PTR, hostbuf=_bytes(array))

    def write(self, buffer: cl.Buffer, array: Array, start: int = 0) -> None:
        if array.size:
            cl.enqueue_copy(self.queue, buffer, _bytes(array), dst_offset=start)

    def download(self, buffer: cl.Buffer, type: TensorType, start: int = 0) -> Array:
        array = np.empty(type.shape, type.dtype)
        if array.size:
            cl.enqueue_copy(self.queue, _bytes(array), buffer, src_offset=start)
        return array

    def resident(self, variable: Variable) -> Resident:
        if variable not in self._residents:
            self._residents[variable] = Resident(self.allocate(variable.value.type.nbytes))
        return self._residents[variable]

    def refresh(self, variable: Variable, resident: Resident) -> None:
        version = variable.version
        self.write(resident.buffer, variable.array.ravel("K"))
        resident.version = version

    def keep(self, variables: Sequence[Variable]) -> None:
        """These have changed here. They go back to the host only when something there reads them."""
        residents = [self._residents[variable] for variable in variables]
        for variable, resident in zip(variables, residents, strict=True):
            variable.fetch = partial(self._fetch, weakref.ref(variable), resident)
        changed(variables)
        for variable, resident in zip(variables, residents, strict=True):
            resident.version = variable.version

    def _fetch(self, owner: weakref.ref[Variable], resident: Resident, array: Array) -> None:
        with in_use():
            variable = owner()
            if variable is not None and variable.fetch and array.size:
                cl.enqueue_copy(self.queue, _bytes(array.ravel("K")), resident.buffer)
                variable.fetch = None


def kernel_name(source: str) -> str:
    return "k" + hashlib.sha256(source.encode()).hexdigest()[:16]


def _bytes(array: Array) -> Array:
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8)


@cache
def open_device(name: str) -> Device:
    with in_use():
        return Device(devices()[name])
