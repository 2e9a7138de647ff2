"""Plays an environment at random, to describe it and to find the usual mistakes in it."""

import hashlib
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from gymnasium import Space
from gymnasium.spaces import Box

from randori.agents.player import NamedPlayer
from randori.base.errors import RandoriError
from randori.base.types import Array
from randori.collect.episode_stats import EpisodeTracker
from randori.collect.runner import EnvRunner
from randori.envs import spaces
from randori.envs.adapters.python_games import PythonGameVector
from randori.envs.checks import check_states
from randori.envs.env import Env, LazyGlobalState, SeatGroup
from randori.envs.spaces import Leaf
from randori.evaluation.library_checks import library_failure
from randori.players.scripts import RandomPlayer

_REPLAYED = 200  # Steps that are played again, to see whether the seed decides them.
_ENOUGH_SECONDS = 5.0  # To stop after, once an episode has ended.
_MAX_SECONDS = 60.0


@dataclass
class Checkup:
    """What was found. `problems` are mistakes, and `notes` only may be."""

    observation_space: str | None = None
    action_space: str | None = None
    seats: list[str] = field(default_factory=list)  # Their names, or else their numbers.
    teams: list[list[int]] = field(default_factory=list)  # Those that it declares.
    state_space: str | None = None  # Of its own global state.
    masks: str | None = None  # Where they come from, if there are any.
    legal_share: float | None = None
    steps: int = 0
    steps_per_second: float | None = None  # Of one copy.
    episodes: int = 0
    return_mean: float | None = None
    length_mean: float | None = None
    seat_returns: list[float] = field(default_factory=list)  # In a game, each seat's mean.
    problems: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


def examine(env: Env, steps: int, seed: int) -> Checkup:
    """Play up to `steps` steps. An exception from the environment's own code passes through."""
    groups = env.layout.groups
    found = Checkup(
        observation_space=_by_group(groups, [group.observation_space for group in groups]),
        action_space=_by_group(groups, [group.action_space for group in groups]),
        seats=list(env.layout.names or map(str, range(env.layout.seats))),
    )
    found.teams = list(map(list, env.layout.teams))
    if env.layout.state_space is not None:
        found.state_space = spaces.show(env.layout.state_space)
    if env.layout.state_fault is not None:
        found.problems.append(env.layout.state_fault)
    if isinstance(env, LazyGlobalState):
        env.reveal()
    if any(group.masked for group in groups):
        mask_source = getattr(env, "mask_source", None)
        found.masks = "the environment" if mask_source is None else mask_source.value
    for leaf in (leaf for group in groups for leaf in group.observations.leaves):
        as_bytes = Leaf.of(Box(0, 255, leaf.shape, np.uint8))
        if not leaf.image and leaf.counts is None and as_bytes.image and leaf.size > 1000:
            found.notes.append(
                f"observation{leaf.place} holds {leaf.space.dtype}, so it will be flattened. If it "
                "is a picture, make it uint8 to have it read by convolutions."
            )
    table = EnvRunner(env, [NamedPlayer("random", RandomPlayer(env))])
    try:
        _check_play(table, steps, seed, found)
        _check_seeds(table, min(found.steps, _REPLAYED), seed, found)
    except RandoriError as error:
        found.problems.append(str(error))
    if isinstance(env, PythonGameVector) and env.matches[0].mistake is not None:
        found.problems.append(env.matches[0].mistake)
    # After a problem, the library would most likely say the same again.
    if not found.problems and (failure := library_failure(env)) is not None:
        found.notes.append(failure)
    return found


def _by_group(groups: Sequence[SeatGroup], own: Sequence[Space[Any]]) -> str:
    if len(groups) == 1:
        return spaces.show(own[0])
    pairs = zip(groups, own, strict=True)
    return "; ".join(f"seats {list(group.seats)}: {spaces.show(space)}" for group, space in pairs)


def _check_play(table: EnvRunner, steps: int, seed: int, found: Checkup) -> None:
    tally, layout = EpisodeTracker(table, None), table.env.layout
    table.reset(seed)
    strays: set[str] = set()
    legal, rewards, truncations, ended = [], set[float](), 0, False
    began = time.perf_counter()
    for number in range(steps):
        decisions = table.choose()
        for turn, *_ in decisions:
            _check_bounds(turn.group, turn.observations, number, strays, found)
            legal += [] if turn.masks is None else [turn.masks.mean()]
        tally.decide(decisions)
        step = table.advance()
        tally.observe(step)
        if step.states is not None:
            check_states(layout, step.states)
        if number == 0:
            table.env_seconds = 0.0  # It may have been compiling.
            began = time.perf_counter()
        # A game need not show a seat anything once it is out.
        shown = step.truncated | (step.terminated & (layout.seats == 1))
        for group, finals in zip(layout.groups, step.final_observations, strict=True):
            _check_bounds(group, finals[shown[:, group.seats]], number + 1, strays, found)
        found.steps = number + 1
        if len(rewards) < 2:
            rewards.update(step.rewards.ravel().tolist())
        truncations += bool(step.truncated.any())
        ended |= bool(step.finished.any())
        if time.perf_counter() - began > (_ENOUGH_SECONDS if ended else _MAX_SECONDS):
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
    if report.seat_returns:
        found.seat_returns = np.array(report.seat_returns, float).mean(axis=0).tolist()
    if (
        found.episodes >= 5
        and layout.seats == 1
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
    group: SeatGroup, observations: Array, number: int, strays: set[str], found: Checkup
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


def _check_seeds(table: EnvRunner, steps: int, seed: int, found: Checkup) -> None:
    first, again = (_digest(table, steps, seed, seed) for _ in range(2))
    if first != again:
        found.problems.append(
            "The same seed and actions gave different episodes, so no run can be repeated. Call "
            "super().reset(seed=seed) first in reset(), draw only from self.np_random (in a Game, "
            "self.rng), and keep nothing from the episode before."
        )
    elif table.env.layout.seats == 1 and all(
        first == _digest(table, steps, seed, seed + other) for other in (1, 2, 3)
    ):
        found.notes.append(
            "Different seeds gave the same episodes. That is right only if nothing in the "
            "environment is random; otherwise it ignores reset()'s seed."
        )


def _digest(table: EnvRunner, steps: int, players_seed: int, env_seed: int) -> bytes:
    digest = hashlib.sha256()
    table.reset(players_seed, env_seed=env_seed)
    for _ in range(steps):
        for turn, *_rest in table.choose():
            for part in turn.group.observations.parts(turn.observations):
                digest.update(part.tobytes())
        step = table.advance()
        digest.update(step.rewards.tobytes() + step.finished.tobytes())
    return digest.digest()
