"""PettingZoo's turn-based and parallel environments, as matches."""

import abc
import collections
import copy
import functools
import random
from collections.abc import Hashable, Iterator, Mapping
from typing import Any

import numpy as np

from randori.base.errors import BrokenEnvError, brief
from randori.base.types import Array
from randori.envs import components, masks
from randori.envs.calls import as_picture, as_text, layers_of, one_number
from randori.envs.matches import MOST_SEATS, Match, Slate, find_mask, grouped, hidden_by, with_state
from randori.envs.shape import Layout
from randori.envs.teams import as_declared

_SCOUTED_EPISODES, _SCOUTED_STEPS = 20, 200


class ZooMatch(Match):
    """Each of `possible_agents` has a seat. `first` is the match that found the seats.

    Where there is no such list, random play shows which agents to expect, and one with a new name
    takes any free seat with its spaces.
    """

    def __init__(self, env: Any, first: "ZooMatch | None" = None) -> None:
        self._env, self.metadata = env, getattr(env, "metadata", {})
        self.parts = layers_of(env)
        self._first = first or self
        self._seats: dict[Hashable, int] = {}  # Of the agents that are in play.
        self._masking: set[Hashable] = set()  # The agents that have given a mask in this life.

    def layout(self) -> Layout:
        infos = self._reset(0)[1].values()
        aside = any(find_mask(info) is not None for info in infos)
        roll = self._roll
        groups, names = grouped(list(roll.values()), aside), tuple(map(str, roll))
        if not hasattr(self._env, "possible_agents"):  # Finding the seats played episodes out.
            self._reset(0)
        hidden = hidden_by(self._env, len(names))
        layout = Layout(groups, names, hidden, components=components.declared_by(self._env))
        layout = with_state(layout, self._env, getattr(self._env, "state", None))
        return as_declared(layout, self._env)

    def state(self) -> Any:
        return self._env.state()

    def text(self, seat: int | None) -> str | None:
        return as_text(self._env)

    def picture(self) -> Array:
        return as_picture(self._env.render)

    @abc.abstractmethod
    def _reset(self, seed: int | None) -> tuple[Mapping[Hashable, Any], Mapping[Hashable, Any]]:
        """Reset, and return any observations and the infos."""

    @abc.abstractmethod
    def _wander(self, seed: int) -> Iterator[None]:
        """Play an episode at random, yielding before each step."""

    @functools.cached_property
    def _roll(self) -> dict[Hashable, tuple[Any, Any]]:
        """The agent that each seat is for, with its spaces."""
        if hasattr(self._env, "possible_agents"):
            return {agent: self._spaces(agent) for agent in self._env.possible_agents}
        roll: dict[Hashable, tuple[Any, Any]] = {}
        for seed in range(_SCOUTED_EPISODES):
            met: dict[Hashable, tuple[Any, Any]] = {}
            for _ in zip(range(_SCOUTED_STEPS), self._wander(seed), strict=False):
                for agent in (agent for agent in self._env.agents if agent not in met):
                    met[agent] = self._spaces(agent)
                    if roll.get(agent, met[agent]) != met[agent]:
                        raise _changed_spaces(agent)
            # Enough seats of each kind for all that one episode showed.
            lacking = collections.Counter(map(repr, met.values()))
            lacking.subtract(map(repr, roll.values()))
            for agent, spaces in met.items():
                if agent not in roll and lacking[repr(spaces)] > 0 and len(roll) < MOST_SEATS:
                    roll[agent] = spaces
                    lacking[repr(spaces)] -= 1
        return roll

    @functools.cached_property
    def _numbers(self) -> dict[Hashable, int]:
        return {agent: seat for seat, agent in enumerate(self._roll)}

    def _spaces(self, agent: Hashable) -> tuple[Any, Any]:
        return self._env.observation_space(agent), self._env.action_space(agent)

    def _any_action(self, agent: Hashable, observation: Any, info: Any, draw: random.Random) -> Any:
        space, mask = copy.deepcopy(self._env.action_space(agent)), find_mask(observation, info)
        space.seed(draw.getrandbits(31))
        return space.sample() if mask is None else space.sample(np.asarray(mask, np.int8))

    def _begin(self, seed: int, reseed: bool) -> tuple[Any, Any]:
        self._seats, self._masking = {}, set()
        return self._reset(seed >> 22 if reseed else None)

    def _seat(self, agent: Hashable, slate: Slate) -> int:
        """The seat of an agent that is in play, which may be new."""
        if agent not in self._seats:
            seat, taken = self._first._numbers.get(agent), set(self._seats.values())
            listed = hasattr(self._env, "possible_agents")
            if seat is None or seat in taken or not listed:
                free = (
                    other
                    for other, spaces in enumerate(self._first._roll.values())
                    if other not in taken and spaces == self._spaces(agent)
                )
                if (seat := min(free, key=lambda other: other != seat, default=None)) is None:
                    raise BrokenEnvError(
                        f"The agent {brief(agent)} joined, and there is no seat for it. List every "
                        "agent that can appear in the environment's `possible_agents`."
                    )
            self._seats[agent], slate.alive[seat] = seat, True
        return self._seats[agent]

    def _ask(self, agent: Hashable, observation: Any, info: Any, slate: Slate) -> None:
        if (mask := find_mask(observation, info)) is not None:
            self._masking.add(agent)
        elif agent in self._masking:
            masks.from_info(info)  # Raises.
        seat = self._seat(agent, slate)
        try:
            slate.ask(seat, observation, mask)
        except BrokenEnvError:
            if self._spaces(agent) != list(self._first._roll.values())[seat]:
                raise _changed_spaces(agent) from None
            raise

    def _leave(self, agent: Hashable, cut_at: Any, info: Any, slate: Slate) -> None:
        self._masking.discard(agent)
        slate.end(self._seats.pop(agent), cut_at, find_mask(cut_at, info))


class TurnsMatch(ZooMatch):
    """An AEC environment. A seat is paid what `last()` gives, which is for its previous action.

    Where it can be, that is paid as it is earned, so that a team can tell whose move it was for.
    """

    def start(self, seed: int, reseed: bool, slate: Slate) -> None:
        self._begin(seed, reseed)
        self._advanced: dict[Hashable, float] = {}  # Of what each agent's next `last()` will give.
        self._go_on(slate, paying=False)

    def step(self, actions: dict[int, Any], slate: Slate) -> None:
        for action in actions.values():
            self._env.step(action)
        earned = getattr(self._env, "_cumulative_rewards", {})
        for agent in earned.keys() & self._seats.keys():
            if due := one_number(earned[agent]) - self._advanced.get(agent, 0.0):
                slate.pay(self._seats[agent], due)
                self._advanced[agent] = one_number(earned[agent])
        self._go_on(slate, paying=True)

    def _go_on(self, slate: Slate, paying: bool) -> None:
        """See off the agents that are finished, up to the next one that must act."""
        env = self._env
        for finished in range(10 * MOST_SEATS):
            agents = env.agents
            if self._seats.keys() != set(agents):
                for agent in self._seats.keys() - set(agents):  # It went without a last step.
                    self._leave(agent, None, None, slate)
                    self._advanced.pop(agent, None)
                for agent in agents:
                    self._seat(agent, slate)
            if not agents:
                return
            agent = env.agent_selection
            observation, reward, terminated, truncated, info = env.last()
            if paying:
                slate.pay(self._seats[agent], one_number(reward) - self._advanced.pop(agent, 0.0))
                slate.itemise(info, self._seats[agent])
                slate.note(info, f"{agent}/")
            if not (terminated or truncated):
                self._ask(agent, observation, info, slate)
                return
            if not paying:  # Nothing can be reported before the first step.
                return
            if not finished:
                # PettingZoo keeps the real next mover here while finished agents step first.
                due = getattr(getattr(env, "unwrapped", env), "_skip_agent_selection", None)
                slate.cut_in_turn_of(self._seats.get(due, self._seats[agent]))
            self._leave(agent, None if terminated else observation, info, slate)
            env.step(None)
        raise BrokenEnvError(
            "A finished agent stays in `agents` for ever. Begin step() with: if the agent is "
            "terminated or truncated, return self._was_dead_step(action)."
        )

    def _reset(self, seed: int | None) -> tuple[Any, Any]:
        self._env.reset(seed=seed)
        return {}, self._env.infos

    def _wander(self, seed: int) -> Iterator[None]:
        env, draw = self._env, random.Random(seed)
        self._reset(seed)
        while env.agents:
            yield
            agent, (observation, _, *endings, info) = env.agent_selection, env.last()
            env.step(None if any(endings) else self._any_action(agent, observation, info, draw))


class ParallelMatch(ZooMatch):
    """A parallel environment, in which every agent that is in play acts at every step."""

    def start(self, seed: int, reseed: bool, slate: Slate) -> None:
        observations, infos = self._begin(seed, reseed)
        for agent in self._env.agents:
            self._ask(agent, _part(observations, agent), infos.get(agent), slate)

    def step(self, actions: dict[int, Any], slate: Slate) -> None:
        acted = dict(self._seats)
        result = self._env.step({agent: actions[seat] for agent, seat in acted.items()})
        if not _are_dicts(result, 5):
            raise BrokenEnvError(
                "A parallel environment's step() must return five dicts by agent (observations, "
                f"rewards, terminations, truncations, infos), not {brief(result)}."
            )
        observations, rewards, terminations, truncations, infos = result
        present = set(self._env.agents)
        over = {a for flags in (terminations, truncations) for a, flag in flags.items() if flag}
        for agent, seat in acted.items():
            slate.pay(seat, rewards.get(agent, 0))
            slate.itemise(infos.get(agent), seat)
            slate.note(infos.get(agent), f"{agent}/")
            if agent in over or agent not in present:
                cut = truncations.get(agent) and not terminations.get(agent)
                cut_at = _part(observations, agent) if cut else None
                self._leave(agent, cut_at, infos.get(agent), slate)
        for agent in self._env.agents:
            if agent not in over:
                self._ask(agent, _part(observations, agent), infos.get(agent), slate)
        for agent in rewards.keys() - acted.keys():  # It has just joined, or is already out.
            if (own := self._seats.get(agent, self._first._numbers.get(agent))) is not None:
                slate.pay(own, rewards[agent])

    def _reset(self, seed: int | None) -> tuple[Any, Any]:
        result = self._env.reset(seed=seed)
        if not _are_dicts(result, 2):
            raise BrokenEnvError(
                "A parallel environment's reset() must return two dicts by agent (observations, "
                f"infos), not {brief(result)}."
            )
        return result[0], result[1]

    def _wander(self, seed: int) -> Iterator[None]:
        (observations, infos), env = self._reset(seed), self._env
        draw = random.Random(seed)
        while env.agents:
            yield
            actions = {
                a: self._any_action(a, observations[a], infos.get(a), draw) for a in env.agents
            }
            observations, *_, infos = env.step(actions)


def _changed_spaces(agent: Hashable) -> BrokenEnvError:
    return BrokenEnvError(
        f"The spaces of the agent {brief(agent)} change from one episode to another, so no policy "
        "could fit it. Keep them at their largest, and pad or mask what is not in use."
    )


def _are_dicts(result: Any, count: int) -> bool:
    return isinstance(result, tuple) and [isinstance(r, Mapping) for r in result] == [True] * count


def _part(observations: Mapping[Hashable, Any], agent: Hashable) -> Any:
    if agent not in observations:
        raise BrokenEnvError(f"The environment gave no observation for {brief(agent)}.")
    return observations[agent]
