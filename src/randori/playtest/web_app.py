"""The routes of `randori play --web`."""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.responses import HTMLResponse
from pydantic import ConfigDict, TypeAdapter
from pydantic.dataclasses import dataclass

from randori.base.errors import BrokenEnvError, UsageError, describe
from randori.base.types import State
from randori.playtest.web_game import WebGame
from randori.serving.app import new_app, read_json, respond
from randori.serving.messages import RequestError, read_body

_MAX_BODY_BYTES = 1000
_PAGE_HEADERS = {"X-Frame-Options": "DENY", "Cache-Control": "no-store"}

log = logging.getLogger(__name__)


@dataclass(config=ConfigDict(extra="forbid"))
class _Call:
    version: int | None = None  # That of the view which the person is looking at.
    action: int = -1
    side: int = 0
    strength: float = 1.0


_CALL = TypeAdapter(_Call)


def build_app(game: WebGame, page: bytes) -> FastAPI:
    """The application that serves `page`, and the calls that its script makes to `game`."""
    app = new_app()
    thread = ThreadPoolExecutor(1, "randori-play")  # One, since they share the environment.

    def begin(call: _Call) -> None:
        if call.side not in range(len(game.sides)) or call.strength not in game.levels:
            raise UsageError("Choose a seat and a level from the lists.")
        game.begin(call.side, call.strength)

    commands: dict[str, Callable[[_Call], State | None]] = {
        "view": lambda call: None,
        "new": begin,
        "move": lambda call: game.move(call.action),
        "reply": lambda call: game.reply(),
        "undo": lambda call: game.undo(),
        "advice": lambda call: game.advice(),
    }

    def answer(name: str, call: _Call) -> State:
        if name not in ("view", "new") and call.version != game.version:
            raise RequestError(409, "version", "the game has moved on in another window.")
        try:
            return commands[name](call) or game.view()
        except Exception as error:  # A failure's text may tell of hidden cards, so it stays here.
            is_refusal = isinstance(error, UsageError) and not isinstance(error, BrokenEnvError)
            if is_refusal and name != "reply":  # The person has no part in the player's move.
                raise RequestError(422, name, str(error)) from None
            log.warning("The game or the player failed: %s", describe(error))
            raise RequestError(500, "game", "it failed. See the terminal.") from None

    def route(name: str) -> Callable[[Request], Awaitable[Response]]:
        async def handle(request: Request) -> Response:
            call: Any = read_body(_CALL, await read_json(request, _MAX_BODY_BYTES))
            return respond(await asyncio.wrap_future(thread.submit(answer, name, call)))

        return handle

    async def show_page() -> Response:
        return HTMLResponse(page, headers=_PAGE_HEADERS)

    app.get("/")(show_page)
    for name in commands:
        app.post(f"/game/{name}")(route(name))
    return app
