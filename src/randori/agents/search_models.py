"""The models that a guided search can look ahead with: the learned one, and a game's real rules.

Finds luck in an environment's snapshots that a search of them would foresee.

A search replaces a snapshot's random streams, and keeps the rest. So whatever luck has put in the
rest must show in the observation. Two sets of episodes take the same actions under different seeds.
Each number in which they differ is then moved from one to the other, and must change the view.
"""

import abc
import weakref
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from randori.agents.muzero_model import FlatActionSpace, MuZeroModel
from randori.base.errors import UsageError
from randori.base.kernels import kernel
from randori.base.types import Array, State
from randori.envs.adapters.user_game import UserGameState
from randori.envs.boards import Board
from randori.envs.env import Step
from randori.envs.game_state import CHANCE, OVER, GameState, HiddenChanceError, generator
from randori.envs.reward_components import own_weight
from randori.maths.rng import branch, spawn
from randori.maths.sampling import draw_from
from randori.search.guided import ModelOutput

_MIN_EPISODES = 32
_TIMES = 0, 1, 2, 4, 8, 16, 32, 64  # The steps after which the episodes are compared.
_MAX_NUMBERS = 64  # Tried in one comparison.

_passed: weakref.WeakSet[Any] = weakref.WeakSet()


def require_no_hidden_luck(env: Any, moves: FlatActionSpace) -> None:
    """Raise `HiddenChanceError` if a search would foresee any. Restore `env` afterwards."""
    if env in _passed:
        return
    for seed in range(0, 2 * _MIN_EPISODES, 2 * env.copies):
        pair = []
        for each in (seed, seed + 1):
            env.reset(spawn(each, env.copies))
            pair.append(env.snapshot())
        alike, streams = np.ones(env.copies, bool), spawn(seed, env.copies, env.copies)
        for time in range(_TIMES[-1] + 1):
            if time in _TIMES:
                _compare(env, pair, alike, np.random.default_rng([seed, time]))
            if not (alike := alike & _advance(env, moves, pair, streams)).any():
                break
    _passed.add(env)


def _advance(env: Any, moves: FlatActionSpace, pair: list[State], streams: Array) -> Array:
    """Step both snapshots, and say which copies [copy] made the same move and are still in play."""
    steps = [_view(env.restore(snapshot))[1] for snapshot in pair]
    legal = [moves.legal(masks, env.copies) for masks in steps]
    shared = legal[0] & legal[1]
    alike = np.asarray(shared.any(axis=1))
    common = draw_from(shared | ~alike[:, None], streams)
    for index, snapshot in enumerate(pair):
        chosen = np.where(alike, common, legal[index].argmax(axis=1))
        env.restore(snapshot)
        alike &= ~env.step([moves.actions(chosen[:, None].repeat(env.layout.seats, 1))]).finished
        pair[index] = env.snapshot()
    return alike


def _compare(env: Any, pair: list[State], alike: Array, generator: np.random.Generator) -> None:
    one, other = pair
    seen, _ = _view(env.restore(one))
    for name in sorted(one.keys() - {"streams"}):
        own, theirs = (each[name].reshape(env.copies, -1) for each in pair)
        # An observation may round a number, so a small difference need not show.
        differs = alike[:, None] & ~np.isclose(own, theirs, rtol=1e-4, atol=1e-6, equal_nan=True)
        for number in generator.permutation(np.flatnonzero(differs.any(axis=0)))[:_MAX_NUMBERS]:
            mixed = own.copy()
            mixed[:, number] = np.where(alike, theirs[:, number], own[:, number])
            shown, _ = _view(env.restore(one | {name: mixed.reshape(other[name].shape)}))
            if any(seen[copy] == shown[copy] for copy in np.flatnonzero(differs[:, number])):
                raise HiddenChanceError(
                    f"This environment keeps luck that its observation does not show, in "
                    f"`{name}[:, {number}]`, and a search of its snapshots would foresee it. Show "
                    "it, or draw it only in the step that uses it. Or use `muzero`, or an agent "
                    "with --simulations 0."
                )


def _view(step: Step) -> tuple[list[bytes], Array | None]:
    """All that each copy's mover is shown, and the movers' masks [copy, action]."""
    places = np.arange(len(step.acting)), step.acting.argmax(axis=1)
    masks = None if step.masks[0] is None else step.masks[0][places]
    parts = [places[1], step.observations[0][places], *([] if masks is None else [masks])]
    return [b"".join(part[copy].tobytes() for part in parts) for copy in places[0]], masks


_UNLIKELY = 0.02  # A line that the game is less likely than this to reach is searched no further.


class _Guided:
    """Its roots are `sights` [root], with `legal` [root, move] moves. It keeps `nodes` nodes."""

    def __init__(self, guide: MuZeroModel, sights: Array, legal: Array, nodes: int) -> None:
        self._guide, self._nodes, self._rows = guide, nodes, np.arange(len(sights))
        self._first_states, outlooks = guide.network.infer_start(guide.inputs(sights))
        movers = sights["seat"].astype(np.intp)
        logits, values = guide.read(outlooks, movers, legal)
        self._roots = ModelOutput(logits, values, np.zeros_like(values), movers)

    def roots(self) -> ModelOutput:
        return self._roots


class LearnedModel(_Guided):
    """MuZero's. Below the root it is told nothing: not what is legal, who moves or when it ends.

    A node's rewards and values are weighted by the predicted chance that the game gets that far.
    """

    def __init__(self, guide: MuZeroModel, sights: Array, legal: Array, nodes: int) -> None:
        super().__init__(guide, sights, legal, nodes)
        self._states = np.empty((nodes, *self._first_states.shape), np.float32)
        self._movers = np.empty((nodes, len(sights)), np.intp)
        self._chances = np.ones((nodes, len(sights)), np.float32)
        self._states[0], self._movers[0] = self._first_states, self._roots.movers

    def expand(self, parents: Array, actions: Array, node: int) -> ModelOutput:
        guide, seats = self._guide, self._guide.seats
        states, before = self._states[parents, self._rows], self._movers[parents, self._rows]
        self._states[node], outcomes, outlooks = guide.network.infer_step(states, actions)
        rewards = guide.support.read(outcomes, 0, seats, before)
        movers = _pass_turns(outcomes, seats, before, self._chances, parents, node)
        logits, values = guide.read(outlooks, movers, None)
        rewards *= self._chances[parents, self._rows, None]
        values *= self._chances[node, :, None]
        self._movers[node] = movers
        return ModelOutput(
            logits, values, rewards, np.where(self._chances[node] < _UNLIKELY, OVER, movers)
        )


class _Real(_Guided, abc.ABC):
    """AlphaZero's. A subclass moves in the game, and writes what it finds in these arrays.

    The rewards are weighed by `reward_weights`, as were those that the values were learned from.
    """

    def __init__(
        self,
        reward_weights: Mapping[str, float],
        guide: MuZeroModel,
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

    def expand(self, parents: Array, actions: Array, node: int) -> ModelOutput:
        self._move(parents, actions, node)
        guide, over = self._guide, self._movers == OVER
        seats = self._movers.clip(0)
        sights, _ = guide.look(self._observations, None, seats)
        _, outlooks = guide.network.infer_start(guide.inputs(sights))
        logits, values = guide.read(outlooks, seats, self._legal | over[:, None])
        values[over & ~self._cut] = 0
        return ModelOutput(logits, values, self._rewards, self._movers)

    @abc.abstractmethod
    def _move(self, parents: Array, actions: Array, node: int) -> None: ...


class BoardSimulator(_Real):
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


class GameStateSimulator(_Real):
    """Any game with rules. Chance is drawn once for each node, from the search's own `streams`."""

    def __init__(self, positions: Sequence[GameState], streams: Array, *arguments: Any) -> None:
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

    def _payoffs(self, position: GameState) -> list[float]:
        paid = [self._own_weight * position.payoff(seat) for seat in range(self._guide.seats)]
        if self._reward_weights and isinstance(position, UserGameState):  # No other has components.
            for name, sums in position.components().items():
                paid = (paid + self._reward_weights.get(name, 0.0) * sums).tolist()
        return paid


class SnapshotSimulator(_Real):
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
