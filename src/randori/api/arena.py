"""The `arena` function: a round robin between players, with Elo ratings."""

import collections
import contextlib
import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from randori.agents.player import NamedPlayer
from randori.api.evaluate import MAX_EPISODES
from randori.base.errors import UsageError, whole_number, whole_or_none
from randori.distributed.placement import Placement
from randori.envs.env import Env
from randori.evaluation.arena import (
    MAX_PARALLEL_PAIRS,
    ArenaConfig,
    MatchRunner,
    Pair,
    Pairing,
    PairingResult,
    Standings,
    round_robin,
)
from randori.evaluation.parallel import ParallelEpisodes
from randori.evaluation.terminal import TerminalRenderer
from randori.maths.rng import MAX_SEED
from randori.registry import environments
from randori.registry.env_arguments import arguments_for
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
    Where a game has three or more such sides, a table seats as many different players as it can,
    and plays `games` games. `opening` steps of each game are played at random; by default none are,
    unless a table would repeat one game. `progress` is called with each pair's result. The rest is
    as in `evaluate`.
    """
    config = ArenaConfig(
        games=whole_number("games", games, most=MAX_EPISODES),
        seed=whole_number("seed", seed, 0, MAX_SEED),
        seats=seats,
        opening=whole_or_none("opening", opening, 0),
        max_steps=whole_or_none("max_steps", max_steps),
    )
    placement = Placement.parse(workers, address, cluster)
    given: Any = players if isinstance(players, list | tuple) else [players]
    listed = [
        instance
        for each in given
        for instance in (expand(each) if isinstance(each, str) else [each])
    ]
    if not 2 <= len(listed) <= _MAX_PLAYERS:
        raise UsageError(f"An arena takes 2 to {_MAX_PLAYERS} players, not {len(listed):,}.")
    specs = searching([find_player(each, trust_code) for each in listed], simulations)
    env_arguments = arguments_for(env, env_args, *specs, trust_code=trust_code)
    shown = render or any(each.is_human for each in specs)
    with contextlib.ExitStack() as stack:
        if placement.workers:
            environments.require_workers_can_play(env, shown)
        initial, changes = env_arguments.initial, env_arguments.changes
        batched = stack.enter_context(
            environments.opened_to_play(
                env, config.games, initial, changes, shown, env_arguments.one_copy
            )
        )
        if batched.layout.is_one_team:
            raise UsageError("No one wins or loses here. Compare players with `randori eval`.")
        observers = [TerminalRenderer()] if shown else []
        matches = MatchRunner(batched, _named_players(specs, greedy, batched), config, observers)
        if not placement.workers:
            return round_robin(matches, progress)

        at_once = config.games * min(math.comb(len(specs), 2), MAX_PARALLEL_PAIRS)
        open_env = environments.opener_for_workers(env, initial, changes)
        parallel = stack.enter_context(
            ParallelEpisodes(open_env, batched, config.games, at_once, placement)
        )
        method = functools.partial(_worker_method, specs, greedy, config)
        return round_robin(matches, progress, functools.partial(_play_on_workers, parallel, method))


def _named_players(specs: Sequence[PlayerSpec], greedy: bool, env: Env) -> list[NamedPlayer]:
    """The players, with a number after each name that is repeated."""
    players = []
    counts = collections.Counter[str]()
    for spec in specs:
        counts[spec.name] += 1
        name = spec.name if counts[spec.name] == 1 else f"{spec.name} ({counts[spec.name]})"
        players.append(spec.seat(env, greedy)._replace(name=name))
    return players


def _worker_method(
    specs: Sequence[PlayerSpec], greedy: bool, config: ArenaConfig, env: Env
) -> Callable[[Pairing], PairingResult]:
    return MatchRunner(env, _named_players(specs, greedy, env), config).play


def _play_on_workers(
    parallel: ParallelEpisodes, method: Any, pairings: list[Pairing]
) -> list[PairingResult]:
    split = [
        [pairing._replace(games=chunk) for chunk in parallel.chunks(pairing.games)]
        for pairing in pairings
    ]
    played = iter(parallel.map(method, [part for parts in split for part in parts]))
    return [PairingResult.join([next(played) for _ in parts]) for parts in split]
