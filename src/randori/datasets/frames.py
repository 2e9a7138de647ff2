"""Recorded play, in the environment's own terms: a frame for each decision.

Frames are rows of a structured array for each group. Each life of a seat lies in order, from a row
that is `first`. Its last row is `terminated`, or else the life was cut short. What the seat saw
then, where that is known, is a closing row: it has no span and no weight, and repeats the action.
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
    reward: float  # All that the seat is paid from here to its next frame.
    weight: float
    seat: int
    step: int  # Of the episode, from 0.
    first: bool  # Whether it begins the seat's life.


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
    """The fields of a row."""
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
            ("mask", "?", (sum(group.actions.choices) * group.masked,)),
            ("action", group.actions.type),
            ("observation", group.observations.type),
        ],
        align=True,
    )


def joined(parts: Sequence[Array]) -> Array:
    """The frames of `parts`, end to end. NumPy alone would copy them a field at a time."""
    plain = np.dtype((np.void, parts[0].itemsize))
    return np.concatenate([each.view(plain) for each in parts]).view(parts[0].dtype)


def lives_of(first: Array) -> tuple[Array, Array]:
    """The first row of each life [life], and the row after its last."""
    starts = np.flatnonzero(first)
    return starts, np.append(starts[1:], len(first))[: len(starts)]


def thinned(frames: Array, kept: Array) -> Array:
    """The frames where `kept` [row] is true. One that goes leaves its reward to the one before."""
    rows, life = np.flatnonzero(kept), frames["first"].cumsum()
    left = frames.take(rows)
    if len(rows):
        heir = np.maximum(kept.cumsum() - 1, 0)
        inherited = (life[rows][heir] == life) & (np.arange(len(frames)) >= rows[0])
        for name in ("reward", "span", "terminated"):
            left[name] = np.bincount(heir[inherited], frames[name][inherited])
        left["first"] = np.diff(life[rows], prepend=0) > 0
    return left


def first_fault(frames: Array, group: SeatGroup) -> str | None:
    """What makes `frames` unfit to learn from, if anything does."""
    found = [("a reward that is not finite", ~np.isfinite(frames["reward"]))]
    for name, form in (("observation", group.observations), ("action", group.actions)):
        found += [
            (f"an {name}{leaf.place} that is not finite, or is outside its space", rows)
            for leaf, rows in form.find_invalid(frames[name])
        ]
    if group.masked and len(found) == 1:
        columns = group.actions.indices(frames["action"]) + group.actions.edges[:-1]
        legal = np.take_along_axis(frames["mask"], columns, axis=1).all(axis=1)
        found.append(("an action that its mask forbids", ~legal & (frames["span"] > 0)))
    faults = ((frames["step"][rows.argmax()], what) for what, rows in found if rows.any())
    return next((f"step {step} has {what}" for step, what in faults), None)


class EpisodeRecorder:
    """Takes down one episode of each of `copies`. Its frames' `episode` is the copy.

    With `every_end`, a life that terminates has a closing row too.
    """

    def __init__(self, layout: EnvSpec, copies: int, every_end: bool = False) -> None:
        self._layout, self._every_end, self._time = layout, every_end, 0
        self._parts = [[np.zeros(0, frame_type(group))] for group in layout.groups]
        # [copy, seat], since the seat last decided
        self._paid = np.zeros((copies, layout.seats))
        self._died, self._open = np.zeros((2, copies, layout.seats), bool)

    def decide(self, step: Step, actions: Sequence[Array], playing: Array) -> None:
        """`actions` are about to be applied at `step`, in the copies that are `playing` [copy]."""
        self._add(step.acting & playing[:, None], step.observations, step.masks, actions)
        self._time += 1

    def observe(self, step: Step, playing: Array) -> None:
        """They have been."""
        ended = (step.terminated | step.truncated) & self._open & playing[:, None]
        np.add(self._paid, step.rewards, out=self._paid, where=playing[:, None])
        self._died |= ended & step.terminated
        closing = ended if self._every_end else ended & ~step.terminated
        self._add(closing, step.final_observations, step.final_masks)
        self._open &= ~ended

    def cut(self, step: Step, copies: Array) -> None:
        """Play stops at `step` where `copies` [copy] is true."""
        if copies.any():
            self._add(step.acting & self._open & copies[:, None], step.observations, step.masks)

    def conclude(self, copies: Array, rewards: Array) -> None:
        """End the lives in `copies` [row] where they stand, with `rewards` [row, seat]."""
        self._paid[copies] += rewards
        self._died[copies] |= self._open[copies]

    def finish(self) -> list[Array]:
        """Each group's frames, by copy and then by seat."""
        found = []
        for parts in self._parts:
            frames = joined(parts)
            parts.clear()
            frames = frames.take(np.lexsort((frames["seat"], frames["episode"])))
            lanes = frames["episode"], frames["seat"]
            last = np.diff(lanes[0] * self._layout.seats + lanes[1], append=-1) != 0
            for name, latest in (("reward", self._paid), ("terminated", self._died)):
                frames[name] = np.where(last, latest[lanes], np.roll(frames[name], -1))
            closing = np.flatnonzero(frames["span"] == 0)
            frames["action"][closing] = frames["action"][closing - 1]
            found.append(frames)
        return found

    def _add(
        self,
        seats: Array,
        observations: Sequence[Array],
        masks: Sequence[Array | None],
        actions: Sequence[Array] | None = None,
    ) -> None:
        """A row where `seats` [copy, seat] is true. Without `actions` it is a closing one."""
        for index, group in enumerate(self._layout.groups if seats.any() else ()):
            places = copies, members = np.nonzero(seats[:, group.seats])
            lanes = copies, np.take(group.seats, members)
            rows: Array = np.zeros(len(copies), self._parts[index][0].dtype)
            rows["episode"], rows["seat"] = lanes
            rows["step"], rows["observation"] = self._time, observations[index][places]
            if (legal := masks[index]) is not None:
                rows["mask"] = legal[places]
            if actions is not None:
                rows["span"], rows["weight"], rows["action"] = 1, 1, actions[index][places]
            # For now, a row holds the outcome of the one before it.
            rows["reward"], rows["terminated"] = self._paid[lanes], self._died[lanes]
            rows["first"] = ~self._open[lanes]
            self._paid[lanes], self._died[lanes], self._open[lanes] = 0, False, actions is not None
            self._parts[index].append(rows)
