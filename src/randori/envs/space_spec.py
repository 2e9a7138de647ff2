"""The representation of a space's values in arrays.

A batch of values is always one array [row, ...]. For a Tuple or Dict it is a NumPy structured
array with a field for each key, so nothing that moves or stores values needs to know of nesting.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np
from gymnasium import Space
from gymnasium.spaces import Discrete

from randori.base.errors import BrokenEnvError, brief
from randori.base.types import Array
from randori.envs import spaces
from randori.envs.adapters.values import as_array
from randori.envs.spaces import Leaf


class SpaceSpec:
    """A space, with conversions between its own values and arrays. `role` names it in errors."""

    def __init__(self, space: Space[Any], role: str = "given") -> None:
        self.space = space
        self.leaves = spaces.leaves(space, role)
        self.nested = spaces.children(space) is not None
        self._discrete = isinstance(space, Discrete)
        self.type = _number_type(space)
        # How many values each discrete entry has, leaf by leaf. A flat mask is laid out likewise.
        self.choices: tuple[int, ...] = tuple(
            count
            for leaf in self.leaves
            if leaf.counts is not None
            for count in leaf.counts.ravel().tolist()
        )
        self.edges = np.cumsum([0, *self.choices], dtype=np.int64)  # Of each entry's values.

    @property
    def bytes(self) -> int:
        """The size of one value."""
        return self.type.itemsize

    def zeros(self, *leading: int) -> Array:
        """An array [*leading, ...] that can hold values."""
        return np.zeros(leading, self.type)

    def parts(self, values: Array) -> list[Array]:
        """A view of each leaf of `values`."""
        if not self.nested:
            return [values]
        found = []
        for leaf in self.leaves:
            part = values
            for key in leaf.path:
                part = part[str(key)]
            found.append(part)
        return found

    def write(self, into: Array, observation: Any) -> None:
        """Copy in one observation, or a batch, looking its parts up by key."""
        is_array = type(observation) is np.ndarray
        if is_array and observation.dtype is into.dtype and observation.shape == into.shape:
            into[...] = observation  # The commonest case, in the fewest calls.
            return
        if not self.nested:
            _receive(into, observation, self.leaves[0])
            return
        for leaf, part in zip(self.leaves, self.parts(into), strict=True):
            _receive(part, pick(observation, leaf, "observation"), leaf)

    def read(self, values: Array, row: int) -> Any:
        """A copy of one row of `values`, as the space itself would give it."""
        if not self.nested:
            return values[row].item() if self._discrete else values[row, ...].copy()
        own = (
            part[row].item() if isinstance(leaf.space, Discrete) else part[row, ...].copy()
            for leaf, part in zip(self.leaves, self.parts(values), strict=True)
        )
        return spaces.assemble(self.space, own)

    def find_invalid(self, values: Array) -> list[tuple[Leaf, Array]]:
        """The leaves of `values` [row, ...] that a network could not read, and in which rows.

        A Box's bounds are not enforced, since many working environments overstep their own.
        """
        found: list[tuple[Leaf, Any]] = []
        for leaf, part in zip(self.leaves, self.parts(values), strict=True):
            if leaf.counts is not None:
                valid = (part >= leaf.starts) & (part < leaf.starts + leaf.counts)
            elif part.dtype.kind == "f":
                valid = np.isfinite(part)
            else:
                continue
            if np.count_nonzero(valid) < valid.size:  # Quicker than all().
                found.append((leaf, ~valid.reshape(len(part), -1).all(axis=1)))
        return found

    def indices(self, values: Array) -> Array:
        """[row, entry] each discrete entry of `values` [row, ...], counted from 0."""
        columns = [
            (part.astype(np.int64, copy=False) - leaf.starts).reshape(len(part), -1)
            for leaf, part in zip(self.leaves, self.parts(values), strict=True)
            if leaf.counts is not None
        ]
        return np.concatenate(columns, axis=1)

    def playable(self, masks: Array) -> Array:
        """Whether flat `masks` [..., action] leave every choice a legal value."""
        return np.asarray(np.logical_or.reduceat(masks, self.edges[:-1], axis=-1).all(axis=-1))


def pick(whole: Any, leaf: Leaf, what: str) -> Any:
    """The part of `whole` that belongs to `leaf`."""
    part = whole
    for key in leaf.path:
        try:
            if not isinstance(part, Mapping | tuple | list | np.ndarray):
                raise KeyError
            part = part[key]  # type: ignore[index]
        except (KeyError, IndexError, TypeError, ValueError):
            raise BrokenEnvError(
                f"The {what} {brief(whole)} has no part {leaf.place}, which its space requires."
            ) from None
    return part


def _receive(into: Array, value: Any, leaf: Leaf) -> None:
    """Copy `value`, refusing what a plain assignment would quietly broadcast or round."""
    given = as_array(value)
    if given.dtype.kind not in "biuf":
        raise BrokenEnvError(
            f"The observation space{leaf.place} requires numbers of shape {into.shape}, but the "
            f"observation {brief(value)} is not an array of numbers. Make the two agree."
        )
    if given.shape != into.shape:
        raise BrokenEnvError(
            f"The observation space{leaf.place} requires numbers of shape {into.shape}, but the "
            f"observation is {brief(value)}, of shape {given.shape}. Make the two agree."
        )
    if given.dtype == into.dtype or into.dtype.kind == "f":
        into[...] = given
        return
    with np.errstate(invalid="ignore"):
        into[...] = given
    if (into != given).any():
        raise BrokenEnvError(
            f"The observation space{leaf.place} has dtype {into.dtype}, which cannot hold the "
            f"observation {brief(value)}. Make the two agree."
        )


def _number_type(space: Space[Any]) -> np.dtype[Any]:
    if (parts := spaces.children(space)) is None:
        return np.dtype((space.dtype, space.shape or ()))
    return np.dtype([(str(key), _number_type(part)) for key, part in parts], align=True)
