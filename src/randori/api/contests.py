"""The arena, and a game against a person, by name."""

import collections
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from randori.api import environments
from randori.api.environments import EnvLike
from randori.api.evaluation import MOST_EPISODES, warn_of_omitted_arguments
from randori.api.players import PlayerLike, find_player
from randori.api.selecting import expand
from randori.base.errors import UsageError, whole_number
from randori.evaluation.arena import Format, Pair, Standings, round_robin
from randori.evaluation.episodes import Evaluation, play_episodes
from randori.evaluation.onlooker import Onlooker
from randori.maths.streams import MOST_SEED
from randori.players.lineups import against
from randori.players.table import Table

_MOST_PLAYERS = 200


def arena(
    env: EnvLike,
    players: Sequence[PlayerLike],
    *,
    games: int = 100,
    seed: int = 0,
    greedy: bool = False,
    seats: Sequence[int] | None = None,
    opening: int | None = None,
    env_args: Mapping[str, Any] | None = None,
    max_steps: int | None = None,
    render: bool = False,
    trust_code: bool = False,
    progress: Callable[[Pair], object] | None = None,
) -> Standings:
    """Play `games` games between every pair of `players`, with seats rotated, and rate them.

    One side is `seats`, or else each seat in turn, and the other side is the rest. `opening` steps
    of each game are played at random; by default none are, unless a pair would repeat one game.
    `progress` is called with each pair's result. The rest is as in `evaluate`.
    """
    form = Format(
        games=whole_number("games", games, most=MOST_EPISODES),
        seed=whole_number("seed", seed, 0, MOST_SEED),
        seats=seats,
        opening=None if opening is None else whole_number("opening", opening, 0),
        max_steps=None if max_steps is None else whole_number("max_steps", max_steps),
    )
    given: Any = players if isinstance(players, list | tuple) else [players]
    listed = [one for each in given for one in (expand(each) if isinstance(each, str) else [each])]
    if not 2 <= len(listed) <= _MOST_PLAYERS:
        raise UsageError(f"An arena takes 2 to {_MOST_PLAYERS} players, not {len(listed):,}.")
    found = [find_player(each, trust_code) for each in listed]
    shown = render or any(each.is_human for each in found)
    with environments.opened_to_play(env, form.games, env_args or {}, shown=shown) as batched:
        if batched.layout.seats == 1 or batched.layout.cooperative:
            raise UsageError("No one wins or loses here. Compare players with `randori eval`.")
        entrants, counts = [], collections.Counter[str]()
        for each in found:
            warn_of_omitted_arguments(each, env, env_args or {})
            counts[each.name] += 1
            name = each.name + f" ({counts[each.name]})" * (counts[each.name] > 1)
            entrants.append(each.seat(batched, greedy)._replace(name=name))
        return round_robin(batched, entrants, form, [Onlooker()] * shown, progress)


def play(
    env: EnvLike,
    player: PlayerLike,
    *,
    games: int,
    seed: int,
    greedy: bool,
    seats: Sequence[int] | None,
    env_args: Mapping[str, Any],
    trust_code: bool,
) -> Evaluation:
    """A person's games against `player`. The person takes `seats`, or else each seat in turn."""
    games, seed = (
        whole_number("games", games, most=MOST_EPISODES),
        whole_number("seed", seed, 0, MOST_SEED),
    )
    found = find_player(player, trust_code)
    warn_of_omitted_arguments(found, env, env_args)
    with environments.opened_to_play(env, games, env_args, shown=True) as one:
        if one.layout.seats == 1 and found.is_human:
            table = Table(one, [found.seat(one)])
        elif one.layout.seats == 1:
            raise UsageError(
                "This environment has one seat. Play it yourself by naming `human`, or watch a "
                "player with `randori eval --render`."
            )
        else:
            pair = [find_player("human").seat(one), found.seat(one, greedy)]
            table = Table(one, pair, against(one.layout, pair, seats))
        return play_episodes(table, games, seed, spectators=[Onlooker()])
