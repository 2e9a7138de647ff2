"""The arena, by name."""

import collections
import contextlib
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from randori.agents.player import NamedPlayer
from randori.api.evaluate import MAX_EPISODES
from randori.api.parallel import ParallelEpisodes
from randori.api.task_arguments import arguments_for
from randori.base.errors import UsageError, whole_number, whole_or_none
from randori.distributed.placement import Placement
from randori.envs.env import Env
from randori.evaluation.arena import (
    WAVE,
    ArenaConfig,
    MatchRunner,
    Pair,
    Pairing,
    PairingResult,
    Standings,
    round_robin,
)
from randori.evaluation.terminal import TerminalRenderer
from randori.maths.rng import MAX_SEED
from randori.registry import environments
from randori.registry.environments import EnvLike
from randori.registry.player_sets import expand
from randori.registry.players import PlayerLike, PlayerSpec, find_player, searching

_MAX_PLAYERS = 200


def arena(
    env: EnvLike,
    players: Sequence[PlayerLike],
    *,
    games: int = 100,
    seed: int = 0,
    greedy: bool = False,
    simulations: int | None = None,
    seats: Sequence[int] | None = None,
    opening: int | None = None,
    env_args: Mapping[str, Any] | None = None,
    max_steps: int | None = None,
    render: bool = False,
    trust_code: bool = False,
    progress: Callable[[Pair], object] | None = None,
    workers: int = 0,
    address: str | None = None,
    cluster: Mapping[str, Any] | None = None,
) -> Standings:
    """Play `games` games between every pair of `players`, with seats rotated, and rate them.

    One side is `seats`, or else each team or seat in turn, and the other side is the rest.
    `opening` steps of each game are played at random; by default none are, unless a pair would
    repeat one game. `progress` is called with each pair's result. The rest is as in `evaluate`.
    """
    form = ArenaConfig(
        games=whole_number("games", games, most=MAX_EPISODES),
        seed=whole_number("seed", seed, 0, MAX_SEED),
        seats=seats,
        opening=whole_or_none("opening", opening, 0),
        max_steps=whole_or_none("max_steps", max_steps),
    )
    placement = Placement.parse(workers, address, cluster)
    given: Any = players if isinstance(players, list | tuple) else [players]
    listed = [one for each in given for one in (expand(each) if isinstance(each, str) else [each])]
    if not 2 <= len(listed) <= _MAX_PLAYERS:
        raise UsageError(f"An arena takes 2 to {_MAX_PLAYERS} players, not {len(listed):,}.")
    found = searching([find_player(each, trust_code) for each in listed], simulations)
    task = arguments_for(env, env_args, *found)
    shown = render or any(each.is_human for each in found)
    with contextlib.ExitStack() as held:
        ParallelEpisodes.require_possible(env, placement, shown)
        opening_it = environments.opened_to_play(
            env, form.games, task.initial, task.changes, shown, task.one_copy
        )
        batched = held.enter_context(opening_it)
        if batched.layout.is_one_team:
            raise UsageError("No one wins or loses here. Compare players with `randori eval`.")
        court = MatchRunner(
            batched, _entrants(found, greedy, batched), form, [TerminalRenderer()] * shown
        )
        if not placement.workers:
            return round_robin(court, progress)
        at_once = form.games * min(len(found) * (len(found) - 1) // 2, WAVE)
        sharing = ParallelEpisodes(env, task, batched, form.games, at_once, placement)
        held.enter_context(sharing)
        method = functools.partial(_bout_player, found, greedy, form)
        return round_robin(court, progress, functools.partial(_play_shared, sharing, method))


def _entrants(found: Sequence[PlayerSpec], greedy: bool, env: Env) -> list[NamedPlayer]:
    named_players, counts = [], collections.Counter[str]()
    for each in found:
        counts[each.name] += 1
        name = each.name + f" ({counts[each.name]})" * (counts[each.name] > 1)
        named_players.append(each.seat(env, greedy)._replace(name=name))
    return named_players


def _bout_player(
    found: Sequence[PlayerSpec], greedy: bool, form: ArenaConfig, env: Env
) -> Callable[[Pairing], PairingResult]:
    return MatchRunner(env, _entrants(found, greedy, env), form).play


def _play_shared(
    sharing: ParallelEpisodes, method: Any, bouts: list[Pairing]
) -> list[PairingResult]:
    split = [[bout._replace(games=lot) for lot in sharing.lots(bout.games)] for bout in bouts]
    played = iter(sharing.map(method, [part for parts in split for part in parts]))
    return [PairingResult.join([next(played) for _ in parts]) for parts in split]
