"""The adapter for RLlib's `MultiAgentEnv` interface. RLlib is never imported."""

import functools
from collections.abc import Hashable, Mapping
from typing import Any

import gymnasium

from randori.base.errors import BrokenEnvError, brief
from randori.base.user_code import argument_names
from randori.envs.adapters.calls import attribute_of, checked_reset
from randori.envs.adapters.named_agents import NamedAgentsGame, are_dicts
from randori.envs.adapters.python_games import StepWriter
from randori.envs.adapters.values import as_flag

_ALL = "__all__"  # The key of the flags that end an episode.
_MAX_IDLE_STEPS = 10_000


def is_multi_agent(env: Any) -> bool:
    """Whether `env` has RLlib's methods for its agents' spaces, or dicts of spaces only."""
    if not isinstance(env, gymnasium.Env):
        return False
    core = env.unwrapped
    if _has_methods(core):
        return True
    has_dicts = isinstance(getattr(core, "action_spaces", None), Mapping)
    return has_dicts and getattr(env, "action_space", None) is None


def empty_config(source: Any) -> dict[str, Any]:
    """The argument that RLlib gives such a class when the user sets none. Others get nothing."""
    if not (isinstance(source, type) and _has_methods(source)):
        return {}
    return {name: {} for name in ("config", "env_config") if name in argument_names(source)}


def _has_methods(env: Any) -> bool:
    return hasattr(env, "get_action_space") and hasattr(env, "possible_agents")


class RLlibGame(NamedAgentsGame):
    """One copy of a `MultiAgentEnv`. The agents that are given an observation act next."""

    def start(self, seed: int, reseed: bool, writer: StepWriter) -> None:
        observations, infos = self._begin(seed, reseed)
        self._seen: set[Hashable] = set()  # The agents that have observed since joining.
        for agent in attribute_of(self._env, "agents") or ():
            self._seat(agent, writer)
        self._request_actions(observations, infos, set(), writer)
        self._step_while_idle(writer)

    def step(self, actions: dict[int, Any], writer: StepWriter) -> None:
        seats = self._seats.items()
        self._step({a: actions[seat] for a, seat in seats if seat in actions}, writer)
        self._step_while_idle(writer)

    def _step_while_idle(self, writer: StepWriter) -> None:
        for _ in range(_MAX_IDLE_STEPS):
            if not self._seats or writer.acting.any():
                return
            self._step({}, writer)
        raise BrokenEnvError(
            f"No agent was given an observation in {_MAX_IDLE_STEPS:,} steps. To end an episode, "
            f"set {_ALL!r} in `terminateds` or `truncateds`."
        )

    def _step(self, actions: dict[Hashable, Any], writer: StepWriter) -> None:
        result = self._env.step(actions)
        if not are_dicts(result, 5):
            raise BrokenEnvError(
                "A MultiAgentEnv's step() must return five dicts by agent (observations, rewards, "
                f"terminateds, truncateds, infos), not {brief(result)}."
            )
        observations, rewards, terminateds, truncateds, infos = result
        terminated = {agent for agent, flag in terminateds.items() if as_flag(flag)}
        truncated = {agent for agent, flag in truncateds.items() if as_flag(flag)}
        ended = terminated | truncated
        for agent, seat in list(self._seats.items()):
            writer.add_components(infos.get(agent), seat)
            writer.add_info(infos.get(agent), f"{agent}/")
            if agent not in ended and _ALL not in ended:
                continue
            # An agent's own flag comes before that of the episode.
            is_cut = agent not in terminated and (agent in truncated or _ALL not in terminated)
            final_obs = None
            if is_cut and agent in self._seen:
                final_obs = (
                    observations[agent] if agent in observations else writer.last_observation(seat)
                )
            self._seen.discard(agent)
            self._leave(agent, final_obs, infos.get(agent), writer)
        if _ALL not in ended:
            self._request_actions(observations, infos, ended, writer)
        for agent, reward in rewards.items():
            if (own := self._seats.get(agent, self._first._seat_numbers.get(agent))) is not None:
                writer.add_reward(own, reward)

    def _request_actions(
        self, observations: Any, infos: Any, ended: set[Hashable], writer: StepWriter
    ) -> None:
        for agent, observation in observations.items():
            if agent not in ended:
                self._seen.add(agent)
                self._request_action(agent, observation, infos.get(agent), writer)

    def _reset(self, seed: int | None) -> tuple[Any, Any]:
        result = checked_reset(self._env, seed)
        if not isinstance(result[0], Mapping):
            raise BrokenEnvError(
                "A MultiAgentEnv's reset() must return a dict of observations by agent, not "
                f"{brief(result[0])}."
            )
        return result

    @functools.cached_property
    def _agent_spaces(self) -> dict[Hashable, tuple[Any, Any]]:
        names = "possible_agents", "action_spaces", "agents", "_agent_ids"
        lists = (getattr(self._env.unwrapped, name, None) for name in names)
        agents = next(filter(None, lists), None) or self._reset(0)[0]
        if isinstance(agents, set):
            agents = sorted(agents, key=str)
        return {agent: self._spaces(agent) for agent in agents}

    def _spaces(self, agent: Hashable) -> tuple[Any, Any]:
        core = self._env.unwrapped
        if hasattr(core, "get_action_space"):
            return core.get_observation_space(agent), core.get_action_space(agent)
        return core.observation_spaces[agent], core.action_spaces[agent]
