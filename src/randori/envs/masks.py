"""The conversion of users' action masks to one flat row of bools, true where legal."""

import enum
from collections.abc import Mapping
from typing import Any

import numpy as np
from gymnasium.spaces import Dict, MultiBinary, MultiDiscrete

from randori.base.errors import BrokenEnvError, brief
from randori.base.types import Array
from randori.envs.adapters.values import MASK_KEY, as_array
from randori.envs.space_spec import SpaceSpec, pick
from randori.envs.spaces import Leaf

KEY, METHOD = MASK_KEY, "action_masks"


class MaskSource(enum.Enum):
    """Where a Gymnasium environment keeps its mask. With several, the first here is used."""

    OBSERVATION = f"observation[{KEY!r}]"
    INFO = f"info[{KEY!r}]"
    METHOD = f"{METHOD}()"


def in_observation(observations: SpaceSpec) -> bool:
    """Whether these observations carry their own mask."""
    return isinstance(observations.space, Dict) and KEY in observations.space.spaces


def find_mask_source(
    observations: SpaceSpec, actions: SpaceSpec, first_info: Any, has_method: bool
) -> MaskSource | None:
    """The convention that an environment follows, if it has actions to mask."""
    if not actions.choices:
        return None
    if in_observation(observations):
        return MaskSource.OBSERVATION
    if isinstance(first_info, Mapping) and KEY in first_info:
        return MaskSource.INFO
    return MaskSource.METHOD if has_method else None


def from_info(info: Any) -> Any:
    """The mask of an environment whose first `info` had one."""
    if not isinstance(info, Mapping) or KEY not in info:
        raise BrokenEnvError(
            f"`info` has no {KEY!r} this time. Return it from every reset() and step()."
        )
    return info[KEY]


def late_mask_error() -> BrokenEnvError:
    """For a mask that turns up in the `info` of a step, when the first reset had none."""
    return BrokenEnvError(f"step() gives info[{KEY!r}], but reset() does not. Give it there too.")


def flatten(actions: SpaceSpec, mask: Any) -> Array:
    """`mask` as bools [action]. It may be flat already, or nested as the action space is."""
    discrete = [leaf for leaf in actions.leaves if leaf.counts is not None]
    if not actions.nested:
        return _of_leaf(discrete[0], mask)
    if isinstance(mask, Mapping) or (_numbers(mask) is None or as_array(mask).ndim > 1):
        return np.concatenate([_of_leaf(leaf, pick(mask, leaf, "mask")) for leaf in discrete])
    if len(discrete) == 1:
        return _of_leaf(discrete[0], mask)
    if any(isinstance(key, str) for leaf in discrete for key in leaf.path):
        # Gymnasium reorders a Dict's keys, so a flat mask could be matched to the wrong ones.
        raise BrokenEnvError("The mask of a Dict of actions must be a dict with the same keys.")
    return _as_bools(_numbers(mask), sum(actions.choices), mask, "")


def flatten_final(actions: SpaceSpec, mask: Any) -> Array | bool:
    """`flatten` for a truncated seat. Nothing acts on it, so it may be anything."""
    try:
        return mask is not None and flatten(actions, mask)
    except BrokenEnvError:
        return False


def _of_leaf(leaf: Leaf, mask: Any) -> Array:
    if mask is None and leaf.path:
        return np.ones(leaf.width, bool)
    numbers = _joined(mask)
    if isinstance(leaf.space, MultiDiscrete) and numbers is not None and _numbers(mask) is None:
        sizes = leaf.space.nvec.reshape(len(leaf.space.nvec), -1).sum(axis=1).tolist()
        if [np.size(_joined(row)) for row in mask] != sizes:  # type: ignore[arg-type]
            raise BrokenEnvError(
                f"A mask{leaf.place} needs a row for each entry of {leaf.space}, with one flag "
                f"for each of that entry's values, not {brief(mask)}."
            )
    if isinstance(leaf.space, MultiBinary) and numbers is not None and len(numbers) == leaf.size:
        if numbers.dtype == bool or not np.isin(numbers, (0, 1, 2)).all():
            raise BrokenEnvError(
                "A MultiBinary's mask needs two bools for each entry (may be 0, may be 1), or "
                f"Gymnasium's numbers (0 or 1 to force it, 2 to leave it free), not {brief(mask)}."
            )
        return np.stack([numbers != 1, numbers != 0], axis=1).ravel()
    return _as_bools(numbers, leaf.width, mask, leaf.place)


def _as_bools(numbers: Array | None, count: int, mask: Any, place: str) -> Array:
    if numbers is not None and numbers.shape == (count,):
        legal = numbers.astype(bool)
        if numbers.dtype == bool or (legal == numbers).all():  # Not 0 and -inf, say.
            return legal
    raise BrokenEnvError(
        f"A mask{place} needs {count:,} entries, each 1 or true where an action is legal and 0 or "
        f"false elsewhere, not {brief(mask)}."
    )


def _joined(mask: Any) -> Array | None:
    """Flat numbers, from an array or from one row for each entry of a MultiDiscrete."""
    if (numbers := _numbers(mask)) is not None:
        return numbers.ravel()
    if not isinstance(mask, tuple | list) or not mask:
        return None
    rows = [_joined(row) for row in mask]
    return None if any(row is None for row in rows) else np.concatenate(rows)  # type: ignore[arg-type]


def _numbers(mask: Any) -> Array | None:
    numbers = as_array(mask)
    return numbers if numbers.dtype.kind in "biuf" else None
