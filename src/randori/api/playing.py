"""`randori play`, by name."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from randori.api import environments
from randori.api.environments import EnvLike
from randori.api.evaluation import MOST_EPISODES
from randori.api.players import PlayerLike, find_player, find_searching
from randori.api.tasks import arguments_for
from randori.base.errors import UsageError, whole_number
from randori.envs.shape import Layout, unsaid_information
from randori.evaluation.episodes import Evaluation, play_lot, summarise
from randori.evaluation.onlooker import Onlooker
from randori.maths.streams import MOST_SEED
from randori.players.lineups import against
from randori.players.table import Table


def play(
    env: EnvLike,
    player: PlayerLike,
    *,
    games: int,
    seed: int,
    greedy: bool,
    simulations: int | None,
    seats: Sequence[int] | None,
    env_args: Mapping[str, Any],
    trust_code: bool,
    perfect_information: bool | None = None,
) -> Evaluation:
    """A person's games against `player`. The person takes `seats`, or else each seat in turn."""
    seed = whole_number("seed", seed, 0, MOST_SEED)
    games = whole_number("games", games, most=MOST_EPISODES)
    found = find_searching(player, simulations, trust_code)
    task = arguments_for(env, env_args, found)
    with environments.opened_to_play(env, games, task.initial, task.changes, shown=True) as one:
        if one.layout.seats == 1 and found.is_human:
            table = Table(one, [found.seat(one)])
        elif one.layout.seats == 1:
            raise UsageError(
                "This environment has one seat. Play it yourself by naming `human`, or watch a "
                "player with `randori eval --render`."
            )
        else:
            one.layout = _as_said(one.layout, perfect_information)
            pair = [find_player("human").seat(one), found.seat(one, greedy)]
            table = Table(one, pair, against(one.layout, pair, seats))
        return summarise(table, [play_lot(table, range(games), seed, None, None, [Onlooker()])])


def _as_said(layout: Layout, perfect_information: bool | None) -> Layout:
    """`layout`, with the person's answer to whether every seat sees the whole game."""
    if perfect_information is None:
        if layout.hidden is None:
            raise unsaid_information(
                "If so, give --perfect-information. If not, give --hidden-information, and the "
                "other player's moves stay secret until the end."
            )
        return layout
    if perfect_information and layout.hidden:
        raise UsageError("This game says that it hides information. Omit --perfect-information.")
    return replace(layout, hidden=not perfect_information)
