"""The routes.

They read their own bodies. FastAPI's reading has no limit, and would cost more than the answer.
"""

import asyncio
from collections.abc import Awaitable, Callable
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.responses import HTMLResponse
from starlette.exceptions import HTTPException

from randori.base.version import __version__
from randori.serving import openapi, space_files
from randori.serving.auth import read_json, respond
from randori.serving.errors import RequestError
from randori.serving.limits import MAX_CALLS
from randori.serving.messages import KINDS, Call, read_call, read_entry
from randori.serving.openapi import POLICY, page
from randori.serving.policy_server import PolicyServer, Reply


class Batcher:
    """Holds calls until the event loop has read every request that is waiting, and no longer.

    So a lone call is answered at once, and batches grow by themselves under load.
    """

    def __init__(self, policy_server: PolicyServer) -> None:
        self._policy_server = policy_server
        self._waiting: list[tuple[list[Call | RequestError], asyncio.Future[list[Reply]]]] = []

    def answer(self, calls: list[Call | RequestError]) -> asyncio.Future[list[Reply]]:
        """The replies to one request."""
        loop = asyncio.get_running_loop()
        if not self._waiting:
            loop.call_soon(self._flush)
        self._waiting.append((calls, future := loop.create_future()))
        return future

    def _flush(self) -> None:
        waiting, self._waiting = [each for each in self._waiting if not each[1].done()], []
        try:
            replies = iter(
                self._policy_server.answer([call for calls, _ in waiting for call in calls])
            )
        except Exception as error:  # A fault of ours, which must not leave anyone waiting.
            for _, future in waiting:
                future.set_exception(error)
            return
        for calls, future in waiting:
            future.set_result([next(replies) for _ in calls])


def build_app(policy_server: PolicyServer, has_token: bool) -> FastAPI:
    """The application for `desk`."""
    app = FastAPI(
        title="Randori",
        version=__version__,
        description=openapi.ABOUT,
        docs_url=None,  # FastAPI's pages fetch their scripts from other hosts.
        redoc_url=None,
        redirect_slashes=False,
        telemetry={"tracing": False, "metrics": False, "logs": False, "auto_configure": False},
    )
    batcher, spec = Batcher(policy_server), openapi.Operations(policy_server.codecs)
    groups = [wire.group for wire in policy_server.codecs]
    numbers = max(sum(leaf.size for leaf in each.observations.leaves) for each in groups)
    max_bytes = policy_server.limits.max_body_bytes(numbers)

    def route(kind: str) -> Callable[[Request], Awaitable[Response]]:
        async def one(request: Request) -> Response:
            body = await read_json(request, max_bytes)
            call = read_call(kind, request.path_params.get("episode", ""), body)
            return respond((await batcher.answer([call]))[0])

        return one

    async def batch(request: Request) -> Response:
        body = await read_json(request, max_bytes)
        if not isinstance(body, dict) or not isinstance(body.get("calls"), list) or len(body) > 1:
            raise RequestError(422, "calls", "the body must be an object with just this list.")
        if len(body["calls"]) > MAX_CALLS:
            raise RequestError(413, "calls", f"there may be {MAX_CALLS:,} at most.")
        replies = await batcher.answer(list(map(read_entry, body["calls"])))
        shown = [
            {"status": r.status, **r.body()} if isinstance(r, RequestError) else r for r in replies
        ]
        return respond({"replies": shown})

    async def health() -> Response:
        return respond(policy_server.health())

    async def spaces() -> Response:
        return respond(space_files.describe(groups))

    async def docs() -> Response:
        return HTMLResponse(page(app.openapi()), headers={"Content-Security-Policy": POLICY})

    async def refused(request: Request, refusal: Exception) -> Response:
        return respond(refusal)

    async def astray(request: Request, error: Any) -> Response:
        response = respond(
            RequestError(error.status_code, "route", "see /docs for those that exist.")
        )
        response.headers.update(error.headers or {})
        return response

    for kind in KINDS:
        path = "/v1/episodes" if kind == "start" else f"/v1/episodes/{{episode}}/{kind}"
        app.post(path, **spec.call(kind))(route(kind))
    app.post("/v1/batch", **spec.batch())(batch)
    app.get("/v1/health", **spec.health())(health)
    app.get("/v1/spaces", **spec.spaces())(spaces)
    app.get("/docs", include_in_schema=False)(docs)
    app.add_exception_handler(RequestError, refused)
    app.add_exception_handler(HTTPException, astray)
    if has_token:
        app.openapi().update(openapi.BEARER)
    return app
