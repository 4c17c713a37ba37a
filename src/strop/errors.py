"""The errors that a user can cause."""

from collections.abc import Iterator
from contextlib import contextmanager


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
