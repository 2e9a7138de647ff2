"""The part of the usual Atari preprocessing (Mnih et al., 2015) that needs the emulator.

The rest needs only frames, so the agent does it: see `randori.agents.preprocessing`.
"""

from typing import Any, SupportsFloat

import gymnasium
import numpy as np
from gymnasium.utils import RecordConstructorArgs

from randori.base.errors import whole_number
from randori.base.types import Array

EMULATOR = "ale_py.env:AtariEnv"  # The entry point of every game, under each of its ids.


def shows_emulator(innermost: Any, observation_space: gymnasium.Space[Any]) -> bool:
    """Whether an environment is an Atari game whose wrappers leave its observations alone."""
    names = {f"{cls.__module__}:{cls.__name__}" for cls in type(innermost).__mro__}
    return EMULATOR in names and bool(innermost.observation_space == observation_space)


class AtariTiming(gymnasium.Wrapper[Array, Any, Array, Any], RecordConstructorArgs):
    """Wraps a game that skips no frames, and keeps its spaces.

    Each action lasts `frameskip` frames. The observation is the brighter of the last two, since
    many games draw a sprite only on every other frame. An episode opens with up to `noop_max`
    idle frames, so that no two begin alike.
    """

    def __init__(self, env: gymnasium.Env[Array, Any], frameskip: int, noop_max: int) -> None:
        RecordConstructorArgs.__init__(self, frameskip=frameskip, noop_max=noop_max)
        gymnasium.Wrapper.__init__(self, env)
        self._frameskip = whole_number("frameskip", frameskip, most=1000)
        self._noop_max = whole_number("noop_max", noop_max, 0, 1000)

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Array, dict[str, Any]]:
        frame, info = self.env.reset(seed=seed, options=options)
        idle = np.zeros(self.action_space.shape or (), self.action_space.dtype)[()]
        for _ in range(self.np_random.integers(self._noop_max) + 1 if self._noop_max else 0):
            frame, _, terminated, truncated, info = self.env.step(idle)
            if terminated or truncated:
                return self.env.reset(options=options)
        return frame, info

    def step(self, action: Any) -> tuple[Array, SupportsFloat, bool, bool, dict[str, Any]]:
        total, frames = 0.0, []
        for _ in range(self._frameskip):
            frame, reward, terminated, truncated, info = self.env.step(action)
            total += float(reward)
            frames.append(frame)
            if terminated or truncated:
                break
        if len(frames) > 1 and np.ndim(frame) > 1:  # Not for the console's RAM, or with its sound.
            frame = np.maximum(frame, frames[-2])
        return frame, total, terminated, truncated, info
