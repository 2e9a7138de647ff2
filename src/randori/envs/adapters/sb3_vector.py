"""The adapter for the vectorised environments of Stable-Baselines3 and SuperSuit.

Both declare the spaces of one copy, reset a copy in the step that ends it, and put its last
observation in `terminal_observation` in a list of infos.
"""

from collections.abc import Sequence
from typing import Any

from gymnasium.vector import AutoresetMode, VectorEnv

from randori.base.errors import BrokenEnvError
from randori.envs import masks
from randori.envs.adapters.calls import Copying, has_masks, mask_reader
from randori.envs.adapters.values import as_array, as_info

_FINAL_OBS, _TRUNCATED = "terminal_observation", "TimeLimit.truncated"


def is_sb3_style(env: object) -> bool:
    """Whether `env` is a vectorised environment of either library."""
    attributes = "num_envs", "step_wait", "env_is_wrapped"
    return not isinstance(env, type) and all(hasattr(env, name) for name in attributes)


class SB3Vector(VectorEnv[Any, Any, Any]):
    """An SB3 `VecEnv` as a Gymnasium `VectorEnv` in same-step autoreset mode.

    `envs` has the single environments, if they are in this process. Closing it closes nothing.
    """

    def __init__(self, env: Any) -> None:
        if isinstance(env, VectorEnv):  # SuperSuit's.
            env = _SuperSuitAsSB3(env)
        self._env = innermost = env
        while (inner := vars(innermost).get("venv")) is not None:
            if "ret_rms" in vars(innermost) and innermost.training:
                raise BrokenEnvError(
                    "Leave VecNormalize out: its statistics would not be saved with the agent. "
                    "Randori normalises observations and returns itself."
                )
            if isinstance(inner, VectorEnv):  # SuperSuit's own bridge drops seeds and truncation.
                inner = innermost.venv = _SuperSuitBridge(inner)
            innermost = inner
        self._innermost = innermost
        self.envs: Sequence[Any] = ()
        if "envs" in vars(innermost):
            self.envs = innermost.envs = [
                e if isinstance(e, Copying) else Copying(e) for e in innermost.envs
            ]
        self.num_envs = env.num_envs
        self.single_observation_space = env.observation_space
        self.single_action_space = env.action_space
        self.metadata = {
            **vars(innermost).get("metadata", {}),
            "autoreset_mode": AutoresetMode.SAME_STEP,
        }

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        self._env.seed(seed)
        return self._env.reset(), list(map(as_info, self._innermost.reset_infos))

    def step(self, actions: Any) -> Any:
        observations, rewards, dones, raw_infos = self._env.step(actions)
        infos = [dict(as_info(info)) for info in raw_infos]
        dones = as_array(dones).astype(bool)
        truncated = dones & [bool(info.pop(_TRUNCATED, False)) for info in infos]
        final_obs = [info.pop(_FINAL_OBS, None) for info in infos]
        for copy in dones.nonzero()[0].tolist():
            last = {} if final_obs[copy] is None else {"final_obs": final_obs[copy]}
            first = as_info(self._innermost.reset_infos[copy])
            infos[copy] = {**first, **last, "final_info": infos[copy]}
        return observations, rewards, dones & ~truncated, truncated, infos

    def render(self) -> Any:
        return self._innermost.get_images()

    @property
    def action_masks(self) -> Any:
        """Each copy's mask, or None if they have none."""
        if self.envs:
            return [mask_reader(env)() for env in self.envs] if has_masks(self.envs[0]) else None
        has_attr = getattr(self._innermost, "has_attr", None)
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
        infos = [{**info, _TRUNCATED: trunc and not term} for info, term, trunc in flags]
        return *outcome, terminated, truncated, infos

    def get_images(self) -> list[Any]:
        return [self._vector.render()] * int(self._vector.num_envs)


class _SuperSuitAsSB3(_SuperSuitBridge):
    """A SuperSuit vector whose `reset` and `step` return what those of a `VecEnv` do."""

    def reset(self) -> Any:
        return super().reset()[0]

    def step(self, actions: Any) -> Any:
        self._vector.step_async(actions)
        observations, rewards, terminated, truncated, infos = self.step_wait()
        return observations, rewards, terminated | truncated, infos
