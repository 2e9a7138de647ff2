"""Replayed items, as a member's network reads them."""

from typing import NamedTuple, Self

import numpy as np

from randori.base.types import Array
from randori.experience.replay import Items
from randori.experience.sequences import Sequences
from randori.experience.team_steps import lives
from randori.nets.network import Inputs
from randori.players.policy_agent import PolicyAgent


class Decisions(NamedTuple):
    """All that one policy decided in some items, packed with a sequence for each life in each."""

    inputs: Inputs
    rows: Array  # [decision] of the items
    slots: Array  # [decision] among all the policies' slots
    masks: Array  # [decision, action]
    columns: Array  # [decision, part] of the outputs that were chosen

    @classmethod
    def of(cls, items: Items, number: int, agent: PolicyAgent, first_slot: int) -> Self | None:
        """Those of the policy with this `number`, if it made any."""
        members, (rows, slots, begins) = items.rows[str(number)], lives(items, number)
        if len(rows) == 0:
            return None
        starts = np.flatnonzero(begins)
        sequences = Sequences(starts, np.diff(starts, append=len(rows)))
        order, counts = sequences.packed(np.arange(len(starts)))
        at = rows, slots = rows[order], slots[order]
        memory = members["memory"][rows[: counts[0]], slots[: counts[0]]]
        read = agent.inputs(members["view"][at], memory, members["seat"][at])
        inputs = Inputs(read.numbers, read.images, memory, counts)
        columns = members["samples"][at].astype(np.int64) + agent.head.edges[:-1]
        return cls(inputs, rows, first_slot + slots, members["mask"][at], columns)
