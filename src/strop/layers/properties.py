"""Properties: declared by a function's keyword-only parameters, given as text or as values, and checked when set."""

from __future__ import annotations

import inspect
import math
import os
import types
from collections.abc import Callable, Iterable, Mapping
from functools import cache, partial
from typing import Annotated, Any, Literal, NamedTuple, TypeAlias, TypeVar, Union, get_args, get_origin

import numpy as np

from strop.errors import StropError, did_you_mean, within
from strop.graph.types import Shape

T = TypeVar("T")
Parser: TypeAlias = Callable[[str], Any]

REQUIRED = inspect.Parameter.empty
MOST_LISTED = 40
LARGEST = (1 << 31) - 1


def nearest(word: str, known: Iterable[str]) -> str:
    """The way out of a misspelling."""
    choices = sorted(known)
    listing = f"Choose from {', '.join(choices)}." if 0 < len(choices) <= MOST_LISTED else ""
    return did_you_mean(word, choices) or listing


def whole(text: str, least: int = -LARGEST, most: int = LARGEST) -> int:
    value = number(text)
    if not (value.is_integer() and least <= value <= most):
        raise StropError(f"{text!r} is not a whole number from {least} to {most}.")
    return int(value)


def number(text: str, least: float = -math.inf, below: float = math.inf) -> float:
    try:
        value = float(text)
    except ValueError:
        value = math.nan
    if not math.isfinite(value):
        raise StropError(f"{text!r} is not a number.", remedy="Write one such as 16, 0.5 or 1e-3.")
    if not least <= value < below:
        raise StropError(f"{text} must be at least {least}{f' and below {below}' if below < math.inf else ''}.")
    return value


def choice(text: str, choices: Iterable[str]) -> str:
    if text.lower() not in choices:
        raise StropError(f"{text!r} is not one of its values.", remedy=nearest(text.lower(), choices))
    return text.lower()


def several(text: str, parse: Callable[[str], T], lengths: tuple[int, ...] = ()) -> tuple[T, ...]:
    items = tuple(map(parse, text.split(",")))
    if lengths and len(items) not in lengths:
        raise StropError(f"{text!r} must be {' or '.join(map(str, lengths))} numbers with commas between them.")
    return items


def shape(text: str) -> Shape:
    """N:C:H:W. A shape with fewer fields is right-aligned."""
    fields = [whole(each, least=1) for each in text.split(":")]
    if len(fields) > 4:
        raise StropError(f"{text!r} has more fields than N:C:H:W.")
    return (*[1] * (4 - len(fields)), *fields)


count = partial(whole, least=1)
amount = partial(number, least=0)

Count: TypeAlias = Annotated[int, count]
Index: TypeAlias = Annotated[int, partial(whole, least=0)]
Axis: TypeAlias = Annotated[int, partial(whole, least=1, most=3)]
Axes: TypeAlias = Annotated[tuple[int, ...], partial(several, parse=partial(whole, least=1, most=3))]
Pair: TypeAlias = Annotated[tuple[int, ...], partial(several, parse=count, lengths=(2,))]
Amount: TypeAlias = Annotated[float, amount]
Fraction: TypeAlias = Annotated[float, partial(number, least=0, below=1)]
Dimensions: TypeAlias = Annotated[Shape, shape]
Name: TypeAlias = Annotated[str, str.lower]
Names: TypeAlias = Annotated[tuple[str, ...], partial(several, parse=str.lower)]
FileName: TypeAlias = Annotated[str, os.fspath]  # the one kind of value that keeps its spaces

_PLAIN: dict[object, Parser] = {
    int: whole,
    float: number,
    str: str,
    bool: lambda text: choice(text, ("true", "false")) == "true",
}


class Key(NamedTuple):
    parse: Parser
    default: Any


@cache
def keys_of(declaration: Callable[..., Any]) -> Mapping[str, Key]:
    """The keyword-only parameters. Each has the type of its annotation or, failing that, of its default."""
    keys = {}
    for name, each in inspect.signature(declaration, eval_str=True).parameters.items():
        if each.kind is each.KEYWORD_ONLY:
            hint = type(each.default) if each.annotation is REQUIRED else each.annotation
            with within(f"The property {name!r}"):
                keys[name] = Key(_parser(hint), each.default)
    return keys


def _parser(hint: Any) -> Parser:
    origin, arguments = get_origin(hint), get_args(hint)
    if origin in (Union, types.UnionType):
        return _parser(arguments[0])  # the other is None
    if origin is Annotated:
        parse: Parser = arguments[1]
        return parse
    if origin is Literal:
        return partial(choice, choices=arguments)
    if hint not in _PLAIN:
        raise StropError("It has no known type.", remedy="Annotate it as int, float, bool, str or a Literal.")
    return _PLAIN[hint]


def as_texts(items: Iterable[str | Iterable[str]], keywords: Mapping[str, object]) -> dict[str, str]:
    """From keywords, and from "key=value" strings, which may come in lists or be joined by "|"."""
    texts = {}
    for item in items:
        for string in item if isinstance(item, list | tuple) else [item]:
            for part in string.split("|") if isinstance(string, str) else [repr(string)]:
                key, equals, text = part.partition("=")
                if not equals:
                    raise StropError(f"{part!r} is not a property.", remedy="Write it as 'key=value'.")
                texts[key.strip().lower()] = text.strip()
    return texts | {key.lower(): _as_text(key.lower(), value) for key, value in keywords.items()}


def _as_text(key: str, value: object) -> str:
    if not isinstance(value, list | tuple | np.ndarray):
        return str(value).lower() if isinstance(value, bool) else str(value)
    is_shape = key.endswith(("shape", "dim")) and all(isinstance(each, int | np.integer) for each in value)
    return (":" if is_shape else ",").join(_as_text(key, each) for each in value)


class Properties:
    """The values set so far for the keys that some functions or dataclasses declare."""

    def __init__(self, *declarations: Callable[..., Any]) -> None:
        self.keys = {name: key for each in declarations for name, key in keys_of(each).items()}
        self.texts: dict[str, str] = {}

    def update(self, texts: Mapping[str, str]) -> None:
        """Set all of them, or none."""
        checked = {}
        for name, text in texts.items():
            if name not in self.keys:
                raise StropError(f"There is no key {name!r}.", remedy=nearest(name, self.keys))
            parse = self.keys[name].parse
            checked[name] = text if parse is os.fspath else "".join(text.split())
            with within(f"Key {name!r}"):
                if not checked[name]:
                    raise StropError("It has no value.", remedy="Give one, or leave the key out.")
                parse(checked[name])
        self.texts = self.texts | checked  # a new dict, so that copies made earlier keep theirs

    def __getitem__(self, name: str) -> Any:
        parse, default = self.keys[name]
        if name in self.texts:
            return parse(self.texts[name])
        if default is REQUIRED:
            raise StropError(f"The key {name!r} is missing.")
        return default

    def call(self, declaration: Callable[..., T], *arguments: object) -> T:
        """Call a declaration with the value of each of its keys. One that is not declared here keeps its default."""
        return declaration(*arguments, **{name: self[name] for name in keys_of(declaration) if name in self.keys})
