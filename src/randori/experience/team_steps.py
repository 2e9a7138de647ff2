"""A team's experience: one row for each step in which any of its members acted.

An item is an episode, or a piece of one. Its last row is either `terminated`, or else closes it:
that holds what the team really met next, and is there only to be bootstrapped from.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from randori.base.memory import Need, require_memory
from randori.base.types import Array
from randori.envs.teams import Slots
from randori.experience.overview import Overview
from randori.experience.replay import Items
from randori.maths.returns import Trajectories, clipped_rewards, generalised_advantages
from randori.players.policy import Policy


class TeamSteps(NamedTuple):
    """The items that became whole during so many `steps` of play."""

    items: Items
    steps: int


def row_type(
    policies: Sequence[Policy], slots: Slots, overview: Overview, taught: bool = False
) -> np.dtype[Any]:
    """A row has a field for each policy, by its number, with an entry for each of its `slots`."""

    def member(policy: Policy) -> np.dtype[Any]:
        fields = [
            ("view", policy.lens.form.type),
            ("memory", np.float32, (policy.network_memory,)),  # With which it read the view.
            ("samples", np.float32, (policy.head.parts,)),
            ("log_prob", np.float32),
            ("teacher_odds", np.float32, (policy.head.odds_size * taught,)),
            ("seat", np.int32),
            ("mask", bool, (policy.head.logits,)),
            ("acting", bool),  # If not, the rest is junk.
            ("fresh", bool),  # This is the first decision of a life.
        ]
        return np.dtype(fields, align=True)

    pairs = enumerate(zip(policies, slots.spans, strict=True))
    members = [(str(n), member(each), (span.stop - span.start,)) for n, (each, span) in pairs]
    common = [
        ("state", overview.form.type),
        ("reward", np.float64),
        ("terminated", bool),
        ("carried", bool),  # It was decided in an earlier fragment.
    ]
    return np.dtype([*members, *common], align=True)


def require_room(kind: np.dtype[Any], rows: int, settings: str) -> None:
    """Refuse so many `rows`, which these `settings` ask for, if they could not be held at once."""
    require_memory(Need("The steps in hand", rows * kind.itemsize, f"Lower {settings}."))


def closing_rows(items: Items) -> Array:
    """[row] true where a row is there only to be bootstrapped from."""
    closing = np.zeros(len(items.rows), bool)
    closing[items.lengths.cumsum() - 1] = True
    return np.asarray(closing & ~items.rows["terminated"])


def lives(items: Items, number: int, wanted: Array | bool = True) -> tuple[Array, Array, Array]:
    """One policy's decisions in the `wanted` [row] rows, with each life in an item kept together.

    Returns the row and the slot of each, and whether it is the first of its life in its item.
    """
    members = items.rows[str(number)]
    slots, rows = np.nonzero(members["acting"].T & wanted)
    owners = np.arange(len(items.lengths)).repeat(items.lengths)[rows]
    moved = (np.diff(owners, prepend=-1) != 0) | (np.diff(slots, prepend=-1) != 0)
    return rows, slots, moved | members["fresh"][rows, slots]


def paid(items: Items, most: float | None) -> Array:
    """[row] the rewards, clipped to a size of `most`."""
    return clipped_rewards(items.rows["reward"], most)


def lambda_returns(
    items: Items, rewards: Array, values: Array, gamma: float, trace_lambda: float
) -> Array:
    """[row] G[t] = reward[t] + gamma * ((1 - lambda) * value[t + 1] + lambda * G[t + 1]).

    At a closing row G is the value itself, and after a terminated one both are 0.
    """
    closing, terminated = closing_rows(items), items.rows["terminated"]
    real, cut = ~closing, np.roll(closing, -1)
    trajectories = Trajectories(
        rewards[real], values[real], terminated[real], cut[real], values[closing], gamma
    )
    returns = values.astype(float)
    returns[real] += generalised_advantages(trajectories, trace_lambda)
    return returns
