"""A user's `CompiledGame`: its play, its searches, and the errors for its mistakes."""

import copy
import random
import re

import connect_four
import hex_game
import numpy as np
import pytest
from fake_compiled_games import Bank, PythonBank, start_of

import randori
from randori import UsageError
from randori.envs.builtin import Connect4
from randori.envs.compiled_games.definition import Definition
from randori.envs.compiled_games.lowering import KernelRng
from randori.envs.compiled_games.vector import CompiledGameVector
from randori.envs.env import NotRestoredError
from randori.envs.game_state import OVER, UnlistedChanceError
from randori.maths.rng import spawn
from randori.registry import environments

pytestmark = pytest.mark.slow
TINY = {"envs": 4, "simulations": 8, "replay_fill": 50, "minibatch": 16, "eval_opponent": None}


def variant(**members):
    return type("Bank", (Bank,), members)


def hold_at_10(step):
    return [(step.observations[0][:, :, 0] >= 10).astype(np.int64)]


def test_seats_move_again_and_are_paid_along_the_way():
    env = CompiledGameVector(Bank(), 4000)
    step, returns = env.reset(spawn(0, 4000)), np.zeros((4000, 3))
    env.stop_restarting()
    while step.acting.any():
        step = env.step(hold_at_10(step))
        returns += step.rewards

    def expected(stake):
        return stake if stake >= 10 else sum(expected(stake + die) for die in range(2, 7)) / 6

    assert returns.mean(axis=0) == pytest.approx([expected(0)] * 3, abs=0.3)
    assert set(returns.ravel()) == {0, *range(10, 16)}


def test_a_snapshot_brings_back_the_same_dice_and_random_starts():
    env, other = (CompiledGameVector(Bank(max_start=5), 8) for _ in range(2))
    step = env.reset(spawn(0, 8))
    again, starts = other.restore(copy.deepcopy(env.snapshot())), set()
    for _ in range(100):
        step, again = env.step(hold_at_10(step)), other.step(hold_at_10(again))
        for name in ("observations", "masks", "acting", "rewards", "finished"):
            np.testing.assert_array_equal(getattr(again, name), getattr(step, name))
        starts.update(step.observations[0][step.finished, 0, 0])
    assert starts == set(range(6))
    with pytest.raises(NotRestoredError):
        CompiledGameVector(Connect4(), 8).restore(env.snapshot())


def test_text_and_names_come_from_the_position():
    env = CompiledGameVector(Bank(stake=7), 2)
    env.reset(spawn(0, 2))
    assert env.action_name(1, 0, 1) == "hold 7"
    env.step([np.ones((2, 3), np.int64)])
    assert env.text(1, None) == "0 at stake, 1 held"


def test_an_instance_or_a_class_gives_any_number_of_copies():
    for game in (Bank, Bank(), "fake_compiled_games:Bank"):
        assert environments.max_copies(game) == environments.max_copies("connect4")
        assert len(randori.evaluate(game, "random", episodes=30).returns) == 30
    assert environments.max_copies(PythonBank) < environments.max_copies(Bank)


def test_a_move_with_chance_has_no_one_outcome():
    start = start_of(Bank, stake=3)
    assert start.after(1).payoff(0) == 3
    assert start.sample(0, 0.4).span() == pytest.approx((2 / 6, 3 / 6))
    with pytest.raises(UnlistedChanceError):
        start.after(0)


def test_the_generator_of_a_move_follows_its_draw():
    def rng(draw):
        return KernelRng(np.array([draw, 0, 1, draw]))

    assert [rng(draw).choice(3, p=(0.5, 0, 0.5)) for draw in (0.4, 0.6)] == [0, 2]
    assert (rng(0.6).integers(10), rng(0.6).integers(-5, 5), rng(0.6).random()) == (6, 1, 0.6)
    for call in (lambda: rng(0.5).integers(0), lambda: rng(0.5).choice(2, (1.0, -1.0))):
        with pytest.raises(ValueError, match="rng"):
            call()


@pytest.mark.parametrize(("stake", "best"), [(6, 0), (60, 1)])
def test_each_search_plays_the_odds(stake, best, trainer):
    agent = trainer(Bank, TINY, "alphazero").agent.with_simulations(600)
    for player in ("minimax:3", "mcts:2000", agent):
        found = randori.evaluate(
            Bank, player, opponent="random", seats=[0], episodes=4, env_args={"stake": stake}
        )
        assert (set(found.returns) == {stake}) == bool(best)


@pytest.mark.parametrize(
    ("flaw", "message"),
    [
        ("no_action", r"Bank.legal_actions\(\) allowed no action"),
        ("no_seat", r"Bank.to_move\(\) gave no seat"),
        ("raises", "raised ValueError: no holding"),
        ("out_of_bounds", "raised IndexError"),
        ("nan", "reward that is not finite"),
    ],
)
def test_a_broken_rule_is_named_with_the_moves_that_lead_to_it(flaw, message, trainer):
    agent = trainer(Bank, TINY, "alphazero").agent
    (problem,) = randori.check(Bank, env_args={"flaw": flaw}).problems
    assert re.search(rf"{message}.*after the moves \[0, .*1\]", problem)
    for player in ("random", "minimax:2", "mcts:20", agent):
        with pytest.MonkeyPatch.context() as patch:  # So that the search is first to meet it.
            patch.setattr("randori.envs.compiled_games.vector.require_no_hidden_chance", id)
            with pytest.raises(UsageError, match=rf"{message}.*after the moves \[(0, )*0, .*1\]"):
                randori.evaluate(Bank, player, env_args={"flaw": flaw})


def test_a_batch_of_positions_has_the_records_and_lines_of_its_copies():
    with environments.opened("connect4", 4, {}) as env:
        env.reset(np.arange(4, dtype=np.uint64))
        env.step([np.arange(4)[:, None].repeat(2, axis=1)])
        batch = env.positions(np.array([3, 0, 2])).take(slice(1, 3))
        for row, index in enumerate([0, 2]):
            assert batch.records[row] == env.position(index).records[0]
            assert str(batch.line(row)) == f"after the moves [{index}]"


def test_an_endless_game_is_stopped(monkeypatch):
    monkeypatch.setattr("randori.envs.compiled_games.position.MAX_PLIES", 50)
    with pytest.raises(UsageError, match="Random play of Bank did not end"):
        randori.evaluate(Bank, "mcts:5", env_args={"flaw": "endless"})
    assert "did not end" in randori.check(Bank, env_args={"flaw": "endless"}).problems[0]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"flaw": "rolls_ahead"}, r"step\(\) leaves a random value in `next_die`"),
        ({"deck": True}, r"reset\(\) leaves a random value in `deck`"),
        ({"deck": True, "max_start": 10**6}, r"reset\(\) leaves a random value in `deck`"),
    ],
)
def test_randomness_that_is_not_shown_is_never_searched(arguments, message, trainer):
    for attempt in (
        lambda: randori.evaluate(Bank, "mcts:5", env_args=arguments),
        lambda: trainer(Bank, TINY, "alphazero", env_args=arguments),
    ):
        with pytest.raises(UsageError, match=message):
            attempt()
    assert len(randori.evaluate(Bank, "random", episodes=2, env_args=arguments).returns) == 2


def test_a_random_start_that_is_shown_is_searched():
    for max_start in (3, 10**6):
        assert randori.evaluate(Bank, "minimax:1", episodes=2, env_args={"max_start": max_start})


def test_check_gives_a_game_and_its_twin_the_same_dice():
    checkup = randori.check(Bank, steps=500, env_args={"max_start": 4})
    assert checkup.problems == []
    assert "agrees with its twin, PythonBank, in 500 moves" in checkup.notes[0]


def test_check_reports_the_first_difference_from_the_twin():
    (problem,) = randori.check(Bank, env_args={"flaw": "pays_more", "stake": 10}).problems
    assert re.search(r"first differ after the moves \[(0, )*1\]\. The rewards so far", problem)


@pytest.mark.parametrize(
    ("members", "message"),
    [
        ({"to_move": lambda self: 0}, "The seat to move: 1 in Bank, and 0 in Twin"),
        ({"legal_actions": lambda self: [0, 1]}, "start. Whether action 1 is legal: False in"),
        ({"reset": lambda self: [*PythonBank.reset(self), 0]}, "The observation's shape"),
        ({"reset": lambda self: np.add(PythonBank.reset(self), [0, 1])}, r"observation\[1\]: 0"),
        ({"step": lambda self, action: ([0, 0], [0] * 3, True)}, "Whether the game is over"),
        ({"step": lambda self, action: 1 / 0}, r"Twin, failed after the moves \[0\]: ZeroDiv"),
        ({"seats": 2}, "has 2 and 2"),
    ],
)
def test_check_says_how_the_twin_differs(members, message):
    (problem,) = randori.check(variant(twin=type("Twin", (PythonBank,), members))).problems
    assert re.search(message, problem)


def assigning(**attributes):
    def reset(self):
        Bank.reset(self)
        for name, make in attributes.items():
            setattr(self, name, make(self))

    return {"reset": reset}


def counts(self, action, rewards):
    self.count = action


def replaces(self, action, rewards):
    self.deck = self.deck[::-1]


def halves(self, action, rewards):
    self.stake /= 2


@pytest.mark.parametrize(
    ("members", "message"),
    [
        ({"step": lambda self, action: 0}, r"step must take \(self, action, rewards\)"),
        ({"observation_shape": None}, "needs an `observation_shape`"),
        ({"return_range": (1, -1)}, "return_range must be"),
        (assigning(seen=lambda self: set()), "sets `seen` to set.*only numbers"),
        (assigning(hand=lambda self: [1] * self.rng.integers(1, 9)), "`hand` varies"),
        (assigning(luck=lambda self: random.random()), "draw only from self.rng"),
        ({"step": counts}, r"assigns `count`, which reset\(\) does not set"),
        ({"step": replaces}, "replaces the array `deck`"),
        ({"to_move": lambda self: self.rng.integers(3)}, "only step.*draw at random"),
        ({"to_move": lambda self: self.sat}, r"compile at .*games.py, line \d+: `self.sat` is not"),
        ({"to_move": lambda self: variant()}, r"games.py, line \d+: Untyped global name 'variant'"),
        ({"to_move": lambda self: None}, r"^Bank.to_move\(\) must always return a whole number"),
        ({"legal_actions": lambda self, mask: 1}, r"actions\(\) must write into `mask`"),
        ({"step": halves}, "`self.stake` is given a float"),
    ],
)
def test_a_game_that_cannot_be_compiled_gets_a_short_error(members, message):
    (problem,) = randori.check(variant(**members)).problems
    assert re.search(message, problem)
    assert len(problem) < 400


def test_only_what_goes_into_the_compiled_rules_changes_their_name_in_the_cache():
    def key(game):
        return Definition(game).key

    def loaded(sides):
        return variant(roll=lambda self: self.rng.integers(sides))()

    assert key(Bank()) == key(Bank(stake=5)) == key(variant(render=lambda self: "")())
    assert key(loaded(4)) == key(loaded(4))
    assert len({key(Bank()), key(loaded(4)), key(loaded(5))}) == 3
    taller = type("Taller", (Connect4,), {"line": 5})
    assert key(Connect4()) != key(taller())


def test_the_example_of_hex_agrees_with_its_twin():
    checkup = randori.check(hex_game.GAME, steps=1000, env_args={"size": 4})
    assert (checkup.problems, "agrees with its twin" in checkup.notes[0]) == ([], True)


def test_the_example_of_connect_four_is_the_built_in_game():
    rng, starts = np.random.default_rng(0), (start_of(connect_four.ConnectFour), start_of(Connect4))
    for _ in range(100):
        own, built_in = starts
        while built_in.mover() != OVER:
            assert (own.mover(), own.legal()) == (built_in.mover(), built_in.legal())
            assert (own.observation() == built_in.observation()).all()
            action = rng.choice(own.legal())
            own, built_in = own.after(action), built_in.after(action)
        assert (own.mover(), own.payoff(0)) == (OVER, built_in.payoff(0))
