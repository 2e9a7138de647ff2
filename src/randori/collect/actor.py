"""Actors turn an environment and weights into experience."""

from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any, Generic, Protocol, TypeAlias, TypeVar

import numpy as np

from randori.agents.multi_policy import policies_in
from randori.agents.network_config import NetworkConfig
from randori.agents.player import NamedPlayer
from randori.agents.policy import Policy
from randori.base.errors import UsageError
from randori.base.types import State
from randori.collect.episode_stats import EpisodeTracker, Report
from randori.collect.lineups import fitting, sides_against
from randori.collect.openings import Openings
from randori.collect.runner import Decision, EnvRunner
from randori.collect.teacher import WithTeacher
from randori.collect.user_metrics import MetricsFn
from randori.envs.env import Env, EnvSpec, SeatGroup, Step
from randori.envs.reward_components import RewardWeights
from randori.maths.rng import Purpose, derive, spawn

Experience_co = TypeVar("Experience_co", covariant=True)
# A teacher's name, or None for the agent in training; and the number of one of its policies.
PolicyKey: TypeAlias = tuple[str | None, int]


class Inference(Protocol):
    """A service that holds the weights, so that an actor need not."""

    def policy(self, key: PolicyKey, group: SeatGroup, design: NetworkConfig) -> Policy:
        """What stands in for the policy with this `key`."""


@dataclass(frozen=True)
class Context:
    """What the user has given an actor, besides its environment and settings."""

    measure: MetricsFn | None = None  # Their metrics function.
    opponent: NamedPlayer | None = None
    _: KW_ONLY
    inference: Inference | None = None  # With this, the actor is never given weights.
    teacher: Sequence[NamedPlayer] = ()  # Its policies, or else the one player.


@dataclass(frozen=True)
class Fragment(Generic[Experience_co]):
    """One unit of an actor's work. It shares no array with the actor."""

    experience: Experience_co  # For the learner.
    report: Report  # For the metrics.


class Actor(Protocol[Experience_co]):
    """Plays and records. All that goes in or out is plain data, so it can live anywhere."""

    def start(self, seed: int) -> None:
        """Drop any episodes in progress and begin new ones."""

    def load(self, weights: State) -> None:
        """Act with the learner's `weights` from now on."""

    def collect(self) -> Fragment[Experience_co]:
        """Play on for one fragment."""

    def state(self) -> State | None:
        """Play as it stands between fragments, or None if that cannot be restored."""

    def restore(self, state: State) -> bool:
        """Continue from `state` in place of `start` if possible, and say whether it was."""


class RunsTasks(Protocol):
    """An actor that does its learner's errands, if the learner has any."""

    def assign(self, actor_task: Any) -> None:
        """Do `errand` with the next fragment, and put what comes of it in the experience."""


def require_opponent(seats: Sequence[int] | None, context: Context) -> None:
    """Refuse a choice of `seats` that leaves the others empty."""
    if seats is not None and context.opponent is None:
        raise UsageError("`seats` leaves the other seats to an opponent. Give --opponent too.")


class TrajectoryWriter(Protocol):
    """Writes down what some policies decide, and what comes of it."""

    def decide(self, decisions: Sequence[Decision]) -> None:
        """These are about to be applied. Each entrant is a policy's number."""

    def observe(self, step: Step) -> None:
        """They have been."""

    def finish(self, step: Step) -> Any:
        """The experience up to `step`. It shares no array with the scribe."""

    def state(self) -> State:
        """What it holds back for later experience."""

    def fits(self, state: State) -> bool:
        """Whether `state` can be restored."""

    def restore(self, state: State | None, step: Step) -> None:
        """Continue from `state`, or from nothing, with play standing at `step`."""


class PolicyActor:
    """Plays `policies` for `length` steps of each copy in a fragment, which `scribe` records.

    They fill every seat, unless there is an opponent. Then they take `seats`, or else one team of
    `layout` or one seat at a time, and the next in each episode.

    Up to `opening` steps at the start of each episode are random, and are not recorded.
    """

    def __init__(
        self,
        env: Env,
        layout: EnvSpec,
        policies: Sequence[Policy],
        writer: TrajectoryWriter,
        length: int,
        context: Context,
        *,
        seats: Sequence[int] | None = None,
        opening: int = 0,
        reward_weights: Mapping[str, float] | None = None,
    ) -> None:
        self._policies, self._writer, self._length = policies, writer, length
        self._weigh, teacher = RewardWeights(env.layout, reward_weights or {}), context.teacher
        named_players = [
            NamedPlayer("in training", WithTeacher(p, teacher) if teacher else p) for p in policies
        ]
        lineups = np.full((1, env.layout.seats), len(policies))
        for number, policy in enumerate(policies):
            lineups[:, policy.group.seats] = number
        if context.opponent is not None:
            named_players.append(context.opponent)
            own = sides_against(layout, context.opponent, seats)
            lineups = fitting(env.layout, named_players, np.where(own, lineups, len(policies)))
        self._table = EnvRunner(env, named_players, lineups)
        self._opening, self._openings = opening, Openings(self._table)
        self._tally = EpisodeTracker(self._table, context.measure, own=len(policies))

    def start(self, seed: int) -> None:
        self._table.reset(seed)
        openings = self._openings
        openings.streams.flat[:] = spawn(derive(seed, Purpose.OPENINGS), openings.streams.size)
        openings.draw_lengths(np.arange(len(openings.left)), self._opening)
        self._writer.restore(None, self._table.step)
        self._tally.restore(None)

    def begin_task(self) -> None:
        """The environment has changed in mid-episode. Tell a scribe that wants to know."""
        getattr(self._writer, "begin_task", lambda: None)()

    def load(self, weights: State) -> None:
        for policy, state in zip(self._policies, policies_in(weights), strict=True):
            policy.restore(state)

    def collect(self) -> Fragment[Any]:
        writer, own = self._writer, len(self._policies)
        for _ in range(self._length):
            decisions = self._table.choose()
            if self._opening:
                decisions = self._openings.apply(decisions)
            writer.decide([each for each in decisions if each.named_player < own])
            self._tally.decide(decisions)
            step = self._table.advance()
            self._tally.observe(step)
            writer.observe(self._weigh(step))
            if self._opening:
                self._openings.draw_lengths(step.finished.nonzero()[0], self._opening)
        return Fragment(writer.finish(self._table.step), self._tally.report())

    def state(self) -> State | None:
        if (table := self._table.state()) is None:
            return None
        return {
            "table": table,
            "scribe": self._writer.state(),
            "tally": self._tally.state(),
            "openings": self._openings.state(),
            **self._weigh.state(),
        }

    def restore(self, state: State) -> bool:
        if not self._weigh.is_as_in(state):
            return False
        if not (self._writer.fits(state["scribe"]) and self._table.restore(state["table"])):
            return False
        self._writer.restore(state["scribe"], self._table.step)
        self._tally.restore(state["tally"])
        self._openings.restore(state["openings"])
        return True
