"""Actors turn an environment and weights into experience."""

from dataclasses import dataclass
from typing import Generic, Protocol, TypeVar

from randori.base.types import State
from randori.envs.shape import Env
from randori.experience.rollout import Recorder, Rollout
from randori.experience.tally import Report, Tally
from randori.experience.watching import Measure
from randori.players.agent import Agent
from randori.players.table import Table

Experience_co = TypeVar("Experience_co", covariant=True)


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


class PolicyActor:
    """Plays every seat with `agent`, for `length` steps of each copy in a fragment."""

    def __init__(self, env: Env, agent: Agent, length: int, measure: Measure | None = None) -> None:
        self._agent, self._length = agent, length
        self._table = Table(env, [agent] * env.layout.seats)
        self._recorder = Recorder(env, 0, length, agent)
        self._tally = Tally(self._table, measure)

    def start(self, seed: int) -> None:
        self._table.reset(seed)
        self._recorder.restore(None)
        self._tally.restore(None)

    def load(self, weights: State) -> None:
        self._agent.restore(weights)

    def collect(self) -> Fragment[Rollout]:
        for _ in range(self._length):
            decisions = self._table.choose()
            for turn, choice in decisions:
                self._recorder.decide(turn, choice)
            self._recorder.observe(self._tally.advance(decisions))
        return Fragment(self._recorder.finish(self._table.step), self._tally.report())

    def state(self) -> State | None:
        if (table := self._table.state()) is None:
            return None
        return {"table": table, "recorder": self._recorder.state(), "tally": self._tally.state()}

    def restore(self, state: State) -> bool:
        if not self._table.restore(state["table"]):
            return False
        self._recorder.restore(state["recorder"])
        self._tally.restore(state["tally"])
        return True
