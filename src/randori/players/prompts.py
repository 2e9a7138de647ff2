"""Checks the observation, memory and mask that a caller gives an agent, and makes rows of them."""

import contextlib
from typing import Any

import numpy as np

from randori.base.errors import UsageError, brief
from randori.base.types import Array
from randori.envs import masks, spaces
from randori.envs.shape import Group


def one_row(
    group: Group, memory_size: int, observation: Any, memory: Any, seat: int
) -> tuple[Array, Array, Array]:
    """The observations, memories and seats [1, ...]."""
    if seat not in group.seats:
        raise UsageError(f"The agent plays seats {group.seats}, not {brief(seat)}.")
    form = group.observations
    rows = form.zeros(1)
    try:
        form.write(rows[0, ...], observation)
        fault = f", not {brief(observation)}." if form.find_invalid(rows) else ""
    except UsageError as error:
        fault = f". {error}"
    if fault:
        raise UsageError(f"Expected one finite observation from {spaces.show(form.space)}{fault}")
    return rows, _one_memory(memory_size, memory), np.array([seat])


def one_mask(group: Group, mask: Any, observations: Array) -> Array | None:
    """The masks [1, action], which may come from the observation."""
    actions = group.actions
    if mask is None and group.masked:
        if not masks.in_observation(group.observations):
            raise UsageError("The agent was trained with masks: pass `mask=`.")
        mask = group.observations.read(observations, 0)[masks.KEY]
    if mask is None:
        return None
    if not actions.choices:
        raise UsageError("This agent's actions are continuous, so cannot be masked.")
    legal = masks.flatten(actions, mask)[None]
    if not actions.playable(legal)[0]:
        raise UsageError(f"A mask needs one at least true for each choice, not {brief(mask)}.")
    return legal


def _one_memory(size: int, memory: Any) -> Array:
    if memory is None:
        return np.zeros((1, size), np.float32)
    with contextlib.suppress(TypeError, ValueError):
        rows = np.array(memory, np.float32)[None]
        if rows.shape == (1, size) and np.isfinite(rows).all():
            return rows
    raise UsageError(
        "`memory` must be None at the start of an episode, and then what this agent's act() "
        f"last returned, not {brief(memory)}."
    )
