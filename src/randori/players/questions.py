"""Asks a player about positions, away from any table."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from randori.base.types import Array
from randori.envs.positions import Position
from randori.envs.shape import Layout
from randori.maths.streams import branch
from randori.players.legality import require_legal
from randori.players.player import Appraisal, Appraiser, Entrant, Turn


def turn_at(layout: Layout, at: Sequence[Position], entrant: Entrant, streams: Array) -> Turn:
    """A turn with a row for each position, whose movers share a group. Its memory is blank."""
    rows, seats = np.arange(len(at)), np.array([position.mover() for position in at])
    group = layout.group_of(int(seats[0]))
    observations = group.observations.zeros(len(at))
    masks = np.zeros((len(at), *group.actions.choices), bool)
    for row, position in enumerate(at):
        group.observations.write(observations[row, ...], position.observation())
        masks[row, np.array(position.legal()) - group.actions.leaves[0].starts] = True
    return Turn(
        group=group,
        copies=rows,
        seats=seats,
        observations=observations,
        masks=masks if group.masked else None,
        memory=np.zeros((len(at), entrant.player.memory_size), np.float32),
        streams=branch(streams, rows),
        greedy=entrant.greedy,
        position=at.__getitem__,
    )


def appraise(entrant: Entrant, turn: Turn) -> Appraisal:
    """What any player makes of a turn. One that cannot say is taken at its move."""
    if isinstance(entrant.player, Appraiser):
        found = entrant.player.appraise(turn)
        if not turn.greedy or not found.heeds_greedy:
            return found
        return replace(found, probabilities=_certain(found.best, turn))
    actions = entrant.player.choose(turn).actions
    require_legal(entrant.name, turn, actions)
    best = actions - turn.group.actions.leaves[0].starts
    return Appraisal(_certain(best, turn), best, np.full(len(best), np.nan), is_policy=False)


def _certain(best: Array, turn: Turn) -> Array:
    return np.asarray(np.arange(turn.group.actions.choices[0]) == best[:, None], float)
