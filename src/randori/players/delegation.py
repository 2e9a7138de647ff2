"""Shares a turn out among several players, in one batch for each."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import TypeAlias

import numpy as np

from randori.base.types import Array
from randori.players.legality import require_legal
from randori.players.player import Appraisal, Choice, Entrant, Recaller, Turn
from randori.players.questions import appraise

Entrants: TypeAlias = Mapping[int, Entrant] | Sequence[Entrant]


def choose_by(turn: Turn, which: Array, entrants: Entrants) -> Choice:
    """Each row is decided by the entrant that `which` [row] names, with its first memory."""
    actions, memory = turn.group.actions.zeros(len(which)), turn.memory.copy()
    for entrant, rows, part in _parts(turn, which, entrants):
        choice = entrant.player.choose(part)
        if choice.samples is None:  # Here the error can still name who is to blame.
            require_legal(entrant.name, part, choice.actions)
        actions[rows] = choice.actions
        if width := entrant.player.memory_size:
            memory[rows, :width] = choice.memory
    return Choice(actions, memory)


def appraise_by(turn: Turn, which: Array, entrants: Entrants) -> Appraisal:
    """Likewise for `Appraiser.appraise`."""
    odds, values = np.zeros((len(which), *turn.group.actions.choices)), np.zeros(len(which))
    for entrant, rows, part in _parts(turn, which, entrants):
        found = appraise(entrant, part)
        odds[rows], values[rows] = found.probabilities, found.values
    return Appraisal(odds, odds.argmax(axis=1), values)


def recall_by(memory: Array, actions: Array, which: Array, entrants: Entrants) -> Array:
    """Likewise for `Recaller.recall`."""
    memory = memory.copy()
    for number in np.unique(which).tolist():
        player, rows = entrants[number].player, which == number
        if (width := player.memory_size) and isinstance(player, Recaller):
            memory[rows, :width] = player.recall(memory[rows, :width], actions[rows])
    return memory


def runs(which: Array) -> tuple[Array, list[tuple[int, slice]]]:
    """An order that puts equal numbers together, and where each number then lies."""
    order = np.argsort(which, kind="stable")
    numbers, starts = (each.tolist() for each in np.unique(which[order], return_index=True))
    return order, list(zip(numbers, map(slice, starts, [*starts[1:], None]), strict=True))


def _parts(turn: Turn, which: Array, entrants: Entrants) -> Iterator[tuple[Entrant, Array, Turn]]:
    order, parts = runs(which)
    for number, place in parts:
        entrant, part = entrants[number], turn.take(order[place])
        own = part.memory[:, : entrant.player.memory_size]
        yield entrant, order[place], replace(part, memory=own, greedy=turn.greedy or entrant.greedy)
