"""The manager: backends by name, Strop's own and those that other packages add."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache
from pkgutil import resolve_name
from typing import NamedTuple

from strop.compiler.backend import Backend, Precision
from strop.errors import StropError, UnsupportedError, installing

ENTRY_POINTS = "strop.backends"
# Each is imported when first asked for, because `cpu` brings LLVM. The last two are extras of the same names.
_OWN = {
    "cpu": "strop.backends.cpu:CpuBackend",
    "reference": "strop.backends.reference:ReferenceBackend",
    "onnxruntime": "strop.backends.onnxruntime:OnnxRuntimeBackend",
    "opencl": "strop.backends.opencl:OpenClBackend",
}


class UnusableBackendError(UnsupportedError):
    """The backend exists, but cannot work on this machine."""


class Report(NamedTuple):
    name: str
    layout: str | None  # None if it is not usable
    devices: Sequence[str]
    problem: str | None


def create_backend(name: str, threads: int, precision: Precision = "auto") -> Backend:
    """`name` is a backend's id. After a colon may come a device's number, or a part of that device's name."""
    id, _, wanted = name.partition(":")
    kind, devices = _initialized(id)
    if not devices and not wanted:
        return kind(threads, precision)
    for at, device in enumerate(devices):
        if wanted == str(at) if wanted.isdecimal() else wanted.casefold() in device.casefold():
            return kind(threads, precision, device)
    remedy = f"It has {list(devices)}." if devices else f"Write just {id!r}."
    raise UnusableBackendError(f"The backend {id!r} has no device {wanted!r}.", remedy=remedy)


def backend_names() -> list[str]:
    return list(_OWN | _added())


def report(name: str) -> Report:
    """Whether the backend is usable here, and if not, why."""
    try:
        kind, devices = _initialized(name)
    except UnusableBackendError as error:
        return Report(name, None, (), str(error))
    return Report(name, kind.config.layout, devices, None)


def _added() -> dict[str, str]:
    from importlib.metadata import entry_points

    return {each.name: each.value for each in entry_points(group=ENTRY_POINTS)}


@cache
def _initialized(id: str) -> tuple[type[Backend], Sequence[str]]:
    source = _OWN.get(id) or _added().get(id)
    if source is None:
        raise StropError(f"There is no backend called {id!r}.", remedy=f"Choose from {backend_names()}.")
    try:
        kind = resolve_name(source)
        if not (isinstance(kind, type) and issubclass(kind, Backend) and kind.config.id == id):
            raise StropError(f"{source} is not a Backend whose config has that id.")
        return kind, kind.config.initialize()
    except Exception as error:  # drivers and other people's packages fail in their own ways
        problem = str(error).removesuffix(".")
        missing = id in _OWN and isinstance(error, ModuleNotFoundError)
        remedy = installing(id) if missing else ""
        raise UnusableBackendError(f"The backend {id!r} is not usable: {problem}.", remedy=remedy) from error
