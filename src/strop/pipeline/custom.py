"""The Python functions that descriptions can name. There is one registry for the process."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

from strop.errors import StropError
from strop.pipeline.frame import Frame
from strop.runtime.tensors import TensorsInfo

Info = Iterable[Sequence[Any]] | None


class Custom(NamedTuple):
    function: Callable[[Frame], Any]
    inputs: TensorsInfo | None
    outputs: TensorsInfo | None


_registry: dict[str, Custom] = {}


def register_custom_filter(
    name: str, function: Callable[[Frame], Any], inputs: Info = None, outputs: Info = None
) -> None:
    """Make `function` the model of `tensor_filter framework=custom-easy model=NAME`.

    It gets a `TensorsData`, and returns an array, several, or None to drop the frame. Without `inputs` it takes any
    tensors. Without `outputs`, what it gives is flexible, unless caps follow the filter.
    """
    if not callable(function):
        raise StropError(f"{function!r} is not a function.")
    custom = Custom(function, *(None if each is None else TensorsInfo(each) for each in (inputs, outputs)))
    if _registry.setdefault(name, custom) is not custom:
        raise StropError(f"{name!r} is registered already.", remedy="Call unregister_custom_filter first.")


def register_custom_if(name: str, predicate: Callable[[Frame], object]) -> None:
    """Make `predicate` the test of `tensor_if compared-value=CUSTOM compared-value-option=NAME`."""
    register_custom_filter(name, predicate)


def unregister_custom_filter(name: str) -> None:
    """Forget a filter or a predicate. Pipelines that have it go on using it."""
    registered(name)
    del _registry[name]


def registered(name: str) -> Custom:
    if name not in _registry:
        raise StropError(f"No function is registered as {name!r}.", remedy="Call register_custom_filter first.")
    return _registry[name]
