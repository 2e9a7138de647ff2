"""Functions that put an `ActInput` to any player, or split one among several players."""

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
    Player,
    PolicyValue,
    RemembersActions,
)
from randori.base.types import Array
from randori.envs.env import EnvSpec
from randori.envs.game_state import GameState
from randori.maths.rng import branch

IndexedPlayers: TypeAlias = Mapping[int, NamedPlayer] | Sequence[NamedPlayer]


def act_input_at(
    env_spec: EnvSpec, states: Sequence[GameState], player: NamedPlayer | None, rng_states: Array
) -> ActInput:
    """An input with a row for each game state, and zero memory. The movers share a seat group."""
    rows = np.arange(len(states))
    seats = np.array([state.mover() for state in states])
    group = env_spec.group_of(int(seats[0]))
    obs = group.observations.zeros(len(states))
    masks = np.zeros((len(states), *group.actions.choices), bool)
    for row, state in enumerate(states):
        group.observations.write(obs[row, ...], state.observation())
        masks[row, np.array(state.legal()) - group.actions.leaves[0].starts] = True
    return ActInput(
        group=group,
        copies=rows,
        seats=seats,
        observations=obs,
        masks=masks if group.masked else None,
        memory=np.zeros((len(states), player.player.memory_size if player else 0), np.float32),
        streams=branch(rng_states, rows),
        greedy=player is not None and player.greedy,
        position=states.__getitem__,
    )


def analyse(named_player: NamedPlayer, turn: ActInput) -> PolicyValue:
    """The policy and value of any player, with all the probability on one action if greedy."""
    name, player, _ = named_player
    if not isinstance(player, Analysable):
        return analyse_choice(name, player, turn)
    result = player.analyse(turn)
    if turn.greedy and result.heeds_greedy:
        return replace(result, probabilities=_one_hot(result.best, turn))
    return result


def analyse_choice(name: str, player: Player, turn: ActInput) -> PolicyValue:
    """The analysis of a player that can only act: its action is certain, and its value unknown."""
    actions = player.choose(turn).actions
    require_legal(name, turn, actions)
    best = actions - turn.group.actions.leaves[0].starts
    return PolicyValue(_one_hot(best, turn), best, np.full(len(best), np.nan), is_policy=False)


def _one_hot(indices: Array, turn: ActInput) -> Array:
    return np.asarray(np.arange(turn.group.actions.choices[0]) == indices[:, None], float)


def choose_by(turn: ActInput, indices: Array, players: IndexedPlayers) -> ActOutput:
    """Each row's action, from the player that `indices` [row] names.

    Each player is called once, and uses as many of the first columns of the memory as it needs.
    """
    actions = turn.group.actions.zeros(len(indices))
    memory = turn.memory.copy()
    for (name, player, _), rows, part in _split(turn, indices, players):
        output = player.choose(part)
        if output.samples is None:  # Not from a masked policy, so check while its name is known.
            require_legal(name, part, output.actions)
        actions[rows] = output.actions
        if size := player.memory_size:
            memory[rows, :size] = output.memory
    return ActOutput(actions, memory)


def analyse_by(turn: ActInput, indices: Array, players: IndexedPlayers) -> PolicyValue:
    """Each row's policy and value, from the player that `indices` [row] names."""
    probs = np.zeros((len(indices), *turn.group.actions.choices))
    values = np.zeros(len(indices))
    for player, rows, part in _split(turn, indices, players):
        result = analyse(player, part)
        probs[rows] = result.probabilities
        values[rows] = result.values
    return PolicyValue(probs, probs.argmax(axis=1), values)


def recall_by(memory: Array, actions: Array, indices: Array, players: IndexedPlayers) -> Array:
    """Each row's `RemembersActions.recall`, from the player that `indices` [row] names."""
    memory = memory.copy()
    for index in np.unique(indices).tolist():
        player = players[index].player
        size = player.memory_size
        if size and isinstance(player, RemembersActions):
            rows = indices == index
            memory[rows, :size] = player.recall(memory[rows, :size], actions[rows])
    return memory


def group_by_index(indices: Array) -> tuple[Array, list[tuple[int, slice]]]:
    """A stable order that sorts `indices`, and each distinct index with its slice of that order."""
    order = np.argsort(indices, kind="stable")
    distinct, starts = (each.tolist() for each in np.unique(indices[order], return_index=True))
    return order, list(zip(distinct, map(slice, starts, [*starts[1:], None]), strict=True))


def _split(
    turn: ActInput, indices: Array, players: IndexedPlayers
) -> Iterator[tuple[NamedPlayer, Array, ActInput]]:
    """Each player that `indices` names, with its rows and the input for them."""
    order, slices = group_by_index(indices)
    for index, span in slices:
        player = players[index]
        rows = order[span]
        part = turn.take(rows)
        memory = part.memory[:, : player.player.memory_size]
        yield player, rows, replace(part, memory=memory, greedy=turn.greedy or player.greedy)
