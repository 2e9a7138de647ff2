"""Shares a turn out among several players, in one batch for each.

Asks a player about positions, away from any table.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import TypeAlias

import numpy as np

from randori.agents.legality import require_legal
from randori.agents.player import (
    ActInput,
    ActOutput,
    Analysable,
    NamedPlayer,
    PolicyValue,
    RemembersActions,
)
from randori.base.types import Array
from randori.envs.env import EnvSpec
from randori.envs.game_state import GameState
from randori.maths.rng import branch


def turn_at(
    layout: EnvSpec, at: Sequence[GameState], named_player: NamedPlayer, streams: Array
) -> ActInput:
    """A turn with a row for each position, whose movers share a group. Its memory is blank."""
    rows, seats = np.arange(len(at)), np.array([position.mover() for position in at])
    group = layout.group_of(int(seats[0]))
    observations = group.observations.zeros(len(at))
    masks = np.zeros((len(at), *group.actions.choices), bool)
    for row, position in enumerate(at):
        group.observations.write(observations[row, ...], position.observation())
        masks[row, np.array(position.legal()) - group.actions.leaves[0].starts] = True
    return ActInput(
        group=group,
        copies=rows,
        seats=seats,
        observations=observations,
        masks=masks if group.masked else None,
        memory=np.zeros((len(at), named_player.player.memory_size), np.float32),
        streams=branch(streams, rows),
        greedy=named_player.greedy,
        position=at.__getitem__,
    )


def analyse(named_player: NamedPlayer, turn: ActInput) -> PolicyValue:
    """What any player makes of a turn. One that cannot say is taken at its move."""
    if isinstance(named_player.player, Analysable):
        found = named_player.player.analyse(turn)
        if not turn.greedy or not found.heeds_greedy:
            return found
        return replace(found, probabilities=_certain(found.best, turn))
    actions = named_player.player.choose(turn).actions
    require_legal(named_player.name, turn, actions)
    best = actions - turn.group.actions.leaves[0].starts
    return PolicyValue(_certain(best, turn), best, np.full(len(best), np.nan), is_policy=False)


def _certain(best: Array, turn: ActInput) -> Array:
    return np.asarray(np.arange(turn.group.actions.choices[0]) == best[:, None], float)


Entrants: TypeAlias = Mapping[int, NamedPlayer] | Sequence[NamedPlayer]


def choose_by(turn: ActInput, which: Array, named_players: Entrants) -> ActOutput:
    """Each row is decided by the entrant that `which` [row] names, with its first memory."""
    actions, memory = turn.group.actions.zeros(len(which)), turn.memory.copy()
    for named_player, rows, part in _parts(turn, which, named_players):
        choice = named_player.player.choose(part)
        if choice.samples is None:  # Here the error can still name who is to blame.
            require_legal(named_player.name, part, choice.actions)
        actions[rows] = choice.actions
        if width := named_player.player.memory_size:
            memory[rows, :width] = choice.memory
    return ActOutput(actions, memory)


def analyse_by(turn: ActInput, which: Array, named_players: Entrants) -> PolicyValue:
    """Likewise for `Analysable.appraise`."""
    odds, values = np.zeros((len(which), *turn.group.actions.choices)), np.zeros(len(which))
    for named_player, rows, part in _parts(turn, which, named_players):
        found = analyse(named_player, part)
        odds[rows], values[rows] = found.probabilities, found.values
    return PolicyValue(odds, odds.argmax(axis=1), values)


def recall_by(memory: Array, actions: Array, which: Array, named_players: Entrants) -> Array:
    """Likewise for `RemembersActions.recall`."""
    memory = memory.copy()
    for number in np.unique(which).tolist():
        player, rows = named_players[number].player, which == number
        if (width := player.memory_size) and isinstance(player, RemembersActions):
            memory[rows, :width] = player.recall(memory[rows, :width], actions[rows])
    return memory


def runs(which: Array) -> tuple[Array, list[tuple[int, slice]]]:
    """An order that puts equal numbers together, and where each number then lies."""
    order = np.argsort(which, kind="stable")
    numbers, starts = (each.tolist() for each in np.unique(which[order], return_index=True))
    return order, list(zip(numbers, map(slice, starts, [*starts[1:], None]), strict=True))


def _parts(
    turn: ActInput, which: Array, named_players: Entrants
) -> Iterator[tuple[NamedPlayer, Array, ActInput]]:
    order, parts = runs(which)
    for number, place in parts:
        named_player, part = named_players[number], turn.take(order[place])
        own = part.memory[:, : named_player.player.memory_size]
        yield (
            named_player,
            order[place],
            replace(part, memory=own, greedy=turn.greedy or named_player.greedy),
        )
