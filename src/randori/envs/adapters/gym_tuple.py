"""The adapter for multi-agent Gymnasium environments with a tuple entry for each agent."""

import contextlib
import copy
from collections.abc import Mapping
from typing import Any

import gymnasium
from gymnasium.spaces import Tuple

from randori.base.errors import BrokenEnvError, brief
from randori.base.types import Array
from randori.envs import masks, reward_components
from randori.envs.adapters.calls import (
    as_picture,
    as_text,
    attribute_of,
    bad_step,
    checked_reset,
    has_masks,
    layers_of,
    mask_reader,
    method_of,
)
from randori.envs.adapters.python_games import (
    PythonGame,
    StepWriter,
    find_mask,
    hidden_by,
    seat_groups,
    with_state,
)
from randori.envs.adapters.values import as_array, as_flag, as_info, as_reward
from randori.envs.env import EnvSpec
from randori.envs.teams import as_declared


def has_agents(env: Any) -> bool:
    """Whether the entries of `env`'s spaces are agents, and not the parts of one agent.

    They are if it has that many `n_agents`, or if a trial step pays a reward for each.
    """
    spaces: list[Any] = [getattr(env, name, None) for name in ("observation_space", "action_space")]
    if not all(isinstance(space, Tuple | list | tuple) for space in spaces):
        return False
    count, other = (len(space) for space in spaces)
    if count != other or attribute_of(env, "n_agents") == count:
        return count == other
    checked_reset(env, 0)
    with contextlib.suppress(Exception):  # The action may be illegal. A true fault will recur.
        return bool(as_array(env.step(tuple(map(_random_action, spaces[1])))[1]).shape == (count,))
    return False


def _random_action(space: gymnasium.Space[Any]) -> Any:
    space = copy.deepcopy(space)
    space.seed(0)
    return space.sample()


def _is_listed(values: Any) -> bool:
    return isinstance(values, list | tuple) or as_array(values).ndim > 0


class TupleGame(PythonGame):
    """One copy of an environment whose spaces have an entry for each agent.

    Rewards and end flags are one for each agent, or one for all. Living agents split a single
    reward equally. The episode goes on until every agent has ended, and those that have ended
    get a fixed action.
    """

    def __init__(self, env: Any) -> None:
        self._env = env
        self.metadata = env.metadata
        self.parts = layers_of(env)
        self._spaces = list(zip(env.observation_space, env.action_space, strict=True))
        self._idle = [_random_action(actions) for _, actions in self._spaces]
        self._read_masks = mask_reader(env)
        self._state = method_of(env, "state")
        self._masks_in_info = False

    def layout(self) -> EnvSpec:
        in_info = find_mask(checked_reset(self._env, 0)[1]) is not None
        groups = seat_groups(self._spaces, in_info or has_masks(self._env))
        hidden = hidden_by(self._env, len(self._spaces))
        env_spec = reward_components.with_components(EnvSpec(groups, hidden=hidden), self._env)
        return as_declared(with_state(env_spec, self._env, self._state), self._env)

    def state(self) -> Any:
        assert self._state is not None
        return self._state()

    def start(self, seed: int, reseed: bool, writer: StepWriter) -> None:
        observations, info = checked_reset(self._env, seed >> 22 if reseed else None)
        self._masks_in_info = find_mask(info) is not None
        self._request_action(list(range(len(self._spaces))), observations, info, writer)

    def step(self, actions: dict[int, Any], writer: StepWriter) -> None:
        result = self._env.step(tuple(actions.get(*each) for each in enumerate(self._idle)))
        if not isinstance(result, tuple) or len(result) != 5:
            raise bad_step(result)
        observations, rewards, terminated, truncated, info = result
        seats = len(self._spaces)
        info = as_info(info)
        if not _is_listed(rewards):
            share = as_reward(rewards) / len(actions)
            rewards = [share if seat in actions else 0.0 for seat in range(seats)]
        terminated, truncated = self._flags(terminated), self._flags(truncated)
        writer.add_info(info)
        writer.add_components(info)
        for seat, reward in enumerate(self._each(rewards, "reward")):
            writer.add_reward(seat, reward)
            if seat in actions and (terminated[seat] or truncated[seat]):
                final_obs = (
                    None if terminated[seat] else self._each(observations, "observation")[seat]
                )
                mask = None if final_obs is None else self._last_mask(seat, final_obs, info)
                writer.end(seat, final_obs, mask)
        going = [seat for seat in actions if not (terminated[seat] or truncated[seat])]
        if going:
            self._request_action(going, observations, info, writer)

    def text(self, seat: int | None) -> str | None:
        return as_text(self._env)

    def picture(self) -> Array:
        return as_picture(self._env.render)

    def _request_action(
        self, seats: list[int], observations: Any, info: Any, writer: StepWriter
    ) -> None:
        separate_masks = self._separate_masks(info, required=self._masks_in_info)
        observations = self._each(observations, "observation")
        for seat in seats:
            mask = find_mask(observations[seat])
            if mask is None and separate_masks is not None:
                mask = self._each(separate_masks, "mask")[seat]
            writer.request_action(seat, observations[seat], mask)

    def _last_mask(self, seat: int, observation: Any, info: Any) -> Any:
        if (mask := find_mask(observation)) is None:
            with contextlib.suppress(Exception):  # A finished environment need not have any.
                return self._separate_masks(info, required=False)[seat]
        return mask

    def _separate_masks(self, info: Any, required: bool) -> Any:
        """Those in `info`, where they may be `required`, or else `action_masks`, or None."""
        found = masks.from_info(info) if required else find_mask(info)
        return self._read_masks() if found is None else found

    def _flags(self, flags: Any) -> list[bool]:
        """[seat] `terminated` or `truncated`, from one flag for each agent or one for all."""
        listed = flags if _is_listed(flags) else [flags] * len(self._spaces)
        return [as_flag(flag) for flag in self._each(listed, "ending")]

    def _each(self, values: Any, what: str) -> Any:
        listed = hasattr(values, "__len__") and not isinstance(values, Mapping | str)
        if not listed or len(values) != len(self._spaces):
            raise BrokenEnvError(
                f"The environment must give one {what} for each of its {len(self._spaces)} agents, "
                f"not {brief(values)}."
            )
        return values
