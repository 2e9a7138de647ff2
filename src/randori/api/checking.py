"""`randori check`, by name."""

from collections.abc import Mapping
from typing import Any

from randori.api import environments
from randori.api.environments import EnvLike
from randori.base.errors import BrokenEnvError, whole_number
from randori.evaluation.checkup import Checkup, examine
from randori.maths.streams import MOST_SEED


def check_environment(env: EnvLike, env_args: Mapping[str, Any], steps: int, seed: int) -> Checkup:
    """Describe one copy of `env`, and list its mistakes."""
    steps, seed = whole_number("steps", steps), whole_number("seed", seed, 0, MOST_SEED)
    try:
        with environments.opened(env, 1, env_args) as one:
            return examine(one, steps, seed)
    except BrokenEnvError as error:
        return Checkup(problems=[str(error)])
