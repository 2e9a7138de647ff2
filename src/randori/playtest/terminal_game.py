"""A person's games against a player, in the terminal."""

import contextlib
import functools
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from gymnasium.spaces import Discrete

from randori.agents.options import PlayerOptions
from randori.agents.player import ActInput, NamedPlayer
from randori.base.errors import UsageError
from randori.collect.lineups import lineups_against
from randori.collect.runner import EnvRunner, require_fit
from randori.envs import terminal
from randori.envs.action_names import action_name
from randori.envs.env import Env, EnvSpec, undeclared_information_error
from randori.evaluation.episodes import EpisodeBatch, Evaluation, play_batch, summarise
from randori.evaluation.playthrough import memory_after
from randori.evaluation.terminal import TerminalRenderer
from randori.players.human import HumanPlayer, UndoRequested
from randori.registry.players import PlayerSpec


def play_in_terminal(
    env: Env, opponent: PlayerSpec, games: int, seed: int, greedy: bool, seats: Sequence[int] | None
) -> Evaluation:
    """A person's games against `opponent`. The person takes `seats`, or else each seat in turn."""
    person = HumanPlayer(env)
    if env.layout.seats == 1 and not opponent.is_human:
        raise UsageError(
            "This environment has one agent. Play it yourself by naming `human`, or watch a "
            "player with `randori eval --render`."
        )
    if env.layout.seats == 1:
        runner = EnvRunner(env, [NamedPlayer("human", person)])
    else:
        pair = [NamedPlayer("human", person), opponent.seat(env, greedy)]
        runner = EnvRunner(env, pair, lineups_against(env.layout, pair, seats))
    if not opponent.is_human:
        best = opponent.with_options(PlayerOptions(strength=1, greedy=True)).seat(env)
        person.adviser = functools.partial(_hint, best)
    return summarise(runner, [_play_one(runner, person, number, seed) for number in range(games)])


def _play_one(runner: EnvRunner, person: HumanPlayer, number: int, seed: int) -> EpisodeBatch:
    """The game of this `number`. Its seed fixes all but the person's moves, so it can be rerun."""
    person.forget_game()
    while True:
        with contextlib.suppress(UndoRequested):
            numbers = range(number, number + 1)
            return play_batch(runner, numbers, seed, None, None, [TerminalRenderer()])


def _hint(adviser: NamedPlayer, turn: ActInput, earlier: Sequence[tuple[ActInput, Any]]) -> str:
    """The move that `adviser` would make in the person's place."""
    player, seat = adviser.player, int(turn.seats[0])
    try:
        require_fit(adviser, turn.group, [seat])
    except UsageError:
        return f"{adviser.name} does not play this seat, so it has no hint."
    own = [each for each in earlier if each[0].seats[0] == seat and player.memory_size]
    memory = memory_after(adviser, own, np.zeros((1, player.memory_size), np.float32))
    asked = replace(turn, memory=memory, greedy=True, streams=turn.streams.copy())
    action = turn.group.actions.read(player.choose(asked).actions, 0)
    assert turn.env is not None
    is_discrete = isinstance(turn.group.action_space, Discrete)
    name = action_name(turn.env, 0, seat, action) if is_discrete else None
    return f"Hint: {terminal.label(action, name)}"


def with_information(spec: EnvSpec, perfect_information: bool | None) -> EnvSpec:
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
