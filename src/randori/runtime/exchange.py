"""Queues that do a little more for the runtime's own workers."""

import asyncio
from typing import Any

from randori.runtime.depot import Depot


class Exchange(Depot):
    """Fragments go one way through it, and word of new weights the other."""

    _version, _notice = -1, None

    async def post(self, version: int, notice: Any) -> None:
        """Make `notice` the latest."""
        self._version, self._notice = version, notice

    async def hand_in(self, item: Any, version: int) -> Any:
        """Wait for room for `item`. Then give the latest notice, if it is newer than `version`."""
        await self.put([item], None)
        return self._notice if self._version > version else None

    async def draw(self, count: int) -> tuple[Any, int]:
        """What `take` gives, and how many items it found waiting."""
        depth = len(self._items)
        return await self.take(count, None), depth


class JobBoard(Depot):
    """Jobs go one way through it, and their results the other."""

    def __init__(self, attempts: int) -> None:
        super().__init__(0, attempts)
        self._results: list[tuple[Any, Any, str | None]] = []
        self._news = asyncio.Event()

    async def finish(self, ticket: int, result: Any) -> None:
        """Acknowledge a job with its result. Only the holder of a running lease is heard."""
        if (loan := self._end(ticket)) is not None:
            self._tell(loan.item, result, None)

    async def results(self) -> list[tuple[Any, Any, str | None]]:
        """Wait for jobs to end. Each comes once, with its result or why it was set aside."""
        await self._news.wait()
        self._news.clear()
        results, self._results = self._results, []
        return results

    async def clear(self) -> None:
        """Drop every job, leased or not."""
        self._items.clear()
        self._loans.clear()

    def _put_aside(self, item: Any, attempts: int, reason: str) -> None:
        self._tell(item, None, reason)

    def _tell(self, job: Any, result: Any, reason: str | None) -> None:
        self._results.append((job, result, reason))
        self._news.set()
