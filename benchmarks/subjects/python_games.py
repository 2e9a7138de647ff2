"""Games written as a user would, in plain Python. They need only what the first release had."""

import functools

import numpy as np

import randori

GOAL = 50


class ConnectFour(randori.Game):
    actions = 7
    perfect_information = True

    def reset(self):
        self.stones = [0, 0]  # A bit for each cell, with seven to a column.
        self.filled = [0] * 7
        self.planes = np.zeros((2, 6, 7), np.float32)
        self.count = 0
        return self.planes.copy()

    def step(self, action):
        seat, height = self.count % 2, self.filled[action]
        self.stones[seat] |= 1 << (7 * action + height)
        self.planes[seat, 5 - height, action] = 1
        self.filled[action] += 1
        self.count += 1
        seen = self.planes[::-1].copy() if seat == 0 else self.planes.copy()
        for stride in (1, 6, 7, 8):
            pairs = self.stones[seat] & (self.stones[seat] >> stride)
            if pairs & (pairs >> 2 * stride):
                return seen, [1 - 2 * seat, 2 * seat - 1], True
        return seen, [0, 0], self.count == 42

    def legal_actions(self):
        return [column for column, height in enumerate(self.filled) if height < 6]

    def to_move(self):
        return self.count % 2


class Hex(randori.Game):
    perfect_information = True

    def __init__(self, size=5):
        self.size, self.actions = size, size * size
        cells = [divmod(cell, size) for cell in range(size * size)]
        steps = {(0, 1), (0, -1), (1, 0), (-1, 0), (1, -1), (-1, 1)}
        self.neighbours = [
            [other for other, (r, c) in enumerate(cells) if (r - row, c - column) in steps]
            for row, column in cells
        ]

    def reset(self):
        self.owners, self.mover = [None] * self.actions, 0
        self.planes = np.zeros((2, self.size, self.size), np.float32)
        return self.planes.copy()

    def step(self, action):
        seat, self.mover = self.mover, 1 - self.mover
        self.owners[action] = seat
        self.planes[seat].flat[action] = 1
        group = [action]
        for cell in group:
            group += [n for n in self.neighbours[cell] if self.owners[n] == seat and n not in group]
        has_won = {0, self.size - 1} <= {divmod(cell, self.size)[seat] for cell in group}
        return self.planes.copy(), [has_won * (1 - 2 * seat), has_won * (2 * seat - 1)], has_won

    def legal_actions(self):
        return [cell for cell, owner in enumerate(self.owners) if owner is None]

    def to_move(self):
        return self.mover

    def symmetries(self):
        cells = np.arange(2 * self.actions).reshape(2, -1)[:, ::-1]
        return [(cells.ravel(), cells[0])]


class Pig(randori.Game):
    """Roll (0) to add a die to the stake, which a 1 loses, or hold (1) to bank it. 50 wins."""

    actions = 2
    perfect_information = True

    def reset(self):
        self.own = self.other = self.stake = self.mover = 0
        return [0, 0, 0]

    def step(self, action):
        die = 0 if action else int(self.rng.integers(1, 7))
        self.stake = 0 if die == 1 else self.stake + die
        if self.own + self.stake >= GOAL:
            return [0, 0, 0], [1 - 2 * self.mover, 2 * self.mover - 1], True
        if die < 2:
            self.own, self.other = self.other, self.own + self.stake
            self.stake, self.mover = 0, 1 - self.mover
        return [self.own, self.other, self.stake], [0, 0], False

    def legal_actions(self):
        return [0, 1] if self.stake else [0]

    def to_move(self):
        return self.mover


def _improved(wins, rivals, policy):
    """Make one sweep of value iteration in `wins`, and return the policy, or the best if None."""
    own, other, stake = np.indices((GOAL, GOAL, GOAL))
    rolled = sum(wins[own, other, stake + die] for die in range(2, 7)) + 1 - rivals[other, own, 0]
    held = (1 - rivals[other, np.minimum(own + stake, GOAL - 1), 0]) * (stake > 0)
    policy = held > rolled / 6 if policy is None else policy
    wins[..., :GOAL] = np.where(own + stake < GOAL, np.where(policy, held, rolled / 6), 1)
    return policy


@functools.cache
def optimal_pig():
    """Whether to hold [own, other, stake], and the first player's chance of winning."""
    best = np.ones((GOAL, GOAL, GOAL + 6))
    for _ in range(200):
        holds = _improved(best, best, None)
    return holds, float(best[0, 0, 0])


def best_at_pig(observation):
    return int(optimal_pig()[0][tuple(observation.astype(int))])


def pig_win_chance(holds):
    """The exact chance that the policy `holds` [own, other, stake] beats optimal play.

    Each starts half of the games.
    """
    ours, theirs = np.ones((2, GOAL, GOAL, GOAL + 6))
    for _ in range(200):
        _improved(ours, theirs, holds)
        _improved(theirs, ours, optimal_pig()[0])
    return (ours[0, 0, 0] + 1 - theirs[0, 0, 0]) / 2
