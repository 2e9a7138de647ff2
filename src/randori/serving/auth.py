"""Who may call, and how much they may send."""

import asyncio
import hmac
import ipaddress
import re
from typing import Any

import pydantic_core
from fastapi import Request, Response
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Receive, Scope, Send

from randori.serving.errors import RequestError
from randori.serving.limits import BODY_SECONDS, MAX_NESTING

_AUTHORITY = re.compile(r"(\[[0-9a-f:.]+\]|[a-z0-9.]+)(:[0-9]{1,5})?")
_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}


def is_loopback(host: str) -> bool:
    """Whether only this machine can be meant. No name is looked up."""
    try:
        return ipaddress.ip_address(host.removeprefix("[").removesuffix("]")).is_loopback
    except ValueError:
        return host.lower() == "localhost"


def respond(reply: Any) -> Response:
    """JSON for a `RequestError`, or for anything else."""
    if not isinstance(reply, RequestError):
        return Response(pydantic_core.to_json(reply), media_type="application/json")
    body = pydantic_core.to_json(reply.body())
    return Response(body, reply.status, _HEADERS.get(reply.status), "application/json")


class AuthMiddleware:
    """Lets through to `app` only callers who have any `token`.

    If it is `local`, it also stops web pages, which can reach loopback from the user's browser:
    directly, with their own `Origin`, or by pointing their own `RayActor` at it.
    """

    def __init__(self, app: ASGIApp, token: bytes | None, local: bool) -> None:
        self._app, self._token, self._local = app, token, local

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        refusal = self._refusal(dict(scope["headers"]))
        await (self._app if refusal is None else respond(refusal))(scope, receive, send)

    def _refusal(self, headers: dict[bytes, bytes]) -> RequestError | None:
        if self._local:
            if (port := _local_port(headers.get(b"host", b"localhost"))) is None:
                return RequestError(403, "Host", "call this server as 127.0.0.1 or localhost.")
            origin = headers.get(b"origin")
            if origin is not None and _local_port(origin.partition(b"http://")[2]) != port:
                return RequestError(403, "Origin", "pages from elsewhere may not call this server.")
        if self._token is not None:
            scheme, _, given = headers.get(b"authorization", b"").partition(b" ")
            if not hmac.compare_digest(given.strip(), self._token) or scheme.lower() != b"bearer":
                return RequestError(
                    401, "Authorization", "send Bearer and the server's RANDORI_TOKEN."
                )
        return None


async def read_json(request: Request, max_bytes: int) -> Any:
    """A request's body, or {} if it has none. NaN is let through, so that its field is named."""
    body, too_big = bytearray(), int(request.headers.get("content-length", 0)) > max_bytes
    try:
        async with asyncio.timeout(BODY_SECONDS):
            more = True
            while more and not too_big:
                if (message := await request.receive())["type"] == "http.disconnect":
                    raise ClientDisconnect
                body += message.get("body", b"")
                more, too_big = message.get("more_body", False), len(body) > max_bytes
    except (TimeoutError, ClientDisconnect):
        raise RequestError(408, "body", f"it did not all come within {BODY_SECONDS} s.") from None
    if too_big:
        raise RequestError(413, "body", f"it may have {max_bytes:,} bytes at most.")
    try:
        return pydantic_core.from_json(body.removeprefix(b"\xef\xbb\xbf") or b"{}")
    except ValueError as error:
        if "recursion limit" in str(error):
            raise RequestError(
                413, "body", f"it may be nested {MAX_NESTING} deep at most."
            ) from None
        raise RequestError(400, "body", f"it is not JSON in UTF-8: {error}.") from None


def _local_port(authority: bytes) -> str | None:
    """The port of a host and port, which may be blank, or None if the host is not loopback."""
    found = _AUTHORITY.fullmatch(authority.decode("latin-1").lower())
    return (found[2] or "") if found and is_loopback(found[1]) else None
