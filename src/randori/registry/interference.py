"""A probe of whether two copies of an environment in one process share state.

One copy plays the same seed and actions twice: alone, and while a second copy plays beside it.
Equal trajectories show that the copies are independent. Unequal ones may only show that the
environment ignores its seed, so the trials are repeated. If it never repeats itself, statistics of
its trajectories are compared instead, which can show that copies share state but never that they
do not.
"""

import contextlib
import enum
import itertools
import random
import sys
import time
import zlib
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from randori.base.types import Array
from randori.envs.env import Env, EnvSpec, Step

# A trial lasts for an episode, within these bounds. One that is out of time stops early.
_MIN_STEPS, _MAX_STEPS = 32, 1000
_MAX_TRIAL_SECONDS, _MIN_STEPS_IF_SLOW = 0.5, 4
# Whether the second copy plays in each repeated trial. The order is irregular, so that no cycle or
# drift in the environment matches it. By luck, a statistic separates the two kinds of trial with
# probability 2 / C(24, 12), which is under one in a million.
_WITH_SECOND = [digit == "1" for digit in "001011000111010011011001"]
_MIN_REPEATS, _MAX_REPEAT_SECONDS = 6, 10.0
_RESET_INTERVAL = 5  # Steps between the second copy's resets, where statistics are compared.
_STATISTICS = 4


class Verdict(enum.Enum):
    """The result of a probe."""

    INDEPENDENT = enum.auto()
    SHARED = enum.auto()
    UNFINISHED = enum.auto()  # Nothing was disturbed, but no episode ended in the trial.
    UNREPEATABLE = enum.auto()  # The environment ignores its seed, and no statistic told.


def probe(first: Env, open_second: Callable[[], Env]) -> Verdict:
    """Test whether play in a second copy changes what happens in `first`. Each has one copy."""
    with _global_rngs_preserved():
        try:
            alone, has_ended = _first_trial(first)
        except Exception:  # A mistake of its own, which real play will report.
            return Verdict.INDEPENDENT
        second, steps = open_second(), len(alone)
        undisturbed = Verdict.INDEPENDENT if has_ended else Verdict.UNFINISHED

        with_second = _checksums(first, second, steps)
        if with_second == alone:
            return undisturbed
        # Building the second copy may have changed the first for good.
        baseline = _checksums(first, None, steps)
        if baseline is None:
            return Verdict.SHARED
        if baseline == with_second:
            return undisturbed
        deadline = time.monotonic() + _MAX_REPEAT_SECONDS
        if _repeats_only_alone(first, second, baseline, deadline):
            return Verdict.SHARED
        if _statistics_differ(first, second, min(2 * steps, _MAX_STEPS), deadline):
            return Verdict.SHARED
        return Verdict.UNREPEATABLE


def _first_trial(env: Env) -> tuple[list[int], bool]:
    """A checksum of each step that `env` plays alone, and whether an episode ended."""
    trajectory = _trajectory(env, None)
    # The clock starts after the first step, which may compile kernels.
    checksums = [_checksum(next(trajectory), env.layout)]
    has_ended, deadline = False, None
    for count, step in enumerate(trajectory, 1):
        checksums.append(_checksum(step, env.layout))
        has_ended |= bool(step.finished[0])
        deadline = deadline or time.monotonic() + _MAX_TRIAL_SECONDS
        is_late = count >= _MIN_STEPS_IF_SLOW and time.monotonic() > deadline
        if is_late or count >= (_MIN_STEPS if has_ended else _MAX_STEPS):
            break
    return checksums, has_ended


def _checksums(env: Env, second: Env | None, steps: int) -> list[int] | None:
    """A checksum of each step of one trial, or None if it raised."""
    trajectory = _trajectory(env, None if second is None else _random_play(second, 1))
    with contextlib.suppress(Exception):
        return [_checksum(step, env.layout) for step in itertools.islice(trajectory, steps)]
    return None


def _repeats_only_alone(env: Env, second: Env, baseline: list[int], deadline: float) -> bool:
    """Whether `env` repeats `baseline` in every trial alone, and in none beside `second`."""
    for done, with_second in enumerate(_WITH_SECOND):
        if done >= _MIN_REPEATS and time.monotonic() > deadline:
            break
        repeats = _checksums(env, second if with_second else None, len(baseline)) == baseline
        if repeats == with_second:
            return False
    return True


def _statistics_differ(env: Env, second: Env, steps: int, deadline: float) -> bool:
    """Whether some statistic is higher in every trial beside `second` than in any alone, or lower.

    The second copy is reset often, which would restart a shared clock and move a shared body.
    """
    alone: list[Array] = []
    beside: list[Array] = []
    for with_second in _WITH_SECOND:
        trajectory = _trajectory(env, _restarting_play(second) if with_second else None)
        in_time = itertools.takewhile(lambda _: time.monotonic() < deadline, trajectory)
        statistics = _statistics(itertools.islice(in_time, steps), env.layout)
        if time.monotonic() >= deadline:
            return False
        (beside if with_second else alone).append(statistics)
        if alone and beside:
            is_higher = np.min(beside, axis=0) > np.max(alone, axis=0)
            is_lower = np.max(beside, axis=0) < np.min(alone, axis=0)
            if not (is_higher | is_lower).any():
                return False
    return True


def _statistics(trajectory: Iterator[Step], spec: EnvSpec) -> Array:
    """A trial's first episode length, and its sums of rewards, observations and their changes."""
    length, has_ended = 0, False
    rewards = level = change = 0.0
    previous = np.zeros(0)
    try:
        for step in trajectory:
            has_ended |= bool(step.finished[0])
            if not has_ended:
                length += 1
            obs = np.concatenate([part.ravel() for part in _observed(step, spec)], dtype=float)
            rewards += step.rewards.sum()
            level += obs.sum()
            if obs.shape == previous.shape:
                change += np.abs(obs - previous).sum()
            previous = obs
    except Exception:  # Failing only beside the second copy is a difference too.
        return np.full(_STATISTICS, -np.inf)
    return np.array([length, rewards, level, change])


def _trajectory(env: Env, other_play: Iterator[Step] | None) -> Iterator[Step]:
    """The reset and steps of one trial, with one of `other_play` before each step."""
    # Copies may all draw from the global generators, which does no harm.
    random.seed(0)
    np.random.seed(0)  # noqa: NPY002
    if torch := sys.modules.get("torch"):
        torch.default_generator.manual_seed(0)
    for step in _random_play(env, 0):
        yield step
        if other_play is not None:
            with _global_rngs_preserved():
                next(other_play)


def _random_play(env: Env, seed: int) -> Iterator[Step]:
    # These import PyTorch, which a process that only steps copies does without.
    from randori.agents.player import NamedPlayer
    from randori.collect.runner import EnvRunner
    from randori.players.scripts import RandomPlayer

    runner = EnvRunner(env, [NamedPlayer("random", RandomPlayer(env))])
    runner.reset(seed)
    yield runner.step
    while True:
        runner.choose()
        yield runner.advance()


def _restarting_play(env: Env) -> Iterator[Step]:
    for seed in itertools.count(1):
        yield from itertools.islice(_random_play(env, seed), _RESET_INTERVAL)


def _observed(step: Step, spec: EnvSpec) -> list[Array]:
    """The observations and masks of the seats that are to act."""
    arrays: list[Array] = []
    for group, obs, masks in zip(spec.groups, step.observations, step.masks, strict=True):
        acting = step.acting[:, group.seats]
        arrays += group.observations.parts(obs[acting])
        if masks is not None:
            arrays.append(masks[acting])
    return arrays


def _checksum(step: Step, spec: EnvSpec) -> int:
    arrays = [step.rewards, step.finished, step.acting, *_observed(step, spec)]
    return zlib.crc32(b"".join(array.tobytes() for array in arrays))


@contextlib.contextmanager
def _global_rngs_preserved() -> Iterator[None]:
    torch: Any = sys.modules.get("torch")
    python_state = random.getstate()
    numpy_state = np.random.get_state()  # noqa: NPY002
    torch_state = torch and torch.get_rng_state()
    try:
        yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)  # noqa: NPY002
        if torch:
            torch.set_rng_state(torch_state)
