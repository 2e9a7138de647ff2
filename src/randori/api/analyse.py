"""The `analyse` function: a player's policy and value in given positions."""

import os
from collections.abc import Iterator, Mapping
from typing import Any

from randori.base.errors import UsageError, error_context, whole_number
from randori.base.paths import user_path
from randori.base.text import read_text
from randori.evaluation.analysis import PositionAnalyser, PositionAnalysis, read_lines
from randori.maths.rng import MAX_SEED
from randori.registry import environments
from randori.registry.env_arguments import arguments_for
from randori.registry.environments import EnvLike
from randori.registry.players import PlayerLike, find_with_simulations


def analyse(
    env: EnvLike,
    player: PlayerLike,
    positions: str | os.PathLike[str],
    seed: int,
    simulations: int | None,
    env_args: Mapping[str, Any],
    trust_code: bool,
) -> Iterator[PositionAnalysis]:
    """The analysis of each position in a file. Every line is checked before the first result."""
    seed = whole_number("seed", seed, 0, MAX_SEED)
    path = user_path(positions)
    text = read_text(path, "positions file", max_mebibytes=16)
    spec = find_with_simulations(player, simulations, trust_code)
    if spec.is_human:
        raise UsageError("`human` cannot be analysed. Use `randori play`.")
    env_arguments = arguments_for(env, env_args, spec, trust_code=trust_code)
    with environments.opened(env, 1, env_arguments.initial, env_arguments.changes) as instance:
        analyser = PositionAnalyser(instance, spec.seat(instance), seed)
        with error_context(str(path)):
            lines = analyser.read(read_lines(text))
        yield from analyser.analyse(lines)
