"""How much a best response gains against a player: exactly, or else by training one."""

import logging
import math
import tempfile
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from randori.api.evaluate import MAX_EPISODES, EvalConfig, evaluate_one
from randori.base.errors import UsageError, whole_number
from randori.collect.runner import EnvRunner
from randori.evaluation.exploitability import NotExactError, exact_gains
from randori.maths.intervals import MIN_SAMPLES, Interval, mean_interval
from randori.maths.rng import MAX_SEED
from randori.registry import environments
from randori.registry.configs import ConfigLike, read_config
from randori.registry.env_arguments import EnvArguments, arguments_for
from randori.registry.environments import EnvLike
from randori.registry.players import PlayerLike, PlayerSpec, find_player, find_with_simulations
from randori.training.limits import Limits
from randori.training.trainer import Trainer

_DEFAULT_STEPS, _DEFAULT_SECONDS = 2_000_000, 60  # Whichever comes first, if no limit is given.
# A best response has no need of the exploration that keeps self-play varied.
_RESPONSE_SETTINGS = {
    "entropy_bonus": [0.02, 0.001],
    "opening": 0,
    "eval_opponent": None,
    "eval_steps": None,
}
_TEMPORARY_RUN = {"tensorboard": False, "checkpoint_seconds": 1e9}

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Exploitability:
    """NashConv over the number of seats, in the game's reward units. 0 is an equilibrium."""

    player: str
    exploitability: float | None  # None if it is `inconclusive`.
    exact: bool  # If not, it is what one trained response gained, and so a lower bound.
    exploitability_ci95: Interval | None  # Of that response's gain, from the games played.
    gains: list[float]  # What each seat gains by responding.
    steps: int  # That the response trained for.
    inconclusive: bool = False  # Whether that response did no better than the player, beyond luck.


def exploit(
    env: EnvLike,
    player: PlayerLike,
    *,
    seed: int = 0,
    simulations: int | None = None,
    steps: int | None = None,
    seconds: float | None = None,
    games: int = 1000,
    config: ConfigLike = None,
    env_args: Mapping[str, Any] | None = None,
    trust_code: bool = False,
    progress: Callable[[dict[str, Any]], object] | None = None,
) -> Exploitability:
    """What one seat gains by a best response where `player` fills the others, on average.

    Where that cannot be exact, PPO trains a response with the settings in `config`, until `steps`
    or `seconds`, and it then plays `games` fresh games. `progress` is as in `Trainer.fit`.
    """
    limits = Limits(steps=steps, seconds=seconds).given()
    seed = whole_number("seed", seed, 0, MAX_SEED)
    games = whole_number("games", games, most=MAX_EPISODES)
    settings = read_config(config)
    found = find_with_simulations(player, simulations, trust_code)
    if found.is_human:
        raise UsageError("A human player's exploitability cannot be measured. Use `randori play`.")
    task = arguments_for(env, env_args, found, trust_code=trust_code)
    with environments.opened(env, 1, task.initial, task.changes) as one:
        named_player, seats = found.seat(one), one.layout.seats
        EnvRunner(one, [named_player])  # It must fit every seat.
        try:
            gains = exact_gains(one, named_player, seed)
        except NotExactError as reason:
            if seats == 1:
                raise UsageError(
                    "Exploitability needs a game with opponents, and this is a single-agent "
                    "environment."
                ) from None
            log.warning(
                "Exploitability cannot be computed exactly, since %s. Training a best response.",
                reason,
            )
        else:
            mean = math.fsum(gains) / seats
            return Exploitability(found.name, mean, True, (mean, mean), gains, 0)

    limits = limits or {"steps": _DEFAULT_STEPS, "seconds": _DEFAULT_SECONDS}
    settings = {
        **_RESPONSE_SETTINGS,
        **_TEMPORARY_RUN,
        **settings,
    }
    if task.changes:
        settings = {"stages": [{"env_args": dict(task.changes)}], **settings}
    options: dict[str, Any] = {"seed": seed, "env_args": task.initial, "opponent": found}
    with (
        tempfile.TemporaryDirectory() as run,
        Trainer("ppo", env, settings, out=run, **options) as trainer,
    ):
        trained = trainer.fit(**limits, progress=progress)["steps"]
        response = find_player(trainer.agent)
    games = seats * math.ceil(games / seats)  # As many in each seat.
    return _measured(env, found, response, games, seed, task, trained)


def _measured(
    env: EnvLike,
    player: PlayerSpec,
    response: PlayerSpec,
    games: int,
    seed: int,
    task: EnvArguments,
    steps: int,
) -> Exploitability:
    own = evaluate_one(env, player, EvalConfig(games, seed), task.initial, task.changes)
    responding = EvalConfig(games, seed, greedy=True, opponent=player)
    against = evaluate_one(env, response, responding, task.initial, task.changes)
    gains = np.array(against.seat_returns, float) - np.array(own.seat_returns, float)
    gain = float(gains.mean())
    # The seats' own returns are summed before they are estimated, so zero-sum games add no noise.
    differences = np.array(against.returns) - np.array(own.returns) / len(gains)
    interval = mean_interval(differences - differences.mean() + gain)
    # A response could copy the player. One that does no better shows only that it is weak.
    if games < MIN_SAMPLES or (gain if interval is None else interval[0]) <= 0:
        return Exploitability(player.name, None, False, None, gains.tolist(), steps, True)
    return Exploitability(player.name, gain, False, interval, gains.tolist(), steps)
