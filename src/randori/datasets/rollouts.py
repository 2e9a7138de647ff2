"""Recorded frames as the rollouts that an actor would have given, for a replay buffer."""

import numpy as np

from randori.agents.policy import Policy
from randori.base.errors import UsageError
from randori.base.types import Array
from randori.buffers.rollout import Rollout
from randori.datasets.frames import trajectory_bounds


def rollout_of(frames: Array, policy: Policy) -> Rollout:
    """The transitions in `frames` of the policy's seats. Hidden states are zeros.

    A trajectory's last decision is left out unless it is terminal, or what followed is known.
    """
    frames = frames[np.isin(frames["seat"], policy.group.seats)]
    if (frames["span"] > 1).any():
        raise UsageError(
            "Frames were dropped from this data by `frame_skip` or a `transform`, so one does not "
            "lead to the next. Give the records themselves, or extract them again with every frame."
        )
    starts, ends = trajectory_bounds(frames["first"])
    observations = policy.preprocessor.form.zeros(len(frames))
    memory = np.zeros((len(starts), policy.preprocessor.memory_size), np.float32)
    if memory.size:
        for time in range(int((ends - starts).max(initial=0))):
            (going,) = np.nonzero(starts + time < ends)
            rows = starts[going] + time
            observations[rows], memory[going] = policy.preprocessor.preprocess(
                frames["observation"][rows], memory[going]
            )
    else:
        no_memory = np.zeros((len(frames), 0), np.float32)
        recorded = frames["observation"].copy()
        observations[...], _ = policy.preprocessor.preprocess(recorded, no_memory)

    # The last row of a trajectory that did not terminate only serves the one before it.
    is_closing = np.zeros(len(frames), bool)
    is_closing[ends - 1] = ~frames["terminated"][ends - 1]
    (rows,) = np.nonzero(~is_closing)
    cut = np.append(is_closing[1:] & ~frames["first"][1:], False)[rows]
    following = rows[cut] + 1
    masks = frames["mask"] | ~frames["mask"].any(axis=1, keepdims=True)  # A final row has none.
    return Rollout(
        seats=frames["seat"][rows].astype(np.int64),
        observations=observations[rows],
        memories=np.zeros((len(rows), policy.network_memory), np.float32),
        masks=masks[rows] if policy.group.masked else None,
        samples=policy.actions.encode(frames["action"][rows]),
        log_probs=np.zeros(len(rows), np.float32),
        rewards=frames["reward"][rows],
        terminated=frames["terminated"][rows],
        cut=cut,
        carried=np.zeros(len(rows), bool),
        cut_observations=observations[following],
        cut_memories=np.zeros((len(following), policy.network_memory), np.float32),
        cut_masks=masks[following] if policy.group.masked else None,
    )
