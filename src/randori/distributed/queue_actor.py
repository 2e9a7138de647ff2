"""Queues that do a little more for the runtime's own workers.

The state of a queue, as an asyncio service. It never looks inside an item.
"""

import asyncio
import collections
import itertools
import logging
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

# A taker that has waited longer than this may have died meanwhile, and would swallow what it was
# given. It is only told to ask again.
_FRESH_SECONDS = 0.1
AGAIN = "again"

log = logging.getLogger(__name__)


@dataclass
class _Loan:
    item: Any
    attempt: int
    rank: float  # The item's first ticket, which shows its place in the order.
    holder: str | None
    timer: asyncio.TimerHandle | None = None


@dataclass(eq=False)
class _Waiter:
    is_ready: Callable[[], bool]
    act: Callable[[], Any]
    done: "asyncio.Future[Any]"


class QueueActor:
    """Holds up to `maxsize` items, or any number if that is 0. A leased item keeps its room.

    A call that takes a `timeout` returns None once that has passed, and None waits for ever.
    """

    def __init__(self, maxsize: int, attempts: int) -> None:
        self._maxsize, self._attempts = maxsize, attempts
        # Each with its attempts so far, and its rank once it has been leased.
        self._items: collections.deque[tuple[Any, int, float]] = collections.deque()
        self._loans: dict[int, _Loan] = {}
        self._tickets = itertools.count()
        self._aside: list[tuple[Any, int, str]] = []
        self._gone: set[str] = set()
        self._putters: list[_Waiter] = []
        self._takers: list[_Waiter] = []

    async def call(self, request: list[Any]) -> Any:
        """A method, by its name and then its arguments. Ray is quickest with just one."""
        return await getattr(self, request[0])(*request[1:])

    async def counts(self) -> tuple[int, int]:
        """How many items are waiting, and how many are leased."""
        return len(self._items), len(self._loans)

    async def put(self, items: list[Any], timeout: float | None) -> Any:
        """Add all of `items` together, and return True."""

        def fits() -> bool:
            return not 0 < self._maxsize < len(self._items) + len(self._loans) + len(items)

        def add() -> bool:
            self._items.extend([(item, 0, math.inf) for item in items])
            return True

        return await self._when(fits, add, timeout, self._putters)

    async def take(self, count: int, timeout: float | None) -> Any:
        """The oldest `count` items, or `AGAIN`."""
        items = self._items
        return await self._give(count, lambda: [items.popleft()[0] for _ in range(count)], timeout)

    async def lease(self, seconds: float | None, holder: str | None, timeout: float | None) -> Any:
        """A ticket, the oldest item and which attempt at it this is; or `AGAIN`."""

        def lend() -> Any:
            if holder in self._gone:
                return AGAIN
            item, attempts, rank = self._items.popleft()
            ticket = next(self._tickets)
            self._loans[ticket] = _Loan(item, attempts + 1, min(rank, ticket), holder)
            self._set_timer(ticket, seconds)
            return ticket, item, attempts + 1

        return await self._give(1, lend, timeout)

    async def renew(self, ticket: int, seconds: float) -> bool:
        """Let a lease run for `seconds` from now. Like the next two, say whether it still ran."""
        if held := ticket in self._loans:
            self._set_timer(ticket, seconds)
        return held

    async def ack(self, ticket: int) -> bool:
        """Be done with a leased item."""
        held = self._end(ticket) is not None
        self._serve()
        return held

    async def release(self, ticket: int, reason: str) -> bool:
        """Take back a leased item, to be delivered before any that came after it."""
        return self._take_back(ticket, reason)

    async def forget(self, holder: str, reason: str, behind: int = 0) -> None:
        """Take back what a dead `holder` had, to wait `behind` so many, and lend it no more."""
        self._gone.add(holder)
        for ticket in [ticket for ticket, loan in self._loans.items() if loan.holder == holder]:
            self._take_back(ticket, reason, behind)

    async def set_aside(self) -> list[tuple[Any, int, str]]:
        """The items that used up their attempts, with those and the last one's failure."""
        return list(self._aside)

    def _put_aside(self, item: Any, attempts: int, reason: str) -> None:
        self._aside.append((item, attempts, reason))
        log.warning("An item is set aside after %d attempts. The last: %s", attempts, reason)

    def _set_timer(self, ticket: int, seconds: float | None) -> None:
        loan = self._loans[ticket]
        if loan.timer is not None:
            loan.timer.cancel()
        if seconds is not None:
            reason = f"its lease of {seconds:g} s ran out"
            loop = asyncio.get_running_loop()
            loan.timer = loop.call_later(seconds, self._take_back, ticket, reason)

    def _end(self, ticket: int) -> _Loan | None:
        loan = self._loans.pop(ticket, None)
        if loan is not None and loan.timer is not None:
            loan.timer.cancel()
        return loan

    def _take_back(self, ticket: int, reason: str, behind: int = 0) -> bool:
        if (loan := self._end(ticket)) is None:
            return False
        if loan.attempt < self._attempts:
            older = itertools.takewhile(lambda entry: entry[2] < loan.rank, self._items)
            place = max(sum(1 for _ in older), behind)
            self._items.insert(place, (loan.item, loan.attempt, loan.rank))
        else:
            self._put_aside(loan.item, loan.attempt, reason)
        self._serve()
        return True

    async def _give(self, count: int, act: Callable[[], Any], timeout: float | None) -> Any:
        clock = asyncio.get_running_loop().time
        stale = clock() + _FRESH_SECONDS
        return await self._when(
            lambda: len(self._items) >= count,
            lambda: act() if clock() < stale else AGAIN,
            timeout,
            self._takers,
        )

    async def _when(
        self,
        is_ready: Callable[[], bool],
        act: Callable[[], Any],
        timeout: float | None,
        line: list[_Waiter],
    ) -> Any:
        if is_ready():
            answer = act()
            self._serve()
            return answer
        if timeout == 0:
            return None
        loop = asyncio.get_running_loop()
        waiter = _Waiter(is_ready, act, loop.create_future())

        def give_up() -> None:
            if not waiter.done.done():
                waiter.done.set_result(None)

        line.append(waiter)
        timer = None if timeout is None else loop.call_later(timeout, give_up)
        try:
            return await waiter.done
        finally:
            if timer is not None:
                timer.cancel()
            line.remove(waiter)

    def _serve(self) -> None:
        """Answer every waiter that can be answered, the longest-waiting first."""
        served = True
        while served:
            served = False
            for waiter in (*self._takers, *self._putters):
                if not waiter.done.done() and waiter.is_ready():
                    waiter.done.set_result(waiter.act())
                    served = True


class FragmentQueue(QueueActor):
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


class JobQueue(QueueActor):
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
