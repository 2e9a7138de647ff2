"""Stable-Baselines3's and SuperSuit's vectors, as Gymnasium's in same-step mode.

Both declare the spaces of one copy, restart a copy in the step that ends it, and put its last
observation in `terminal_observation` in a list of infos.
"""

from collections.abc import Sequence
from typing import Any

from gymnasium.vector import AutoresetMode, VectorEnv

from randori.base.errors import BrokenEnvError
from randori.envs import masks
from randori.envs.adapters.calls import Copying, has_masks, mask_reader
from randori.envs.adapters.values import as_array, as_info

_LAST, _TRUNCATED = "terminal_observation", "TimeLimit.truncated"


def is_sb3_style(thing: object) -> bool:
    """Whether `thing` is a vector of either library."""
    marks = "num_envs", "step_wait", "env_is_wrapped"
    return not isinstance(thing, type) and all(hasattr(thing, mark) for mark in marks)


class SB3Vector(VectorEnv[Any, Any, Any]):
    """`envs` has the single environments, if they are in this process. It closes nothing."""

    def __init__(self, env: Any) -> None:
        if isinstance(env, VectorEnv):  # SuperSuit's.
            env = _SuperSuitAsSB3(env)
        self._env = core = env
        while (inner := vars(core).get("venv")) is not None:
            if "ret_rms" in vars(core) and core.training:
                raise BrokenEnvError(
                    "Leave VecNormalize out: its statistics would not be saved with the agent. "
                    "Randori normalises observations and returns itself."
                )
            if isinstance(inner, VectorEnv):  # SuperSuit's own bridge drops seeds and truncation.
                inner = core.venv = _SuperSuitBridge(inner)
            core = inner
        self._core = core
        self.envs: Sequence[Any] = ()
        if "envs" in vars(core):
            self.envs = core.envs = [e if isinstance(e, Copying) else Copying(e) for e in core.envs]
        self.num_envs = env.num_envs
        self.single_observation_space = env.observation_space
        self.single_action_space = env.action_space
        self.metadata = {
            **vars(core).get("metadata", {}),
            "autoreset_mode": AutoresetMode.SAME_STEP,
        }

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        self._env.seed(seed)
        return self._env.reset(), list(map(as_info, self._core.reset_infos))

    def step(self, actions: Any) -> Any:
        observations, rewards, dones, given = self._env.step(actions)
        infos = [dict(as_info(info)) for info in given]
        dones = as_array(dones).astype(bool)
        truncated = dones & [bool(info.pop(_TRUNCATED, False)) for info in infos]
        finals = [info.pop(_LAST, None) for info in infos]
        for copy in dones.nonzero()[0].tolist():
            last = {} if finals[copy] is None else {"final_obs": finals[copy]}
            first = as_info(self._core.reset_infos[copy])
            infos[copy] = {**first, **last, "final_info": infos[copy]}
        return observations, rewards, dones & ~truncated, truncated, infos

    def render(self) -> Any:
        return self._core.get_images()

    @property
    def action_masks(self) -> Any:
        """Each copy's mask, or None if they have none."""
        if self.envs:
            return [mask_reader(env)() for env in self.envs] if has_masks(self.envs[0]) else None
        has_attr = getattr(self._core, "has_attr", None)
        return self._env.env_method(masks.METHOD) if has_attr and has_attr(masks.METHOD) else None


class _SuperSuitBridge:
    """A SuperSuit vector with what SB3's interface reads: a seed, and truncation in `info`."""

    def __init__(self, vector: Any) -> None:
        self._vector = vector
        self._seed: int | None = None
        self.metadata = vector.metadata
        self.reset_infos: list[Any] = []

    def __getattr__(self, name: str) -> Any:
        return getattr(self._vector, name)

    def seed(self, seed: int | None) -> None:
        self._seed = seed

    def reset(self) -> Any:
        observations, self.reset_infos = self._vector.reset(seed=self._seed)
        return observations, self.reset_infos

    def step_wait(self) -> Any:
        *outcome, terminated, truncated, infos = self._vector.step_wait()
        # It merges the info of a reset into that of the step before.
        self.reset_infos = [{masks.KEY: i[masks.KEY]} if masks.KEY in i else {} for i in infos]
        flags = zip(infos, terminated, truncated, strict=True)
        infos = [{**info, _TRUNCATED: cut and not over} for info, over, cut in flags]
        return *outcome, terminated, truncated, infos

    def get_images(self) -> list[Any]:
        return [self._vector.render()] * int(self._vector.num_envs)


class _SuperSuitAsSB3(_SuperSuitBridge):
    """The same, answering as a `VecEnv` does."""

    def reset(self) -> Any:
        return super().reset()[0]

    def step(self, actions: Any) -> Any:
        self._vector.step_async(actions)
        observations, rewards, terminated, truncated, infos = self.step_wait()
        return observations, rewards, terminated | truncated, infos
