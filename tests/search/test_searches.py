import functools

import numpy as np
import pyspiel
import pytest
from fake_compiled_games import run_compiled, start_of
from fake_games import Nim
from hypothesis import given
from hypothesis import strategies as st

import randori
from randori import UsageError
from randori.envs.adapters.openspiel import OpenSpielInfo, OpenSpielState
from randori.envs.builtin import Connect4, TicTacToe
from randori.envs.game_state import CHANCE, OVER
from randori.players import searchers
from randori.search.mcts import mcts
from randori.search.minimax import minimax

GO_ON = np.zeros(1, bool)
compiled_minimax = functools.partial(run_compiled, minimax)


def spiel_start(name):
    game = pyspiel.load_game(name)
    return OpenSpielState(OpenSpielInfo(game), game.new_initial_state())


def after(position, actions):
    return functools.reduce(lambda at, action: at.after(action), actions, position)


def wander(position, picks):
    for pick in picks:
        legal = position.legal()
        if (moved := position.after(legal[pick % len(legal)])).mover() >= 0:
            position = moved
    return position


def plain_worth(position, seat, depth):
    mover = position.mover()
    if mover == OVER or (depth == 0 and mover != CHANCE):
        return position.payoff(seat)
    worths = [
        plain_worth(position.after(a), seat, depth - (mover != CHANCE)) for a in position.legal()
    ]
    return (
        np.dot(worths, position.chances())
        if mover == CHANCE
        else (max if mover == seat else min)(worths)
    )


def search_with(rollouts, position, seed=0, compiled=True):
    search = functools.partial(run_compiled, mcts) if compiled else mcts.py_func
    return search(position, rollouts, (-1.0, 1.0), np.array([seed], np.uint64), 0, GO_ON)


@pytest.mark.parametrize(
    ("start", "depth", "search"),
    [
        (TicTacToe, 4, compiled_minimax),
        (Connect4, 3, compiled_minimax),
        (spiel_start("dots_and_boxes"), 3, minimax.py_func),
        (spiel_start("pig(winscore=4,diceoutcomes=3,players=3)"), 4, minimax.py_func),
    ],
)
@given(st.lists(st.integers(0, 20), max_size=25))
def test_minimax_finds_what_a_plain_recursion_finds(start, depth, search, picks):
    position = wander(start_of(start) if isinstance(start, type) else start, picks)
    plain = np.array(
        [plain_worth(position.after(a), position.mover(), depth - 1) for a in position.legal()]
    )
    found = np.array(search(position, depth, 10**6, GO_ON))
    assert found.max() == pytest.approx(plain.max(), abs=1e-6)
    assert plain[found == found.max()] == pytest.approx(plain.max())


@pytest.mark.parametrize(
    ("start", "line", "best"),
    [
        (TicTacToe, [0, 3, 1, 4], 2),  # The first seat wins, and need not block.
        (TicTacToe, [0, 3, 1, 4, 8], 5),  # The second wins.
        (TicTacToe, [0, 4, 1], 2),  # The second must block.
        (TicTacToe, [0, 4, 8, 1], 7),  # The first must.
        (Connect4, [0, 6, 0, 6, 0, 6], 0),
        (Connect4, [0, 6, 0, 6, 0], 0),
        (Connect4, [0, 6, 0, 6, 1, 6], 6),
    ],
)
def test_both_searches_win_in_one_or_block_from_either_seat(start, line, best):
    position = after(start_of(start), line)
    assert position.legal()[np.argmax(compiled_minimax(position, 2, 10**6, GO_ON))] == best
    assert {search_with(500, position, seed)[0] for seed in range(10)} == {best}


@given(st.lists(st.integers(0, 20), min_size=7, max_size=9))
def test_mcts_proves_what_minimax_finds_where_a_seat_may_move_twice(picks):
    position = wander(spiel_start("dots_and_boxes"), picks)
    exact = dict(
        zip(
            position.legal(),
            (plain_worth(position.after(a), position.mover(), 12) for a in position.legal()),
            strict=True,
        )
    )
    action, value, *_ = search_with(5000, position, compiled=False)
    assert exact[action] == value == max(exact.values())


def test_mcts_is_the_same_compiled_and_interpreted():
    position = after(start_of(Connect4), [3, 3])
    found = search_with(200, position)
    assert found == search_with(200, position, compiled=False)
    assert sum(found[3]) == 200


def test_mcts_samples_chance_and_beats_random_play():
    found = randori.evaluate(
        "openspiel:pig(winscore=12)", "mcts:30", opponent="random", episodes=40
    )
    assert found.wins >= 26


@pytest.mark.parametrize("player", ["minimax:10", "mcts:2000"])
def test_a_search_plays_a_users_game_perfectly(player):
    assert randori.evaluate(Nim, player, opponent="minimax:10", seats=[0], episodes=3).wins == 3


@pytest.mark.parametrize(
    ("env", "player", "message"),
    [
        ("openspiel:kuhn_poker", "mcts:10", "mcts:10: This game hides information"),
        ("rps", "minimax:2", "move at once"),
        ("pettingzoo:classic/tictactoe-v3", "mcts:10", "needs the game's rules"),
        ("cartpole", "minimax:1", "needs the game's rules"),
        ("connect4", "minimax:0", "from 1 to 64"),
        ("connect4", "mcts", "with a whole number"),
        ("connect4", "mcts:many", "with a whole number"),
        ("connect4", "minimax:30", "Lower the depth"),
    ],
)
def test_a_search_is_refused_where_it_cannot_work(env, player, message, monkeypatch):
    monkeypatch.setattr(searchers, "_MAX_COMPILED", 10_000)
    with pytest.raises(UsageError, match=message):
        randori.evaluate(env, player)


def test_a_search_cannot_be_loaded_to_act_on_observations_alone():
    with pytest.raises(UsageError, match="not a saved agent"):
        randori.load("mcts:100")
