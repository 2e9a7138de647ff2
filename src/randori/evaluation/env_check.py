"""The check of an environment: a description from random play, and the usual mistakes.

If that finds no problem, Gymnasium's or PettingZoo's own checker is run on the same copy.
"""

import contextlib
import hashlib
import io
import textwrap
import time
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from gymnasium import Space
from gymnasium.spaces import Box
from gymnasium.utils import env_checker

from randori.agents.player import NamedPlayer
from randori.base.errors import RandoriError, describe
from randori.base.types import Array
from randori.collect.episode_stats import EpisodeTracker
from randori.collect.runner import EnvRunner
from randori.envs import spaces
from randori.envs.adapters.gym import GymCopies
from randori.envs.adapters.pettingzoo import AECGame, ParallelGame
from randori.envs.adapters.python_games import PythonGameVector
from randori.envs.checks import check_states
from randori.envs.env import Env, LazyGlobalState, SeatGroup
from randori.envs.spaces import Leaf
from randori.players.scripts import RandomPlayer

_REPLAYED_STEPS = 200  # Steps that are played again, to see whether the seed decides them.
_ENOUGH_SECONDS = 5.0  # To stop after, once an episode has ended.
_MAX_SECONDS = 60.0
_API_TEST_CYCLES = 25
_MAX_MESSAGE = 300  # Characters of a library's complaint.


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
    checkup = Checkup(
        observation_space=_by_group(groups, [group.observation_space for group in groups]),
        action_space=_by_group(groups, [group.action_space for group in groups]),
        seats=list(env.layout.names or map(str, range(env.layout.seats))),
    )
    checkup.teams = list(map(list, env.layout.teams))
    if env.layout.state_space is not None:
        checkup.state_space = spaces.show(env.layout.state_space)
    if env.layout.state_error is not None:
        checkup.problems.append(env.layout.state_error)
    if isinstance(env, LazyGlobalState):
        env.reveal()
    if any(group.masked for group in groups):
        mask_source = getattr(env, "mask_source", None)
        checkup.masks = "the environment" if mask_source is None else mask_source.value
    for leaf in (leaf for group in groups for leaf in group.observations.leaves):
        as_bytes = Leaf.of(Box(0, 255, leaf.shape, np.uint8))
        if not leaf.image and leaf.counts is None and as_bytes.image and leaf.size > 1000:
            checkup.notes.append(
                f"observation{leaf.place} holds {leaf.space.dtype}, so it will be flattened. If it "
                "is a picture, make it uint8 to have it read by convolutions."
            )
    runner = EnvRunner(env, [NamedPlayer("random", RandomPlayer(env))])
    try:
        _check_play(runner, steps, seed, checkup)
        _check_seeds(runner, min(checkup.steps, _REPLAYED_STEPS), seed, checkup)
    except RandoriError as error:
        checkup.problems.append(str(error))
    if isinstance(env, PythonGameVector) and env.matches[0].mistake is not None:
        checkup.problems.append(env.matches[0].mistake)
    # After a problem, the library would most likely say the same again.
    if not checkup.problems and (failure := _library_failure(env)) is not None:
        checkup.notes.append(failure)
    return checkup


def _by_group(groups: Sequence[SeatGroup], group_spaces: Sequence[Space[Any]]) -> str:
    if len(groups) == 1:
        return spaces.show(group_spaces[0])
    pairs = zip(groups, group_spaces, strict=True)
    return "; ".join(f"seats {list(group.seats)}: {spaces.show(space)}" for group, space in pairs)


def _check_play(runner: EnvRunner, steps: int, seed: int, checkup: Checkup) -> None:
    tracker = EpisodeTracker(runner, None)
    spec = runner.env.layout
    runner.reset(seed)
    reported: set[str] = set()
    legal = []
    rewards: set[float] = set()
    truncations = 0
    ended = False
    began = time.perf_counter()
    for number in range(steps):
        decisions = runner.choose()
        for turn, *_ in decisions:
            _check_bounds(turn.group, turn.observations, number, reported, checkup)
            if turn.masks is not None:
                legal.append(turn.masks.mean())
        tracker.decide(decisions)
        step = runner.advance()
        tracker.observe(step)
        if step.states is not None:
            check_states(spec, step.states)
        if number == 0:
            runner.env_seconds = 0.0  # It may have been compiling.
            began = time.perf_counter()
        # A game need not show a seat anything once it is out.
        shown = step.truncated | (step.terminated & (spec.seats == 1))
        for group, finals in zip(spec.groups, step.final_observations, strict=True):
            _check_bounds(group, finals[shown[:, group.seats]], number + 1, reported, checkup)
        checkup.steps = number + 1
        if len(rewards) < 2:
            rewards.update(step.rewards.ravel().tolist())
        truncations += bool(step.truncated.any())
        ended |= bool(step.finished.any())
        if time.perf_counter() - began > (_ENOUGH_SECONDS if ended else _MAX_SECONDS):
            break
    report = tracker.report()
    if report.env_seconds > 0:
        checkup.steps_per_second = (checkup.steps - 1) * runner.env.copies / report.env_seconds
    checkup.legal_share = float(np.mean(legal)) if legal else None
    checkup.episodes = len(report.returns)
    if not ended:
        checkup.problems.append(
            f"No episode ended in {checkup.steps:,} steps. Return `truncated` at a time limit, or "
            "wrap the environment in gymnasium.wrappers.TimeLimit. If episodes are meant to be "
            "longer, check with more --steps."
        )
        return
    checkup.return_mean = float(np.mean(report.returns))
    checkup.length_mean = float(np.mean(report.lengths))
    if report.seat_returns:
        checkup.seat_returns = np.array(report.seat_returns, float).mean(axis=0).tolist()
    if (
        checkup.episodes >= 5
        and spec.seats == 1
        and len(set(report.lengths)) == 1 < report.lengths[0]
        and not truncations
    ):
        checkup.notes.append(
            f"Every episode is `terminated` at step {report.lengths[0]:,}. If that is a time limit "
            "which the agent cannot see, return `truncated` instead."
        )
    if len(rewards) == 1 and len(set(report.returns)) == 1:
        checkup.notes.append(
            f"Every reward was {rewards.pop():g}. If random play never gets any other, learning "
            "has nothing to start from: shape the reward, or begin with an easier stage."
        )


def _check_bounds(
    group: SeatGroup, observations: Array, number: int, reported: set[str], checkup: Checkup
) -> None:
    obs_spec = group.observations
    # Only an episode's last observation can get this far, since learning never reads it.
    for leaf, _ in obs_spec.find_invalid(observations) if len(observations) else ():
        if leaf.place not in reported:
            reported.add(leaf.place)
            flaw = "not finite" if leaf.counts is None else "outside its space"
            checkup.problems.append(
                f"At step {number:,}, an episode's last observation{leaf.place} is {flaw}."
            )
    for leaf, part in zip(obs_spec.leaves, obs_spec.parts(observations), strict=True):
        if isinstance(space := leaf.space, Box) and leaf.place not in reported:
            for row, *entry in np.argwhere((part < space.low) | (part > space.high))[:1].tolist():
                reported.add(leaf.place)
                at = tuple(entry)
                checkup.problems.append(
                    f"At step {number:,}, observation{leaf.place}{entry or ''} is "
                    f"{part[row, *at]:g}, outside its space's {space.low[at]:g} to "
                    f"{space.high[at]:g}. Widen the space, or clip the observation."
                )


def _check_seeds(runner: EnvRunner, steps: int, seed: int, checkup: Checkup) -> None:
    first, again = (_digest(runner, steps, seed, seed) for _ in range(2))
    if first != again:
        checkup.problems.append(
            "The same seed and actions gave different episodes, so no run can be repeated. Call "
            "super().reset(seed=seed) first in reset(), draw only from self.np_random (in a Game, "
            "self.rng), and keep nothing from the episode before."
        )
    elif runner.env.layout.seats == 1 and all(
        first == _digest(runner, steps, seed, seed + other) for other in (1, 2, 3)
    ):
        checkup.notes.append(
            "Different seeds gave the same episodes. That is right only if nothing in the "
            "environment is random; otherwise it ignores reset()'s seed."
        )


def _digest(runner: EnvRunner, steps: int, players_seed: int, env_seed: int) -> bytes:
    digest = hashlib.sha256()
    runner.reset(players_seed, env_seed=env_seed)
    for _ in range(steps):
        for turn, *_rest in runner.choose():
            for part in turn.group.observations.parts(turn.observations):
                digest.update(part.tobytes())
        step = runner.advance()
        digest.update(step.rewards.tobytes() + step.finished.tobytes())
    return digest.digest()


def _library_failure(env: Env) -> str | None:
    """The first thing that the checker of `env`'s library fails it for, if anything.

    The checker's warnings are about style, and are dropped.
    """
    if (checker := _checker(env)) is None:
        return None
    name, run, instance = checker
    with warnings.catch_warnings(), contextlib.redirect_stdout(io.StringIO()):
        warnings.simplefilter("ignore")
        try:
            run(instance)
        except Exception as error:
            assertion = str(error) if isinstance(error, AssertionError) else ""
            why = textwrap.shorten(assertion or describe(error), _MAX_MESSAGE, placeholder="...")
            return f"Randori can play it, but {name} fails, so other libraries may not: {why}"
    return None


def _checker(env: Env) -> tuple[str, Callable[[Any], None], Any] | None:
    if isinstance(env, GymCopies):
        run = _check_env if env.mask_source is None else _check_resets
        return "Gymnasium's check_env", run, env.envs[0]
    game = env.matches[0] if isinstance(env, PythonGameVector) else None
    if isinstance(game, AECGame):
        return "PettingZoo's api_test", _api_test, game.parts[0]
    if isinstance(game, ParallelGame):
        return "PettingZoo's parallel_api_test", _parallel_api_test, game.parts[0]
    return None


def _check_env(env: Any) -> None:
    # The checks of render() and close() would build more copies.
    env_checker.check_env(env, skip_render_check=True, skip_close_check=True)


def _check_resets(env: Any) -> None:
    """The part of `check_env` that takes no step, since its actions ignore masks."""
    env_checker.check_reset_seed_determinism(env)
    env_checker.check_reset_options(env)


def _api_test(env: Any) -> None:
    from pettingzoo.test import api_test

    api_test(env, _API_TEST_CYCLES)


def _parallel_api_test(env: Any) -> None:
    from pettingzoo.test import parallel_api_test

    parallel_api_test(_Forwarding(env), _API_TEST_CYCLES)


class _Forwarding:
    """A proxy that reads from `env` and keeps what is set: the test overwrites `max_cycles`."""

    def __init__(self, env: Any) -> None:
        self._env = env

    def __getattr__(self, name: str) -> Any:
        return getattr(self._env, name)
