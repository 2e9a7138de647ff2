"""Dynamic batching: requests that arrive close together are processed in one call."""

import asyncio
from collections.abc import Callable, Sequence
from typing import Generic, TypeVar

Request = TypeVar("Request")
Result = TypeVar("Result")


class Batcher(Generic[Request, Result]):
    """A collector of requests, which passes them to `process_batch` together.

    It does so once it has `max_rows` rows, or a request from each of `num_callers`, or
    `max_wait_seconds` after the first request.
    """

    def __init__(
        self,
        process_batch: Callable[[Sequence[Request]], Sequence[Result]],
        max_rows: int,
        num_callers: int,
        max_wait_seconds: float,
    ) -> None:
        self._process_batch = process_batch
        self._max_rows = max_rows
        self._num_callers = num_callers
        self._max_wait_seconds = max_wait_seconds
        self._waiting: list[tuple[Request, asyncio.Future[Result]]] = []
        self._rows = 0
        self._timer: asyncio.TimerHandle | None = None

    async def submit(self, request: Request, rows: int) -> Result:
        """The result of `request`, which has this many `rows`."""
        loop = asyncio.get_running_loop()
        future: asyncio.Future[Result] = loop.create_future()
        self._waiting.append((request, future))
        self._rows += rows
        if self._rows >= self._max_rows or len(self._waiting) >= self._num_callers:
            self._flush()
        elif self._timer is None:
            self._timer = loop.call_later(self._max_wait_seconds, self._flush)
        return await future

    def _flush(self) -> None:
        if self._timer is not None:
            self._timer.cancel()
        waiting = [(request, future) for request, future in self._waiting if not future.cancelled()]
        self._waiting = []
        self._rows = 0
        self._timer = None
        try:
            results = self._process_batch([request for request, _ in waiting]) if waiting else []
            for (_, future), result in zip(waiting, results, strict=True):
                future.set_result(result)
        except Exception as error:
            for _, future in waiting:
                if not future.done():
                    future.set_exception(error)
