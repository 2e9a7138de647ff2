"""Players that search a game's real rules: minimax and Monte Carlo tree search."""

import abc
from concurrent.futures import ThreadPoolExecutor, wait
from typing import Any

import numpy as np

from randori.agents.player import ActInput, ActOutput, PolicyValue
from randori.base.errors import UsageError, whole_number
from randori.base.types import Array
from randori.envs.boards import Board
from randori.envs.env import Env, SeatGroup
from randori.envs.game_state import GameState, rules_of
from randori.maths.sampling import sample_categorical
from randori.search.mcts import mcts
from randori.search.minimax import TIE, minimax

_MAX_DEPTH, _MAX_ROLLOUTS = 64, 1_000_000
_MAX_COMPILED, _MAX_INTERPRETED = 100_000_000, 2_000_000  # Positions for one move: some seconds.
_QUICK_POSITIONS, _QUICK_ROLLOUTS = 10_000_000, 20_000  # Compiled, well under a second.
_SIGNAL_SECONDS = 0.1


class Searcher(abc.ABC):
    """The base of players that search the true state. It refuses games where that is cheating."""

    memory_size = 0
    _is_policy: bool

    def __init__(self, env: Env) -> None:
        if env.layout.hidden:
            raise UsageError("This game hides information, which a search would see.")
        if (rules := rules_of(env)) is None:
            raise UsageError(
                "A search needs the game's rules. The built-in games give them, as do OpenSpiel's "
                "unless they sample their own chance, and a randori.Game with "
                "`perfect_information = True` of which there can be a second, independent copy."
            )
        if rules.simultaneous:
            raise UsageError(
                "Players move at once in this game, and tree search needs turn-based play."
            )
        rules.check_searchable()
        self._bounds = float(rules.least), float(rules.most)

    def check_fit(self, group: SeatGroup) -> None:  # noqa: B027
        """It fits every seat of its own game."""

    def choose(self, turn: ActInput) -> ActOutput:
        analysis = self.analyse(turn)
        sampling = analysis.is_policy and not turn.greedy
        actions = (
            sample_categorical(analysis.probabilities, turn.streams) if sampling else analysis.best
        )
        return ActOutput(actions, turn.memory)

    def analyse(self, turn: ActInput) -> PolicyValue:
        assert turn.position is not None
        rows = len(turn.seats)
        weights = np.zeros((rows, *turn.group.actions.choices))
        best = np.zeros(rows, np.int64)
        values = np.zeros(rows)
        for row, copy in enumerate(turn.copies.tolist()):
            best[row], values[row] = self._search(turn.position(copy), turn, row, weights[row])
        return PolicyValue(
            weights / weights.sum(axis=1, keepdims=True), best, values, self._is_policy
        )

    @abc.abstractmethod
    def _search(
        self, state: GameState, turn: ActInput, row: int, weights: Array
    ) -> tuple[int, float]:
        """Write the actions' `weights`, and return the best action and its value."""


class MinimaxPlayer(Searcher):
    """Looks D moves ahead, and picks at random among the best."""

    _is_policy = True

    def __init__(self, env: Env, depth: int) -> None:
        self._depth = whole_number("D", depth, most=_MAX_DEPTH)
        super().__init__(env)

    def _search(
        self, state: GameState, turn: ActInput, row: int, weights: Array
    ) -> tuple[int, float]:
        budget = _MAX_COMPILED if isinstance(state, Board) else _MAX_INTERPRETED
        legal = np.array(state.legal())
        is_quick = isinstance(state, Board) and self._max_leaves(state) <= _QUICK_POSITIONS
        q_values = np.array(_run(minimax, state, is_quick, self._depth, budget))
        if len(q_values) == 0:
            raise UsageError(
                f"minimax:{self._depth} needs over {budget:,} positions for one move of this game. "
                "Lower the depth, or use mcts:N."
            )
        best = float(q_values.max())
        weights[legal[q_values >= best - TIE * max(abs(best), 1)]] = 1
        return int(weights.argmax()), float(f"{best:.6g}")

    def _max_leaves(self, board: Board) -> int:
        empty = board.rows * board.columns - board.moves
        return int(min(board.actions(), empty) ** min(self._depth, empty))


class MctsPlayer(Searcher):
    """Tree search with N random rollouts for each move."""

    _is_policy = False

    def __init__(self, env: Env, rollouts: int) -> None:
        self._rollouts = whole_number("N", rollouts, most=_MAX_ROLLOUTS)
        super().__init__(env)

    def _search(
        self, state: GameState, turn: ActInput, row: int, weights: Array
    ) -> tuple[int, float]:
        is_quick = self._rollouts <= _QUICK_ROLLOUTS
        rng_state = turn.streams[
            row : row + 1
        ].copy()  # So that asking again gives the same search.
        best, value, actions, visits = _run(
            mcts, state, is_quick, self._rollouts, self._bounds, rng_state, 0
        )
        weights[actions] = visits
        if weights[best] < max(visits):  # A proof outweighs visits.
            weights[:] = np.arange(len(weights)) == best
        return best, value


def _run(search: Any, state: GameState, is_quick: bool, *arguments: Any) -> Any:
    """A search's result. Ctrl-C cannot reach a kernel, so a long one runs on another thread."""
    stop = np.zeros(1, bool)
    if not isinstance(state, Board):
        return search.py_func(state, *arguments, stop)
    if is_quick:
        return search(state, *arguments, stop)
    thread = ThreadPoolExecutor(1, "randori-search")
    try:
        running = thread.submit(lambda: search(state, *arguments, stop))
        while not running.done():
            wait([running], _SIGNAL_SECONDS)  # On Windows, no signal ends an endless wait.
        return running.result()
    finally:
        stop[0] = True
        thread.shutdown(wait=False)
