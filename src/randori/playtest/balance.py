"""The `balance` function: whether a game is fair, and which of its moves matter."""

import collections
import os
from collections.abc import Callable, Mapping
from typing import Any

from randori.agents.options import PlayerOptions
from randori.agents.player import NamedPlayer
from randori.base.errors import UsageError, whole_number, whole_or_none
from randori.collect.lineups import with_trained_teams
from randori.envs.env import Env
from randori.envs.game_state import rules_of
from randori.evaluation.balance import Balance, measure_balance
from randori.evaluation.playthrough import require_discrete_actions
from randori.maths.rng import MAX_SEED
from randori.playtest import pages
from randori.registry import environments
from randori.registry.env_arguments import arguments_for
from randori.registry.environments import EnvLike
from randori.registry.players import PlayerLike, PlayerSpec, find_with_simulations

MAX_GAMES = 1_000_000
# Low enough that only moves which are about as good as the best are played.
_VARIED_TEMPERATURE = 0.25
_MAX_BARS = 40


def balance(
    env: EnvLike,
    player: PlayerLike,
    *,
    games: int = 200,
    out: str | os.PathLike[str] | None = None,
    seed: int = 0,
    simulations: int | None = None,
    max_steps: int | None = None,
    env_args: Mapping[str, Any] | None = None,
    trust_code: bool = False,
    overwrite: bool = False,
    progress: Callable[[str], object] | None = None,
) -> Balance:
    """Have `player` play `games` games against itself, and more for each opening and strength.

    `out` is an HTML file for the results. `progress` is told of each part as it begins.
    """
    games = whole_number("games", games, most=MAX_GAMES)
    seed = whole_number("seed", seed, 0, MAX_SEED)
    max_steps = whole_or_none("max_steps", max_steps)
    spec = find_with_simulations(player, simulations, trust_code)
    if spec.is_human:
        raise UsageError("`balance` plays hundreds of games. Name an agent or a search.")
    output = None if out is None else pages.page_output(out, "balance", overwrite)
    arguments = arguments_for(env, env_args, spec, trust_code=trust_code)
    with environments.opened_to_play(
        env, games, arguments.initial, arguments.changes, one_copy=arguments.one_copy
    ) as instance:
        instance.layout = with_trained_teams(instance.layout, [spec.seat(instance)])
        if instance.layout.is_one_team:
            raise UsageError("No one wins or loses here. Compare players with `randori eval`.")
        require_discrete_actions(instance)

        def at_strength(strength: float) -> NamedPlayer:
            return varied.with_options(PlayerOptions(strength=strength)).seat(instance)

        varied = _varied(spec, instance)
        if varied.options.strength is not None:
            raise UsageError("`balance` tries each strength itself. Leave that option out.")
        report = progress or (lambda part: None)
        found = measure_balance(
            instance, varied.seat(instance), at_strength, games, seed, max_steps, report
        )
    if output is not None:
        values = {"title": pages.title_of(env), "found": found, "bars": _length_bars(found)}
        output.write(pages.render("balance", **values))
    return found


def _varied(spec: PlayerSpec, env: Env) -> PlayerSpec:
    """An agent that varies its games but seldom errs. Searches vary by themselves.

    Where anything is hidden, an agent's own mixed strategy is its best, and is left alone.
    """
    rules = rules_of(env)
    is_open = env.layout.hidden is False and not (rules is None or rules.simultaneous)
    has_own_options = spec.greedy or spec.options.temperature is not None
    if spec.agent is None or has_own_options or not is_open:
        return spec
    return spec.with_options(PlayerOptions(temperature=_VARIED_TEMPERATURE))


def _length_bars(found: Balance) -> list[tuple[str, int]]:
    """A histogram of the games' lengths: each bar's label and count."""
    low, high = min(found.lengths), max(found.lengths)
    width = (high - low) // _MAX_BARS + 1
    counts = collections.Counter((length - low) // width for length in found.lengths)
    starts = range(low, high + 1, width)
    return [
        (str(start) if width == 1 else f"{start} to {start + width - 1}", counts[index])
        for index, start in enumerate(starts)
    ]
