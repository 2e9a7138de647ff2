"""Plays an environment at random, to describe it and to find the usual mistakes in it."""

import hashlib
import time
from dataclasses import dataclass, field

import numpy as np
from gymnasium.spaces import Box

from randori.base.errors import RandoriError
from randori.base.types import Array
from randori.envs import spaces
from randori.envs.shape import Env, Group
from randori.envs.spaces import Leaf
from randori.experience.tally import Tally
from randori.players.scripts import RandomPlayer
from randori.players.table import Table

_REPLAYED = 200  # Steps that are played again, to see whether the seed decides them.
_ENOUGH_SECONDS = 5.0  # To stop after, once an episode has ended.
_MOST_SECONDS = 60.0


@dataclass
class Checkup:
    """What was found. `problems` are mistakes, and `notes` only may be."""

    observation_space: str | None = None
    action_space: str | None = None
    masks: str | None = None  # Where they come from, if there are any.
    legal_share: float | None = None
    steps: int = 0
    steps_per_second: float | None = None  # Of one copy.
    episodes: int = 0
    return_mean: float | None = None
    length_mean: float | None = None
    problems: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


def examine(env: Env, steps: int, seed: int) -> Checkup:
    """Play up to `steps` steps. An exception from the environment's own code passes through."""
    group = env.layout.groups[0]
    found = Checkup(spaces.show(group.observation_space), spaces.show(group.action_space))
    if group.masked:
        convention = getattr(env, "convention", None)
        found.masks = "the environment" if convention is None else convention.value
    for leaf in group.observations.leaves:
        as_bytes = Leaf.of(Box(0, 255, leaf.shape, np.uint8))
        if not leaf.image and leaf.counts is None and as_bytes.image and leaf.size > 1000:
            found.notes.append(
                f"observation{leaf.place} holds {leaf.space.dtype}, so it will be flattened. If it "
                "is a picture, make it uint8 to have it read by convolutions."
            )
    table = Table(env, [RandomPlayer(env)] * env.layout.seats)
    try:
        _check_play(table, steps, seed, found)
        _check_seeds(table, min(found.steps, _REPLAYED), seed, found)
    except RandoriError as error:
        found.problems.append(str(error))
    return found


def _check_play(table: Table, steps: int, seed: int, found: Checkup) -> None:
    tally, group = Tally(table, None), table.env.layout.groups[0]
    table.reset(seed)
    strays: set[str] = set()
    legal, rewards, truncations, ended = [], set[float](), 0, False
    began = time.perf_counter()
    for number in range(steps):
        decisions = table.choose()
        for turn, _ in decisions:
            _check_bounds(turn.group, turn.observations, number, strays, found)
            legal += [] if turn.masks is None else [turn.masks.mean()]
        step = tally.advance(decisions)
        if number == 0:
            table.env_seconds = 0.0  # It may have been compiling.
        finals = step.final_observations[0][(step.terminated | step.truncated)[:, group.seats]]
        _check_bounds(group, finals, number + 1, strays, found)
        found.steps = number + 1
        if len(rewards) < 2:
            rewards.update(step.rewards.ravel().tolist())
        truncations += bool(step.truncated.any())
        ended |= bool(step.finished.any())
        if time.perf_counter() - began > (_ENOUGH_SECONDS if ended else _MOST_SECONDS):
            break
    report = tally.report()
    if report.env_seconds > 0:
        found.steps_per_second = (found.steps - 1) * table.env.copies / report.env_seconds
    found.legal_share = float(np.mean(legal)) if legal else None
    found.episodes = len(report.returns)
    if not ended:
        found.problems.append(
            f"No episode ended in {found.steps:,} steps. Return `truncated` at a time limit, or "
            "wrap the environment in gymnasium.wrappers.TimeLimit. If episodes are meant to be "
            "longer, check with more --steps."
        )
        return
    found.return_mean, found.length_mean = (
        float(np.mean(v)) for v in (report.returns, report.lengths)
    )
    if (
        found.episodes >= 5
        and len(set(report.lengths)) == 1 < report.lengths[0]
        and not truncations
    ):
        found.notes.append(
            f"Every episode is `terminated` at step {report.lengths[0]:,}. If that is a time limit "
            "which the agent cannot see, return `truncated` instead."
        )
    if len(rewards) == 1 and len(set(report.returns)) == 1:
        found.notes.append(
            f"Every reward was {rewards.pop():g}. If random play never earns another, learning "
            "has nothing to start from: shape the reward, or begin with an easier stage."
        )


def _check_bounds(
    group: Group, observations: Array, number: int, strays: set[str], found: Checkup
) -> None:
    form = group.observations
    # Only an episode's last observation can get this far, since learning never reads it.
    for leaf, _ in form.find_invalid(observations) if len(observations) else ():
        if leaf.place not in strays:
            strays.add(leaf.place)
            flaw = "not finite" if leaf.counts is None else "outside its space"
            found.problems.append(
                f"At step {number:,}, an episode's last observation{leaf.place} is {flaw}."
            )
    for leaf, part in zip(form.leaves, form.parts(observations), strict=True):
        if isinstance(space := leaf.space, Box) and leaf.place not in strays:
            for row, *entry in np.argwhere((part < space.low) | (part > space.high))[:1].tolist():
                strays.add(leaf.place)
                at = tuple(entry)
                found.problems.append(
                    f"At step {number:,}, observation{leaf.place}{entry or ''} is "
                    f"{part[row, *at]:g}, outside its space's {space.low[at]:g} to "
                    f"{space.high[at]:g}. Widen the space, or clip the observation."
                )


def _check_seeds(table: Table, steps: int, seed: int, found: Checkup) -> None:
    first, again = (_digest(table, steps, seed, seed) for _ in range(2))
    if first != again:
        found.problems.append(
            "The same seed and actions gave different episodes, so no run can be repeated. Call "
            "super().reset(seed=seed) first in reset(), draw only from self.np_random, and keep "
            "nothing from the episode before."
        )
    elif all(first == _digest(table, steps, seed, seed + other) for other in (1, 2, 3)):
        found.notes.append(
            "Different seeds gave the same episodes. That is right only if nothing in the "
            "environment is random; otherwise it ignores reset()'s seed."
        )


def _digest(table: Table, steps: int, players_seed: int, env_seed: int) -> bytes:
    digest = hashlib.sha256()
    table.reset(players_seed, env_seed=env_seed)
    for _ in range(steps):
        for turn, _choice in table.choose():
            for part in turn.group.observations.parts(turn.observations):
                digest.update(part.tobytes())
        step = table.advance()
        digest.update(step.rewards.tobytes() + step.finished.tobytes())
    return digest.digest()
