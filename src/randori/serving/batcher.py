"""The dynamic batching of clients' calls."""

import asyncio
import functools
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

from randori.serving.limits import SEARCH_THREADS
from randori.serving.messages import Call, RequestError, Start
from randori.serving.policy_server import PolicyServer, Reply


class _Request(NamedTuple):
    calls: list[Call | RequestError]
    replies: asyncio.Future[list[Reply]]

    @property
    def episodes(self) -> set[str]:
        valid = (call for call in self.calls if not isinstance(call, RequestError))
        return {name for name, body in valid if not isinstance(body, Start)}


class Batcher:
    """A dynamic batcher, which holds calls until the event loop has read every waiting request.

    There is no timer: a lone call is answered at once, and under load the requests that arrive
    during one batch make the next. A policy runs on the event loop. A search runs on other threads,
    and the later calls of its episodes wait for it. Either way a retry cannot race the original.
    """

    def __init__(self, policy_server: PolicyServer) -> None:
        self._policy_server = policy_server
        self._waiting: list[_Request] = []
        self._is_flush_due = False
        self._threads = ThreadPoolExecutor(SEARCH_THREADS, "randori-episodes")
        self._running = 0
        self._busy: set[str] = set()  # The episodes that those threads hold.

    def answer(self, calls: list[Call | RequestError]) -> asyncio.Future[list[Reply]]:
        """The replies to one request."""
        loop = asyncio.get_running_loop()
        if not self._is_flush_due:
            self._is_flush_due = True
            loop.call_soon(self._flush)
        self._waiting.append(_Request(calls, loop.create_future()))
        return self._waiting[-1].replies

    def _flush(self) -> None:
        self._is_flush_due = False
        waiting = [request for request in self._waiting if not request.replies.done()]
        self._waiting = []
        if not self._policy_server.searches:
            _deliver(waiting, functools.partial(self._policy_server.answer, _calls_in(waiting)))
            return

        # Requests share a search only if theirs are equally large, so a quick one stays quick.
        batches: dict[object, list[_Request]] = {}
        held = set(self._busy)
        for request in waiting:
            key = self._policy_server.options_in(request.calls)
            has_thread = key in batches or self._running + len(batches) < SEARCH_THREADS
            if has_thread and not request.episodes & held:
                batches.setdefault(key, []).append(request)
            else:
                self._waiting.append(request)
            held |= request.episodes
        for batch in batches.values():
            self._start(batch)

    def _start(self, batch: list[_Request]) -> None:
        episodes = set().union(*(request.episodes for request in batch))
        self._busy |= episodes
        self._running += 1

        def finish(done: asyncio.Future[list[Reply]]) -> None:
            self._busy -= episodes
            self._running -= 1
            _deliver(batch, done.result)
            self._flush()

        loop = asyncio.get_running_loop()
        running = loop.run_in_executor(self._threads, self._policy_server.answer, _calls_in(batch))
        running.add_done_callback(finish)


def _calls_in(requests: list[_Request]) -> list[Call | RequestError]:
    return [call for request in requests for call in request.calls]


def _deliver(requests: list[_Request], get_replies: Callable[[], list[Reply]]) -> None:
    try:
        replies = iter(get_replies())
    except Exception as error:  # A fault of ours, which must not leave anyone waiting.
        for request in requests:
            if not request.replies.done():
                request.replies.set_exception(error)
        return
    for request in requests:
        own = [next(replies) for _ in request.calls]
        if not request.replies.done():
            request.replies.set_result(own)
