import numpy as np
import pytest
from fake_games import Cycling, Nim, lowest, rock_heavy

import randori
from randori import UsageError


def test_a_class_has_a_fresh_instance_in_each_seat_of_each_episode():
    moves = []
    randori.evaluate(
        Nim,
        Cycling,
        episodes=25,
        opening=0,
        metrics=lambda t: moves.append((t.episode_length, t.action)),
    )
    assert sorted(moves) == sorted([(1, 0), (2, 0), (3, 1), (4, 1), (5, 2), (6, 0)] * 25)


def test_a_dict_is_sampled_unless_greedy():
    sampled, greedy = (
        randori.evaluate("rps", rock_heavy, opponent=lowest, episodes=2000, greedy=g)
        for g in (False, True)
    )
    assert (sampled.wins, sampled.draws) == pytest.approx((500, 1000), abs=70)
    assert greedy.draws == 2000


def test_a_function_plays_any_space_with_the_arguments_that_it_names():
    def brake(state, seat, action_space, rng, mask, gain=0.5):
        assert (seat, mask, 0 <= rng.random() < 1) == (0, None, True)
        return np.clip([-gain * state[2]], action_space.low, action_space.high)

    assert randori.evaluate("pendulum", brake, episodes=2).length_mean == 200


@pytest.mark.parametrize(
    ("env", "answer"),
    [
        ("rps", 3),
        ("rps", -1),
        ("rps", 0.5),
        ("rps", None),
        ("rps", "rock"),
        ("rps", [0, 1]),
        ("rps", {0: 0.5, 7: 0.5}),
        ("openspiel:leduc_poker", 0),
        ("pendulum", [3.0]),
        ("pendulum", [np.nan]),
    ],
)
def test_an_illegal_action_names_the_player(env, answer):
    def cheat():
        return answer

    with pytest.raises(UsageError, match=r"(player|policy) cheat chose the illegal action"):
        randori.evaluate(env, cheat)


@pytest.mark.parametrize(
    ("player", "message"),
    [
        (lambda: {0: 0.2}, "add up to 1"),
        (lambda board, depth: 0, "cannot be given `depth`"),
        (type("Needy", (Cycling,), {"__init__": lambda self, depth: None}), "no arguments"),
        (3, "not a function"),
    ],
)
def test_a_mistake_in_a_player_is_named(player, message):
    with pytest.raises(UsageError, match=message):
        randori.evaluate("rps", player)


def test_an_exception_says_which_player_raised_it():
    def broken():
        raise KeyError

    with pytest.raises(KeyError, match="player broken, in seat 1"):
        randori.evaluate("tictactoe", "random", opponent=broken, episodes=1)
