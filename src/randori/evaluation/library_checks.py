"""Runs Gymnasium's or PettingZoo's own checker on a copy that is already open."""

import contextlib
import io
import textwrap
import warnings
from collections.abc import Callable
from typing import Any

from gymnasium.utils import env_checker

from randori.base.errors import describe
from randori.envs.adapters.gym import GymCopies
from randori.envs.adapters.pettingzoo import AECGame, ParallelGame
from randori.envs.adapters.python_games import PythonGameVector
from randori.envs.env import Env

_CYCLES = 25  # Of play in PettingZoo's tests.
_MAX_MESSAGE = 300


def library_failure(env: Env) -> str | None:
    """The first thing that the checker of `env`'s library fails it for, if anything.

    The checker's warnings are about style, and are dropped.
    """
    if (found := _checker(env)) is None:
        return None
    name, run, one = found
    with warnings.catch_warnings(), contextlib.redirect_stdout(io.StringIO()):
        warnings.simplefilter("ignore")
        try:
            run(one)
        except Exception as error:
            said = str(error) if isinstance(error, AssertionError) else ""
            why = textwrap.shorten(said or describe(error), _MAX_MESSAGE, placeholder="...")
            return f"Randori can play it, but {name} fails, so other libraries may not: {why}"
    return None


def _checker(env: Env) -> tuple[str, Callable[[Any], None], Any] | None:
    if isinstance(env, GymCopies):
        run = _check_env if env.mask_source is None else _check_resets
        return "Gymnasium's check_env", run, env.envs[0]
    match = env.matches[0] if isinstance(env, PythonGameVector) else None
    if isinstance(match, AECGame):
        return "PettingZoo's api_test", _api_test, match.parts[0]
    if isinstance(match, ParallelGame):
        return "PettingZoo's parallel_api_test", _parallel_api_test, match.parts[0]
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

    api_test(env, _CYCLES)


def _parallel_api_test(env: Any) -> None:
    from pettingzoo.test import parallel_api_test

    parallel_api_test(_Forwarding(env), _CYCLES)


class _Forwarding:
    """Reads from `env`, and keeps what is set on it: the test overwrites `max_cycles`."""

    def __init__(self, env: Any) -> None:
        self._env = env

    def __getattr__(self, name: str) -> Any:
        return getattr(self._env, name)
