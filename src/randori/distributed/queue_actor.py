"""The asyncio actors behind queues: the public one, and those for fragments and for jobs.

They never look inside an item.
"""

import asyncio
import collections
import itertools
import logging
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

# A consumer that has waited longer than this may have died meanwhile, and an item given to it would
# be lost. It gets `AGAIN` instead, and must ask again.
_FRESH_SECONDS = 0.1
AGAIN = "again"

log = logging.getLogger(__name__)


@dataclass
class _Lease:
    item: Any
    attempt: int
    rank: float  # The id of the item's first lease, which gives its place in the order.
    holder: str | None
    timer: asyncio.TimerHandle | None = None


@dataclass(eq=False)
class _Waiter:
    is_ready: Callable[[], bool]
    action: Callable[[], Any]
    done: "asyncio.Future[Any]"


class QueueActor:
    """A queue of up to `maxsize` items, or any number if that is 0. Leased items count too.

    A call returns None once its `timeout` has passed. A timeout of None waits for ever.
    """

    def __init__(self, maxsize: int, attempts: int) -> None:
        self._maxsize = maxsize
        self._attempts = attempts
        # Each with its attempts so far, and its rank once it has been leased.
        self._items: collections.deque[tuple[Any, int, float]] = collections.deque()
        self._leases: dict[int, _Lease] = {}
        self._lease_ids = itertools.count()
        self._set_aside: list[tuple[Any, int, str]] = []
        self._dead_holders: set[str] = set()
        self._putters: list[_Waiter] = []
        self._getters: list[_Waiter] = []

    async def call(self, request: list[Any]) -> Any:
        """Call the method `request[0]` with the rest. Ray is fastest with a single argument."""
        return await getattr(self, request[0])(*request[1:])

    async def counts(self) -> list[int]:
        """How many items are waiting, and how many are leased. Ray would pickle a tuple."""
        return [len(self._items), len(self._leases)]

    async def put(self, items: list[Any], timeout: float | None) -> Any:
        """Add all of `items` together, and return True."""

        def fits() -> bool:
            return not 0 < self._maxsize < len(self._items) + len(self._leases) + len(items)

        def add() -> bool:
            self._items.extend([(item, 0, math.inf) for item in items])
            return True

        return await self._wait_for(fits, add, timeout, self._putters)

    async def take(self, count: int, timeout: float | None) -> Any:
        """The oldest `count` items, or `AGAIN`."""
        items = self._items
        return await self._when_available(
            count, lambda: [items.popleft()[0] for _ in range(count)], timeout
        )

    async def lease(self, seconds: float | None, holder: str | None, timeout: float | None) -> Any:
        """A lease id, the oldest item and its attempt number; or `AGAIN`."""

        def lease_oldest() -> Any:
            if holder in self._dead_holders:
                return AGAIN
            item, attempts, rank = self._items.popleft()
            lease_id = next(self._lease_ids)
            self._leases[lease_id] = _Lease(item, attempts + 1, min(rank, lease_id), holder)
            self._set_timer(lease_id, seconds)
            return lease_id, item, attempts + 1

        return await self._when_available(1, lease_oldest, timeout)

    async def renew(self, lease_id: int, seconds: float) -> bool:
        """Extend a lease to `seconds` from now, and return whether it was still active."""
        is_active = lease_id in self._leases
        if is_active:
            self._set_timer(lease_id, seconds)
        return is_active

    async def ack(self, lease_id: int) -> bool:
        """Remove a leased item, and return whether its lease was still active."""
        is_active = self._end_lease(lease_id) is not None
        self._serve_waiters()
        return is_active

    async def release(self, lease_id: int, reason: str) -> bool:
        """Requeue a leased item in its old place, and return whether its lease was active."""
        return self._requeue(lease_id, reason)

    async def release_all(self, holder: str, reason: str, min_position: int = 0) -> None:
        """Requeue a dead `holder`'s items at `min_position` or later, and lease it no more."""
        self._dead_holders.add(holder)
        for lease_id in [
            lease_id for lease_id, lease in self._leases.items() if lease.holder == holder
        ]:
            self._requeue(lease_id, reason, min_position)

    async def set_aside(self) -> list[tuple[Any, int, str]]:
        """Each item that used up its attempts, with their number and the last failure."""
        return list(self._set_aside)

    def _put_aside(self, item: Any, attempts: int, reason: str) -> None:
        self._set_aside.append((item, attempts, reason))
        log.warning("An item is set aside after %d attempts. The last: %s", attempts, reason)

    def _set_timer(self, lease_id: int, seconds: float | None) -> None:
        lease = self._leases[lease_id]
        if lease.timer is not None:
            lease.timer.cancel()
        if seconds is not None:
            reason = f"its lease of {seconds:g} s ran out"
            loop = asyncio.get_running_loop()
            lease.timer = loop.call_later(seconds, self._requeue, lease_id, reason)

    def _end_lease(self, lease_id: int) -> _Lease | None:
        lease = self._leases.pop(lease_id, None)
        if lease is not None and lease.timer is not None:
            lease.timer.cancel()
        return lease

    def _requeue(self, lease_id: int, reason: str, min_position: int = 0) -> bool:
        if (lease := self._end_lease(lease_id)) is None:
            return False
        if lease.attempt < self._attempts:
            older = itertools.takewhile(lambda entry: entry[2] < lease.rank, self._items)
            position = max(sum(1 for _ in older), min_position)
            self._items.insert(position, (lease.item, lease.attempt, lease.rank))
        else:
            self._put_aside(lease.item, lease.attempt, reason)
        self._serve_waiters()
        return True

    async def _when_available(
        self, count: int, action: Callable[[], Any], timeout: float | None
    ) -> Any:
        clock = asyncio.get_running_loop().time
        stale = clock() + _FRESH_SECONDS
        return await self._wait_for(
            lambda: len(self._items) >= count,
            lambda: action() if clock() < stale else AGAIN,
            timeout,
            self._getters,
        )

    async def _wait_for(
        self,
        is_ready: Callable[[], bool],
        action: Callable[[], Any],
        timeout: float | None,
        waiters: list[_Waiter],
    ) -> Any:
        if is_ready():
            result = action()
            self._serve_waiters()
            return result
        if timeout == 0:
            return None
        loop = asyncio.get_running_loop()
        waiter = _Waiter(is_ready, action, loop.create_future())

        def give_up() -> None:
            if not waiter.done.done():
                waiter.done.set_result(None)

        waiters.append(waiter)
        timer = None if timeout is None else loop.call_later(timeout, give_up)
        try:
            return await waiter.done
        finally:
            if timer is not None:
                timer.cancel()
            waiters.remove(waiter)

    def _serve_waiters(self) -> None:
        """Answer every waiter that can be answered, the longest-waiting first."""
        served = True
        while served:
            served = False
            for waiter in (*self._getters, *self._putters):
                if not waiter.done.done() and waiter.is_ready():
                    waiter.done.set_result(waiter.action())
                    served = True


class FragmentQueue(QueueActor):
    """A queue of fragments for the learner, which also passes its latest command to workers."""

    _version = -1
    _command: Any = None

    async def publish(self, version: int, command: Any) -> None:
        """Make `command`, with weights of this `version`, the latest."""
        self._version, self._command = version, command

    async def put_fragment(self, item: Any, version: int) -> Any:
        """Add `item` once there is room. Returns the latest command, if newer than `version`."""
        await self.put([item], None)
        return self._command if self._version > version else None

    async def take_fragments(self, count: int) -> tuple[Any, int]:
        """The result of `take`, and the queue's depth before it."""
        depth = len(self._items)
        return await self.take(count, None), depth


class JobQueue(QueueActor):
    """A queue of jobs for workers, which also collects their results."""

    def __init__(self, attempts: int) -> None:
        super().__init__(0, attempts)
        self._results: list[tuple[Any, Any, str | None]] = []
        self._has_results = asyncio.Event()

    async def finish(self, lease_id: int, result: Any) -> None:
        """Acknowledge a job with its result, unless its lease has ended."""
        if (lease := self._end_lease(lease_id)) is not None:
            self._add_result(lease.item, result, None)

    async def results(self) -> list[tuple[Any, Any, str | None]]:
        """Wait for jobs to end. Each comes once, with its result or why it was set aside."""
        await self._has_results.wait()
        self._has_results.clear()
        results, self._results = self._results, []
        return results

    async def clear(self) -> None:
        """Drop every job, leased or not."""
        self._items.clear()
        self._leases.clear()

    def _put_aside(self, item: Any, attempts: int, reason: str) -> None:
        self._add_result(item, None, reason)

    def _add_result(self, job: Any, result: Any, reason: str | None) -> None:
        self._results.append((job, result, reason))
        self._has_results.set()
