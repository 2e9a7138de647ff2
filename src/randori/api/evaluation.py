"""Evaluation by name."""

import logging
import os
from collections.abc import Mapping, Sequence
from typing import Any

from randori.api import environments
from randori.api.environments import EnvLike
from randori.api.players import PlayerLike, find_player, locate
from randori.api.recording import lasting_name
from randori.base.errors import UsageError, whole_number
from randori.evaluation.episodes import Evaluation, play_episodes
from randori.maths.streams import MOST_SEED
from randori.players.table import Table
from randori.storage.run import peek_record

_MOST_EPISODES = 100_000
_MOST_COPIES = 20  # Enough to share each network call, and few enough to build quickly.

log = logging.getLogger(__name__)


def evaluate(
    env: EnvLike,
    player: PlayerLike,
    *,
    episodes: int = 100,
    seed: int = 0,
    greedy: bool = False,
    env_args: Mapping[str, Any] | None = None,
    max_steps: int | None = None,
) -> Evaluation:
    """Play `episodes` fresh episodes, which share no seed with any training run.

    The same `seed` gives the same episodes to every player. Actions are sampled unless `greedy`.
    `max_steps` cuts each episode at that length.
    """
    return evaluate_each(env, [player], episodes, seed, greedy, env_args or {}, max_steps)[0]


def evaluate_each(
    env: EnvLike,
    players: Sequence[PlayerLike],
    episodes: int,
    seed: int,
    greedy: bool,
    env_args: Mapping[str, Any],
    max_steps: int | None,
) -> list[Evaluation]:
    """`evaluate` for several players, who are all checked before the first one plays."""
    episodes = whole_number("episodes", episodes, most=_MOST_EPISODES)
    seed = whole_number("seed", seed, 0, MOST_SEED)
    max_steps = None if max_steps is None else whole_number("max_steps", max_steps)
    found = [find_player(player) for player in players]
    with environments.opened(env, min(episodes, _MOST_COPIES), env_args) as batched:
        tables = []
        for name, player in found:
            try:
                tables.append((Table(batched, [player] * batched.layout.seats, greedy), name))
            except UsageError as error:
                raise UsageError(f"{name}: {error}") from None
        for given in players:
            if isinstance(given, str | os.PathLike):
                _warn_of_omitted_arguments(given, env, env_args)
        return [play_episodes(table, name, episodes, seed, max_steps) for table, name in tables]


def _warn_of_omitted_arguments(
    player: str | os.PathLike[str], env: EnvLike, env_args: Mapping[str, Any]
) -> None:
    record = peek_record(locate(player)[0])
    if record is not None and record.env == lasting_name(env):
        for name, value in record.env_args.items():
            if name not in env_args:
                log.warning("%s trained with %s=%s, which is not given here.", player, name, value)
