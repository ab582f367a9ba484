"""Who may use the server: those with its key, and without one, anyone but a web page."""

import dataclasses
import ipaddress
import secrets
from collections.abc import Collection
from urllib.parse import urlsplit

from fastapi import Request

from cbjax.server.errors import ApiError


@dataclasses.dataclass(frozen=True)
class Access:
    """The server's rules for admitting a request.

    Attributes:
        checks_host: Whether `Host` has to name this machine. A web page can reach a server on
            loopback under its own domain, by pointing that domain at 127.0.0.1. With None, the
            check applies to the connections that arrive on loopback.
        allowed_hosts: Further names for the server, such as a proxy's.
    """

    api_key: str | None = None
    checks_host: bool | None = False
    allowed_hosts: Collection[str] = ()

    async def check_key(self, request: Request) -> None:
        if self.api_key is not None and not self._has_key(request):
            message = "the API key is missing or wrong; send it as 'Authorization: Bearer KEY'"
            raise ApiError(401, message, code="invalid_api_key")

    async def check_site(self, request: Request) -> None:
        """Refuses what a browser sends for another site. A request with the key is not that."""
        if self._has_key(request):
            return
        host = request.headers.get("host")
        origin = request.headers.get("origin")
        checks_host = _is_on_loopback(request) if self.checks_host is None else self.checks_host
        if checks_host and host is not None and not self._is_our_name(f"//{host}"):
            raise _forbidden(f"the Host {host!r:.200} is not this machine")
        if self.api_key is not None or origin is None:
            return
        is_same_origin = origin.partition("://")[2] == host and self._is_our_name(origin)
        if not (is_same_origin or self._is_allowed(origin)):
            raise _forbidden(f"a web page at {origin!r:.200} may not use this server")

    def _has_key(self, request: Request) -> bool:
        scheme, _, given = request.headers.get("authorization", "").partition(" ")
        if self.api_key is None or scheme.lower() != "bearer":
            return False
        return secrets.compare_digest(given.encode(), self.api_key.encode())

    def _is_our_name(self, url: str) -> bool:
        name = _host_name(url)
        return _is_loopback(name) or name == "localhost" or self._is_allowed(url)

    def _is_allowed(self, url: str) -> bool:
        allowed = {_host_name(f"//{host}") or host for host in self.allowed_hosts}
        return _host_name(url) in allowed


def check_api_key(name: str, key: object) -> None:
    """Refuses a key that no client could send in a header."""
    is_sendable = isinstance(key, str) and key and key.isascii() and key == key.strip()
    if key is not None and not is_sendable:
        raise ValueError(f"{name} must be ASCII, not empty, and without blanks around it")


def _is_on_loopback(request: Request) -> bool:
    address, _ = request.scope.get("server") or ("", None)
    return _is_loopback(address.removeprefix("::ffff:"))  # IPv4, on a socket for both kinds.


def _is_loopback(address: str) -> bool:
    try:
        return ipaddress.ip_address(address).is_loopback
    except ValueError:
        return False


def _host_name(url: str) -> str:
    """Returns it in lower case and without its port. It is empty for a malformed URL."""
    try:
        return (urlsplit(url).hostname or "").removesuffix(".")
    except ValueError:
        return ""


def _forbidden(cause: str) -> ApiError:
    remedy = "name it with --allowed-host or allowed_hosts, or give the server an API key"
    return ApiError(403, f"{cause}; {remedy}")
