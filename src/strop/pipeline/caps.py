"""`Caps` say what a link carries. `Allowed` says what it may carry, and travels upstream as a wish."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from fractions import Fraction
from typing import Any, NamedTuple, TypeAlias

from strop.errors import StropError
from strop.graph.types import DType
from strop.pipeline import properties
from strop.pipeline.description import unquoted
from strop.pipeline.dimensions import dimensions_of, parse_dimensions, shape_of, show_dimensions, trimmed
from strop.runtime.tensors import TensorsInfo, show_shape

VIDEO, AUDIO, TEXT, BYTES, TENSORS = (
    "video/x-raw",
    "audio/x-raw",
    "text/x-raw",
    "application/octet-stream",
    "other/tensors",
)


@dataclass(frozen=True)
class Caps:
    media: str
    format: str | None = None  # of pixels or samples
    width: int = 0
    height: int = 0
    rate: int = 0
    channels: int = 0
    framerate: Fraction = Fraction(0)  # 0 if it is not fixed
    tensors: TensorsInfo | None = None  # None if they are flexible
    labels: Sequence[str] | None = None  # from the model that made the tensors

    def with_tensors(self, tensors: Iterable[Sequence[Any]] | None) -> Caps:
        info = tensors if tensors is None or isinstance(tensors, TensorsInfo) else TensorsInfo(tensors)
        return Caps(TENSORS, framerate=self.framerate, tensors=info, labels=self.labels)

    def at_rate(self, framerate: Fraction) -> Caps:
        return replace(self, framerate=framerate)

    @property
    def period(self) -> int:
        """Nanoseconds from frame to frame, or 0."""
        return int(10**9 / self.framerate) if self.framerate else 0

    def value(self, field: str) -> Any:
        if self.media == TENSORS and field == "format":
            return "flexible" if self.tensors is None else "static"
        if field == "dimensions":
            return tuple(dimensions_of(each.shape) for each in self.tensors or ())
        if field == "types":
            return tuple(each.dtype for each in self.tensors or ())
        return len(self.tensors or ()) if field == "num_tensors" else getattr(self, field, None)

    def as_text(self) -> str:
        """As a description has them."""
        if self.media == TENSORS:
            fields = ["format", *(("num_tensors", "dimensions", "types") if self.tensors else ()), "framerate"]
        else:
            fields = [
                each for each in ("format", "width", "height", "rate", "channels", "framerate") if self.value(each)
            ]
        return ",".join([self.media, *(f"{field}={_show(field, self.value(field))}" for field in fields)])

    def __str__(self) -> str:
        return show_tensors(self.tensors) if self.tensors else self.as_text()


def show_tensors(tensors: TensorsInfo) -> str:
    """In both axis orders, since the reader may be thinking in either."""
    return ", ".join(f"{x.dtype}{show_shape(x.shape)} ({show_dimensions(dimensions_of(x.shape))})" for x in tensors)


class Range(NamedTuple):
    low: Any
    high: Any


Choice: TypeAlias = Range | list[Any]


class Allowed:
    """Alternatives in order of preference, each with choices for some fields."""

    def __init__(self, *options: Mapping[str, Choice]) -> None:
        self.options = options or ({},)

    @classmethod
    def of(cls, **fields: Any) -> Allowed:
        """A list is a choice. None leaves a field open."""
        given = {field: value for field, value in fields.items() if value is not None}
        return cls({field: value if isinstance(value, list) else [value] for field, value in given.items()})

    def admits(self, caps: Caps) -> bool:
        return any(all(_holds(field, x, caps.value(field)) for field, x in each.items()) for each in self.options)

    def narrowed(self, other: Allowed) -> Allowed:
        """What both allow. If that is nothing, this one stands, and the link that fails says why."""
        both = [each for a in self.options for b in other.options if (each := _common(a, b)) is not None]
        return Allowed(*both[:MOST_ALTERNATIVES]) if both else self

    def only(self, *fields: str) -> Allowed:
        return Allowed(*({field: each[field] for field in fields if field in each} for each in self.options))

    def pick(self, field: str, preferred: Any = None) -> Any:
        """The allowed value that is nearest to `preferred`."""
        choices = [each.get(field) for each in self.options]
        first = choices[0]
        if first is None or (preferred is not None and any(x is None or _holds(field, x, preferred) for x in choices)):
            return preferred
        if isinstance(first, Range):
            return first.low if preferred is None else min(max(preferred, first.low), first.high)
        return first[0]

    def nearest(self, caps: Caps, *fields: str) -> Caps:
        """`caps` with those fields changed as little as will do."""
        ways = [Allowed(each).only(*fields) for each in self.options if caps.media in each.get("media", [caps.media])]
        if not ways or any(way.admits(caps) for way in ways):
            return caps
        return replace(caps, **{field: ways[0].pick(field, caps.value(field)) for field in fields})

    def fixed(self) -> Caps:
        """The first of the allowed caps, for a source that has nothing else to go by."""
        media, dimensions, types = (self.pick(field) for field in ("media", "dimensions", "types"))
        caps = Caps(media or TENSORS, framerate=self.pick("framerate", Fraction(0)))
        if caps.media != TENSORS:
            return self.nearest(caps, "format", "width", "height", "rate", "channels")
        if not dimensions or not types or len(dimensions) != len(types) or self.pick("format") == "flexible":
            return caps
        if any(None in each for each in dimensions):
            return caps
        return caps.with_tensors(("", dtype, shape_of(each)) for dtype, each in zip(types, dimensions, strict=True))

    def __str__(self) -> str:
        def show(field: str, choice: Choice) -> str:
            values = ",".join(_show(field, value) for value in choice)
            values = f"[{values}]" if isinstance(choice, Range) else f"{{{values}}}" if len(choice) > 1 else values
            return values if field == "media" else f"{field}={values}"

        return "; ".join(",".join(show(*pair) for pair in each.items()) for each in self.options)


ANY = Allowed()
MOST_ALTERNATIVES = 64


def parse_types(text: str) -> tuple[DType, ...]:
    return tuple(map(properties.dtype, re.split("[.,]", text)))


_FIELDS: dict[str, Callable[[str], Any]] = {
    "format": str,
    "width": properties.whole(1, 16384),
    "height": properties.whole(1, 16384),
    "rate": properties.whole(1, 1_000_000),
    "channels": properties.whole(1, 64),
    "framerate": properties.fraction,
    "num_tensors": properties.whole(1, 256),
    "dimensions": parse_dimensions,
    "types": parse_types,
}
_OLD_NAMES = {"dimension": "dimensions", "type": "types"}
_NO_EFFECT = {"layout", "pixel-aspect-ratio", "interlace-mode", "colorimetry", "channel-mask", "name", "names"}
# Sources decode whatever they read, so caps for a compressed stream only tell video from sound.
_COMPRESSED = {"image/jpeg": VIDEO, "image/png": VIDEO, "video/x-h264": VIDEO, "video/x-h265": VIDEO}
_FIELD = re.compile(
    r"""\s*([\w-]+)\s*=\s*(?:\(\w+\)\s*)?("[^"]*"|\[[^]]*\]|\{[^}]*\}|[^=]*?)\s*(?:,(?=\s*[\w-]+\s*=)|,?$)"""
)


def parse_caps(text: str) -> Allowed:
    options = [_option(each.strip()) for each in text.split(";") if each.strip()]
    if not 0 < len(options) <= MOST_ALTERNATIVES:
        raise StropError(f"Caps have from 1 to {MOST_ALTERNATIVES} alternatives.")
    return Allowed(*options)


def _option(text: str) -> dict[str, Choice]:
    media, _, rest = (each.strip() for each in text.partition(","))
    if media in _COMPRESSED:
        return {"media": [_COMPRESSED[media]]}
    media = TENSORS if media == "other/tensor" else media
    if media not in (known := (VIDEO, AUDIO, TEXT, BYTES, TENSORS)):
        raise StropError(f"There is no media type {media!r}.", remedy=f"Use one of {', '.join(known)}.")
    option: dict[str, Choice] = {"media": [media]}
    while rest:
        if not (match := _FIELD.match(rest)):
            raise StropError(f"Cannot read the caps at {rest[:40]!r}.", remedy="Put '!' after them.")
        field, value, rest = _OLD_NAMES.get(match[1], match[1]), unquoted(match[2]), rest[match.end() :]
        if field in _NO_EFFECT:
            continue
        if field not in _FIELDS:
            raise StropError(f"Caps have no field {field!r}.", remedy=f"Use {', '.join(_FIELDS)}.")
        parts = value[1:-1].split(",") if value.startswith(("[", "{")) else [value]
        values = [properties.parsed(field, _FIELDS[field], re.sub(r"^\s*\(\w+\)", "", x).strip()) for x in parts]
        option[field] = Range(values[0], values[-1]) if value.startswith("[") else values
    return option


def _holds(field: str, choice: Choice, value: Any) -> bool:
    if isinstance(choice, Range):
        return value is not None and bool(choice.low <= value <= choice.high)
    if field == "dimensions":
        return any(list(map(trimmed, each)) == list(map(trimmed, value)) for each in choice)
    return value in choice or (field == "framerate" and 0 in choice)


def _common(a: Mapping[str, Choice], b: Mapping[str, Choice]) -> dict[str, Choice] | None:
    both = {**b, **a}
    for field in a.keys() & b.keys() - {"dimensions", "types"}:  # a model's wish for these is only a hint
        x, y = sorted((a[field], b[field]), key=lambda choice: isinstance(choice, Range))
        if isinstance(x, Range) and isinstance(y, Range):
            both[field] = Range(max(x.low, y.low), min(x.high, y.high))
        else:
            both[field] = [value for value in x if _holds(field, y, value)]
        if not both[field]:
            return None
    return both


def _show(field: str, value: Any) -> str:
    if field == "framerate":
        return f"{value.numerator}/{value.denominator}"
    if field in ("dimensions", "types"):
        return ".".join(map(show_dimensions if field == "dimensions" else str, value))
    return str(value)
