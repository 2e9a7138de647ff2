"""Gathers requests that arrive close together, so that one call can answer them all."""

import asyncio
from collections.abc import Callable, Sequence
from typing import Generic, TypeVar

Request = TypeVar("Request")
Answer = TypeVar("Answer")


class Batcher(Generic[Request, Answer]):
    """Calls `answer` once there are `rows` rows, or a request from each of `callers`, or else
    `seconds` after the first request.
    """

    def __init__(
        self,
        answer: Callable[[Sequence[Request]], Sequence[Answer]],
        rows: int,
        callers: int,
        seconds: float,
    ) -> None:
        self._answer, self._max_rows, self._callers, self._seconds = answer, rows, callers, seconds
        self._waiting: list[tuple[Request, asyncio.Future[Answer]]] = []
        self._rows = 0
        self._deadline: asyncio.TimerHandle | None = None

    async def ask(self, request: Request, rows: int) -> Answer:
        """The answer to a `request` of this many `rows`."""
        loop = asyncio.get_running_loop()
        answered: asyncio.Future[Answer] = loop.create_future()
        self._waiting.append((request, answered))
        self._rows += rows
        if self._rows >= self._max_rows or len(self._waiting) >= self._callers:
            self._flush()
        elif self._deadline is None:
            self._deadline = loop.call_later(self._seconds, self._flush)
        return await answered

    def _flush(self) -> None:
        if self._deadline is not None:
            self._deadline.cancel()
        waiting = [each for each in self._waiting if not each[1].cancelled()]
        self._waiting, self._rows, self._deadline = [], 0, None
        try:
            answers = self._answer([request for request, _ in waiting]) if waiting else []
            for (_, answered), answer in zip(waiting, answers, strict=True):
                answered.set_result(answer)
        except Exception as error:
            for _, answered in waiting:
                if not answered.done():
                    answered.set_exception(error)
