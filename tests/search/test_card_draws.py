"""Searches of card games, in which the order of the pile may or may not decide the next card."""

import pytest

import randori
from randori import UsageError
from randori.api.check import check


class Drawn(randori.Game):
    """Up to four cards are drawn from an unsorted pile. Their sum is paid, unless it is over 6."""

    actions, seats, perfect_information = 2, 1, True

    def reset(self):
        self.pile, self.total = [1, 2, 3] * 3, 0
        return self.observe()

    def draw(self):
        return self.pile.pop(self.rng.integers(len(self.pile)))

    def step(self, action):
        self.total += 0 if action else self.draw()
        is_over = bool(action) or len(self.pile) == 5
        return self.observe(), [self.total if is_over and self.total <= 6 else 0], is_over

    def legal_actions(self):
        return [0, 1] if len(self.pile) < 7 else [0]

    def to_move(self):
        return 0

    def observe(self):
        return [self.total, *map(self.pile.count, (1, 2, 3))]


class Dealt(Drawn):
    def reset(self):
        super().reset()
        self.total = self.draw()
        return self.observe()


class Reshuffled(Drawn):
    def draw(self):
        if len(self.pile) == 8:
            self.rng.shuffle(self.pile)
        return self.pile.pop()


class NearTheTop(Drawn):
    """Either of the top two cards of a shuffled pile is drawn."""

    def reset(self):
        super().reset()
        self.rng.shuffle(self.pile)
        return self.observe()

    def draw(self):
        return self.pile.pop(self.rng.integers(2))


class RandomThenTop(NearTheTop):
    def draw(self):
        return Drawn.draw(self) if len(self.pile) == 9 else self.pile.pop()


@pytest.mark.parametrize("game", [Drawn, Dealt])
def test_a_pile_that_is_drawn_from_at_random_need_not_be_sorted(game):
    assert len(randori.evaluate(game, "minimax:2", episodes=2).returns) == 2


@pytest.mark.parametrize("game", [Reshuffled, NearTheTop, RandomThenTop])
def test_a_pile_whose_order_changes_the_odds_is_refused(game):
    with pytest.raises(UsageError, match="A search would know them in advance"):
        randori.evaluate(game, "minimax:2", episodes=2)


def test_check_says_whether_searches_would_refuse_a_game():
    assert "search" not in str(check(Drawn, steps=50).notes)
    assert "A search would know them in advance" in check(Reshuffled, steps=50).notes[0]
