"""Named components of a reward, and the weighted sum that a learner trains on."""

import numbers
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from randori.base.errors import BrokenEnvError, RandoriError, brief, unknown
from randori.base.types import Array, State
from randori.envs.adapters.calls import attribute_of
from randori.envs.env import EnvSpec, Step

KEY = "reward_components"  # An environment's attribute, and the key in its `info`.
_WHOLE = "reward"  # Among the weights, the environment's own.
_SUGGESTED = "suggested_reward_weights"
_MOST = 64


def _declared_by(env: Any) -> tuple[str, ...]:
    """The names of the components that a user's environment gives."""
    names = attribute_of(env, KEY, ())
    listed = isinstance(names, list | tuple) and all(isinstance(each, str) for each in names)
    if not listed or _WHOLE in names or len(names) > _MOST or len(set(names)) < len(names):
        raise BrokenEnvError(
            f"`{KEY}` must list up to {_MOST} different names, none of them {_WHOLE!r}, not "
            f"{brief(names)}."
        )
    return tuple(names)


def with_components(env_spec: EnvSpec, env: Any) -> EnvSpec:
    """`env_spec` with the components that a user's `env` gives, and the weights it suggests."""
    names = _declared_by(env)
    weights = attribute_of(env, _SUGGESTED, {}) if names else {}
    is_table = isinstance(weights, Mapping) and weights.keys() <= {_WHOLE, *names}
    if not (is_table and all(isinstance(each, numbers.Real) for each in weights.values())):
        raise BrokenEnvError(
            f"`{_SUGGESTED}` must be a dict from some of {brief([_WHOLE, *names])} to numbers, not "
            f"{brief(weights)}."
        )
    shaping = tuple((name, float(weight)) for name, weight in weights.items())
    return replace(env_spec, components=names, shaping=shaping)


def add_paid(paid: Array, names: tuple[str, ...], info: Mapping[str, Any]) -> None:
    """Add the components in a step's `info` to `paid`, which is [..., component]."""
    if (given := info.get(KEY)) is None:
        return
    try:
        for name, values in given.items():
            column = paid[..., names.index(name)]
            column += np.reshape(np.asarray(values, float), column.shape)
    except (AttributeError, TypeError, ValueError):
        each = "a number for each seat" if paid.ndim > 1 else "a number"
        raise BrokenEnvError(
            f"Reward components must be a dict from some of {brief(names)} to {each}, not "
            f"{brief(given)}."
        ) from None


def own_weight(weights: Mapping[str, float]) -> float:
    """The weight of the environment's own reward."""
    return weights.get(_WHOLE, 0.0) if weights else 1.0


class RewardWeights:
    """Pays the sum of the components by their `weights`. With none, it changes nothing."""

    def __init__(self, env_spec: EnvSpec, weights: Mapping[str, float]) -> None:
        for name in sorted(weights.keys() - {_WHOLE, *env_spec.components}):
            advice = "" if env_spec.components else f"This environment declares no `{KEY}`."
            raise unknown("reward component", name, [_WHOLE, *env_spec.components], advice)
        self._named = dict(weights)
        self._whole = own_weight(weights) if weights else None
        self._weights = np.array([weights.get(name, 0.0) for name in env_spec.components])

    def state(self) -> State:
        """Its entries in an actor's state."""
        return {"reward_weights": dict(self._named)}

    def is_as_in(self, state: State) -> bool:
        """Whether the rewards that an actor's `state` holds back were weighed as these are."""
        return bool(state.get("reward_weights", self._named) == self._named)

    def __call__(self, step: Step) -> Step:
        """`step` as the learner is to see it."""
        if self._whole is None:
            return step
        if not np.isfinite(step.components).all():
            raise RandoriError("The environment gave a reward component that is not finite.")
        return replace(step, rewards=self._whole * step.rewards + step.components @ self._weights)
