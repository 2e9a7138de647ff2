"""Replayed items as networks read them, and the returns that they are to learn."""

from typing import NamedTuple, Self

import numpy as np

from randori.algorithms.qmix.settings import QMIXSettings
from randori.base.types import Array
from randori.experience.replay import Items
from randori.experience.sequences import Sequences
from randori.maths.returns import Trajectories, generalised_advantages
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
        members = items.rows[str(number)]
        slots, rows = np.nonzero(members["acting"].T)
        if len(rows) == 0:
            return None
        owners = np.arange(len(items.lengths)).repeat(items.lengths)[rows]
        begins = members["fresh"][rows, slots]
        begins |= (np.diff(owners, prepend=-1) != 0) | (np.diff(slots, prepend=-1) != 0)
        starts = np.flatnonzero(begins)
        lives = Sequences(starts, np.diff(starts, append=len(rows)))
        order, counts = lives.packed(np.arange(len(starts)))
        at = rows, slots = rows[order], slots[order]
        memory = members["memory"][rows[: counts[0]], slots[: counts[0]]]
        read = agent.inputs(members["view"][at], memory, members["seat"][at])
        inputs = Inputs(read.numbers, read.images, memory, counts)
        columns = members["actions"][at] + agent.head.edges[:-1]
        return cls(inputs, rows, first_slot + slots, members["mask"][at], columns)


def paid(items: Items, settings: QMIXSettings) -> Array:
    """[row] the rewards to learn from."""
    rewards, most = items.rows["reward"], settings.max_reward
    return rewards if most is None else rewards.clip(-most, most)


def closing_rows(items: Items) -> Array:
    """[row] true where a row is there only to be bootstrapped from."""
    closing = np.zeros(len(items.rows), bool)
    closing[items.lengths.cumsum() - 1] = True
    return np.asarray(closing & ~items.rows["terminated"])


def lambda_returns(
    items: Items, rewards: Array, values: Array, gamma: float, trace_lambda: float
) -> Array:
    """[row] G[t] = reward[t] + gamma * ((1 - lambda) * value[t + 1] + lambda * G[t + 1]).

    At a closing row G is the value itself, and after a terminated one both are 0.
    """
    closing = closing_rows(items)
    real, cut = ~closing, np.roll(closing, -1)
    trajectories = Trajectories(
        rewards[real],
        values[real],
        items.rows["terminated"][real],
        cut[real],
        values[closing],
        gamma,
    )
    returns = values.astype(float)
    returns[real] += generalised_advantages(trajectories, trace_lambda)
    return returns
