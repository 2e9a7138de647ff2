"""The server's state for each episode, and the cached replies that make retries idempotent."""

import secrets
import time
from collections import OrderedDict
from dataclasses import dataclass, field

from randori.agents.options import PlayerOptions
from randori.base.types import Array, State
from randori.serving.external_source import EpisodeBuffer
from randori.serving.limits import KEPT_ENDINGS, KEPT_REPLIES
from randori.serving.messages import Act, EpisodeCall, RequestError


@dataclass(slots=True)
class ReplyCache:
    """An episode's latest replies, by route and step number. Each route has its own numbers."""

    _replies: dict[tuple[type, int], State] = field(default_factory=dict)
    _highest: dict[type, int] = field(default_factory=dict)
    _forgotten: dict[type, int] = field(default_factory=dict)  # The highest that is no longer kept.

    def lookup(self, call: EpisodeCall) -> State | None:
        """The original reply, if `call` is a retry."""
        kind, step = type(call), call.step
        if step is None or step > self._highest.get(kind, -1):
            return None
        if (kind, step) in self._replies:
            return self._replies[kind, step]
        if kind is not Act and step <= self._forgotten.get(kind, -1):
            return {}  # Every reply but an act's is empty.
        reason = f"{step} is an old step number, with no cached reply. Step numbers must increase."
        raise RequestError(409, "step", reason)

    def store(self, call: EpisodeCall, reply: State) -> None:
        """Keep `reply`, in case `call` is retried."""
        if call.step is not None:
            self._replies[type(call), call.step] = reply
            self._highest[type(call)] = call.step
            if len(self._replies) > KEPT_REPLIES:
                kind, step = next(iter(self._replies))
                self._forgotten[kind] = step
                del self._replies[kind, step]

    def for_ended_episode(self) -> "ReplyCache | None":
        """The smallest cache that answers a retry of the batch that ended the episode."""
        if not self._highest:
            return None
        key = Act, self._highest.get(Act, -1)
        kept: dict[tuple[type, int], State] = (
            {key: self._replies[key]} if key in self._replies else {}
        )
        return ReplyCache(kept, self._highest, self._highest)


_EXPIRED = ReplyCache()


@dataclass(slots=True)
class Episode:
    """One seat's episode, as the server holds it between calls."""

    slot: int  # Its copy index for the player. No other open episode has it.
    seat: int
    greedy: bool
    options: PlayerOptions  # All but `greedy`.
    buffer: EpisodeBuffer | None = None  # If it is learned from.
    memory: Array | None = None  # The player's hidden state, after its first action.
    steps: int = 0
    called_at: float = field(default_factory=time.monotonic)
    replies: ReplyCache = field(default_factory=ReplyCache)


class EpisodeRegistry:
    """The open episodes, and those that ended recently.

    Names are random, so a name from before a restart never matches a new episode.
    """

    def __init__(self, max_open: int, idle_seconds: float) -> None:
        self._max_open, self._idle_seconds = max_open, idle_seconds
        self._open: OrderedDict[str, Episode] = OrderedDict()  # The longest idle comes first.
        self._ended: OrderedDict[str, ReplyCache | None] = OrderedDict()
        self._free_slots: list[int] = []

    def __len__(self) -> int:
        return len(self._open)

    def begin(self, seat: int, greedy: bool, options: PlayerOptions) -> tuple[str, Episode]:
        """A new episode, and its name."""
        if len(self) >= self._max_open:
            reason = (
                f"{self._max_open:,} are open, which is the limit. End some, or raise the limit."
            )
            raise RequestError(429, "episodes", reason)
        slot = self._free_slots.pop() if self._free_slots else len(self)
        name = secrets.token_hex(12)
        episode = Episode(slot, seat, greedy, options)
        self._open[name] = episode
        return name, episode

    def options_of(self, name: str) -> PlayerOptions | None:
        """The options of the episode `name`, if it is open."""
        episode = self._open.get(name)
        return None if episode is None else episode.options

    def touch(self, name: str) -> Episode:
        """The open episode `name`, with its idle time reset."""
        if (episode := self._open.get(name)) is not None:
            self._open.move_to_end(name)
            episode.called_at = time.monotonic()
            return episode
        if name not in self._ended:
            reason = "there is no such episode, or it is from before a restart. Begin another."
            raise RequestError(404, "episode", reason)
        if self._ended[name] is _EXPIRED:
            reason = f"it expired after {self._idle_seconds:g} s with no call. Begin another."
            raise RequestError(410, "episode", reason)
        raise RequestError(409, "episode", "it has ended. Begin another.")

    def lookup_ended(self, name: str, call: EpisodeCall) -> State | None:
        """The original reply, if the episode has ended and `call` is a retry."""
        return None if (replies := self._ended.get(name)) is None else replies.lookup(call)

    def end(self, name: str, expired: bool = False) -> Episode:
        """Close an open episode."""
        episode = self._open.pop(name)
        self._ended[name] = _EXPIRED if expired else episode.replies.for_ended_episode()
        self._free_slots.append(episode.slot)
        if len(self._ended) > KEPT_ENDINGS:
            self._ended.popitem(last=False)
        return episode

    def expire(self) -> list[Episode]:
        """Close and return the episodes that have been idle for too long."""
        cutoff = time.monotonic() - self._idle_seconds
        expired = []
        while self._open:
            name, episode = next(iter(self._open.items()))
            if episode.called_at > cutoff:
                break
            expired.append(self.end(name, expired=True))
        return expired
