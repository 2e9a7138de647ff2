"""Players that search a game's real rules: minimax and Monte Carlo tree search."""

import abc
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait
from typing import Any

import numpy as np

from randori.agents.player import ActInput, ActOutput, PolicyValue
from randori.base.errors import UsageError, whole_number
from randori.base.memory import Need, require_memory
from randori.base.types import Array
from randori.envs.compiled_games.kernel_state import kernel_state
from randori.envs.compiled_games.position import CompiledPosition
from randori.envs.compiled_games.vector import CompiledGameVector
from randori.envs.env import Env, SeatGroup
from randori.envs.game_state import GameState, rules_of
from randori.maths.sampling import sample_categorical
from randori.search.mcts import mcts
from randori.search.minimax import TIE, minimax

_MAX_DEPTH, _MAX_ROLLOUTS = 64, 1_000_000
_MAX_COMPILED, _MAX_INTERPRETED = 100_000_000, 2_000_000  # Positions for one move: some seconds.
_QUICK_SECONDS = 0.05
_SIGNAL_SECONDS = 0.1


class Searcher(abc.ABC):
    """The base of players that search the true state. It refuses games where that is cheating."""

    memory_size = 0
    _is_policy: bool

    def __init__(self, env: Env) -> None:
        if env.layout.hidden:
            raise UsageError(
                "This game hides information, which this search would see. Use ismcts:N."
            )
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
        self._kernel_runner = KernelRunner()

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

    def _run(self, search: Any, state: GameState, room: int, *arguments: Any) -> Any:
        """The result of the kernel `search`, which keeps at most `room` positions at a time."""
        in_python = getattr(search, "py_func", search)
        if not isinstance(state, CompiledPosition) or in_python is search:
            return in_python(state, *arguments, np.zeros(1, bool))
        copies = [each.copy() if isinstance(each, np.ndarray) else each for each in arguments]

        def run_compiled(stop: Array) -> Any:
            root, _records = kernel_state(state.records, room, search is minimax)
            return search(root, *copies, stop)

        try:
            return self._kernel_runner.run(run_compiled)
        except Exception as error:
            failure = error
        # The same search in Python meets the same mistake in the rules, and names the moves to it.
        in_python(state, *arguments, np.zeros(1, bool))
        raise failure


class MinimaxPlayer(Searcher):
    """Looks D moves ahead, and picks at random among the best."""

    _is_policy = True

    def __init__(self, env: Env, depth: int) -> None:
        self._depth = whole_number("D", depth, most=_MAX_DEPTH)
        super().__init__(env)

    def _search(
        self, state: GameState, turn: ActInput, row: int, weights: Array
    ) -> tuple[int, float]:
        budget = _MAX_COMPILED if isinstance(state, CompiledPosition) else _MAX_INTERPRETED
        legal = np.array(state.legal())
        q_values = np.array(self._run(minimax, state, self._depth, self._depth, budget))
        if len(q_values) == 0:
            raise UsageError(
                f"minimax:{self._depth} needs over {budget:,} positions for one move of this game. "
                "Lower the depth, or use mcts:N."
            )
        best = float(q_values.max())
        weights[legal[q_values >= best - TIE * max(abs(best), 1)]] = 1
        return int(weights.argmax()), float(f"{best:.6g}")


class MctsPlayer(Searcher):
    """Tree search with N random rollouts for each move."""

    _is_policy = False

    def __init__(self, env: Env, rollouts: int) -> None:
        self._rollouts = whole_number("N", rollouts, most=_MAX_ROLLOUTS)
        super().__init__(env)
        if isinstance(env, CompiledGameVector):
            size = self._rollouts * env.definition.record.itemsize
            require_memory(Need(f"A search of {self._rollouts:,} rollouts", size, "Ask for fewer."))

    def _search(
        self, state: GameState, turn: ActInput, row: int, weights: Array
    ) -> tuple[int, float]:
        # A copy, so that asking again gives the same search.
        rng_state = turn.streams[row : row + 1].copy()
        best, value, actions, visits = self._run(
            mcts, state, self._rollouts, self._rollouts, self._bounds, rng_state, 0
        )
        weights[actions] = visits
        if weights[best] < max(visits):  # A proof outweighs visits.
            weights[:] = np.arange(len(weights)) == best
        return best, value


class KernelRunner:
    """A caller of one compiled search, which is given the flag that stops it.

    Ctrl-C cannot reach a kernel, so it runs on another thread unless it has always been quick.
    """

    def __init__(self) -> None:
        self._calls = 0
        self._max_seconds = 0.0  # Of all but the first call, which loads or compiles the kernel.

    def run(self, search: Callable[[Array], Any]) -> Any:
        """The result of `search`."""
        stop = np.zeros(1, bool)
        began = time.perf_counter()
        if self._calls > 1 and self._max_seconds < _QUICK_SECONDS:
            result = search(stop)
        else:
            result = _on_another_thread(search, stop)
        if self._calls:
            self._max_seconds = max(self._max_seconds, time.perf_counter() - began)
        self._calls += 1
        return result


def _on_another_thread(search: Callable[[Array], Any], stop: Array) -> Any:
    thread = ThreadPoolExecutor(1, "randori-search")
    try:
        running = thread.submit(search, stop)
        while not running.done():
            wait([running], _SIGNAL_SECONDS)  # On Windows, no signal ends an endless wait.
        return running.result()
    finally:
        stop[0] = True
        thread.shutdown(wait=False)
