"""The algorithms, by name."""

from typing import Any

from randori.algorithms.bc import BC
from randori.algorithms.dqn import DQN
from randori.algorithms.impala import IMPALA
from randori.algorithms.mappo import MAPPO
from randori.algorithms.mbmpo import MBMPO
from randori.algorithms.muzero import ALPHAZERO, MUZERO
from randori.algorithms.pg import PG
from randori.algorithms.ppo import PPO
from randori.algorithms.qmix import QMIX
from randori.algorithms.sac import SAC
from randori.base import user_code
from randori.base.errors import UsageError, brief, unknown
from randori.toolkit import Algorithm

ALGORITHMS: dict[str, Algorithm[Any, Any]] = {
    "ppo": PPO,
    "pg": PG,
    "impala": IMPALA,
    "sac": SAC,
    "dqn": DQN,
    "muzero": MUZERO,
    "alphazero": ALPHAZERO,
    "qmix": QMIX,
    "mappo": MAPPO,
    "bc": BC,
    "mbmpo": MBMPO,
}
# Names from the literature that are `qmix` with another mixer.
_MIXERS = {"vdn": "vdn", "iql": "none"}


def find_algorithm(name: str) -> Algorithm[Any, Any]:
    """The algorithm called `name`, which may be the user's own."""
    if isinstance(name, str) and user_code.is_reference(name):
        found = user_code.find(name)
        if not isinstance(found, Algorithm):
            raise UsageError(f"{name} must be a randori.toolkit.Algorithm, not {brief(found)}.")
        return found
    if not isinstance(name, str) or name not in ALGORITHMS:
        if str(name).lower() in _MIXERS:
            raise UsageError(f"{name} is `qmix` with --set mixer={_MIXERS[str(name).lower()]}.")
        raise unknown("algorithm", name, ALGORITHMS)
    return ALGORITHMS[name]
