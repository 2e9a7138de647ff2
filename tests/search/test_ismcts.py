"""Information set MCTS, in games with known answers."""

import random

import pytest

import randori
from randori import UsageError
from randori.api.analyse import analyse


class Shells(randori.Game):
    """Seat 0 takes 0.4, or names a hidden coin for 1 or -1, or pays 0.1 to see the coin first."""

    actions, seats, perfect_information = 4, 1, False
    look_cost = 0.1

    def reset(self):
        self.coin, self.has_looked = int(self.rng.integers(2)), False
        return [0]

    def step(self, action):
        if action == 3:
            self.has_looked = True
            return [1 + self.coin], [-self.look_cost], False
        return [0], [0.4 if action == 2 else 1 if action == self.coin else -1], True

    def legal_actions(self):
        return [0, 1, 2] if self.has_looked else [0, 1, 2, 3]

    def to_move(self):
        return 0

    def resample(self, seat):
        if not self.has_looked:
            self.coin = int(self.rng.integers(2))


class OwnDice(Shells):
    """It tosses the coin as it is named, with a generator that a copy would carry."""

    def reset(self):
        self.dice = random.Random(self.rng.random())
        return super().reset()

    def step(self, action):
        self.coin = self.dice.randrange(2)
        return super().step(action)


def test_it_pays_to_look_when_that_is_worth_it_and_never_peeks():
    assert set(randori.evaluate(Shells, "ismcts:300", episodes=10).returns) == {0.9}
    dear = type("Dear", (Shells,), {"look_cost": 0.9})
    assert set(randori.evaluate(dear, "ismcts:300", episodes=10).returns) == {0.4}


def test_at_kuhn_poker_it_calls_with_the_king_and_folds_the_jack(tmp_path):
    (tmp_path / "lines.txt").write_text("0 2 Bet\n1 2 bet\n1 0 1\n2 0 1\n")
    found = analyse(
        "openspiel:kuhn_poker", "ismcts:300", tmp_path / "lines.txt", 0, None, {}, False
    )
    assert [each.action_name for each in found] == ["Bet", "Bet", "Pass", "Pass"]


def test_with_nothing_hidden_it_is_mcts():
    one, other = (
        randori.evaluate("tictactoe", name, opponent="random", episodes=10).returns
        for name in ("ismcts:20", "mcts:20")
    )
    assert one == other


def test_it_teaches(trainer):
    result = trainer(Shells, {"teacher": "ismcts:20", "envs": 4, "rollout": 4}).train()
    assert result["steps"] == 16


@pytest.mark.parametrize(
    ("game", "player", "message"),
    [
        (Shells, "mcts:5", "hides information.*ismcts:N"),
        (type("Unsaid", (Shells,), {"perfect_information": None}), "minimax:2", "Use ismcts:N"),
        (
            type("Bare", (Shells,), {"resample": randori.Game.resample}),
            "ismcts:5",
            r"resample\(seat",
        ),
        (
            type("Open", (Shells,), {"resample": lambda self, seat: self.step(3)}),
            "ismcts:5",
            "changed the seat to move or its legal actions",
        ),
        (OwnDice, "ismcts:5", "draws from `dice` in step"),
        ("openspiel:phantom_ttt", "ismcts:5", "phantom_ttt cannot deal its hidden information"),
        ("rps", "ismcts:5", "Players move at once"),
    ],
)
def test_a_game_that_does_not_suit_is_told_why(game, player, message):
    with pytest.raises(UsageError, match=message):
        randori.evaluate(game, player, episodes=1)
