"""Asynchronous sampling: workers play on while the learner learns, until their queue is full."""

import contextlib
from typing import Any

from randori.base.errors import RandoriError
from randori.runtime import cluster
from randori.runtime.crew import Member
from randori.runtime.depot import AGAIN
from randori.runtime.exchange import Exchange
from randori.runtime.remote import RemoteSource
from randori.runtime.worker import Delivery


class Streaming(RemoteSource):
    """A batch is the oldest fragments in a queue of `capacity`.

    A worker that finds the queue full waits with its fragment. It hears of new weights when it
    hands one in, and fetches them only then.
    """

    def __init__(self, capacity: int, *arguments: Any) -> None:
        self._capacity = capacity
        self._drawn: list[Delivery] = []
        self._drawing: Any = None  # The call that is waiting for more.
        self._largest = 0
        super().__init__(*arguments)

    def _prepare(self, held: contextlib.ExitStack) -> None:
        self._exchange = cluster.start_here(Exchange, self._capacity, 1)
        held.callback(cluster.kill, self._exchange)  # That also ends the workers' streams.

    def _gather(self, least_steps: int) -> list[Delivery]:
        ray, posted, depths = cluster.library(), None, []
        while (missing := least_steps - sum(each.steps for each in self._drawn)) > 0:
            if posted is not self._notice:
                posted = self._notice
                # As a bare tuple, so that the exchange need not import what workers need.
                self._exchange.post.remote(posted.version, tuple(posted))
            for member in self._crew.idle:
                self._send(member, "stream", self._exchange)
            if self._drawing is None:
                count = -(-missing // self._largest) if self._largest else 1
                self._drawing = self._exchange.draw.remote(min(count, self._capacity))
            self._poll(also=[self._drawing])
            if ray.wait([self._drawing], timeout=0)[0]:
                depths.append(self._draw())
        self._depth = depths[0] if depths else 0
        taken, self._drawn = self._drawn, []
        return taken

    def _receive(self, member: Member, answer: Any) -> None:
        """A stream has ended, and will be begun again."""

    def _is_settled(self, member: Member) -> bool:
        return False  # What it last played may still be in the queue.

    def _draw(self) -> int:
        ray = cluster.library()
        drawing, self._drawing = self._drawing, None
        try:
            items, depth = ray.get(drawing)
        except ray.exceptions.RayActorError:
            raise RandoriError(
                "The process that holds the queue has died. Resume the run."
            ) from None
        for item in () if items == AGAIN else items:
            self._drawn.append(delivery := Delivery(*item))
            self._largest = max(self._largest, delivery.steps)
            self._accept(delivery)
        return int(depth)
