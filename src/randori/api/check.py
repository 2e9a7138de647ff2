"""The `check` function: a description of an environment, and its mistakes."""

from collections.abc import Mapping
from typing import Any

from randori.base.arguments import resolve
from randori.base.errors import BrokenEnvError, whole_number
from randori.envs.compiled_games.vector import CompiledGameVector
from randori.envs.env import Env
from randori.envs.game_state import HasRules, HiddenChanceError
from randori.evaluation.compiled_check import check_compiled_game
from randori.evaluation.env_check import Checkup, examine
from randori.maths.rng import MAX_SEED
from randori.registry import environments
from randori.registry.environments import EnvLike


def check(
    env: EnvLike, *, steps: int = 10_000, seed: int = 0, env_args: Mapping[str, Any] | None = None
) -> Checkup:
    """Describe `env`, and list its mistakes, from up to `steps` steps of random play."""
    steps = whole_number("steps", steps)
    seed = whole_number("seed", seed, 0, MAX_SEED)
    try:
        limit = environments.find_limit(env, env_args or {})
        with environments.opened(env, 1, env_args or {}) as instance:
            notes = []
            if isinstance(instance, CompiledGameVector):
                notes = check_compiled_game(instance, resolve(env_args or {}), steps, seed)
            checkup = examine(instance, steps, seed)
            if not checkup.problems:
                notes += _search_notes(instance)
            checkup.notes[:0] = notes
    except BrokenEnvError as error:
        return Checkup(problems=[str(error)])
    if limit is not None:
        checkup.notes.insert(0, limit.reason)
    return checkup


def _search_notes(env: Env) -> list[str]:
    """Why searches would refuse a game that asks for them. A faulty `copy` is an error."""
    if not isinstance(env, HasRules) or env.rules is None:
        return []
    try:
        if not env.rules.can_resample:
            env.rules.check_searchable()
        env.position(0)
    except HiddenChanceError as error:
        return [str(error)]
    return []
