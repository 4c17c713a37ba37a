"""Who may call a server, and what they may do."""

import hmac
import ipaddress
import re
from collections.abc import Iterable
from functools import lru_cache

from strop.errors import StropError
from strop.serving.errors import ServingError, Status


class Access:
    """A web page can make a browser send requests to any address, loopback included. Two checks stop that.

    Browsers mark such requests with `Origin` or `Sec-Fetch-Site`. A page can instead point its own name at this
    machine, and then that name is in `Host`. With a token the second check is not needed, since the page lacks it.
    """

    def __init__(self, token: str | None, allow_changes: bool, hosts: Iterable[str], origins: Iterable[str]) -> None:
        if token is not None and not re.fullmatch(r"[!-~]{16,}", token):
            remedy = "Make one with: python -c 'import secrets; print(secrets.token_urlsafe())'"
            raise StropError("A token needs at least 16 ASCII characters, and no spaces.", remedy=remedy)
        self._token, self._allow_changes = token and token.encode(), allow_changes
        self._hosts = frozenset(each.lower() for each in ("localhost", *hosts))
        self._origins = {each.lower().rstrip("/").encode() for each in origins}

    def require_no_page(self, origin: bytes | None, site: bytes | None = None) -> None:
        if origin.lower() not in self._origins if origin is not None else site in (b"cross-site", b"same-site"):
            raise ServingError("Web pages may not call this server.", Status.PERMISSION_DENIED)

    def require_host(self, host: bytes) -> None:
        if not self._token and not _names_this_machine(host, self._hosts):
            problem = f"This server does not answer to the name {host.decode(errors='replace')!r}."
            raise ServingError(problem, Status.PERMISSION_DENIED, remedy="Start it with --allow-host NAME.")

    def require_token(self, authorization: bytes) -> None:
        if self._token:
            scheme, _, token = authorization.partition(b" ")
            if scheme.lower() != b"bearer" or not hmac.compare_digest(token.strip(), self._token):
                remedy = "Send the header 'authorization: Bearer TOKEN'."
                raise ServingError("The token is missing or wrong.", Status.UNAUTHENTICATED, remedy=remedy)

    def require_changes(self) -> None:
        if not self._allow_changes:
            problem = "This server's models cannot be changed over the network."
            raise ServingError(problem, Status.PERMISSION_DENIED, remedy="Start it with --allow-changes.")


@lru_cache(64)
def _names_this_machine(host: bytes, names: frozenset[str]) -> bool:
    """Any plain address does: only a name can be pointed elsewhere. Browsers never leave the header out."""
    name = re.sub(r":\d*$", "", host.decode("latin-1").lower()).strip("[]")
    try:
        return not name or name in names or bool(ipaddress.ip_address(name))
    except ValueError:
        return False
