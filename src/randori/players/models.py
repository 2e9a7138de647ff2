"""The models that a guided search can look ahead with: the learned one, and a game's real rules."""

import abc
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from randori.base.errors import UsageError
from randori.base.kernels import kernel
from randori.base.types import Array, State
from randori.envs.boards import Board
from randori.envs.components import own_weight
from randori.envs.own_game import GamePosition
from randori.envs.positions import CHANCE, OVER, Position, generator
from randori.envs.shape import Step
from randori.maths.streams import branch
from randori.players.guide import Guide
from randori.search.guided import Leaves

_UNLIKELY = 0.02  # A line that the game is less likely than this to reach is searched no further.


class _Guided:
    """Its roots are `sights` [root], with `legal` [root, move] moves. It keeps `nodes` nodes."""

    def __init__(self, guide: Guide, sights: Array, legal: Array, nodes: int) -> None:
        self._guide, self._nodes, self._rows = guide, nodes, np.arange(len(sights))
        self._first_states, outlooks = guide.network.infer_start(guide.inputs(sights))
        movers = sights["seat"].astype(np.intp)
        logits, values = guide.read(outlooks, movers, legal)
        self._roots = Leaves(logits, values, np.zeros_like(values), movers)

    def roots(self) -> Leaves:
        return self._roots


class Learned(_Guided):
    """MuZero's. Below the root it is told nothing: not what is legal, who moves or when it ends.

    A node's rewards and values are weighted by the predicted chance that the game gets that far.
    """

    def __init__(self, guide: Guide, sights: Array, legal: Array, nodes: int) -> None:
        super().__init__(guide, sights, legal, nodes)
        self._states = np.empty((nodes, *self._first_states.shape), np.float32)
        self._movers = np.empty((nodes, len(sights)), np.intp)
        self._chances = np.ones((nodes, len(sights)), np.float32)
        self._states[0], self._movers[0] = self._first_states, self._roots.movers

    def expand(self, parents: Array, actions: Array, node: int) -> Leaves:
        guide, seats = self._guide, self._guide.seats
        states, before = self._states[parents, self._rows], self._movers[parents, self._rows]
        self._states[node], outcomes, outlooks = guide.network.infer_step(states, actions)
        rewards = guide.support.read(outcomes, 0, seats, before)
        movers = _pass_turns(outcomes, seats, before, self._chances, parents, node)
        logits, values = guide.read(outlooks, movers, None)
        rewards *= self._chances[parents, self._rows, None]
        values *= self._chances[node, :, None]
        self._movers[node] = movers
        return Leaves(
            logits, values, rewards, np.where(self._chances[node] < _UNLIKELY, OVER, movers)
        )


class _Real(_Guided, abc.ABC):
    """AlphaZero's. A subclass moves in the game, and writes what it finds in these arrays.

    The rewards are weighed by `reward_weights`, as were those that the values were learned from.
    """

    def __init__(
        self,
        reward_weights: Mapping[str, float],
        guide: Guide,
        sights: Array,
        legal: Array,
        nodes: int,
    ) -> None:
        super().__init__(guide, sights, legal, nodes)
        self._reward_weights, self._own_weight = reward_weights, own_weight(reward_weights)
        self._observations = guide.group.observations.zeros(len(sights))
        self._legal = np.ones_like(legal)
        self._rewards = np.zeros_like(self._roots.rewards)
        self._movers = np.zeros_like(self._roots.movers)
        self._cut = np.zeros(len(sights), bool)  # Over only by a time limit, so it has a value.

    def expand(self, parents: Array, actions: Array, node: int) -> Leaves:
        self._move(parents, actions, node)
        guide, over = self._guide, self._movers == OVER
        seats = self._movers.clip(0)
        sights, _ = guide.look(self._observations, None, seats)
        _, outlooks = guide.network.infer_start(guide.inputs(sights))
        logits, values = guide.read(outlooks, seats, self._legal | over[:, None])
        values[over & ~self._cut] = 0
        return Leaves(logits, values, self._rewards, self._movers)

    @abc.abstractmethod
    def _move(self, parents: Array, actions: Array, node: int) -> None: ...


class OnBoards(_Real):
    """The built-in boards, on which all the roots move in one kernel."""

    def __init__(self, boards: Sequence[Board], *arguments: Any) -> None:
        super().__init__(*arguments)
        self._kind = boards[0]
        self._boards = np.empty((self._nodes, len(boards), 4), np.int64)
        self._boards[0] = [board[4:] for board in boards]

    def _move(self, parents: Array, actions: Array, node: int) -> None:
        found = self._observations, self._legal, self._rewards, self._movers
        _move_on_boards(self._kind, self._boards, parents, actions, node, *found)
        self._rewards *= self._own_weight


class OnPositions(_Real):
    """Any game with rules. Chance is drawn once for each node, from the search's own `streams`."""

    def __init__(self, positions: Sequence[Position], streams: Array, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._streams, self._positions = streams, [[each] for each in positions]
        self._paid = np.empty((self._nodes, *self._rewards.shape))
        self._paid[0] = [self._payoffs(each) for each in positions]

    def _move(self, parents: Array, actions: Array, node: int) -> None:
        form, paid, movers = self._guide.group.observations, [], []
        self._legal[:] = False
        pairs = zip(parents.tolist(), actions.tolist(), strict=True)
        for row, (parent, action) in enumerate(pairs):
            position = self._positions[row][parent].after(action)
            while (mover := position.mover()) == CHANCE:
                draw = generator(self._streams, row)
                position = position.after(draw.choices(position.legal(), position.chances())[0])
            self._positions[row].append(position)
            paid.append(self._payoffs(position))
            movers.append(mover)
            if mover != OVER:
                form.write(self._observations[row, ...], position.observation())
                self._legal[row].put(position.legal(), True)
        self._paid[node], self._movers[:] = paid, movers
        self._rewards[:] = self._paid[node] - self._paid[parents, self._rows]

    def _payoffs(self, position: Position) -> list[float]:
        paid = [self._own_weight * position.payoff(seat) for seat in range(self._guide.seats)]
        if self._reward_weights and isinstance(position, GamePosition):  # No other has components.
            for name, sums in position.components().items():
                paid = (paid + self._reward_weights.get(name, 0.0) * sums).tolist()
        return paid


class OnSnapshots(_Real):
    """An environment whose `snapshot` is arrays [copy, ...]. The roots are its `copies` [root].

    It is stepped itself, so restore it afterwards. The snapshot's "streams" are replaced by the
    search's own, which therefore cannot foresee the game's luck.
    """

    def __init__(
        self, env: Any, snapshot: State, copies: Array, streams: Array, *arguments: Any
    ) -> None:
        super().__init__(*arguments)
        self._env, self._streams = env, streams
        self._saved = {
            name: np.repeat(a[None, copies], self._nodes, 0) for name, a in snapshot.items()
        }
        self._filling = np.resize(self._rows, env.copies)  # Every copy must take a legal step.

    def _move(self, parents: Array, actions: Array, node: int) -> None:
        guide, rows, filling = self._guide, self._rows, self._filling
        snapshot = {name: each[parents, rows][filling] for name, each in self._saved.items()}
        if "streams" in snapshot:
            snapshot["streams"] = branch(self._streams, rows)[filling]
        self._env.restore(snapshot)
        step: Step = self._env.step(
            [guide.moves.actions(actions[filling, None].repeat(guide.seats, 1))]
        )
        for name, each in self._env.snapshot().items():
            self._saved[name][node] = each[rows]
        over, movers = step.finished[rows], step.acting[rows].argmax(axis=1)
        self._cut[:] = over & ~step.terminated[rows, 0]
        self._observations[:] = step.observations[0][rows, movers]
        self._observations[self._cut] = step.final_observations[0][rows[self._cut], 0]
        masks = step.masks[0]
        self._legal[:] = guide.moves.legal(
            None if masks is None else masks[rows, movers], len(rows)
        )
        self._rewards[:] = self._own_weight * step.rewards[rows]
        self._movers[:] = np.where(over, OVER, movers)


def no_rules() -> UsageError:
    """The error for a game that `alphazero` cannot look ahead in."""
    return UsageError(
        "`alphazero` needs the game's rules or snapshots. The built-in and compiled environments "
        "give them, as do OpenSpiel's games, and a randori.Game with `perfect_information = True`. "
        "Use `muzero`, which learns the rules."
    )


@kernel
def _pass_turns(
    outcomes: Array, seats: int, before: Array, chances: Array, parents: Array, node: int
) -> Array:
    """The likeliest seats [root] to move after those `before`. It writes the node's `chances`."""
    movers = np.empty_like(before)
    for root in range(len(before)):
        logits, passed, going_on = outcomes[root, -seats - 1 :], 0, 0.0
        for seat in range(seats):
            passed = seat if logits[seat] > logits[passed] else passed
            going_on += np.exp(logits[seat] - logits[seats])
        movers[root] = (before[root] + passed) % seats
        chances[node, root] = chances[parents[root], root] * (1 - 1 / (1 + going_on))
    return movers


@kernel
def _move_on_boards(
    kind: Board,
    boards: Array,
    parents: Array,
    actions: Array,
    node: int,
    planes: Array,
    legal: Array,
    rewards: Array,
    movers: Array,
) -> None:
    rows, columns, line, falls = kind[:4]
    for root in range(len(parents)):
        mine, theirs, moves, won = boards[parents[root], root]
        board = Board(rows, columns, line, falls, mine, theirs, moves, won).after(actions[root])
        boards[node, root] = board[4:]
        board.draw(planes[root], board.moves & 1)
        for action in range(board.actions()):
            legal[root, action] = board.cell(action) != 0
        rewards[root, 0], rewards[root, 1] = board.payoff(0), board.payoff(1)
        movers[root] = board.mover()
