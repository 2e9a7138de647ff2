"""`randori analyse`, by name."""

import os
from collections.abc import Iterator, Mapping
from typing import Any

from randori.api.task_arguments import arguments_for
from randori.base.errors import UsageError, error_context, whole_number
from randori.base.paths import user_path
from randori.base.text import read_text
from randori.evaluation.analysis import PositionAnalyser, PositionAnalysis, read_lines
from randori.maths.rng import MAX_SEED
from randori.registry import environments
from randori.registry.environments import EnvLike
from randori.registry.players import PlayerLike, find_searching


def analyse(
    env: EnvLike,
    player: PlayerLike,
    positions: str | os.PathLike[str],
    seed: int,
    simulations: int | None,
    env_args: Mapping[str, Any],
    trust_code: bool,
) -> Iterator[PositionAnalysis]:
    """The player's opinion of each position in a file. Every line is checked before the first."""
    seed, path = whole_number("seed", seed, 0, MAX_SEED), user_path(positions)
    text = read_text(path, "positions file", max_mebibytes=16)
    found = find_searching(player, simulations, trust_code)
    if found.is_human:
        raise UsageError("A person cannot be analysed. Use `randori play`.")
    task = arguments_for(env, env_args, found)
    with environments.opened(env, 1, task.initial, task.changes) as one:
        analyst = PositionAnalyser(one, found.seat(one), seed)
        with error_context(str(path)):
            analyst.check(lines := read_lines(text))
        yield from analyst.opinions(lines)
