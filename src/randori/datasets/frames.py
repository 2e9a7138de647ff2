"""Frames: recorded decisions, with observations and actions as the environment has them.

Frames are rows of a structured array, one array for each seat group. A trajectory is one seat's own
episode, from when it enters to when it is done. Its rows lie in order, from one that is `first`,
and the last is `terminated` unless the trajectory was truncated.

A truncated trajectory ends in a final row that holds the last observation. It has no span and no
weight, and repeats the action, so frame stacking, memory and symmetries need no case for it. A seat
that was not to move has no final row, and bootstraps from its last decision.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from randori.base.types import Array
from randori.envs.env import EnvSpec, SeatGroup, Step


@dataclass
class Frame:
    """One decision, as your `transform` gets it. All but the last three may be changed."""

    observation: Any
    action: Any
    mask: Array | None  # True where an action is legal.
    reward: float  # The seat's total reward from here to its next frame.
    weight: float
    seat: int
    step: int  # Of the episode, from 0.
    first: bool  # Whether it is the seat's first since it entered the episode.


class RecordedEpisode(NamedTuple):
    """One episode that has just been played."""

    number: int
    seed: int  # The environment's.
    frames: list[Array]  # Of each group.
    returns: Array  # [seat]
    own: Array  # [seat] true where the recorded player sat
    over: bool  # Whether it was played to its end.
    random_steps: list[int]  # Those at which a random action took the place of a player's.


def frame_type(group: SeatGroup) -> np.dtype[Any]:
    """The dtype of a frame of `group`. Shards store these field names."""
    return np.dtype(
        [
            ("episode", "i8"),
            ("reward", "f8"),
            ("weight", "f4"),
            ("seat", "i4"),
            ("step", "i4"),
            ("span", "i4"),  # The seat's decisions from here to its next frame.
            ("first", "?"),
            ("terminated", "?"),
            ("mask", "?", (sum(group.actions.choices) if group.masked else 0,)),
            ("action", group.actions.type),
            ("observation", group.observations.type),
        ],
        align=True,
    )


def concat_frames(parts: Sequence[Array]) -> Array:
    """The frames of `parts`, end to end. NumPy alone would copy them a field at a time."""
    raw_bytes = np.dtype((np.void, parts[0].itemsize))
    return np.concatenate([each.view(raw_bytes) for each in parts]).view(parts[0].dtype)


def trajectory_bounds(first: Array) -> tuple[Array, Array]:
    """The first row of each trajectory, and the row after its last."""
    starts = np.flatnonzero(first)
    return starts, np.append(starts[1:], len(first))[: len(starts)]


def keep_frames(frames: Array, kept: Array) -> Array:
    """The frames where `kept` [row] is true. A dropped frame's reward goes to the one before."""
    rows = np.flatnonzero(kept)
    trajectory = frames["first"].cumsum()
    kept_frames = frames.take(rows)
    if len(rows):
        # Each frame's reward goes to the latest kept frame, if that is of the same trajectory.
        receiver = np.maximum(kept.cumsum() - 1, 0)
        is_passed_on = (trajectory[rows][receiver] == trajectory) & (
            np.arange(len(frames)) >= rows[0]
        )
        for name in ("reward", "span", "terminated"):
            kept_frames[name] = np.bincount(receiver[is_passed_on], frames[name][is_passed_on])
        kept_frames["first"] = np.diff(trajectory[rows], prepend=0) > 0
    return kept_frames


def first_fault(frames: Array, group: SeatGroup) -> str | None:
    """The first reason why `frames` cannot be learned from, or None."""
    found = [("a reward that is not finite", ~np.isfinite(frames["reward"]))]
    for name, space_spec in (("observation", group.observations), ("action", group.actions)):
        found += [
            (f"an {name}{leaf.place} that is not finite, or is outside its space", rows)
            for leaf, rows in space_spec.find_invalid(frames[name])
        ]
    if group.masked and len(found) == 1:
        columns = group.actions.indices(frames["action"]) + group.actions.edges[:-1]
        mask = np.take_along_axis(frames["mask"], columns, axis=1).all(axis=1)
        found.append(("an action that its mask forbids", ~mask & (frames["span"] > 0)))
    faults = ((frames["step"][rows.argmax()], what) for what, rows in found if rows.any())
    return next((f"step {step} has {what}" for step, what in faults), None)


class EpisodeRecorder:
    """A recorder of one episode in each of `copies`, for live play and replayed records alike.

    Its frames' `episode` is the copy. With `every_end`, a terminated trajectory has a final row
    too.
    """

    def __init__(self, env_spec: EnvSpec, copies: int, every_end: bool = False) -> None:
        self._env_spec = env_spec
        self._keep_terminal_obs = every_end
        self._time = 0
        self._parts = [[np.zeros(0, frame_type(group))] for group in env_spec.groups]
        # [copy, seat], since the seat last decided
        self._rewards = np.zeros((copies, env_spec.seats))
        self._terminated, self._in_trajectory = np.zeros((2, copies, env_spec.seats), bool)

    def decide(self, step: Step, actions: Sequence[Array], playing: Array) -> None:
        """Record the `actions` about to be taken at `step`, in the copies `playing` [copy]."""
        self._add(step.acting & playing[:, None], step.observations, step.masks, actions)
        self._time += 1

    def observe(self, step: Step, playing: Array) -> None:
        """Record the rewards and endings of the `step` that those actions led to."""
        ended = (step.terminated | step.truncated) & self._in_trajectory & playing[:, None]
        np.add(self._rewards, step.rewards, out=self._rewards, where=playing[:, None])
        self._terminated |= ended & step.terminated
        final_rows = ended if self._keep_terminal_obs else ended & ~step.terminated
        self._add(final_rows, step.final_observations, step.final_masks)
        self._in_trajectory &= ~ended

    def cut(self, step: Step, copies: Array) -> None:
        """Truncate the episodes at `step` where `copies` [copy] is true."""
        if copies.any():
            self._add(
                step.acting & self._in_trajectory & copies[:, None], step.observations, step.masks
            )

    def conclude(self, copies: Array, rewards: Array) -> None:
        """Terminate the episodes in `copies` [row] as they stand, with `rewards` [row, seat]."""
        self._rewards[copies] += rewards
        self._terminated[copies] |= self._in_trajectory[copies]

    def finish(self) -> list[Array]:
        """Each group's frames, by copy and then by seat."""
        found = []
        for parts in self._parts:
            frames = concat_frames(parts)
            parts.clear()
            frames = frames.take(np.lexsort((frames["seat"], frames["episode"])))
            copy_and_seat = frames["episode"], frames["seat"]
            last = (
                np.diff(copy_and_seat[0] * self._env_spec.seats + copy_and_seat[1], append=-1) != 0
            )
            # Move each outcome back to the row of the decision that led to it.
            for name, latest in (("reward", self._rewards), ("terminated", self._terminated)):
                frames[name] = np.where(last, latest[copy_and_seat], np.roll(frames[name], -1))
            final_rows = np.flatnonzero(frames["span"] == 0)
            frames["action"][final_rows] = frames["action"][final_rows - 1]
            found.append(frames)
        return found

    def _add(
        self,
        seats: Array,
        observations: Sequence[Array],
        masks: Sequence[Array | None],
        actions: Sequence[Array] | None = None,
    ) -> None:
        """Add a row where `seats` [copy, seat] is true. Without `actions` it is a final row."""
        for index, group in enumerate(self._env_spec.groups if seats.any() else ()):
            copies, members = np.nonzero(seats[:, group.seats])
            copy_and_seat = copies, np.take(group.seats, members)
            rows: Array = np.zeros(len(copies), self._parts[index][0].dtype)
            rows["episode"], rows["seat"] = copy_and_seat
            rows["step"] = self._time
            rows["observation"] = observations[index][copies, members]
            if (mask := masks[index]) is not None:
                rows["mask"] = mask[copies, members]
            if actions is not None:
                rows["span"] = rows["weight"] = 1
                rows["action"] = actions[index][copies, members]
            # For now, a row holds the outcome of the one before it.
            rows["reward"] = self._rewards[copy_and_seat]
            rows["terminated"] = self._terminated[copy_and_seat]
            rows["first"] = ~self._in_trajectory[copy_and_seat]
            self._rewards[copy_and_seat] = 0
            self._terminated[copy_and_seat] = False
            self._in_trajectory[copy_and_seat] = actions is not None
            self._parts[index].append(rows)
