"""A player that searches a game with hidden information, without seeing it."""

from typing import cast

from randori.agents.player import ActInput
from randori.base.errors import UsageError, whole_number
from randori.base.types import Array
from randori.envs.env import Env
from randori.envs.game_state import GameState, Resamplable, rules_of
from randori.players.searchers import MctsPlayer
from randori.search.ismcts import ismcts

_MAX_ROLLOUTS = 1_000_000


class IsmctsPlayer(MctsPlayer):
    """Information set MCTS with N rollouts for each move. With nothing hidden, it is `mcts`."""

    def __init__(self, env: Env, rollouts: int) -> None:
        rules = rules_of(env)
        self._resamples = rules is not None and rules.can_resample and not rules.simultaneous
        if self._resamples:
            self._rollouts = whole_number("N", rollouts, most=_MAX_ROLLOUTS)
        elif env.layout.hidden is not False and not (rules and rules.simultaneous):
            raise UsageError(
                "`ismcts` must be able to deal the hidden information again. It plays OpenSpiel's "
                "games, and a randori.Game with a resample(seat) method."
            )
        else:
            super().__init__(env, rollouts)

    def _search(
        self, state: GameState, turn: ActInput, row: int, weights: Array
    ) -> tuple[int, float]:
        if not self._resamples:
            return super()._search(state, turn, row, weights)
        rng_state = turn.streams[row : row + 1].copy()  # So that asking again gives the same.
        best, value, actions, visits = ismcts(
            cast(Resamplable, state), self._rollouts, rng_state, 0
        )
        weights[actions] = visits
        return best, value
