"""The base of the PettingZoo and RLlib adapters, whose agents have names, and come and go."""

import abc
import functools
from collections.abc import Hashable, Mapping
from typing import Any

from randori.base.errors import BrokenEnvError, brief
from randori.base.types import Array
from randori.envs import masks, reward_components
from randori.envs.adapters.calls import as_picture, as_text, layers_of
from randori.envs.adapters.python_games import (
    PythonGame,
    StepWriter,
    find_mask,
    hidden_by,
    seat_groups,
    with_state,
)
from randori.envs.env import EnvSpec
from randori.envs.teams import as_declared


class NamedAgentsGame(PythonGame):
    """A game whose agents hold a seat while in play. `first` is the copy that found the seats."""

    def __init__(self, env: Any, first: "NamedAgentsGame | None" = None) -> None:
        self._env = env
        self.metadata = getattr(env, "metadata", {})
        self.parts = layers_of(env)
        self._first = first or self
        self._seats: dict[Hashable, int] = {}  # Of the agents that are in play.
        self._masking: set[Hashable] = set()  # The agents that have given a mask since joining.

    def layout(self) -> EnvSpec:
        infos = self._reset(0)[1].values()
        separate_masks = any(find_mask(info) is not None for info in infos)
        agent_spaces = self._agent_spaces
        groups = seat_groups(list(agent_spaces.values()), separate_masks)
        names = tuple(map(str, agent_spaces))
        if not hasattr(self._env, "possible_agents"):  # Finding the seats played episodes out.
            self._reset(0)
        hidden = hidden_by(self._env, len(names))
        env_spec = reward_components.with_components(EnvSpec(groups, names, hidden), self._env)
        # A wrapper has the method even where the game uses the name `state` for its own data.
        if callable(getattr(getattr(self._env, "unwrapped", self._env), "state", None)):
            env_spec = with_state(env_spec, self._env, self._env.state)
        return as_declared(env_spec, self._env)

    def state(self) -> Any:
        return self._env.state()

    def text(self, seat: int | None) -> str | None:
        return as_text(self._env)

    def picture(self) -> Array:
        return as_picture(self._env.render)

    @abc.abstractmethod
    def _reset(self, seed: int | None) -> tuple[Mapping[Hashable, Any], Mapping[Hashable, Any]]:
        """Reset, and return any observations and the infos."""

    @functools.cached_property
    @abc.abstractmethod
    def _agent_spaces(self) -> dict[Hashable, tuple[Any, Any]]:
        """The agent that each seat is for, with its spaces."""

    @functools.cached_property
    def _seat_numbers(self) -> dict[Hashable, int]:
        return {agent: seat for seat, agent in enumerate(self._agent_spaces)}

    @abc.abstractmethod
    def _spaces(self, agent: Hashable) -> tuple[Any, Any]:
        """Its observation space and its action space."""

    def _begin(self, seed: int, reseed: bool) -> tuple[Any, Any]:
        self._seats, self._masking = {}, set()
        return self._reset(seed >> 22 if reseed else None)

    def _seat(self, agent: Hashable, writer: StepWriter) -> int:
        """The seat of an agent that is in play, which may be new."""
        if agent not in self._seats:
            seat = self._first._seat_numbers.get(agent)
            taken = set(self._seats.values())
            listed = hasattr(self._env, "possible_agents")
            if seat is None or seat in taken or not listed:
                free = (
                    other
                    for other, spaces in enumerate(self._first._agent_spaces.values())
                    if other not in taken and spaces == self._spaces(agent)
                )
                # The agent's own seat if that is free, or else the first that fits.
                seat = min(free, key=lambda other: other != seat, default=None)
                if seat is None:
                    raise BrokenEnvError(
                        f"The agent {brief(agent)} joined, and there is no seat for it. List every "
                        "agent that can appear in the environment's `possible_agents`."
                    )
            self._seats[agent] = seat
            writer.alive[seat] = True
        return self._seats[agent]

    def _request_action(
        self, agent: Hashable, observation: Any, info: Any, writer: StepWriter
    ) -> None:
        if (mask := find_mask(observation, info)) is not None:
            self._masking.add(agent)
        elif agent in self._masking:
            masks.from_info(info)  # Raises.
        seat = self._seat(agent, writer)
        try:
            writer.request_action(seat, observation, mask)
        except BrokenEnvError:
            if self._spaces(agent) != list(self._first._agent_spaces.values())[seat]:
                raise changed_spaces(agent) from None
            raise

    def _leave(self, agent: Hashable, final_obs: Any, info: Any, writer: StepWriter) -> None:
        self._masking.discard(agent)
        writer.end(self._seats.pop(agent), final_obs, find_mask(final_obs, info))


def changed_spaces(agent: Hashable) -> BrokenEnvError:
    """The error for an agent whose spaces are not those of its seat."""
    return BrokenEnvError(
        f"The spaces of the agent {brief(agent)} change from one episode to another, so no policy "
        "could fit it. Keep them at their largest, and pad or mask what is not in use."
    )


def are_dicts(result: Any, count: int) -> bool:
    """Whether `result` is a tuple of `count` dicts."""
    return isinstance(result, tuple) and [isinstance(r, Mapping) for r in result] == [True] * count
