"""An environment's symmetries, checked and laid out as tables."""

from typing import Any

import numpy as np

from randori.base.errors import BrokenEnvError, brief
from randori.base.types import Array
from randori.envs.env import Env, Symmetric, Symmetry
from randori.envs.space_spec import SpaceSpec

Symmetries = tuple[Array, Array]  # The indices [symmetry, ...] of observations and of actions.


def as_symmetries(name: str, listed: Any) -> list[Symmetry]:
    """What the method `symmetries` of the game called `name` gave, as arrays."""
    try:
        return [Symmetry(*(np.array(order, int).ravel() for order in each)) for each in listed]
    except (TypeError, ValueError):
        raise BrokenEnvError(
            f"{name}.symmetries() must list pairs of lists of indices, not {brief(listed)}."
        ) from None


def symmetries_of(env: Env, observations: SpaceSpec, actions: int) -> Symmetries | None:
    """Each of them once, with the identity first, if `env` lists any."""
    if not isinstance(env, Symmetric) or not (listed := env.symmetries()):
        return None
    sizes = 0 if observations.nested else observations.leaves[0].size, actions
    for each in listed:
        for order, size in zip(each, sizes, strict=True):
            if not (size and np.array_equal(np.sort(order), np.arange(size))):
                raise BrokenEnvError(
                    f"A symmetry must be two permutations, which list each of the {sizes[0]} "
                    f"entries of one flat observation once, and each of the {sizes[1]} actions "
                    "once."
                )
    both = np.unique([np.concatenate(each) for each in [*listed, [*map(np.arange, sizes)]]], axis=0)
    return both[:, : sizes[0]].astype(np.intp), both[:, sizes[0] :].astype(np.intp)
