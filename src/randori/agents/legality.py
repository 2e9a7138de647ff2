"""Checks that stop an illegal action before a game can turn it into a silent loss."""

import numpy as np
from gymnasium.spaces import Discrete

from randori.agents.player import ActInput
from randori.base.errors import UsageError, brief
from randori.base.kernels import kernel
from randori.base.types import Array
from randori.envs import spaces
from randori.maths.sampling import NO_MASKS


def require_legal(name: str, turn: ActInput, actions: Array) -> None:
    """Raise an error that names the player, if a discrete part of an action is illegal."""
    spec = turn.group.actions
    if not spec.choices:
        return
    masks = NO_MASKS if turn.masks is None else turn.masks
    row = _first_illegal(spec.indices(actions), masks, spec.edges)
    if row >= 0:
        raise illegal(name, spec.read(actions, row), turn, row)


def illegal(name: str, action: object, turn: ActInput, row: int) -> UsageError:
    """The error for the `action` that a player gave in one row of `turn`."""
    space = turn.group.action_space
    if isinstance(space, Discrete):
        allowed = f"The legal ones are {brief(legal_actions(turn, row))}"
    else:
        masked = ", under its mask" if turn.group.masked else ""
        allowed = f"It must be in {spaces.show(space)}{masked}"
    chose = f"{name} chose the illegal action {brief(action)}"
    if turn.is_single_agent:
        return UsageError(f"The policy {chose}. {allowed}.")
    return UsageError(f"The player {chose} in seat {turn.seats[row]}. {allowed}.")


def legal_actions(turn: ActInput, row: int) -> list[int]:
    """The legal actions in one row of a turn whose action space is Discrete."""
    spec = turn.group.actions
    indices = np.arange(spec.choices[0]) if turn.masks is None else np.flatnonzero(turn.masks[row])
    return list((indices + spec.leaves[0].starts).tolist())


@kernel
def _first_illegal(indices: Array, masks: Array, edges: Array) -> int:
    for row in range(len(indices)):
        for part in range(len(edges) - 1):
            action = edges[part] + indices[row, part]
            if not edges[part] <= action < edges[part + 1] or (
                len(masks) and not masks[row, action]
            ):
                return row
    return -1
