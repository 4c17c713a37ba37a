"""The errors that a user can cause."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from difflib import get_close_matches


class StropError(Exception):
    """Something is wrong with a file, an input or a setting. The message names it and the way out."""

    def __init__(self, problem: str, *, remedy: str = "") -> None:
        super().__init__(f"{problem} {remedy}".strip())


class ShapeError(StropError):
    """Shapes or element types do not fit together."""


class UnsupportedError(StropError):
    """The file is valid, but asks for something that Strop cannot do."""


@contextmanager
def within(place: str) -> Iterator[None]:
    """Say where an error happened."""
    try:
        yield
    except StropError as error:
        raise type(error)(f"{place}: {error}") from error.__cause__


class DeadlineError(StropError, TimeoutError):
    """A run was stopped at its time limit."""

    def __init__(self, problem: str = "The run did not finish within its time limit.", *, remedy: str = "") -> None:
        super().__init__(problem, remedy=remedy)


def did_you_mean(word: str, known: Iterable[str], likeness: float = 0.6) -> str:
    """The remedy for a misspelling, or nothing if no name is close."""
    return "".join(f"Did you mean {each!r}?" for each in get_close_matches(word, list(known), 1, likeness))


def installing(extra: str) -> str:
    """The remedy for a missing extra."""
    return f"In a clone of Strop, run: pip install '.[{extra}]'"


@contextmanager
def needing(extra: str, purpose: str) -> Iterator[None]:
    """Around the imports of an extra's packages. One that is too old fails with an ImportError too."""
    try:
        yield
    except ImportError as error:
        raise StropError(f"{purpose} needs the {extra!r} extra: {error}.", remedy=installing(extra)) from error
