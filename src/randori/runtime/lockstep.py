"""Synchronous sampling: workers play only when the learner asks, in whole fragments."""

import collections
import time
from typing import Any

from randori.runtime.crew import POLL_SECONDS, Member
from randori.runtime.remote import RemoteSource
from randori.runtime.worker import Delivery


class Lockstep(RemoteSource):
    """Every worker plays a fragment, and then only as many more are played as the batch needs.

    With no `patience` all of them are waited for, and are dealt in a fixed order, so a run repeats
    itself. Otherwise a worker that is that many seconds later than the batch is left to finish, and
    its fragment goes in the next one.
    """

    def __init__(self, patience: float | None, *arguments: Any) -> None:
        self.patience = patience
        self._arrived: list[Delivery] = []
        super().__init__(*arguments)

    def _gather(self, least_steps: int) -> list[Delivery]:
        early = {each.worker for each in self._arrived}
        for member in self._crew.idle:
            if member.number not in early:
                self._send(member, "play")
        if self.patience is None:
            self._wait_for_all(least_steps)
            taken, self._arrived = sorted(self._arrived, key=lambda each: each.worker), []
        else:
            self._wait_for_enough(least_steps, self.patience)
            taken, self._arrived = _oldest(self._arrived, least_steps, everyone=self.patience > 0)
        self._depth = len(self._arrived)
        return taken

    def _receive(self, member: Member, answer: Delivery) -> None:
        self._arrived.append(answer)
        self._accept(answer)

    def _is_settled(self, member: Member) -> bool:
        unread = any(each.worker == member.number for each in self._arrived)
        return member in self._in_play and not unread

    def _wait_for_all(self, least_steps: int) -> None:
        owed: collections.Counter[Member] = collections.Counter()
        while True:
            idle = self._crew.idle
            if not self._anyone_plays() and not any(owed[member] for member in idle):
                if self._steps() >= least_steps:
                    return
                owed = self._deal(least_steps - self._steps(), idle)
            for member in (member for member in idle if owed[member]):
                owed[member] -= 1  # One at a time, so that a crash loses no more.
                self._send(member, "play")
            self._poll()

    def _deal(self, steps: int, members: list[Member]) -> collections.Counter[Member]:
        """How many more fragments each should play, taking turns, to make up `steps`."""
        if not members:
            return collections.Counter()
        largest = max((each.steps for each in self._arrived), default=0)
        first, self._turn = self._turn, self._turn + (-(-steps // largest) if largest else 1)
        return collections.Counter(members[n % len(members)] for n in range(first, self._turn))

    def _wait_for_enough(self, least_steps: int, patience: float) -> None:
        while self._steps() < least_steps:
            for member in self._crew.idle:
                self._send(member, "play")
            self._poll()
        deadline = time.monotonic() + patience
        while self._anyone_plays() and (left := deadline - time.monotonic()) > 0:
            self._poll(min(left, POLL_SECONDS))

    def _anyone_plays(self) -> bool:
        return any(member.call is not None for member in self._crew.ready)

    def _steps(self) -> int:
        return sum(each.steps for each in self._arrived)


def _oldest(
    arrived: list[Delivery], least_steps: int, everyone: bool
) -> tuple[list[Delivery], list[Delivery]]:
    """The fewest that hold `least_steps`, with one from `everyone` if so asked; and the rest."""
    taken, left, steps, heard = [], [], 0, set()
    for each in arrived:
        if steps < least_steps or (everyone and each.worker not in heard):
            taken.append(each)
            steps += each.steps
            heard.add(each.worker)
        else:
            left.append(each)
    return taken, left
