"""Who may use the server."""

import ipaddress
import secrets
import socket
from urllib.parse import urlsplit

from fastapi import Request

from quarterturn.errors import InputError
from quarterturn.serve.limits import Refusal
from quarterturn.settings import require_integer


def listen(host: str, port: int, token: str | None) -> socket.socket:
    require_integer("port", port, 0, 65535)
    if token is not None and not (token.isascii() and token.isprintable() and token and " " not in token):
        raise InputError("the token must be one or more ASCII characters, with no spaces")
    if token is None and not _is_loopback(host):
        raise InputError(f"listening on {host!r} needs a token; set QUARTERTURN_TOKEN, or give --token")
    try:
        listener = socket.create_server(
            (host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET
        )
    except OSError as error:
        raise InputError(
            f"cannot listen on {host}, port {port} ({error.strerror}); choose another"
        ) from error
    # asyncio leaves Nagle's delay on for a socket that it did not make.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def url_of(listener: socket.socket) -> str:
    host, port, *_ = listener.getsockname()
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


def require_access(request: Request, token: str | None) -> None:
    if token is not None:
        scheme, _, given = request.headers.get("authorization", "").partition(" ")
        if scheme.lower() != "bearer" or not secrets.compare_digest(given.strip().encode(), token.encode()):
            raise Refusal(401, "send the server's token in the header 'Authorization: Bearer TOKEN'")
        return
    # Any web page can make its visitor's browser call loopback, by address or by a name that it controls.
    host, origin = request.headers.get("host", "localhost"), request.headers.get("origin")
    try:
        local = _is_loopback(urlsplit(f"//{host}").hostname or "")
    except ValueError:
        local = False
    if not local or origin not in (None, f"http://{host}"):
        raise Refusal(403, "requests for another host, or from another site, need a server with a token")


def _is_loopback(host: str) -> bool:
    try:
        return host == "localhost" or ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False
