"""Searches of a user's `Game`: its copies, its chance, and its faults."""

import collections
import logging
import threading

import numpy as np
import pytest
from fake_games import Nim, SlowNim

import randori
from randori import UsageError
from randori.envs.adapters import search_processes
from randori.envs.adapters.quick_copy import ReadOnlyError, quick_copy, read_only
from randori.envs.game_state import UnlistedChanceError
from randori.registry import environments
from randori.search.minimax import minimax

TINY = {"envs": 4, "simulations": 4, "replay_fill": 50, "minibatch": 16, "eval_opponent": None}


def start_of(game):
    with environments.opened(game, 1, {}) as env:
        env.reset(np.uint64([5]))
        return env.position(0)


class Counted(Nim):
    steps = resets = 0

    def __init__(self):
        super().__init__(200)

    def reset(self):
        Counted.resets += 1
        return super().reset()

    def step(self, action):
        Counted.steps += 1
        return super().step(action)


def test_a_position_costs_one_step_however_late_in_the_game():
    position = start_of(Counted)
    for _ in range(60):
        Counted.steps = Counted.resets = 0
        position = position.after(0)
        assert (Counted.steps, Counted.resets) == (1, 0)


def test_the_next_search_finds_the_moves_that_the_last_one_made():
    with environments.opened(Counted, 1, {}) as env:
        env.reset(np.uint64([5]))
        grandchild = env.position(0).expand(1, 0.5).expand(2, 0.5)
        env.step([np.array([[1, 1]])])
        assert env.position(0).expand(2, 0.5) is grandchild


class Viewed(Nim):
    """It keeps a view of an array, which a copy parts from that array."""

    def reset(self):
        self.pile = np.array([0, self.stones])
        self.top = self.pile[1:]
        return super().reset()

    def step(self, action):
        self.top -= action + 1
        self.left = int(self.pile[1]) + action + 1
        return super().step(action)


class Locked(Nim):
    def reset(self):
        self.lock = threading.Lock()
        return super().reset()


class Closed(Nim):
    """Its state is behind a function, which a copy shares."""

    def reset(self):
        pile = [self.stones]
        self.take = lambda count: pile.append(pile[-1] - count) or pile[-2]
        return super().reset()

    def step(self, action):
        self.left = self.take(action + 1)
        return super().step(action)


@pytest.mark.parametrize("game", [Viewed, Locked, Closed])
def test_a_game_that_cannot_be_copied_is_replayed_and_that_is_said(game, caplog):
    found = randori.evaluate(game, "minimax:10", opponent="mcts:5", seats=[0], episodes=3)
    assert found.wins == 3
    assert f"{game.__name__} cannot be copied faithfully" in caplog.text


def test_a_games_own_copy_is_used_in_place_of_replay(caplog):
    class Copied(Locked):
        def copy(self):
            made = Copied(self.stones)
            made.left, made.seat = self.left, self.seat
            return made

    assert (
        randori.evaluate(Copied, "minimax:10", opponent="random", seats=[0], episodes=3).wins == 3
    )
    assert "cannot be copied" not in caplog.text


class Piled(Nim):
    def reset(self):
        self.taken = []
        return super().reset()

    def step(self, action):
        self.left = self.stones - sum(self.taken)
        self.taken.append(action + 1)
        return super().step(action)


def test_a_copy_that_shares_what_a_move_changes_is_refused_with_the_moves():
    class Shallow(Piled):
        def copy(self):
            made = Shallow()
            vars(made).update(vars(self))
            return made

    with pytest.raises(UsageError, match=r"copy of Shallow differs.*after the moves \d.*copy\(\)"):
        randori.evaluate(Shallow, "mcts:5", episodes=1)


def test_a_copy_that_goes_wrong_only_in_real_play_is_found_there():
    class Forgetful(Nim):
        """Ten smallest moves in a row change the rules, and a copy loses count."""

        def __init__(self):
            super().__init__(40)
            self.run = 0

        def reset(self):
            self.run = 0
            return super().reset()

        def step(self, action):
            self.run = self.run + 1 if action == 0 else 0
            return super().step(1 if self.run == 10 else action)

        def copy(self):
            made = Forgetful()
            made.left, made.seat = self.left, self.seat
            return made

    with environments.opened(Forgetful, 1, {}) as env:
        env.reset(np.uint64([5]))
        for _ in range(10):
            env.position(0)
            env.step([np.array([[0, 0]])])
        with pytest.raises(
            UsageError, match="differs from the game itself after the moves" + " 0" * 10
        ):
            env.position(0)


class Rare(Nim):
    """After twelve smallest moves, `odd` happens."""

    def __init__(self):
        super().__init__(40)
        self.marks, self.counts = [[0], [0]], np.zeros(2)

    def reset(self):
        self.moves = 0
        if self.marks[1][0] or self.counts[1]:
            self.marks[1][0] = self.counts[1] = 0
        return super().reset()

    def step(self, action):
        self.moves += 1
        if (self.moves, self.left - action) == (12, 29):
            self.odd()
        return super().step(action)

    def look(self):
        return [self.left, self.marks[1][0] + self.counts[1]]


def test_rules_that_raise_in_a_search_are_named_with_the_moves():
    position = start_of(type("Faulty", (Rare,), {"odd": lambda self: 1 / 0}))
    for _ in range(11):
        position = position.after(0)
    with pytest.raises(UsageError, match="after the moves" + " 0" * 12 + ".*ZeroDivisionError"):
        position.after(0)


@pytest.mark.parametrize(
    "odd", [lambda self: self.marks[1].__setitem__(0, 1), lambda self: self.counts.put(1, 1)]
)
def test_a_table_is_shared_until_a_move_writes_to_it(odd):
    position = start = start_of(type("Writing", (Rare,), {"odd": odd}))
    for _ in range(11):
        position = position.after(0)
    assert position.game.marks is start.game.marks
    assert position.game.counts is start.game.counts
    assert position.after(0).observation() == [28, 1]
    assert position.after(1).observation() == [27, 0]
    assert start.after(0).observation() == [39, 0]


def test_action_names_may_be_cached_in_a_table_that_no_move_writes_to():
    class Caching(Nim):
        def __init__(self):
            super().__init__()
            self.names = {}

        def action_name(self, action):
            return self.names.setdefault(action, f"take {action + 1}")

    assert start_of(Caching).after(0).action_name(1) == "take 2"


def test_a_quick_copy_keeps_the_links_within_an_object_and_none_to_the_original():
    class Card:
        pass

    game, card = Card(), Card()
    game.hands = [[card], []]
    game.turn, card.game, game.seen = game.hands[0], game, {card: (card, np.zeros(2))}
    game.queue, game.table = collections.deque([card]), read_only({"a": [1, np.ones(2)]})
    made = quick_copy(game, {})
    (new,) = made.turn
    assert new is not card
    assert made.turn is made.hands[0]
    assert new.game is made
    assert made.seen[new][0] is made.queue[0] is new
    assert not np.shares_memory(made.seen[new][1], game.seen[card][1])
    assert made.table is game.table
    with pytest.raises(ReadOnlyError):
        made.table["a"].append(2)


def gamble(win, safe=0.0):
    """One move: 0 is paid `safe`, and 1 is paid what `win` draws."""

    class Gamble(randori.Game):
        actions, seats, perfect_information = 2, 1, True

        def reset(self):
            return [0]

        def step(self, action):
            return [1], [float(win(self.rng)) if action else safe], True

        def legal_actions(self):
            return [0, 1]

        def to_move(self):
            return 0

    return Gamble


@pytest.mark.parametrize(
    ("win", "mean", "error"),
    [
        (lambda rng: rng.integers(1, 7), 3.5, 1e-9),
        (lambda rng: rng.integers(1, 6, endpoint=True, size=2).max(), 161 / 36, 1e-9),
        (lambda rng: rng.choice([0, 100], p=[0.99, 0.01]), 1, 1e-9),
        (lambda rng: rng.choice(3) or rng.choice([4, 8]), 3, 1e-9),
        (lambda rng: rng.random() < 0.3, 0.3, 0.02),
        (lambda rng: rng.permutation(3)[0], 1, 0.35),
    ],
)
def test_minimax_averages_over_whatever_a_move_draws(win, mean, error):
    position = start_of(gamble(win))
    values = minimax.py_func(position, 1, 10_000, np.zeros(1, bool))
    assert values[1] == pytest.approx(mean, abs=error)
    with pytest.raises(UnlistedChanceError):
        position.after(1)


@pytest.mark.parametrize(("safe", "best"), [(0.3, 1), (0.7, 0)])
@pytest.mark.parametrize("win", [lambda rng: rng.integers(2), lambda rng: rng.normal() > 0])
def test_every_search_judges_a_gamble_by_its_mean_and_never_foresees_it(win, safe, best, trainer):
    game = gamble(win, safe)
    agent = trainer(game, TINY, "alphazero").agent.with_simulations(300)
    for player in ("minimax:1", "mcts:1000", agent):
        returns = randori.evaluate(game, player, episodes=12).returns
        assert set(returns) == ({0, 1} if best else {safe})


class Loaded(Nim):
    """Each move throws the die for the next one, and does not show it."""

    def reset(self):
        self.die = 1
        return super().reset()

    def step(self, action):
        action, self.die = action * self.die, int(self.rng.integers(2))
        return super().step(action)


def test_luck_that_a_move_draws_ahead_is_searched_only_if_it_is_shown():
    with pytest.raises(UsageError, match=r"random values in step\(\) that its observation"):
        randori.evaluate(Loaded, "mcts:5", episodes=1)
    shown = type("Shown", (Loaded,), {"look": lambda self: [self.left, self.die]})
    assert randori.evaluate(shown, "mcts:5", episodes=2).returns == [0, 0]


@pytest.mark.slow
def test_a_second_process_changes_no_bit_even_if_it_dies(trainer, monkeypatch, caplog):
    monkeypatch.setattr(search_processes, "_START_AFTER_SECONDS", 0)
    monkeypatch.setattr(search_processes, "_MIN_SHARE_SECONDS", 1e-6)
    caplog.set_level(logging.DEBUG, "randori")
    settings = TINY | {"envs": 8, "rollout": 4, "schedule_steps": 1000}
    shared = trainer(SlowNim, settings | {"env_processes": 2}, "alphazero")
    processes = shared._loop.setup.env.search_processes
    while not processes._ready:
        assert processes.limit == 2, caplog.text
        assert shared.train()["steps"] < 200_000
    for _ in range(3):  # Enough for it to drop an old agent.
        result = shared.train()
    assert processes._ready
    assert result["env_seconds"] > 0.5 * 32 * 4 * 1e-4 / 2  # The search's steps are the game's.
    processes._ready[0]._process.kill()
    steps = shared.train()["steps"]
    assert "Searches stay in this process: A process that stepped" in caplog.text

    alone = trainer(SlowNim, settings | {"env_processes": 1}, "alphazero")
    alone.fit(steps)
    np.testing.assert_equal(shared.agent.state()["weights"], alone.agent.state()["weights"])
