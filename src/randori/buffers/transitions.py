"""Single transitions in a replay buffer, for SAC and DQN.

The buffer holds pieces of trajectories. A piece has a row for each decision, and then a closing row
with the observation that followed the last. So an observation is stored once, and a transition is a
row with one up to `td_steps` further on.

With stacked frames a row holds only the oldest frame of its stack, and the rows after it hold the
rest. A piece therefore has a closing row for each frame.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from randori.agents.policy import Policy
from randori.agents.policy_agent import PolicyAgent
from randori.agents.preprocessing import FramePreprocessor
from randori.base.kernels import kernel
from randori.base.types import Array
from randori.buffers.replay import Episodes, ReplayBuffer
from randori.buffers.rollout import Rollout
from randori.buffers.sequences import Sequences
from randori.envs.goals import DESIRED
from randori.envs.space_spec import SpaceSpec
from randori.nets.network import Inputs

HINDSIGHT_GOALS = 8  # Stored with each decision.
_HINDSIGHT_SHARE = 0.5  # Of the sampled transitions.


class TransitionLayout:
    """The rows of one policy's decisions. With `hindsight` they hold other goals too."""

    def __init__(self, policy: Policy, hindsight: bool) -> None:
        design = policy.design
        self.frames, self.hindsight = design.frames, hindsight
        self._is_discrete = policy.head.logits > 0
        self.stacked = policy.preprocessor.form
        source = policy.group.observations
        self.single = FramePreprocessor(source, 1, design.image_size, design.greyscale).form
        # These names are stored in checkpoints.
        fields: list[Any] = [
            ("observation", self.single.type),
            ("seat", "i4"),
            ("memory", "f4", (policy.network_memory,)),
            ("mask", "?", (policy.head.logits if policy.group.masked else 0,)),
            ("samples", "f4", (policy.head.parts,)),
            ("reward", "f8"),
            ("terminated", "?"),
            ("is_random", "?"),  # Whether an ε-greedy action was not the greedy one.
            ("decisions_left", "i4"),  # In its piece, with this one.
        ]
        if hindsight:
            goal = self.single.type[DESIRED]
            fields += [
                ("goals", goal.base, (HINDSIGHT_GOALS, *goal.shape)),
                ("goal_rewards", "f4", (HINDSIGHT_GOALS,)),
                ("goal_terminated", "?", (HINDSIGHT_GOALS,)),
            ]
        self.dtype = np.dtype(fields, align=True)

    def pieces_of(self, rollout: Rollout) -> Episodes:
        """The trajectories of `rollout`. Any other goals are at first the real ones."""
        last = np.flatnonzero(rollout.terminated | rollout.cut)  # [piece] rows of the rollout
        counts = np.diff(last, prepend=-1)
        piece_of = np.arange(len(last)).repeat(counts)
        decisions = np.arange(len(rollout)) + self.frames * piece_of  # Their rows in the result.
        closing = decisions[last] + 1
        is_cut = rollout.cut[last]

        rows = np.zeros(len(rollout) + self.frames * len(last), self.dtype)
        rows["seat"][decisions], rows["seat"][closing] = rollout.seats, rollout.seats[last]
        rows["memory"][decisions] = rollout.memories
        rows["memory"][closing[is_cut]] = rollout.cut_memories
        rows["mask"] = True
        if rollout.masks is not None and rollout.cut_masks is not None:
            rows["mask"][decisions], rows["mask"][closing[is_cut]] = (
                rollout.masks,
                rollout.cut_masks,
            )
        rows["samples"][decisions] = rollout.samples
        rows["reward"][decisions] = rollout.rewards
        rows["terminated"][decisions] = rollout.terminated
        rows["is_random"][decisions] = self._is_discrete & (rollout.log_probs < -math.log(2))
        rows["decisions_left"][decisions] = last[piece_of] - np.arange(len(rollout)) + 1

        leaves = zip(
            self.single.parts(rows["observation"]),
            self.stacked.parts(rollout.observations),
            self.stacked.parts(rollout.cut_observations),
            strict=True,
        )
        for stored, stacks, cut_stacks in leaves:
            stacks, cut_stacks = (
                each.reshape(len(each), self.frames, *stored.shape[1:])
                for each in (stacks, cut_stacks)
            )
            # After a terminal step, all that matters is to hold the rest of its own stack.
            following = np.roll(stacks[last], -1, axis=1)
            following[is_cut] = cut_stacks
            stored[decisions] = stacks[:, 0]
            stored[closing[:, None] + np.arange(self.frames)] = following
        if self.hindsight:
            rows["goals"] = rows["observation"][DESIRED][:, None]
            rows["goal_rewards"] = rows["reward"][:, None]
            rows["goal_terminated"] = rows["terminated"][:, None]
        return Episodes(rows, counts + self.frames, counts)

    def observations(self, rows: Array, slots: Array) -> Array:
        """A copy of the stacked observations [row, ...] at `slots` of the ring `rows`."""
        frames = rows["observation"]
        if self.frames == 1:
            return frames[slots]
        stacks = self.stacked.zeros(len(slots))
        every_slot = (slots[:, None] + np.arange(self.frames)) % len(rows)
        for into, part in zip(self.stacked.parts(stacks), self.single.parts(frames), strict=True):
            into[...] = part[every_slot]
        return stacks


class Transitions(NamedTuple):
    """Sampled transitions. The target of each is `rewards` + `discounts` times the next value."""

    inputs: Inputs
    next_inputs: Inputs | None  # None if `inputs` are packed sequences that hold those too.
    samples: Array  # [row, part] the actions
    rewards: Array  # [row] float32, in the learner's unit of value
    discounts: Array  # [row] float32, 0 after a terminal step
    masks: Array  # [row, action], or with no columns
    next_masks: Array
    weights: Array  # [row] float32 importance weights
    indices: Array  # [row] in the buffer
    rows: Array | None = None  # [row] among packed `inputs`
    next_rows: Array | None = None


class Sampling(NamedTuple):
    """How transitions are made from rows."""

    gamma: float
    td_steps: int
    value_unit: float
    correction: float  # Prioritised replay's β.
    sequence: int  # For a network with memory.


def sample_transitions(
    replay: ReplayBuffer,
    layout: TransitionLayout,
    agent: PolicyAgent,
    count: int,
    config: Sampling,
    generator: np.random.Generator,
) -> Transitions:
    """About `count` transitions. For a network with memory they lie in sequences."""
    ring, size = replay.rows, len(replay.rows)
    is_recurrent = agent.network_memory > 0
    starts = max(count // config.sequence, 1) if is_recurrent else count
    indices, weights = replay.sample(starts, generator, config.correction)
    if is_recurrent:
        first_slots = indices % size
        left = ring["decisions_left"][first_slots]
        lengths = np.minimum(left, config.sequence)
        sequence_of = np.arange(starts).repeat(lengths)
        times = np.arange(lengths.sum()) - (lengths.cumsum() - lengths).repeat(lengths)
        indices, weights = indices[sequence_of] + times, weights[sequence_of]
    slots = indices % size

    max_steps = np.minimum(ring["decisions_left"][slots], config.td_steps)
    relabelled = np.zeros(0, np.intp)
    if layout.hindsight:  # The later actions were not taken for the new goal, so look one step on.
        relabelled = np.flatnonzero(generator.random(count) < _HINDSIGHT_SHARE)
        max_steps[relabelled] = 1
    rewards, discounts = _n_step_parts(
        ring["reward"], ring["terminated"], ring["is_random"], slots, max_steps, config.gamma
    )
    next_slots = (slots + max_steps) % size

    def inputs_at(at: Array, goals: Array | None = None) -> Inputs:
        obs = layout.observations(ring, at)
        if goals is not None:
            obs[DESIRED][relabelled] = goals
        return agent.inputs(obs, ring["memory"][at], ring["seat"][at])

    rows = next_rows = next_inputs = goals = None
    if layout.hindsight:
        chosen = slots[relabelled], generator.integers(HINDSIGHT_GOALS, size=len(relabelled))
        goals, rewards[relabelled] = ring["goals"][chosen], ring["goal_rewards"][chosen]
        discounts[relabelled] = config.gamma * ~ring["goal_terminated"][chosen]
    if is_recurrent:
        # Each sequence runs on from its stored hidden state, as far as its last target needs.
        spans = np.minimum(left + 1, config.sequence + config.td_steps)
        offsets = spans.cumsum() - spans
        order, counts = Sequences(offsets, spans).packed(np.arange(starts))
        every_slot = ((first_slots - offsets).repeat(spans) + np.arange(spans.sum())) % size
        inputs = inputs_at(every_slot).take(order, counts)
        places = np.argsort(order)
        rows = places[offsets[sequence_of] + times]
        next_rows = places[offsets[sequence_of] + times + max_steps]
    else:
        inputs, next_inputs = inputs_at(slots, goals), inputs_at(next_slots, goals)
    return Transitions(
        inputs=inputs,
        next_inputs=next_inputs,
        samples=ring["samples"][slots],
        rewards=(rewards / config.value_unit).astype(np.float32),
        discounts=discounts,
        masks=ring["mask"][slots],
        next_masks=ring["mask"][next_slots],
        weights=weights.astype(np.float32),
        indices=indices,
        rows=rows,
        next_rows=next_rows,
    )


@kernel
def _n_step_parts(
    rewards: Array, terminated: Array, is_random: Array, slots: Array, steps: Array, gamma: float
) -> tuple[Array, Array]:
    """The discounted sum of `steps` [row] rewards from `slots` [row], and what follows's weight.

    It lowers `steps` so as to stop before a random action, as in Watkins's Q(λ).
    """
    sums, discounts = np.zeros(len(slots)), np.empty(len(slots), np.float32)
    for row in range(len(slots)):
        slot, discount = slots[row], 1.0
        for step in range(steps[row]):
            if step and is_random[slot]:
                steps[row] = step
                break
            sums[row] += discount * rewards[slot]
            discount = 0.0 if terminated[slot] else discount * gamma
            slot = slot + 1 if slot + 1 < len(rewards) else 0
        discounts[row] = discount
    return sums, discounts


def step_bytes(frame: SpaceSpec, floats: int, mask_size: int, hindsight: bool) -> int:
    """Roughly the size of a row, for a `frame` and so many other `floats`."""
    goals = HINDSIGHT_GOALS * (frame.type[DESIRED].itemsize + 5) if hindsight else 0
    return frame.bytes + 4 * floats + mask_size + goals + 24
