"""The maker of a user's `Game`'s positions for searches, by copying it or else by replay.

The game that is being played is never copied or stepped here. A second instance follows its seed
and moves, and searches copy that. Their moves draw from a generator of their own.

A game that cannot be copied is replayed from its first move for each position.
"""

import contextlib
import logging
import operator
import pickle
import random
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from randori.base.errors import BrokenEnvError
from randori.base.types import Array
from randori.envs import game_state
from randori.envs.adapters.checked_game import CheckedGame, GameCalls
from randori.envs.adapters.hidden_chance import require_no_hidden_chance, require_no_other_generator
from randori.envs.adapters.quick_copy import ReadOnlyError, copier_for, quick_copy, read_only
from randori.envs.adapters.search_generator import SearchGenerator
from randori.envs.adapters.user_game_state import (
    RESAMPLE,
    Line,
    UserGameState,
    View,
    moves_of,
    seed_of,
)
from randori.envs.chance import CERTAIN
from randori.envs.game import LAST_RESULT, Game, defines, unrecorded
from randori.envs.game_state import MAX_PLIES, OVER, HiddenChanceError

_CHECKED_GAMES, _CHECKED_MOVES = 8, 200
_LIVE = -1  # In place of a seed, for a line that begins in the middle of a game.
_SETS = "If a move depends on the order of a set, sort it: a copy's order may differ."

log = logging.getLogger(__name__)


class Lookahead:
    """The second instance of a game, and the way in which it is copied. `make` gives a third."""

    def __init__(self, game: Game, make: Callable[[], Game]) -> None:
        self.calls = GameCalls(game)
        self.resamples = defines(game, "resample")
        self._game, self._make = game, make
        vars(game).pop(LAST_RESULT, None)  # It would be copied for every simulation.
        self._users_copy = unrecorded(game, "copy")
        self._rng = SearchGenerator()
        self._copy: Callable[[Game, Any], Game] | None = None  # None to replay.
        self._replayed_to: Line | None = None  # Where `_game` stands, if positions are replayed.
        self._tables: dict[str, Any] = {}  # The originals of the attributes that are shared.
        self._shared: dict[str, Any] = {}  # Their read-only forms, which old positions may hold.
        self._is_ready = False
        self._is_fair = False

    def check_searchable(self) -> None:
        """Raise `HiddenChanceError` if a search of the true position would see too much."""
        if not self._game.perfect_information:
            raise HiddenChanceError(
                f"{self.calls.name} does not have `perfect_information = True`, so a search might "
                "see what its seat cannot. Use ismcts:N."
            )
        if not self._is_fair:
            require_no_hidden_chance(CheckedGame(self._make()), CheckedGame(self._make()))
            self._is_fair = True

    def start(self, seed: int, rng: np.random.Generator) -> UserGameState:
        """The first position of the game with this `seed`. `rng` is fresh from that seed."""
        if not self._is_ready:
            if self.resamples:
                require_no_other_generator(CheckedGame(self._make()), CheckedGame(self._make()))
            self._is_ready = True
            self._choose_copying()
        try:
            observation = quick_copy(self._reset(rng), {})
        except (ReadOnlyError, Exception):
            if not self._stop_sharing():
                raise
            rng.bit_generator.state = np.random.default_rng(seed).bit_generator.state
            return self.start(seed, rng)
        game = self._game if self._copy is None else self._copy(self._game, {})
        self._replayed_to = seed
        returns = [0.0] * self.calls.seats
        mover, legal = self.calls.turn(game)
        return UserGameState(self, game, seed, observation, mover, legal, returns, {}, CERTAIN)

    def state_of(self, live: Game, observation: Any) -> UserGameState:
        """The position of `live`, a game of the same class whose moves so far are unknown."""
        if not self._is_ready:
            self.start(0, np.random.default_rng(0))
        if self._copy is None:
            raise BrokenEnvError(
                f"{self.calls.name} cannot be copied faithfully. Give it a copy() method. {_SETS}"
            )
        game = self._copy(live, {id(live.rng): self._rng})
        vars(game).pop(LAST_RESULT, None)
        game.rng = self._rng
        calls = GameCalls(game)  # Its arguments may not be those of the first game of its class.
        self.calls.actions, self.calls.seats = calls.actions, calls.seats
        mover, legal = calls.turn(game)
        returns = [0.0] * calls.seats
        return UserGameState(self, game, _LIVE, observation, mover, legal, returns, {}, CERTAIN)

    def play(
        self, parent: UserGameState, action: int, source: np.random.Generator | float
    ) -> UserGameState:
        """The position after `action`, whose chance comes from a draw or from a generator."""
        line: Line
        if isinstance(source, float):
            line, rng_state = (parent.line, action, source), None
        else:
            line, rng_state = (parent.line, action, None), source.bit_generator.state
        try:
            game = self.game_at(parent)
            self._rng.begin(source)
            if action == RESAMPLE:
                return self._resampled(parent, game, line)
            observation, rewards, mover, legal = self.calls.step(game, action)
            components = _added_components(parent, game) if game.reward_components else {}
        except (ReadOnlyError, Exception) as error:
            if not self._recover(parent):
                raise self._error_after(line, error) from error
            if rng_state is not None:
                source.bit_generator.state = rng_state  # type: ignore[union-attr]
            return self.play(parent, action, source)
        self._replayed_to = line
        returns = parent.returns
        if any(rewards):
            returns = list(map(operator.add, returns, rewards))
        # The game may write its next observation into the same array.
        observation = (
            observation.copy() if type(observation) is np.ndarray else quick_copy(observation, {})
        )
        span = self._rng.span()
        return UserGameState(self, game, line, observation, mover, legal, returns, components, span)

    def playout(self, start: UserGameState, rng: random.Random) -> UserGameState:
        """The end of a game that is played at random from `start`."""
        seed = rng.getrandbits(64)
        while True:
            rng.seed(seed)
            line, legal, returns = start.line, start.legal(), start.returns
            step, begin, uniform = self.calls.step, self._rng.begin, rng.random
            try:
                game = self.game_at(start)
                for _ in range(MAX_PLIES):
                    action, draw = legal[int(uniform() * len(legal))], uniform()
                    line = line, action, draw
                    begin(draw)
                    _, rewards, mover, legal = step(game, action)
                    if any(rewards):
                        returns = list(map(operator.add, returns, rewards))
                    if mover == OVER:
                        return UserGameState(self, game, line, None, OVER, [], returns, {}, CERTAIN)
            except (ReadOnlyError, Exception) as error:
                if self._recover(start):
                    continue
                raise self._error_after(line, error) from error
            raise game_state.endless()

    def action_name(self, position: UserGameState, action: int) -> str | None:
        """What `action` is called in `position`."""
        try:
            name = self.game_at(position).action_name(action)
        except (ReadOnlyError, Exception):  # It may keep the names in a table that is shared.
            if not self._recover(position):
                raise
            return self.action_name(position, action)
        return None if name is None else str(name)

    def replays_to(self, real: CheckedGame) -> bool:
        """Whether the seed and moves of the `real` game lead to the same position in a new one."""
        again = CheckedGame(self._make())
        again.start(real.seed)
        for action in real.history:
            if action not in again.legal:
                return False
            again.play(action)
        return View.of(again) == View.of(real)

    def divergence_error(self, seed: int, moves: Sequence[int]) -> BrokenEnvError:
        """The error for copies that are not where the game itself is after these `moves`."""
        name = self.calls.name
        advice = (
            f"Make {name}.copy() copy all that step() changes, or remove it."
            if defines(self._game, "copy")
            else f"Keep all of its state in its own attributes, or write a copy() method. {_SETS}"
        )
        where = game_state.after_moves(moves, seed)
        return BrokenEnvError(f"A copy of {name} differs from the game itself {where}. {advice}")

    def game_at(self, position: UserGameState) -> Game:
        """A game that stands at `position`, for the caller to move in."""
        if self._copy is not None:
            return self._copy(position.game, {})
        return self._replay(position.line)

    def _replay(self, line: Line) -> Game:
        is_there, self._replayed_to = self._replayed_to is line, None
        if not is_there:
            real_rng = np.random.default_rng(seed_of(line))
            self._reset(real_rng)
            for action, draw in moves_of(line):
                self._rng.begin(real_rng if draw is None else draw)
                if action == RESAMPLE:
                    self._game.resample(self._game.to_move())
                else:
                    self.calls.step(self._game, action)
        return self._game

    def _reset(self, rng: np.random.Generator) -> Any:
        self._game.rng = self._rng
        self._rng.begin(rng)
        return self.calls.reset(self._game)

    def _resampled(self, parent: UserGameState, game: Game, line: Line) -> UserGameState:
        game.resample(parent.mover())
        turn = self.calls.turn(game)
        if turn != (parent.mover(), parent.legal()):
            raise BrokenEnvError(
                f"{self.calls.name}.resample() changed the seat to move or its legal actions. It "
                "must change only what that seat has not seen."
            )
        self._replayed_to = line
        seen = parent.observation(), *turn, parent.returns, parent.components()
        return UserGameState(self, game, line, *seen, CERTAIN)

    def _error_after(self, line: Line, error: BaseException) -> BrokenEnvError:
        moves = [action for action, _ in moves_of(line) if action != RESAMPLE]
        if (seed := seed_of(line)) == _LIVE:
            name = f"{self.calls.name}, from the position that was given,"
            return game_state.failure_in_search(name, moves, None, error)
        return game_state.failure_in_search(self.calls.name, moves, seed, error)

    def _choose_copying(self) -> None:
        """Take the quickest way of copying that gives the same games as plain play does."""
        before = {name: (value, _pickled(value)) for name, value in vars(self._game).items()}
        games = []
        for seed in range(_CHECKED_GAMES):
            games.append(self._random_game(seed))
            before = {
                name: (value, pickled)
                for name, (value, pickled) in before.items()
                if vars(self._game).get(name) is value and pickled and _pickled(value) == pickled
            }
        self._replayed_to = None

        if defines(self._game, "copy"):
            self._copy = self._own_copy
            if (found := self._first_divergence(games)) is not None:
                self._is_ready = False
                raise self.divergence_error(*found)
            return
        self._copy = copier_for(type(self._game))
        for name, (value, _) in before.items():
            with contextlib.suppress(TypeError, RecursionError):
                if (table := read_only(value)) is not value:
                    self._shared[name], self._tables[name] = table, value
        vars(self._game).update(self._shared)
        while True:
            with contextlib.suppress(Exception):  # Such as a lock or a generator that it holds.
                if self._first_divergence(games) is None:
                    return
            if not self._stop_sharing():
                break
        self._copy = None
        log.warning(
            "%s cannot be copied faithfully, so searches will replay it from its first move, which "
            "is slow. To speed them up, give it a copy() method. %s",
            self.calls.name,
            _SETS,
        )

    def _random_game(self, seed: int) -> list[UserGameState]:
        rng = random.Random(seed)
        positions = [self.start(seed, np.random.default_rng(seed))]
        while (last := positions[-1]).mover() != OVER and len(positions) < _CHECKED_MOVES:
            positions.append(last.sample(rng.choice(last.legal()), rng.random()))
        return positions

    def _first_divergence(self, games: list[list[UserGameState]]) -> tuple[int, list[int]] | None:
        """The seed and moves after which copies first differ from `games`, if they ever do."""
        rng = random.Random(0)
        for seed, (_, *expected) in enumerate(games):
            position = self.start(seed, np.random.default_rng(seed))
            moves: list[int] = []
            for wanted in expected:
                # A move in another copy must leave this one as it is.
                position.sample(rng.choice(position.legal()), rng.random())
                line: Any = wanted.line
                moves.append(line[1])
                position = position.sample(line[1], line[2])
                if View.of(position) != View.of(wanted):
                    return seed, moves
        return None

    def _own_copy(self, game: Game, memo: object) -> Game:
        made = self._users_copy(game)
        if made is game or not isinstance(made, Game):
            raise BrokenEnvError(f"{self.calls.name}.copy() must return a new game.")
        made.rng = self._rng
        return made

    def _recover(self, position: UserGameState) -> bool:
        """After an error that a shared table may have caused, give `position` a game with none.

        False if it had none.
        """
        attributes = getattr(position.game, "__dict__", {})
        if self._copy is None or not any(attributes.get(n) is t for n, t in self._shared.items()):
            return False
        self._stop_sharing()
        self._replayed_to = None
        position.game = self._copy(self._replay(position.line), {})
        return True

    def _stop_sharing(self) -> bool:
        """Put back the attributes that were made read-only, and say whether there were any."""
        tables, self._tables = self._tables, {}
        vars(self._game).update(tables)
        return bool(tables)


def _added_components(parent: UserGameState, game: Game) -> dict[str, Array]:
    sums = dict(parent.components())
    for name, paid in game.components().items():
        sums[name] = sums.get(name, 0) + np.ravel(paid).astype(float)
    return sums


def _pickled(value: Any) -> bytes:
    try:
        return pickle.dumps(value)
    except Exception:
        return b""
