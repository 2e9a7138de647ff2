"""Finds out whether two copies of an environment in one process disturb each other.

One copy plays the same seed and actions twice: alone, and while the other plays beside it. If the
two differ, both are repeated, since an environment that ignores its seed differs by itself too.
"""

import contextlib
import random
import sys
import time
import zlib
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from randori.envs.env import Env, EnvSpec, Step

_MAX_STEPS, _MIN_STEPS, _MAX_SECONDS = 32, 4, 0.5  # Of one trial.
# Whether each further trial has company. The order is irregular, so that no cycle matches it.
_REPEATS = [each == "1" for each in "001011000111010011"]
_MIN_REPEATS, _MAX_REPEAT_SECONDS = 6, 10.0


def disturb_each_other(first: Env, open_second: Callable[[], Env]) -> bool:
    """Whether play in a second copy changes what happens in the `first`. Each has one copy."""
    with _global_generators_kept():
        try:
            alone = _record(first, None, None)
        except Exception:  # A mistake of its own, which real play will report.
            return False
        second = open_second()

        def trial(other: Env | None) -> list[int] | None:
            with contextlib.suppress(Exception):
                return _record(first, other, len(alone))
            return None

        if (disturbed := trial(second)) == alone:
            return False
        # Building the second may have changed the first for good.
        usual, deadline = trial(None), time.monotonic() + _MAX_REPEAT_SECONDS
        if usual is None or usual == disturbed:
            return usual is None
        for done, has_company in enumerate(_REPEATS):
            if done >= _MIN_REPEATS and time.monotonic() > deadline:
                break
            if (trial(second if has_company else None) == usual) == has_company:
                return False
        return True


def _record(env: Env, other: Env | None, steps: int | None) -> list[int]:
    """A checksum for each of so many `steps`, or of as many as there is time for."""
    # Copies may all draw from the global generators, which does no harm.
    random.seed(0)
    np.random.seed(0)  # noqa: NPY002
    if torch := sys.modules.get("torch"):
        torch.default_generator.manual_seed(0)
    own, company = _random_play(env, 0), None if other is None else _random_play(other, 1)
    checksums = [_checksum(next(own), env.layout)]
    deadline = time.monotonic() + _MAX_SECONDS
    while len(checksums) < (steps or _MAX_STEPS):
        if steps is None and len(checksums) >= _MIN_STEPS and time.monotonic() > deadline:
            break
        if company is not None:
            with _global_generators_kept():
                next(company)
        checksums.append(_checksum(next(own), env.layout))
    return checksums


def _random_play(env: Env, seed: int) -> Iterator[Step]:
    # These import PyTorch, which a process that only steps copies does without.
    from randori.agents.player import NamedPlayer
    from randori.collect.runner import EnvRunner
    from randori.players.scripts import RandomPlayer

    table = EnvRunner(env, [NamedPlayer("random", RandomPlayer(env))])
    table.reset(seed)
    yield table.step
    while True:
        table.choose()
        yield table.advance()


def _checksum(step: Step, layout: EnvSpec) -> int:
    arrays = [step.rewards, step.finished, step.acting]
    for group, observations, masks in zip(
        layout.groups, step.observations, step.masks, strict=True
    ):
        acting = step.acting[:, group.seats]
        arrays += group.observations.parts(observations[acting])
        arrays += [] if masks is None else [masks[acting]]
    return zlib.crc32(b"".join(each.tobytes() for each in arrays))


@contextlib.contextmanager
def _global_generators_kept() -> Iterator[None]:
    torch: Any = sys.modules.get("torch")
    python, numpy = random.getstate(), np.random.get_state()  # noqa: NPY002
    tensors = torch and torch.get_rng_state()
    try:
        yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)  # noqa: NPY002
        if torch:
            torch.set_rng_state(tensors)
