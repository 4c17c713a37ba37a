"""How a failure travels: one table of statuses for both transports."""

import logging
from enum import Enum

from strop.errors import DeadlineError, StropError, UnsupportedError

log = logging.getLogger("strop.serving")

_MESSAGE_CHARACTERS = 1000  # messages quote the request, and gRPC drops trailers of more than a few kilobytes


class Status(Enum):
    """The HTTP status, and the name of the gRPC one."""

    INVALID_ARGUMENT = 400, "INVALID_ARGUMENT"
    UNAUTHENTICATED = 401, "UNAUTHENTICATED"
    PERMISSION_DENIED = 403, "PERMISSION_DENIED"
    NOT_FOUND = 404, "NOT_FOUND"
    WRONG_METHOD = 405, "UNIMPLEMENTED"
    ALREADY_EXISTS = 409, "ALREADY_EXISTS"
    ABORTED = 410, "ABORTED"
    TOO_LARGE = 413, "RESOURCE_EXHAUSTED"
    TOO_MANY = 429, "RESOURCE_EXHAUSTED"
    HEAD_TOO_LARGE = 431, "RESOURCE_EXHAUSTED"
    INTERNAL = 500, "INTERNAL"
    UNIMPLEMENTED = 501, "UNIMPLEMENTED"
    UNAVAILABLE = 503, "UNAVAILABLE"
    DEADLINE_EXCEEDED = 504, "DEADLINE_EXCEEDED"

    def __init__(self, http: int, grpc: str) -> None:
        self.http, self.grpc = http, grpc


class ServingError(StropError):
    """A request was refused or has failed. The server raises it, and so does the client that gets the answer."""

    def __init__(self, problem: str, status: Status = Status.INVALID_ARGUMENT, *, remedy: str = "") -> None:
        super().__init__(problem, remedy=remedy)
        self.status = status


def explain(error: Exception) -> tuple[Status, str]:
    """What a client is told. A fault of Strop's own goes to the log instead."""
    if isinstance(error, MemoryError):
        return Status.UNAVAILABLE, "The server does not have enough memory for this request."
    if not isinstance(error, StropError):
        log.error("A request failed.", exc_info=error)
        return Status.INTERNAL, "The server failed. Its log says why."
    message = str(error)[:_MESSAGE_CHARACTERS].encode(errors="replace").decode()
    if isinstance(error, ServingError):
        return error.status, message
    if isinstance(error, DeadlineError):
        return Status.DEADLINE_EXCEEDED, message
    return Status.UNIMPLEMENTED if isinstance(error, UnsupportedError) else Status.INVALID_ARGUMENT, message
