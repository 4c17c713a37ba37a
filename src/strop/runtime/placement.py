"""From the user's or the package's wishes to a backend: the order of preference, the rules and the executor."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from fnmatch import fnmatchcase
from functools import cache
from numbers import Integral
from typing import Literal, NamedTuple, TypeAlias, get_args

from strop.backends import UnusableBackendError, backend_names, create_backend, report
from strop.compiler.backend import Backend, Precision
from strop.errors import StropError, did_you_mean, within
from strop.formats.base import ModelFile
from strop.runtime.executors import ExecutorName
from strop.runtime.network import Network

Rules: TypeAlias = Mapping[str | int, str] | Mapping[str, str] | Mapping[int, str]
Placement: TypeAlias = Rules | Literal["auto"] | None

_RUN_EVERYTHING = ("cpu", "reference")
_TRAINING_LABELS = ("loss", "optimizer")
# onert's backends, and the operations in which it groups several of TFLite's.
_ONERT_BACKENDS = {"acl_cl": "opencl", "gpu_cl": "opencl"}
_ONERT_BACKENDS |= dict.fromkeys(("ruy", "xnnpack", "acl_neon", "bcq", "ggml", "train", "builtin"), "cpu")
_ONERT_GROUPS = {
    "BINARYARITHMETIC": "ADD SUB MUL DIV",
    "COMPARISON": "EQUAL NOT_EQUAL GREATER GREATER_EQUAL LESS LESS_EQUAL",
    "CONCAT": "CONCATENATION",
    "ELEMENTWISEACTIVATION": "ELU GELU LEAKY_RELU LOGISTIC RELU RELU6 RELU_N1_TO_1 TANH",
    "ELEMENTWISEBINARY": "FLOOR_DIV FLOOR_MOD LOGICAL_AND LOGICAL_OR MAXIMUM MINIMUM",
    "ELEMENTWISEUNARY": "ABS CAST COS DEQUANTIZE EXP FLOOR LOG LOGICAL_NOT NEG QUANTIZE ROUND RSQRT SIN SQRT SQUARE",
    "ARGMINMAX": "ARG_MAX ARG_MIN",
    "LSTM": "LSTM UNIDIRECTIONAL_SEQUENCE_LSTM",
    "PAD": "PAD PADV2",
    "POOL2D": "AVERAGE_POOL_2D L2_POOL_2D MAX_POOL_2D",
    "REDUCE": "MEAN REDUCE_ALL REDUCE_ANY REDUCE_MAX REDUCE_MIN REDUCE_PROD SUM",
}


class Wishes(NamedTuple):
    backends: Sequence[str] | None = None
    placement: Placement = None
    executor: ExecutorName | None = None


def choose_backend(file: ModelFile, wishes: Wishes, threads: int, precision: Precision) -> Backend:
    """A package's own settings apply unless the user chooses backends or a placement."""
    if wishes.executor not in (None, *get_args(ExecutorName)):
        raise StropError(f"There is no executor called {wishes.executor!r}.", remedy="Choose 'linear' or 'dataflow'.")
    if file.backend_settings and wishes.backends is None and wishes.placement is None:
        try:
            with within(f"{file.path}: its settings"):
                own = _package_wishes(file.backend_settings, file.node_labels())
                return _build(file, own._replace(executor=wishes.executor or own.executor), threads, precision)
        except StropError as error:
            raise type(error)(str(error), remedy="To set them aside, pass backends=['cpu'].") from error
    return _build(file, wishes, threads, precision)


def _build(file: ModelFile, wishes: Wishes, threads: int, precision: Precision) -> Backend:
    names, placement, executor = wishes
    auto = isinstance(placement, str) and placement == "auto"
    if not (auto or placement is None or isinstance(placement, Mapping)):
        raise StropError(
            f"Cannot place nodes by {placement!r}.", remedy="Give 'auto', or a dict as in {'Conv': 'cpu'}."
        )
    if names is None:
        names = (
            [name for name in backend_names() if name != "reference" and not report(name).problem] if auto else ["cpu"]
        )
    names = [names] if isinstance(names, str) else list(names)
    if not names:
        raise StropError("`backends` is empty.", remedy="Leave it out to use 'cpu'.")
    rules = dict(placement.items()) if isinstance(placement, Mapping) else {}
    for name in (*names, *rules.values()):
        if not isinstance(name, str):
            raise StropError(f"There is no backend called {name!r}.", remedy=f"Choose from {backend_names()}.")
    # A rule may name a listed backend without its device.
    listed = {name.partition(":")[0]: name for name in reversed(names)} | {name: name for name in names}
    rules = {key: listed.get(name, name) for key, name in rules.items()}
    last_resort = ["cpu"] * set(names).isdisjoint(_RUN_EVERYTHING)
    backends = {
        name: create_backend(name, threads, precision)
        for name in dict.fromkeys([*names, *last_resort, *rules.values()])
    }
    if not rules and names[0] in _RUN_EVERYTHING and not (auto and len(backends) > 1):
        return backends[names[0]]
    if auto:
        from strop.runtime.tuning import TunedBackend

        return TunedBackend(backends, executor or "linear")
    from strop.runtime.mixed import MixedBackend

    labels = (file.node_labels() or _labels_of_graph(file, backends[names[0]])) if rules else []
    return MixedBackend(backends, cache(_Rules(rules, labels).backend_of), executor or "linear")


def _labels_of_graph(file: ModelFile, backend: Backend) -> list[str]:
    network = Network(file, backend)
    return list(dict.fromkeys(node.origin for node in file.graph(network.example_types).nodes if node.origin))


def _name_and_operator(label: str) -> tuple[str, str]:
    parts = re.fullmatch(r"(.*) \(([^()]*)\)", label, re.DOTALL)
    return (parts[1], parts[2]) if parts else (label, "")


def _plain(operator: str) -> str:
    """Conv2D and CONV_2D are the same."""
    return operator.replace("_", "").upper()


class _Rules:
    """An index beats a name, a name an operator, and an operator a pattern. Among patterns, the last that fits wins."""

    def __init__(self, rules: Mapping[str | int, str], labels: Sequence[str]) -> None:
        self._texts = {key: backend for key, backend in rules.items() if isinstance(key, str)}
        self._indexed: dict[str, str] = {}
        for key, backend in rules.items():
            if isinstance(key, str):
                if not any(_strength(key, label) for label in (*labels, *_TRAINING_LABELS)):
                    raise _matches_nothing(key, labels)
            elif isinstance(key, Integral) and not isinstance(key, bool) and 0 <= key < len(labels):
                self._indexed[labels[key]] = backend
            else:
                raise StropError(
                    f"The rule for {key!r} matches no node.", remedy=f"They run from 0 to {len(labels) - 1}."
                )

    def backend_of(self, label: str) -> str | None:
        strongest = max(reversed(self._texts), key=lambda key: _strength(key, label), default=None)
        return self._indexed.get(label) or (
            self._texts[strongest] if strongest and _strength(strongest, label) else None
        )


def _strength(key: str, label: str) -> int:
    name, operator = _name_and_operator(label)
    if not key:
        return 0
    return 3 if key in (name, label) else 2 if operator and _plain(key) == _plain(operator) else fnmatchcase(name, key)


def _matches_nothing(key: str, labels: Sequence[str]) -> StropError:
    names, operators = zip(*map(_name_and_operator, labels), strict=True) if labels else ((), ())
    remedy = did_you_mean(key, [*names, *operators]) or f"The model's operators are {sorted(set(operators))}."
    return StropError(f"The rule for {key!r} matches no node's name or operator.", remedy=remedy)


def _package_wishes(settings: Mapping[str, str], labels: Sequence[str]) -> Wishes:
    """As in onert, a backend that does not load here is passed over."""

    def loaded(name: str) -> str | None:
        name = _ONERT_BACKENDS.get(name.strip().lower(), name.strip().lower())
        try:
            return None if name == "trix" or not create_backend(name, 1) else name
        except UnusableBackendError:
            return None

    def entries(key: str) -> list[str]:
        return [each for each in re.split("[;,]", settings.get(key, "")) if each.strip()]

    names = [name for each in (*entries("OP_BACKEND_ALLOPS"), *entries("BACKENDS")) if (name := loaded(each))]
    rules: dict[str | int, str | None] = {}
    present = {_plain(_name_and_operator(label)[1]) for label in labels}
    for key, name in settings.items():
        operation = key.removeprefix("OP_BACKEND_")
        if key != operation and operation not in ("ALLOPS", "MAP") and name:
            members = [each for each in _ONERT_GROUPS.get(operation, "").split() if _plain(each) in present]
            rules |= dict.fromkeys(members or [operation], loaded(name))
    for entry in entries("OP_BACKEND_MAP"):
        if not (parts := re.fullmatch(r"\s*(\d{1,9})\s*=(.+)", entry)):
            raise StropError(f"OP_BACKEND_MAP has {entry!r}.", remedy="Write it as in 0=cpu;3=acl_cl.")
        rules[int(parts[1])] = loaded(parts[2])
    names = names or ["cpu"]
    placed = {key: name or names[0] for key, name in rules.items()}
    if set(placed.values()) == {names[0]}:  # then they change nothing, and need only be checked
        _Rules(placed, labels)
        placed = {}
    return Wishes(
        names, placed, "dataflow" if settings.get("EXECUTOR", "").lower() in ("dataflow", "parallel") else None
    )
