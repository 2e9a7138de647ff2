"""Games for the pages and for live play."""

import numpy as np

import randori

MARKUP = "<img src=x onerror=alert(1)></script>"


class Pawns(randori.Game):
    """Each seat moves its pawn one or two cells along its row, or passes. The first home wins."""

    actions = 3
    perfect_information = True

    def reset(self):
        self.columns, self.seat = [0, 0], 0
        return self.observe()

    def step(self, action):
        self.columns[self.seat] += action
        won = self.columns[self.seat] == 4
        rewards = [won * (1 - 2 * self.seat), won * (2 * self.seat - 1)]
        self.seat = 1 - self.seat
        return self.observe(), rewards, won

    def observe(self):
        return [self.columns[self.seat], self.columns[1 - self.seat]]

    def legal_actions(self):
        return [action for action in range(3) if self.columns[self.seat] + action <= 4]

    def to_move(self):
        return self.seat

    def action_name(self, action):
        return MARKUP if action == 0 else f"forward {action}"

    def draw_board(self):
        cells = np.full((2, 5), None)
        for seat, column in enumerate(self.columns):
            cells[seat, column] = seat, "<b>"
        row, column = self.seat, self.columns[self.seat]
        return randori.Board(cells, lambda n: [(row, column), (row, column + n)] if n else None)


class Secrets(randori.Game):
    """Each seat holds a number. Each makes a secret move and then a public one."""

    actions = 2
    perfect_information = False

    def reset(self):
        self.hands, self.turn = self.rng.integers(10**6, 10**7, 2).tolist(), 0
        return [0]

    def step(self, action):
        self.turn += 1
        sign = np.sign(self.hands[0] - self.hands[1]) * (self.turn == 6)
        return [0], [sign, -sign], self.turn == 6

    def legal_actions(self):
        return [0, 1]

    def to_move(self):
        return self.turn % 2

    def is_public(self, action):
        return self.turn >= 2

    def action_name(self, action):
        return f"{'bet' if self.turn >= 2 else 'swap'} {action}"

    def render(self):
        return f"You hold {self.hands[self.to_move()]} {MARKUP}"


def lowest(legal):
    return min(legal)
