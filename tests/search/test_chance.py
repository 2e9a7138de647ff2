"""`mcts` and `minimax` on chance, against hand arithmetic, compiled and as Python."""

import functools
from typing import NamedTuple

import numpy as np
import pytest
from fake_compiled_games import Bank, run_compiled, start_of

from randori.envs.chance import CERTAIN
from randori.envs.game_state import OVER
from randori.search.mcts import mcts
from randori.search.minimax import minimax

pytestmark = pytest.mark.slow
GO_ON, UNBOUNDED = np.zeros(1, bool), (-np.inf, np.inf)


class Lottery(NamedTuple):
    """Action 0 pays `sure`. Action 1 draws a real number x, and then x or 1 - x may be taken."""

    sure: float
    x: float | None = None
    paid: float | None = None

    def mover(self):
        return 0 if self.paid is None else OVER

    def legal(self):
        return [0, 1]

    def sample(self, action, draw):
        if self.x is not None:
            return self._replace(paid=(self.x, 1 - self.x)[action])
        return self._replace(x=draw) if action else self._replace(paid=self.sure)

    def span(self):
        return (self.x, self.x) if self.x is not None and self.paid is None else CERTAIN

    def payoff(self, seat):
        return self.paid or 0.0

    def playout(self, rng_states, row):
        return self if self.paid is not None else self.sample(0, 0.5)


def search(function, position, rollouts):
    return function(position, rollouts, UNBOUNDED, np.ones(1, np.uint64), 0, GO_ON)


@pytest.mark.parametrize("function", [minimax.py_func, functools.partial(run_compiled, minimax)])
def test_minimax_averages_a_die_exactly(function):
    # Roll once and hold: five faces keep the stake, and add 20 between them.
    assert function(start_of(Bank, stake=8), 2, 10**6, GO_ON) == pytest.approx([60 / 6, 8])
    # From 17 it pays to roll again only after a 2, which gives 115 / 6 in place of 19.
    rolled = function(start_of(Bank, stake=17), 3, 10**6, GO_ON)[0]
    assert rolled == pytest.approx((115 / 6 + 20 + 21 + 22 + 23) / 6)


def test_minimax_samples_outcomes_that_cannot_be_counted():
    assert minimax.py_func(Lottery(0.7), 2, 10**6, GO_ON) == pytest.approx([0.7, 0.75])


@pytest.mark.parametrize(("sure", "best"), [(0.55, 1), (0.85, 0)])
def test_mcts_looks_past_outcomes_that_cannot_be_counted_and_foresees_none(sure, best):
    action, value, *_ = search(mcts.py_func, Lottery(sure), 5000)
    assert action == best
    # The draw is worth 0.75 with a choice after it, and 0.5 without. Exploring costs a little.
    assert 0.65 < value < 0.75 if best else value == sure


def test_mcts_on_dice_is_the_same_compiled_and_interpreted():
    start = start_of(Bank, stake=40)
    found = search(functools.partial(run_compiled, mcts), start, 2000)
    assert found == search(mcts.py_func, start, 2000)
    assert found[:2] == (1, 40)  # A roll is worth 220 / 6.
