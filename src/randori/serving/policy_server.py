"""Answers calls, with one call to the player for all that ask for actions together."""

import logging
import traceback
from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from randori.agents.legality import require_legal
from randori.agents.multi_policy import policies_of
from randori.agents.player import ActInput, ActOutput, NamedPlayer, RemembersActions
from randori.base.types import State
from randori.envs.env import SeatGroup
from randori.maths.rng import Purpose, derive, spawn
from randori.nets.network import max_rows
from randori.players.user import UserPlayer
from randori.serving.episodes import Episode, Episodes
from randori.serving.errors import RequestError
from randori.serving.external_source import ExternalEnvSource
from randori.serving.json_codec import JsonCodec, packed, unpacked
from randori.serving.limits import KEPT_REPLIES, ServerLimits
from randori.serving.messages import Act, Call, End, Log, Move, Start

Reply: TypeAlias = State | RequestError

_ASKING = Act, Log
_REPLY_BYTES = 400  # Roughly, besides its action.

log = logging.getLogger(__name__)


class _ActionRequest(NamedTuple):
    """An `act` or a `log` that has been checked."""

    place: int  # Among the replies.
    episode: Episode
    call: Act | Log
    observation: Any
    legal: list[Any] | None
    action: Any  # The caller's own, or None.


class PolicyServer:
    """Serves `entrant` in the seats of `groups`, and gives any `inbox` what is played.

    One thread calls it. Another may replace `entrant` with one of the same form, or set `news`.
    """

    def __init__(
        self,
        named_player: NamedPlayer,
        groups: Sequence[SeatGroup],
        limits: ServerLimits,
        seed: int,
        inbox: ExternalEnvSource | None = None,
    ) -> None:
        self.named_player, self.limits, self._inbox = named_player, limits, inbox
        self.news: State = {}  # For the health route.
        self.codecs = [JsonCodec(group) for group in groups]
        self._wire_of = {seat: wire for wire in self.codecs for seat in wire.group.seats}
        numbers = max(sum(leaf.size for leaf in group.actions.leaves) for group in groups)
        held = KEPT_REPLIES * (_REPLY_BYTES + 32 * numbers) + 4 * named_player.player.memory_size
        held += inbox.row_bytes if inbox else 0
        self._episodes = Episodes(limits.max_episodes(held), limits.idle_seconds)
        self._seed = derive(seed, Purpose.PLAYERS)
        self._actions = self._batches = 0

    def health(self) -> State:
        """How it stands."""
        counts = {"actions": self._actions, "batches": self._batches}
        queued = {} if self._inbox is None else {"queued_steps": self._inbox.queued}
        return {"status": "ok", "episodes": len(self._episodes), **counts, **queued, **self.news}

    def answer(self, calls: Sequence[Call | RequestError]) -> list[Reply]:
        """A reply to each. The calls of one episode take effect in order."""
        replies: list[Any] = list(calls)
        # Asked once, so that no episode has a call refused and its next one taken.
        swamped = self._inbox is not None and self._inbox.is_full
        rounds: list[list[tuple[int, Call]]] = []
        taken: dict[str, int] = {}
        for place, call in enumerate(calls):
            if not isinstance(call, RequestError):
                taken[call[0]] = number = taken.get(call[0], -1) + 1 if call[0] else 0
                rounds += [[]] * (number == len(rounds))
                rounds[number].append((place, call))
        for each in rounds:
            self._take_round(each, replies, swamped)
        return replies

    def expire(self) -> None:
        """Close idle episodes, as cut short."""
        for episode in self._episodes.expire():
            if self._inbox is not None and episode.trail is not None:
                self._inbox.close(episode.trail, terminated=False)

    def _take_round(self, calls: list[tuple[int, Call]], replies: list[Any], swamped: bool) -> None:
        """No episode has two of `calls`."""
        lots: defaultdict[tuple[JsonCodec, bool], list[_ActionRequest]] = defaultdict(list)
        for place, (name, call) in calls:
            try:
                found = (
                    self._start(call)
                    if isinstance(call, Start)
                    else self._move(place, name, call, swamped)
                )
            except RequestError as refusal:
                replies[place] = refusal.with_traceback(None)
                continue
            if isinstance(found, _ActionRequest):
                lots[self._wire_of[found.episode.seat], found.episode.greedy].append(found)
            else:
                replies[place] = found
        for (wire, greedy), lot in lots.items():
            # A script gains nothing from a batch, and one row's error must not spoil the others.
            images = any(leaf.image for leaf in wire.group.observations.leaves)
            size = 1 if isinstance(self.named_player.player, UserPlayer) else max_rows(images)
            for questions in (lot[first : first + size] for first in range(0, len(lot), size)):
                decided = self._decide(wire.group, greedy, questions)
                for question, reply in zip(questions, decided, strict=True):
                    replies[question.place] = reply

    def _start(self, call: Start) -> State:
        seat = min(self._wire_of) if call.seat is None else call.seat
        if seat not in self._wire_of:
            raise RequestError(422, "seat", f"the player has seats {sorted(self._wire_of)}.")
        inbox = self._inbox if call.train is not False else None
        if inbox is not None and call.greedy:
            raise RequestError(
                422, "greedy", "a learner needs sampled actions. Set `train` to false."
            )
        greedy = self.named_player.greedy if call.greedy is None else call.greedy
        name, episode = self._episodes.begin(seat, greedy)
        episode.trail = None if inbox is None else inbox.begin(seat)
        return {"episode": name}

    def _move(self, place: int, name: str, call: Move, swamped: bool) -> State | _ActionRequest:
        if (earlier := self._episodes.last_reply(name, call)) is not None:
            return earlier
        episode = self._episodes.called(name)
        if (earlier := episode.replies.earlier(call)) is not None:
            return earlier
        wire, trail = self._wire_of[episode.seat], episode.trail
        if swamped and trail is not None:
            raise RequestError(429, "queued_steps", "the learner is behind. Try again in a moment.")
        if isinstance(call, _ASKING):
            return self._question(place, episode, call, wire)
        seen = wire.check("observation", call.observation) if isinstance(call, End) else None
        if self._inbox is not None and trail is not None:
            trail.pay(call.reward or 0.0)
            if isinstance(call, End):
                last = packed(wire.group.observations, [seen]) if call.truncated else None
                self._inbox.close(trail, not call.truncated, last, episode.memory)
        episode.replies.keep(call, {})
        if isinstance(call, End):
            self._episodes.end(name)
        return {}

    def _question(
        self, place: int, episode: Episode, call: Act | Log, wire: JsonCodec
    ) -> _ActionRequest:
        if episode.steps >= (most := self.limits.episode_steps):
            why = f"the episode has had {most:,} actions, which is the limit. End it as truncated."
            raise RequestError(413, "episode_steps", why)
        seen = wire.check("observation", call.observation)
        legal = wire.legal(call.mask, seen)
        if isinstance(call, Log):
            return _ActionRequest(
                place, episode, call, seen, legal, wire.chosen(call.action, legal)
            )
        if legal is None and wire.needs_mask:
            raise RequestError(422, "mask", "this player needs one with every observation.")
        if legal is not None and episode.trail is not None and not wire.group.masked:
            raise RequestError(422, "mask", "the run's spaces have no masks. Leave it out.")
        return _ActionRequest(place, episode, call, seen, legal, None)

    def _decide(
        self, group: SeatGroup, greedy: bool, questions: list[_ActionRequest]
    ) -> Sequence[Reply]:
        name, whole, _ = self.named_player
        # A squad would pass on only the actions, and a learner needs the draws behind them.
        own = (each for each in policies_of(whole) if each.group.seats == group.seats)
        player = next(own, whole)
        turn = self._turn(group, greedy, questions, player.memory_size)
        shown = np.array([each.action is not None for each in questions])
        self._actions, self._batches = self._actions + len(questions), self._batches + 1
        try:
            if isinstance(player, UserPlayer) and not player.memory_size and shown.all():
                choice = ActOutput(group.actions.zeros(len(shown)), turn.memory)
            elif (choice := player.choose(turn)).samples is None:
                require_legal(name, turn, choice.actions)
        except Exception as error:  # The user's own code, which no request should be able to stop.
            *_, at = traceback.extract_tb(error.__traceback__)
            log.warning("The player failed in %s, line %s: %r", at.filename, at.lineno, error)
            return [RequestError(500, "player", "it failed. See the server's log.")] * len(
                questions
            )
        usable, memory = _usable(group, choice), choice.memory
        if shown.any():
            theirs = [each.action for each in questions if each.action is not None]
            choice.actions[shown] = packed(group.actions, theirs)
            if isinstance(player, RemembersActions):
                memory = player.recall(memory, choice.actions)

        replies: list[Reply] = []
        for row, action in enumerate(unpacked(group.actions, choice.actions)):
            _, episode, call, *_ = questions[row]
            if not usable[row]:
                replies.append(RequestError(422, "observation", "the network overflows on it."))
                continue
            replies.append(reply := {"action": action} if isinstance(call, Act) else {})
            episode.replies.keep(call, reply)
            episode.steps += 1
            if memory.size:
                episode.memory = memory[row].copy()
            if episode.trail is not None:
                episode.trail.pay(call.reward or 0.0)
        if self._inbox is not None:
            pairs = zip(questions, usable, strict=True)
            trails = [each.episode.trail if kept else None for each, kept in pairs]
            self._inbox.record(trails, turn, choice, shown, whole)
        return replies

    def _turn(
        self, group: SeatGroup, greedy: bool, questions: list[_ActionRequest], size: int
    ) -> ActInput:
        memory = np.zeros((len(questions), size), np.float32)
        masked = group.masked or any(each.legal is not None for each in questions)
        masks = np.ones((len(questions), group.actions.edges[-1]), bool) if masked else None
        for row, each in enumerate(questions):
            if each.episode.memory is not None:
                memory[row] = each.episode.memory
            if masks is not None and each.legal is not None:
                masks[row] = each.legal
        return ActInput(
            group=group,
            copies=np.array([each.episode.slot for each in questions]),
            seats=np.array([each.episode.seat for each in questions]),
            observations=packed(group.observations, [each.observation for each in questions]),
            masks=masks,
            memory=memory,
            streams=spawn(self._seed, len(questions), self._actions),
            greedy=greedy,
        )


def _usable(group: SeatGroup, choice: ActOutput) -> list[bool]:
    """[row] whether all that the player gave is finite."""
    usable = np.asarray(np.isfinite(choice.memory).all(axis=1))
    if choice.log_probs is not None:
        usable &= np.isfinite(choice.log_probs)
    for _, rows in group.actions.find_invalid(choice.actions):
        usable &= ~rows
    return list(usable.tolist())
