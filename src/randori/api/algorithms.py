"""The algorithms, by name."""

from typing import Any

from randori.algorithms.algorithm import Algorithm
from randori.algorithms.ppo import PPO
from randori.base.errors import unknown

ALGORITHMS: dict[str, Algorithm[Any, Any]] = {"ppo": PPO}


def find_algorithm(name: str) -> Algorithm[Any, Any]:
    """The algorithm called `name`."""
    if not isinstance(name, str) or name not in ALGORITHMS:
        raise unknown("algorithm", name, ALGORITHMS)
    return ALGORITHMS[name]
