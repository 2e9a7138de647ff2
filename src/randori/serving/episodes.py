"""The episodes that clients have open, and the memory of those that they have closed."""

import secrets
import time
from collections import OrderedDict
from dataclasses import dataclass, field

from randori.base.types import Array, State
from randori.serving.episode_buffer import EpisodeBuffer
from randori.serving.errors import RequestError
from randori.serving.limits import KEPT_ENDINGS, KEPT_REPLIES
from randori.serving.messages import Act, Move


@dataclass(slots=True)
class Replies:
    """What an episode's numbered calls were told. Each route has its own numbers."""

    _kept: dict[tuple[type, int], State] = field(default_factory=dict)
    _highest: dict[type, int] = field(default_factory=dict)
    _forgotten: dict[type, int] = field(default_factory=dict)  # The highest that is no longer kept.

    def earlier(self, call: Move) -> State | None:
        """The first reply, if `call` is a repeat."""
        kind, step = type(call), call.step
        if step is None or step > self._highest.get(kind, -1):
            return None
        if (kind, step) in self._kept:
            return self._kept[kind, step]
        if kind is not Act and step <= self._forgotten.get(kind, -1):
            return {}  # As they all are.
        why = f"this route is past {step}, and has no reply for it. Numbers must rise."
        raise RequestError(409, "step", why)

    def keep(self, call: Move, reply: State) -> None:
        """For a repeat of `call`."""
        if call.step is not None:
            self._kept[type(call), call.step], self._highest[type(call)] = reply, call.step
            if len(self._kept) > KEPT_REPLIES:
                kind, step = next(iter(self._kept))
                self._forgotten[kind] = step
                del self._kept[kind, step]

    def last(self) -> "Replies | None":
        """As few as will answer a repeat of the batch that ended an episode."""
        if not self._highest:
            return None
        key = Act, self._highest.get(Act, -1)
        kept: dict[tuple[type, int], State] = {key: self._kept[key]} if key in self._kept else {}
        return Replies(kept, self._highest, self._highest)


_EXPIRED = Replies()


@dataclass(slots=True)
class Episode:
    """One life of one seat."""

    slot: int  # No other open episode has it.
    seat: int
    greedy: bool
    trail: EpisodeBuffer | None = None  # If it is learned from.
    memory: Array | None = None
    steps: int = 0
    called_at: float = field(default_factory=time.monotonic)
    replies: Replies = field(default_factory=Replies)


class Episodes:
    """At most `most` are open. Names are random, so none outlives its server by mistake."""

    def __init__(self, most: int, idle_seconds: float) -> None:
        self._most, self._idle_seconds = most, idle_seconds
        self._open: OrderedDict[str, Episode] = OrderedDict()  # The longest idle comes first.
        self._over: OrderedDict[str, Replies | None] = OrderedDict()
        self._free_slots: list[int] = []

    def __len__(self) -> int:
        return len(self._open)

    def begin(self, seat: int, greedy: bool) -> tuple[str, Episode]:
        """A new one, and its name."""
        if len(self) >= self._most:
            why = f"{self._most:,} are open, which is the limit. End some, or raise that."
            raise RequestError(429, "episodes", why)
        slot = self._free_slots.pop() if self._free_slots else len(self)
        name, episode = secrets.token_hex(12), Episode(slot, seat, greedy)
        self._open[name] = episode
        return name, episode

    def called(self, name: str) -> Episode:
        """An open one, which is now no longer idle."""
        if (episode := self._open.get(name)) is not None:
            self._open.move_to_end(name)
            episode.called_at = time.monotonic()
            return episode
        if name not in self._over:
            why = "there is no such episode, or it is from before a restart. Begin another."
            raise RequestError(404, "episode", why)
        if self._over[name] is _EXPIRED:
            why = f"it expired after {self._idle_seconds:g} s with no call. Begin another."
            raise RequestError(410, "episode", why)
        raise RequestError(409, "episode", "it has ended. Begin another.")

    def last_reply(self, name: str, call: Move) -> State | None:
        """The first reply, if the episode has ended and `call` is a repeat."""
        return None if (replies := self._over.get(name)) is None else replies.earlier(call)

    def end(self, name: str, expired: bool = False) -> Episode:
        """Close an open one."""
        episode = self._open.pop(name)
        self._over[name] = _EXPIRED if expired else episode.replies.last()
        self._free_slots.append(episode.slot)
        if len(self._over) > KEPT_ENDINGS:
            self._over.popitem(last=False)
        return episode

    def expire(self) -> list[Episode]:
        """Close those that have been idle for too long."""
        expired, since = [], time.monotonic() - self._idle_seconds
        while self._open and self._open[name := next(iter(self._open))].called_at <= since:
            expired.append(self.end(name, expired=True))
        return expired
