"""The HTTP application: access checks, request bodies and the routes.

The routes read their own bodies. FastAPI's reading has no size limit, and would cost more than the
inference.
"""

import asyncio
import hmac
import ipaddress
import re
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import pydantic_core
from fastapi import FastAPI, Request, Response
from fastapi.responses import HTMLResponse
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Receive, Scope, Send

from randori.base.version import __version__
from randori.registry import space_files
from randori.serving import openapi
from randori.serving.batcher import Batcher
from randori.serving.limits import (
    BODY_SECONDS,
    MAX_CALLS,
    MAX_NESTING,
    MAX_WAITING_MOVES,
    ServerLimits,
)
from randori.serving.messages import (
    CALL_TYPES,
    MOVE_ADAPTER,
    RequestError,
    read_body,
    read_call,
    read_entry,
)
from randori.serving.moves import MoveService
from randori.serving.openapi import CONTENT_SECURITY_POLICY, docs_page
from randori.serving.policy_server import PolicyServer

_AUTHORITY = re.compile(r"(\[[0-9a-f:.]+\]|[a-z0-9.]+)(:[0-9]{1,5})?")
_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}


def is_loopback(host: str) -> bool:
    """Whether only this machine can be meant. No name is looked up."""
    try:
        return ipaddress.ip_address(host.removeprefix("[").removesuffix("]")).is_loopback
    except ValueError:
        return host.lower() == "localhost"


def respond(reply: Any) -> Response:
    """The JSON response for a reply or a `RequestError`."""
    if not isinstance(reply, RequestError):
        return Response(pydantic_core.to_json(reply), media_type="application/json")
    body = pydantic_core.to_json(reply.body())
    return Response(body, reply.status, _HEADERS.get(reply.status), "application/json")


class AuthMiddleware:
    """ASGI middleware that requires the bearer `token`, if there is one.

    On a `local` server it also refuses web pages, which can reach loopback from the user's browser:
    directly, with their own `Origin`, or by pointing their own `Host` at it (DNS rebinding).
    A browser cannot send a token when it opens a page, so the path `page` needs none.
    """

    def __init__(
        self, app: ASGIApp, token: bytes | None, local: bool, page: str | None = None
    ) -> None:
        self._app, self._token, self._local, self._page = app, token, local, page

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        error = self._check(dict(scope["headers"]), scope["path"])
        handler = self._app if error is None else respond(error)
        await handler(scope, receive, send)

    def _check(self, headers: dict[bytes, bytes], path: str) -> RequestError | None:
        if self._local:
            if (port := _local_port(headers.get(b"host", b"localhost"))) is None:
                return RequestError(403, "Host", "call this server as 127.0.0.1 or localhost.")
            origin = headers.get(b"origin")
            if origin is not None and _local_port(origin.partition(b"http://")[2]) != port:
                return RequestError(403, "Origin", "cross-origin requests are not allowed.")
        if self._token is not None and path != self._page:
            scheme, _, credentials = headers.get(b"authorization", b"").partition(b" ")
            if (
                not hmac.compare_digest(credentials.strip(), self._token)
                or scheme.lower() != b"bearer"
            ):
                return RequestError(
                    401, "Authorization", "send `Bearer TOKEN`, with the server's RANDORI_TOKEN."
                )
        return None


async def read_json(request: Request, max_bytes: int) -> Any:
    """A request's body, or {} if it has none. NaN is let through, so that its field is named."""
    body = bytearray()
    too_big = int(request.headers.get("content-length", 0)) > max_bytes
    try:
        async with asyncio.timeout(BODY_SECONDS):
            more = True
            while more and not too_big:
                message = await request.receive()
                if message["type"] == "http.disconnect":
                    raise ClientDisconnect
                body += message.get("body", b"")
                more = message.get("more_body", False)
                too_big = len(body) > max_bytes
    except (TimeoutError, ClientDisconnect):
        raise RequestError(
            408, "body", f"it did not arrive in full within {BODY_SECONDS} s."
        ) from None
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
    match = _AUTHORITY.fullmatch(authority.decode("latin-1").lower())
    return (match[2] or "") if match and is_loopback(match[1]) else None


def new_app() -> FastAPI:
    """An application with no routes yet, which answers a `RequestError` and contacts no one."""
    app = FastAPI(
        title="Randori",
        version=__version__,
        description=openapi.ABOUT,
        docs_url=None,  # FastAPI's pages fetch their scripts from other hosts.
        redoc_url=None,
        redirect_slashes=False,
        telemetry={"tracing": False, "metrics": False, "logs": False, "auto_configure": False},
    )

    async def on_request_error(request: Request, error: Exception) -> Response:
        return respond(error)

    async def on_unknown_route(request: Request, error: Any) -> Response:
        response = respond(
            RequestError(error.status_code, "route", "see /docs for those that exist.")
        )
        response.headers.update(error.headers or {})
        return response

    app.add_exception_handler(RequestError, on_request_error)
    app.add_exception_handler(HTTPException, on_unknown_route)
    return app


def build_app(
    policy_server: PolicyServer, has_token: bool, moves: MoveService | None = None
) -> FastAPI:
    """The FastAPI application whose routes call `policy_server`, and `moves` if it is given."""
    app = new_app()
    batcher = Batcher(policy_server)
    operations = openapi.Operations(policy_server.codecs)
    groups = [codec.group for codec in policy_server.codecs]
    obs_size = max(sum(leaf.size for leaf in each.observations.leaves) for each in groups)
    max_bytes = policy_server.limits.max_body_bytes(obs_size)

    def route(kind: str) -> Callable[[Request], Awaitable[Response]]:
        async def single_call(request: Request) -> Response:
            body = await read_json(request, max_bytes)
            call = read_call(kind, request.path_params.get("episode", ""), body)
            return respond((await batcher.answer([call]))[0])

        return single_call

    async def batch(request: Request) -> Response:
        body = await read_json(request, max_bytes)
        if not isinstance(body, dict) or not isinstance(body.get("calls"), list) or len(body) > 1:
            raise RequestError(422, "calls", "the body must be an object with just this list.")
        if len(body["calls"]) > MAX_CALLS:
            raise RequestError(413, "calls", f"there may be {MAX_CALLS:,} at most.")
        replies = await batcher.answer(list(map(read_entry, body["calls"])))
        bodies = [
            {"status": r.status, **r.body()} if isinstance(r, RequestError) else r for r in replies
        ]
        return respond({"replies": bodies})

    async def health() -> Response:
        return respond(policy_server.health())

    async def spaces() -> Response:
        return respond(space_files.describe(groups))

    async def docs() -> Response:
        return HTMLResponse(
            docs_page(app.openapi()), headers={"Content-Security-Policy": CONTENT_SECURITY_POLICY}
        )

    for kind in CALL_TYPES:
        path = "/v1/episodes" if kind == "start" else f"/v1/episodes/{{episode}}/{kind}"
        app.post(path, **operations.call(kind))(route(kind))
    app.post("/v1/batch", **operations.batch())(batch)
    app.get("/v1/health", **operations.health())(health)
    app.get("/v1/spaces", **operations.spaces())(spaces)
    if moves is not None:
        app.post("/v1/move", **operations.move())(_move_route(moves, policy_server.limits))
    app.get("/docs", include_in_schema=False)(docs)
    if has_token:
        app.openapi().update(openapi.BEARER)
    return app


def _move_route(
    moves: MoveService, limits: ServerLimits
) -> Callable[[Request], Awaitable[Response]]:
    threads = ThreadPoolExecutor(moves.threads, "randori-moves")
    room = asyncio.Semaphore(MAX_WAITING_MOVES)

    async def move(request: Request) -> Response:
        call = read_body(MOVE_ADAPTER, await read_json(request, limits.max_body_bytes(0)))
        options = call.options(limits.simulations)
        if room.locked():
            raise RequestError(429, "moves", f"{MAX_WAITING_MOVES} are waiting. Try again.")
        async with room:
            return respond(await asyncio.wrap_future(threads.submit(moves.answer, call, options)))

    return move
