"""Compiled games for tests. Each kind costs seconds of compiling, so there are few."""

import numpy as np

import randori
from randori.envs.compiled_games.definition import Definition
from randori.envs.compiled_games.kernel_state import kernel_state
from randori.envs.compiled_games.position import CompiledPosition
from randori.search.minimax import minimax
from randori.toolkit import CompiledGame


def start_of(kind, **arguments):
    return CompiledPosition.start(Definition(kind(**arguments)), 0)


def run_compiled(search, position, size, *arguments):
    """`mcts` with `size` rollouts, or `minimax` to that depth."""
    root, _records = kernel_state(position.records, size, search is minimax)
    return search(root, size, *arguments)


class PythonBank(randori.Game):
    """Three seats each have one turn of Pig, and are paid what they hold. Action 0 rolls."""

    seats, actions, perfect_information = 3, 2, True

    def __init__(self, stake=0, max_start=0):
        self.first_stake, self.max_start = stake, max_start

    def reset(self):
        self.seat = 0
        self.stake = self.first_stake + int(self.rng.integers(self.max_start + 1))
        return [self.stake, self.seat]

    def step(self, action):
        rewards = [0] * 3
        die = self.rng.integers(1, 7) if action == 0 else 1
        if die > 1:
            self.stake += die
        else:
            rewards[self.seat] = self.stake * action
            self.stake, self.seat = 0, self.seat + 1
        return [self.stake, self.seat], rewards, self.seat == 3

    def legal_actions(self):
        return [0, 1] if self.stake else [0]

    def to_move(self):
        return self.seat


FLAWS = [
    "none",
    "no_action",
    "no_seat",
    "raises",
    "out_of_bounds",
    "endless",
    "rolls_ahead",
    "pays_more",
    "nan",
]
_, NO_ACTION, NO_SEAT, RAISES, OUT_OF_BOUNDS, ENDLESS, ROLLS_AHEAD, PAYS_MORE, NAN = range(9)


class Bank(CompiledGame):
    """The same, compiled. Its options are kept in the position, so that all share one compiling.

    Most flaws show when a seat holds.
    """

    seats, actions, perfect_information = 3, 2, True
    observation_shape = (2,)
    twin = PythonBank

    def __init__(self, stake=0, max_start=0, flaw="none", deck=False):
        self.options = stake, max_start, FLAWS.index(flaw), deck

    def reset(self):
        stake, max_start, self.flaw, deck = self.options
        self.seat, self.next_die = 0, 2
        self.stake = stake + int(self.rng.integers(max_start + 1))
        self.held = np.zeros(3, bool)
        self.deck = self.rng.permutation(20) if deck else np.arange(20)

    def step(self, action, rewards):
        die = self.roll() if action == 0 else 1
        if die > 1:
            self.stake += die
            return False
        if action == 1:
            if self.flaw == RAISES:
                raise ValueError("no holding")
            self.held[self.seat + 3 * (self.flaw == OUT_OF_BOUNDS)] = True
            rewards[self.seat] = np.nan if self.flaw == NAN else self.stake
            rewards[self.seat] += self.flaw == PAYS_MORE and self.stake > 9
        self.stake, self.seat = 0, self.seat + 1
        if self.flaw == ENDLESS:
            self.seat %= 3
        return self.seat == 3

    def roll(self):
        die = self.rng.integers(1, 7)
        if self.flaw == ROLLS_AHEAD:
            die, self.next_die = self.next_die, die
        return die

    def legal_actions(self, mask):
        mask[0] = not (self.flaw == NO_ACTION and self.held[0])
        mask[1] = self.stake > 0

    def to_move(self):
        return 3 if self.flaw == NO_SEAT and self.held[0] else self.seat

    def observe(self, observation):
        observation[0], observation[1] = self.stake, self.seat

    def action_name(self, action):
        return f"hold {self.stake}" if action else "roll"

    def render(self):
        return f"{self.stake} at stake, {self.held.sum()} held"
