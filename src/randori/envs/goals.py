"""Gymnasium's goal form: an observation that holds its goal, and a reward for any other goal."""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from gymnasium import Space
from gymnasium.spaces import Dict
from gymnasium.wrappers import TransformReward

from randori.base.errors import BrokenEnvError, describe
from randori.base.types import Array
from randori.envs import spaces

ACHIEVED, DESIRED = "achieved_goal", "desired_goal"
_CHECKED_ROWS = 8


def has_goal_form(space: Space[Any], layers: Sequence[object]) -> bool:
    """Whether an environment with this observation `space` and these wrappers has the form."""
    if not (isinstance(space, Dict) and {ACHIEVED, DESIRED} <= space.keys()):
        return False
    is_plain = spaces.children(space[DESIRED]) is None
    is_alike = is_plain and space[ACHIEVED].shape == space[DESIRED].shape
    return is_alike and _method(layers, "compute_reward") is not None


class GoalFunctions:
    """An environment's `compute_reward`, and `compute_terminated` if it has one, for batches.

    `layers` are its wrappers, from the outermost in, and then itself.
    """

    def __init__(self, layers: Sequence[object]) -> None:
        self._methods = {n: _method(layers, n) for n in ("compute_reward", "compute_terminated")}
        self._takes_batches: dict[str, bool] = {}
        outer = itertools.takewhile(lambda each: not hasattr(type(each), "compute_reward"), layers)
        self._transforms = [each.func for each in outer if isinstance(each, TransformReward)][::-1]

    def rewards(self, achieved: Array, desired: Array, infos: Array) -> Array:
        """The rewards [row] for these goals [row, ...], after any `TransformReward` wrappers."""
        rewards = self._call("compute_reward", achieved, desired, infos)
        for transform in self._transforms:
            rewards = _by_row(transform, rewards)
        return rewards

    def terminated(self, achieved: Array, desired: Array, infos: Array) -> Array | None:
        """Whether episodes [row] would end with these goals, or None if it cannot say."""
        if self._methods["compute_terminated"] is None:
            return None
        try:
            return self._call("compute_terminated", achieved, desired, infos).astype(bool)
        except BrokenEnvError as error:
            if not isinstance(error.__cause__, NotImplementedError):  # As a base class may raise.
                raise
            self._methods["compute_terminated"] = None
            return None

    def _call(self, name: str, achieved: Array, desired: Array, infos: Array) -> Array:
        method: Any = self._methods[name]
        by_row = functools.partial(_by_row, method)
        arguments = achieved.copy(), desired.copy(), infos
        try:
            if name not in self._takes_batches:
                self._takes_batches[name] = _takes_batches(method, *arguments)
            found = np.asarray((method if self._takes_batches[name] else by_row)(*arguments), float)
            if found.shape != (len(achieved),) or not np.isfinite(found).all():
                raise ValueError("It must give one finite number.")
        except Exception as error:
            raise BrokenEnvError(
                f"For hindsight relabelling, {name}(achieved_goal, desired_goal, info) failed: "
                f"{describe(error)} Its `info` has only the step's numbers. Fix it, or give --set "
                "her=false."
            ) from error
        return found


def _by_row(method: Callable[..., Any], *arguments: Array) -> Array:
    return np.array(
        [np.asarray(method(*row)).item() for row in zip(*arguments, strict=True)], float
    )


def _takes_batches(method: Callable[..., Any], *arguments: Array) -> bool:
    """Whether `method` gives for a batch what it gives for each row. The convention is silent."""
    # With as many rows as a goal has numbers, a sum over the wrong axis would have the right shape.
    count = next(n for n in itertools.count(_CHECKED_ROWS) if n not in arguments[0].shape[1:])
    rows = np.linspace(0, len(arguments[0]) - 1, count).astype(int)
    few = [each[rows] for each in arguments]
    try:
        found = np.asarray(method(*few), float)
    except Exception:
        return False
    if found.shape != (count,):
        return False
    try:
        return np.allclose(found, _by_row(method, *few))
    except Exception:
        return True  # It takes nothing but batches.


def _method(layers: Sequence[object], name: str) -> Callable[..., Any] | None:
    found = (getattr(each, name) for each in layers if hasattr(type(each), name))
    return next(found, None)
