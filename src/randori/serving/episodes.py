"""The episodes that clients have open, and the memory of those that they have closed."""

import secrets
import time
from collections import OrderedDict
from dataclasses import dataclass, field

from randori.base.types import Array, State
from randori.experience.trails import Trail
from randori.serving.limits import KEPT_ENDINGS, KEPT_REPLIES
from randori.serving.refusal import Refusal

_EXPIRED = -2
_UNNUMBERED = -1


@dataclass(slots=True)
class Episode:
    """One life of one seat."""

    slot: int  # No other open episode has it.
    seat: int
    greedy: bool
    trail: Trail | None  # If it is learned from.
    memory: Array | None = None
    steps: int = 0
    called_at: float = field(default_factory=time.monotonic)
    replies: dict[tuple[type, int], State] = field(default_factory=dict)  # By route and number.
    floors: dict[type, int] = field(default_factory=dict)  # Each route's highest number so far.

    def earlier_reply(self, kind: type, step: int | None) -> State | None:
        """The first reply, if this call is a repeat."""
        if step is None or step > self.floors.get(kind, -1):
            return None
        if (kind, step) not in self.replies:
            raise Refusal(
                409,
                "step",
                f"this route has had number {self.floors[kind]}, and {step} is not among the "
                f"episode's last {KEPT_REPLIES} calls. Numbers must rise.",
            )
        return self.replies[kind, step]

    def remember(self, kind: type, step: int | None, reply: State) -> None:
        """Keep `reply` for a repeat of its call."""
        if step is not None:
            self.replies[kind, step], self.floors[kind] = reply, step
            if len(self.replies) > KEPT_REPLIES:
                del self.replies[next(iter(self.replies))]


class Episodes:
    """At most `most` are open. Names are random, so none outlives its server by mistake."""

    def __init__(self, most: int, idle_seconds: float) -> None:
        self._most, self._idle_seconds = most, idle_seconds
        self._open: OrderedDict[str, Episode] = OrderedDict()  # The longest idle comes first.
        self._over: OrderedDict[str, int] = OrderedDict()  # With the number of the call that ended.
        self._free_slots: list[int] = []

    def __len__(self) -> int:
        return len(self._open)

    def begin(self, seat: int, greedy: bool, trail: Trail | None) -> str:
        """The name of a new one."""
        if len(self) >= self._most:
            why = f"{self._most:,} are open, which is the limit. End some, or raise that."
            raise Refusal(429, "episodes", why)
        slot = self._free_slots.pop() if self._free_slots else len(self)
        self._open[name := secrets.token_hex(12)] = Episode(slot, seat, greedy, trail)
        return name

    def called(self, name: str) -> Episode:
        """An open one, which is now no longer idle."""
        if (episode := self._open.get(name)) is not None:
            self._open.move_to_end(name)
            episode.called_at = time.monotonic()
            return episode
        if name not in self._over:
            why = "there is no such episode, or it is from before a restart. Begin another."
            raise Refusal(404, "episode", why)
        if self._over[name] == _EXPIRED:
            why = f"it expired after {self._idle_seconds:g} s with no call. Begin another."
            raise Refusal(410, "episode", why)
        raise Refusal(409, "episode", "it has ended. Begin another.")

    def ended_by(self, name: str, step: int | None) -> bool:
        """Whether the end with this number has been taken already."""
        return step is not None and self._over.get(name) == step

    def end(self, name: str, step: int | None) -> Episode:
        """Close an open one."""
        episode, self._over[name] = self._open.pop(name), _UNNUMBERED if step is None else step
        self._free_slots.append(episode.slot)
        if len(self._over) > KEPT_ENDINGS:
            self._over.popitem(last=False)
        return episode

    def expire(self) -> list[Episode]:
        """Close those that have been idle for too long."""
        expired, since = [], time.monotonic() - self._idle_seconds
        while self._open and self._open[name := next(iter(self._open))].called_at <= since:
            expired.append(self.end(name, _EXPIRED))
        return expired
