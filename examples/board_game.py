"""Your own board game, then MuZero, then playing it. Run it as: python examples/board_game.py

The game is four by four. Marks drop down a column, and three in a line win.
"""

import numpy as np

import randori

GAME = f"{__file__}:DropThree"  # The class would do, but later commands can find a name.
SIDE = 4
CELLS = np.arange(SIDE * SIDE).reshape(SIDE, SIDE)
SQUARES = [CELLS[row : row + 3, column : column + 3] for row in (0, 1) for column in (0, 1)]
LINES = np.array([line for s in SQUARES for line in (*s, *s.T, s.diagonal(), s[::-1].diagonal())])


class DropThree(randori.Game):
    actions = SIDE
    perfect_information = True

    def reset(self):
        self.marks, self.seat = np.zeros((2, SIDE, SIDE), bool), 0  # [seat, row, column]
        return self.observe()

    def step(self, column):
        mover, row = self.seat, self.marks[:, :, column].sum()
        self.marks[mover, row, column] = True
        won = bool(self.marks[mover].ravel()[LINES].all(axis=1).any())
        rewards = [won * (1 if seat == mover else -1) for seat in (0, 1)]
        self.seat = 1 - mover
        return self.observe(), rewards, won or not self.legal_actions()

    def legal_actions(self):
        return [column for column in range(SIDE) if not self.marks[:, -1, column].any()]

    def to_move(self):
        return self.seat

    def render(self):
        rows = np.array(list(".xo"))[self.marks[0] + 2 * self.marks[1]]
        return "\n".join([*map(" ".join, rows[::-1]), "0 1 2 3"])

    def observe(self):
        return self.marks[[self.seat, 1 - self.seat]]  # The mover's own marks come first.


def main(steps=100_000, games=100):
    print("MuZero is learning the rules, and how to win.")
    with randori.Trainer("muzero", GAME) as trainer:
        trainer.fit(steps)
    results = {}
    for rival in ("random", "minimax:4"):
        found = randori.evaluate(GAME, trainer.agent, opponent=rival, episodes=games)
        print(f"Against {rival} it won {found.wins}, drew {found.draws} and lost {found.losses}.")
        results[rival] = found
    print(f'Your turn: randori play "{GAME}" "{trainer.result["run"]}"')
    return results


if __name__ == "__main__":
    main()
