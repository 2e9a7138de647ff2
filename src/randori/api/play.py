"""The `play` function: a person's games against a player, in the terminal."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from randori.api.evaluate import MAX_EPISODES
from randori.base.errors import UsageError, whole_number
from randori.collect.lineups import lineups_against
from randori.collect.runner import EnvRunner
from randori.envs.env import EnvSpec, undeclared_information_error
from randori.evaluation.episodes import Evaluation, play_batch, summarise
from randori.evaluation.terminal import TerminalRenderer
from randori.maths.rng import MAX_SEED
from randori.registry import environments
from randori.registry.env_arguments import arguments_for
from randori.registry.environments import EnvLike
from randori.registry.players import PlayerLike, find_player, find_with_simulations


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
    seed = whole_number("seed", seed, 0, MAX_SEED)
    games = whole_number("games", games, most=MAX_EPISODES)
    opponent = find_with_simulations(player, simulations, trust_code)
    env_arguments = arguments_for(env, env_args, opponent, trust_code=trust_code)
    with environments.opened_to_play(
        env, games, env_arguments.initial, env_arguments.changes, shown=True
    ) as instance:
        if instance.layout.seats == 1 and opponent.is_human:
            runner = EnvRunner(instance, [opponent.seat(instance)])
        elif instance.layout.seats == 1:
            raise UsageError(
                "This environment has one agent. Play it yourself by naming `human`, or watch a "
                "player with `randori eval --render`."
            )
        else:
            instance.layout = _with_information(instance.layout, perfect_information)
            pair = [find_player("human").seat(instance), opponent.seat(instance, greedy)]
            runner = EnvRunner(instance, pair, lineups_against(instance.layout, pair, seats))
        return summarise(
            runner, [play_batch(runner, range(games), seed, None, None, [TerminalRenderer()])]
        )


def _with_information(spec: EnvSpec, perfect_information: bool | None) -> EnvSpec:
    """`spec`, with the person's answer to whether every seat sees the whole game."""
    if perfect_information is None:
        if spec.hidden is None:
            raise undeclared_information_error(
                "If so, give --perfect-information. If not, give --hidden-information, and the "
                "other player's moves stay secret until the end."
            )
        return spec
    if perfect_information and spec.hidden:
        raise UsageError("This game says that it hides information. Omit --perfect-information.")
    return replace(spec, hidden=not perfect_information)
