"""The server's core, which turns clients' calls into batched inference. It knows no HTTP."""

import contextlib
import logging
import threading
import traceback
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from randori.agents.agent import Agent
from randori.agents.legality import require_legal
from randori.agents.levels import player_with_options
from randori.agents.multi_policy import policies_of
from randori.agents.options import NO_OPTIONS, PlayerOptions
from randori.agents.player import ActInput, ActOutput, NamedPlayer, RemembersActions
from randori.base.errors import UsageError
from randori.base.types import State
from randori.envs.env import SeatGroup
from randori.maths.rng import Purpose, derive, spawn
from randori.nets.network import max_rows
from randori.players.scripts import RandomPlayer
from randori.players.user import UserPlayer
from randori.serving.episodes import Episode, EpisodeRegistry
from randori.serving.external_source import ExternalEnvSource
from randori.serving.json_codec import JsonCodec, packed, unpacked
from randori.serving.limits import KEPT_REPLIES, ServerLimits
from randori.serving.messages import Act, Call, End, EpisodeCall, Log, RequestError, Start

Reply: TypeAlias = State | RequestError

_ACTION_CALLS = Act, Log
_REPLY_BYTES = 400  # Roughly, besides its action.

log = logging.getLogger(__name__)


class NeedsLiveGame:
    """A stand-in for a player that cannot act on observations, such as `mcts`."""

    memory_size = 0

    def check_fit(self, group: SeatGroup) -> None:
        """It is never seated."""

    def choose(self, turn: ActInput) -> ActOutput:
        """It is never asked, since its episodes are refused."""
        raise NotImplementedError


class _ActionRequest(NamedTuple):
    """An `act` or a `log` that has been checked."""

    reply_index: int
    episode: Episode
    call: Act | Log
    observation: Any
    flat_mask: list[Any] | None
    action: Any  # The one that the client logged, or None.


class PolicyServer:
    """A runner for episodes that each go at their own pace.

    It holds each episode's hidden state, and gives `named_player` the waiting calls of each of
    `groups` as one batch. If there is a `source`, what is played is recorded there for a learner.

    Several threads may call it, though not with the same episode. Any may set `status`, or replace
    `named_player` with a player of the same spaces and memory size.
    """

    def __init__(
        self,
        named_player: NamedPlayer,
        groups: Sequence[SeatGroup],
        limits: ServerLimits,
        seed: int,
        source: ExternalEnvSource | None = None,
    ) -> None:
        self.named_player = named_player
        self.limits = limits
        self._source = source
        self.status: State = {}  # More fields for the health route.
        self.codecs = [JsonCodec(group) for group in groups]
        self._codec_of_seat = {seat: codec for codec in self.codecs for seat in codec.group.seats}
        action_size = max(sum(leaf.size for leaf in group.actions.leaves) for group in groups)
        episode_bytes = (
            KEPT_REPLIES * (_REPLY_BYTES + 32 * action_size) + 4 * named_player.player.memory_size
        )
        episode_bytes += source.row_bytes if source else 0
        self._episodes = EpisodeRegistry(limits.max_episodes(episode_bytes), limits.idle_seconds)
        self._seed = derive(seed, Purpose.PLAYERS)
        self._action_count = self._batch_count = 0
        self._lock = threading.Lock()  # It is free while the player chooses.

    @property
    def searches(self) -> bool:
        """Whether the player may be slow, since it searches from an observation alone."""
        player = self.named_player.player
        can_search = isinstance(player, Agent) and player.simulations is not None
        return can_search and not player.searches_real_rules  # type: ignore[attr-defined]

    def options_in(self, calls: Sequence[Call | RequestError]) -> frozenset[PlayerOptions | None]:
        """The options of the episodes that `calls` are of."""
        names = (call[0] for call in calls if not isinstance(call, RequestError))
        return frozenset(map(self._episodes.options_of, names))

    def health(self) -> State:
        """The body of the health route."""
        counts = {"actions": self._action_count, "batches": self._batch_count}
        queued = {} if self._source is None else {"queued_steps": self._source.queued}
        return {"status": "ok", "episodes": len(self._episodes), **counts, **queued, **self.status}

    def answer(self, calls: Sequence[Call | RequestError]) -> list[Reply]:
        """A reply to each of `calls`. The calls of one episode take effect in order."""
        replies: list[Any] = list(calls)
        # Asked once, so that no episode has a call refused and its next one taken.
        learner_is_behind = self._source is not None and self._source.is_full
        with self._lock:
            for round_calls in _rounds(calls):
                self._answer_round(round_calls, replies, learner_is_behind)
        return replies

    def expire(self) -> None:
        """Close idle episodes, as truncated."""
        with self._lock:
            for episode in self._episodes.expire():
                if self._source is not None and episode.buffer is not None:
                    self._source.close(episode.buffer, terminated=False)

    def _answer_round(
        self, calls: list[tuple[int, Call]], replies: list[Any], learner_is_behind: bool
    ) -> None:
        """Fill in the `replies` to `calls`, which are all of different episodes."""
        waiting: defaultdict[tuple[JsonCodec, bool, PlayerOptions], list[_ActionRequest]]
        waiting = defaultdict(list)
        for index, (name, call) in calls:
            result: State | _ActionRequest
            try:
                if isinstance(call, Start):
                    result = self._start(call)
                else:
                    result = self._continue_episode(index, name, call, learner_is_behind)
            except RequestError as error:
                replies[index] = error.with_traceback(None)
                continue
            if isinstance(result, _ActionRequest):
                episode = result.episode
                codec = self._codec_of_seat[episode.seat]
                waiting[codec, episode.greedy, episode.options].append(result)
            else:
                replies[index] = result

        for (codec, greedy, _), requests in waiting.items():
            # A script gains nothing from a batch, and one row's error must not spoil the others.
            is_script = not isinstance(self.named_player.player, Agent | RandomPlayer)
            has_images = any(leaf.image for leaf in codec.group.observations.leaves)
            batch_size = 1 if is_script else max_rows(has_images)
            for first in range(0, len(requests), batch_size):
                batch = requests[first : first + batch_size]
                for request, reply in zip(
                    batch, self._act(codec.group, greedy, batch), strict=True
                ):
                    replies[request.reply_index] = reply

    def _start(self, call: Start) -> State:
        seat = min(self._codec_of_seat) if call.seat is None else call.seat
        if seat not in self._codec_of_seat:
            raise RequestError(422, "seat", f"it must be one of {sorted(self._codec_of_seat)}.")
        source = self._source if call.train is not False else None
        if source is not None and call.greedy:
            raise RequestError(
                422, "greedy", "a learner needs sampled actions. Set `train` to false."
            )
        if isinstance(self.named_player.player, NeedsLiveGame):
            raise RequestError(422, "player", "it needs the whole position. Use /v1/move.")
        options = replace(call.options(self.limits.simulations), greedy=None)
        for option in options.given() if source is not None else ():
            raise RequestError(
                422, option, "a learner needs its own actions. Set `train` to false."
            )
        for option, value in options.given().items():
            try:
                player = player_with_options(
                    self.named_player.player, PlayerOptions(**{option: value})
                )
                player.check_fit(self._codec_of_seat[seat].group)
            except UsageError as error:
                raise RequestError(422, option, str(error)) from None
        greedy = self.named_player.greedy if call.greedy is None else call.greedy
        name, episode = self._episodes.begin(seat, greedy, options)
        episode.buffer = None if source is None else source.begin(seat)
        return {"episode": name}

    def _continue_episode(
        self, index: int, name: str, call: EpisodeCall, learner_is_behind: bool
    ) -> State | _ActionRequest:
        """The reply to a call within an episode, or a request if it needs the player."""
        if (cached := self._episodes.lookup_ended(name, call)) is not None:
            return cached
        episode = self._episodes.touch(name)
        if (cached := episode.replies.lookup(call)) is not None:
            return cached
        codec = self._codec_of_seat[episode.seat]
        buffer = episode.buffer
        if learner_is_behind and buffer is not None:
            raise RequestError(429, "queued_steps", "the learner is behind. Try again in a moment.")
        if isinstance(call, _ACTION_CALLS):
            return self._action_request(index, episode, call, codec)
        obs = codec.check("observation", call.observation) if isinstance(call, End) else None
        if self._source is not None and buffer is not None:
            buffer.add_reward(call.reward or 0.0)
            if isinstance(call, End):
                final_obs = packed(codec.group.observations, [obs]) if call.truncated else None
                self._source.close(buffer, not call.truncated, final_obs, episode.memory)
        episode.replies.store(call, {})
        if isinstance(call, End):
            self._episodes.end(name)
        return {}

    def _action_request(
        self, index: int, episode: Episode, call: Act | Log, codec: JsonCodec
    ) -> _ActionRequest:
        limit = self.limits.episode_steps
        if episode.steps >= limit:
            reason = (
                f"the episode has had {limit:,} actions, which is the limit. End it as truncated."
            )
            raise RequestError(413, "episode_steps", reason)
        obs = codec.check("observation", call.observation)
        flat_mask = codec.flat_mask(call.mask, obs)
        if isinstance(call, Log):
            action = codec.check_logged_action(call.action, flat_mask)
            return _ActionRequest(index, episode, call, obs, flat_mask, action)
        if flat_mask is None and codec.needs_mask:
            raise RequestError(422, "mask", "this policy needs one with every observation.")
        if flat_mask is not None and episode.buffer is not None and not codec.group.masked:
            raise RequestError(422, "mask", "the run's spaces have no masks. Leave it out.")
        return _ActionRequest(index, episode, call, obs, flat_mask, None)

    def _act(
        self, group: SeatGroup, greedy: bool, requests: list[_ActionRequest]
    ) -> Sequence[Reply]:
        """The replies to `requests`, from one call to the player."""
        name, served_player, _ = self.named_player
        # A multi-policy agent returns only actions, and a learner needs their log-probabilities.
        group_policies = (
            each for each in policies_of(served_player) if each.group.seats == group.seats
        )
        player = next(group_policies, served_player)
        if (options := requests[0].episode.options) != NO_OPTIONS:
            player = player_with_options(player, options)
        act_input = self._act_input(group, greedy, requests, player.memory_size)
        is_logged_action = np.array([each.action is not None for each in requests])
        self._action_count += len(requests)
        self._batch_count += 1
        try:
            if isinstance(player, UserPlayer) and not player.memory_size and is_logged_action.all():
                act_output = ActOutput(group.actions.zeros(len(is_logged_action)), act_input.memory)
            else:
                with self._unlocked():
                    act_output = player.choose(act_input)
                if act_output.samples is None:
                    require_legal(name, act_input, act_output.actions)
        except Exception as error:  # The user's own code, which no request should be able to stop.
            *_, at = traceback.extract_tb(error.__traceback__)
            log.warning("The policy failed in %s, line %s: %r", at.filename, at.lineno, error)
            failure = RequestError(500, "player", "it failed. See the server's log.")
            return [failure] * len(requests)
        is_finite = _finite_rows(group, act_output)
        memory = act_output.memory
        if is_logged_action.any():
            logged_actions = [each.action for each in requests if each.action is not None]
            act_output.actions[is_logged_action] = packed(group.actions, logged_actions)
            if isinstance(player, RemembersActions):
                memory = player.recall(memory, act_output.actions)

        replies: list[Reply] = []
        for row, action in enumerate(unpacked(group.actions, act_output.actions)):
            _, episode, call, *_ = requests[row]
            if not is_finite[row]:
                replies.append(
                    RequestError(422, "observation", "the network's output is not finite.")
                )
                continue
            reply = {"action": action} if isinstance(call, Act) else {}
            replies.append(reply)
            episode.replies.store(call, reply)
            episode.steps += 1
            if memory.size:
                episode.memory = memory[row].copy()
            if episode.buffer is not None:
                episode.buffer.add_reward(call.reward or 0.0)
        if self._source is not None and options == NO_OPTIONS:
            pairs = zip(requests, is_finite, strict=True)
            buffers = [each.episode.buffer if kept else None for each, kept in pairs]
            self._source.record(buffers, act_input, act_output, is_logged_action, served_player)
        return replies

    @contextlib.contextmanager
    def _unlocked(self) -> Iterator[None]:
        self._lock.release()
        try:
            yield
        finally:
            self._lock.acquire()

    def _act_input(
        self, group: SeatGroup, greedy: bool, requests: list[_ActionRequest], memory_size: int
    ) -> ActInput:
        memory = np.zeros((len(requests), memory_size), np.float32)
        masked = group.masked or any(each.flat_mask is not None for each in requests)
        masks = np.ones((len(requests), group.actions.edges[-1]), bool) if masked else None
        for row, each in enumerate(requests):
            if each.episode.memory is not None:
                memory[row] = each.episode.memory
            if masks is not None and each.flat_mask is not None:
                masks[row] = each.flat_mask
        return ActInput(
            group=group,
            copies=np.array([each.episode.slot for each in requests]),
            seats=np.array([each.episode.seat for each in requests]),
            observations=packed(group.observations, [each.observation for each in requests]),
            masks=masks,
            memory=memory,
            streams=spawn(self._seed, len(requests), self._action_count),
            greedy=greedy,
        )


def _rounds(calls: Sequence[Call | RequestError]) -> list[list[tuple[int, Call]]]:
    """The valid calls with their indices, split so that round n has each episode's nth call."""
    rounds: list[list[tuple[int, Call]]] = []
    counts: dict[str, int] = {}
    for index, call in enumerate(calls):
        if isinstance(call, RequestError):
            continue
        name = call[0]
        number = counts.get(name, 0) if name else 0  # A start has no episode yet.
        counts[name] = number + 1
        if number == len(rounds):
            rounds.append([])
        rounds[number].append((index, call))
    return rounds


def _finite_rows(group: SeatGroup, act_output: ActOutput) -> list[bool]:
    """[row] whether all that the player gave is finite."""
    is_finite = np.asarray(np.isfinite(act_output.memory).all(axis=1))
    if act_output.log_probs is not None:
        is_finite &= np.isfinite(act_output.log_probs)
    for _, rows in group.actions.find_invalid(act_output.actions):
        is_finite &= ~rows
    return list(is_finite.tolist())
