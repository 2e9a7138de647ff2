"""The adapters for PettingZoo's turn-based (AEC) and parallel environments."""

import abc
import collections
import copy
import functools
import math
import random
from collections.abc import Hashable, Iterator, Mapping
from typing import Any

import numpy as np

from randori.base.errors import BrokenEnvError, brief
from randori.envs.adapters.named_agents import NamedAgentsGame, are_dicts, changed_spaces
from randori.envs.adapters.python_games import MAX_SEATS, StepWriter, find_mask
from randori.envs.adapters.values import as_flag, as_reward

_PROBE_EPISODES, _PROBE_STEPS = 20, 200


class PettingZooGame(NamedAgentsGame):
    """A PettingZoo environment, in which each of `possible_agents` has a seat.

    Where there is no such list, random play shows which agents to expect, and one with a new name
    takes any free seat with its spaces.
    """

    @abc.abstractmethod
    def _play_randomly(self, seed: int) -> Iterator[None]:
        """Play an episode at random, yielding before each step."""

    @functools.cached_property
    def _agent_spaces(self) -> dict[Hashable, tuple[Any, Any]]:
        if hasattr(self._env, "possible_agents"):
            return {agent: self._spaces(agent) for agent in self._env.possible_agents}
        agent_spaces: dict[Hashable, tuple[Any, Any]] = {}
        for seed in range(_PROBE_EPISODES):
            met: dict[Hashable, tuple[Any, Any]] = {}
            for _ in zip(range(_PROBE_STEPS), self._play_randomly(seed), strict=False):
                for agent in (agent for agent in self._env.agents if agent not in met):
                    met[agent] = self._spaces(agent)
                    if agent_spaces.get(agent, met[agent]) != met[agent]:
                        raise changed_spaces(agent)
            # Enough seats of each kind for all that one episode showed.
            lacking = collections.Counter(map(repr, met.values()))
            lacking.subtract(map(repr, agent_spaces.values()))
            for agent, spaces in met.items():
                if (
                    agent not in agent_spaces
                    and lacking[repr(spaces)] > 0
                    and len(agent_spaces) < MAX_SEATS
                ):
                    agent_spaces[agent] = spaces
                    lacking[repr(spaces)] -= 1
        return agent_spaces

    def _spaces(self, agent: Hashable) -> tuple[Any, Any]:
        return self._env.observation_space(agent), self._env.action_space(agent)

    def _random_action(
        self, agent: Hashable, observation: Any, info: Any, rng: random.Random
    ) -> Any:
        space, mask = copy.deepcopy(self._env.action_space(agent)), find_mask(observation, info)
        space.seed(rng.getrandbits(31))
        return space.sample() if mask is None else space.sample(np.asarray(mask, np.int8))


class AECGame(PettingZooGame):
    """An AEC environment. A seat is paid what `last()` gives, which is for its previous action.

    Where it can be, that is paid as it is earned, so that a team can tell whose move it was for.
    If `last()` turns out to give the sum of all the agent's `rewards`, only the new part is paid.
    """

    _sums_rewards = True  # Until `last()` gives something that is no sum of `rewards`.

    def start(self, seed: int, reseed: bool, writer: StepWriter) -> None:
        self._begin(seed, reseed)
        self._prepaid: dict[Hashable, float] = {}  # Of what each agent's next `last()` will give.
        # The sums of each agent's `rewards`, since it last acted and since it joined.
        self._recent: dict[Hashable, float] = collections.defaultdict(float)
        self._total: dict[Hashable, float] = collections.defaultdict(float)
        self._advance_to_mover(writer, paying=False)

    def step(self, actions: dict[int, Any], writer: StepWriter) -> None:
        for action in actions.values():
            self._env.step(action)
        for agent, reward in getattr(self._env, "rewards", {}).items():
            if reward := as_reward(reward):
                self._recent[agent] += reward
                self._total[agent] += reward
        earned = getattr(self._env, "_cumulative_rewards", {})
        for agent in earned.keys() & self._seats.keys():
            owed = self._owed(agent, as_reward(earned[agent]))
            due = owed - self._prepaid.get(agent, 0.0)
            if due:
                writer.add_reward(self._seats[agent], due)
                self._prepaid[agent] = owed
        self._advance_to_mover(writer, paying=True)

    def _owed(self, agent: Hashable, stated: float) -> float:
        """What `agent` has earned since it last acted, if the environment says `stated`."""
        recent = self._recent[agent]
        if stated == recent or not self._sums_rewards or _agree(stated, recent):
            return stated
        return recent if _agree(stated, self._total[agent]) else stated

    def _settle(self, agent: Hashable, stated: float, writer: StepWriter) -> None:
        """Pay the rest of the reward that `last()` has `stated`."""
        owed = self._owed(agent, stated)
        if owed != stated:
            self.mistake = (
                f"last() and `rewards` disagree: last() gave {brief(agent)} {stated:g}, but it had "
                f"earned {owed:g} since its last action. Randori counts each reward once. In "
                "step(), set self._cumulative_rewards[agent] = 0 for the agent that acts."
            )
        if not _agree(owed, self._recent.pop(agent, 0.0)):
            self._sums_rewards = False
        writer.add_reward(self._seats[agent], owed - self._prepaid.pop(agent, 0.0))

    def _leave(self, agent: Hashable, final_obs: Any, info: Any, writer: StepWriter) -> None:
        for sums in (self._prepaid, self._recent, self._total):
            sums.pop(agent, None)
        super()._leave(agent, final_obs, info, writer)

    def _advance_to_mover(self, writer: StepWriter, paying: bool) -> None:
        """Step the agents that are finished, up to the next one that must act."""
        env = self._env
        for finished in range(10 * MAX_SEATS):
            agents = env.agents
            if self._seats.keys() != set(agents):
                for agent in self._seats.keys() - set(agents):  # It went without a last step.
                    self._leave(agent, None, None, writer)
                for agent in agents:
                    self._seat(agent, writer)
            if not agents:
                return
            agent = env.agent_selection
            observation, reward, terminated, truncated, info = env.last()
            terminated, truncated = as_flag(terminated), as_flag(truncated)
            if paying:
                self._settle(agent, as_reward(reward), writer)
                writer.add_components(info, self._seats[agent])
                writer.add_info(info, f"{agent}/")
            if not (terminated or truncated):
                self._request_action(agent, observation, info, writer)
                return
            if not paying:  # Nothing can be reported before the first step.
                return
            if not finished:
                # PettingZoo keeps the real next mover here while finished agents step first.
                due = getattr(getattr(env, "unwrapped", env), "_skip_agent_selection", None)
                writer.set_final_mover(self._seats.get(due, self._seats[agent]))
            self._leave(agent, None if terminated else observation, info, writer)
            env.step(None)
        raise BrokenEnvError(
            "A finished agent stays in `agents` for ever. Begin step() with: if the agent is "
            "terminated or truncated, return self._was_dead_step(action)."
        )

    def _reset(self, seed: int | None) -> tuple[Any, Any]:
        self._env.reset(seed=seed)
        return {}, self._env.infos

    def _play_randomly(self, seed: int) -> Iterator[None]:
        env, rng = self._env, random.Random(seed)
        self._reset(seed)
        while env.agents:
            yield
            agent, (observation, _, *endings, info) = env.agent_selection, env.last()
            env.step(
                None
                if any(map(as_flag, endings))
                else self._random_action(agent, observation, info, rng)
            )


class ParallelGame(PettingZooGame):
    """A parallel environment, in which every agent that is in play acts at every step."""

    def start(self, seed: int, reseed: bool, writer: StepWriter) -> None:
        observations, infos = self._begin(seed, reseed)
        for agent in self._env.agents:
            self._request_action(agent, _part(observations, agent), infos.get(agent), writer)

    def step(self, actions: dict[int, Any], writer: StepWriter) -> None:
        acted = dict(self._seats)
        result = self._env.step({agent: actions[seat] for agent, seat in acted.items()})
        if not are_dicts(result, 5):
            raise BrokenEnvError(
                "A parallel environment's step() must return five dicts by agent (observations, "
                f"rewards, terminations, truncations, infos), not {brief(result)}."
            )
        observations, rewards, terminations, truncations, infos = result
        present = set(self._env.agents)
        terminated = {agent for agent, flag in terminations.items() if as_flag(flag)}
        over = terminated | {agent for agent, flag in truncations.items() if as_flag(flag)}
        for agent, seat in acted.items():
            writer.add_reward(seat, rewards.get(agent, 0))
            writer.add_components(infos.get(agent), seat)
            writer.add_info(infos.get(agent), f"{agent}/")
            if agent in over or agent not in present:
                cut = agent in over and agent not in terminated
                final_obs = _part(observations, agent) if cut else None
                self._leave(agent, final_obs, infos.get(agent), writer)
        for agent in self._env.agents:
            if agent not in over:
                self._request_action(agent, _part(observations, agent), infos.get(agent), writer)
        for agent in rewards.keys() - acted.keys():  # It has just joined, or is already out.
            if (own := self._seats.get(agent, self._first._seat_numbers.get(agent))) is not None:
                writer.add_reward(own, rewards[agent])

    def _reset(self, seed: int | None) -> tuple[Any, Any]:
        result = self._env.reset(seed=seed)
        if not are_dicts(result, 2):
            raise BrokenEnvError(
                "A parallel environment's reset() must return two dicts by agent (observations, "
                f"infos), not {brief(result)}."
            )
        return result[0], result[1]

    def _play_randomly(self, seed: int) -> Iterator[None]:
        (observations, infos), env = self._reset(seed), self._env
        rng = random.Random(seed)
        while env.agents:
            yield
            actions = {
                a: self._random_action(a, observations[a], infos.get(a), rng) for a in env.agents
            }
            observations, *_, infos = env.step(actions)


def _agree(one: float, other: float) -> bool:
    return math.isclose(one, other, rel_tol=1e-4, abs_tol=1e-7)  # Sums may be in float32.


def _part(observations: Mapping[Hashable, Any], agent: Hashable) -> Any:
    if agent not in observations:
        raise BrokenEnvError(f"The environment gave no observation for {brief(agent)}.")
    return observations[agent]
