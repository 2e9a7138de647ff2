import copy
import json
import pickle
from pathlib import Path

import numpy as np
import pyspiel
import pytest
from fake_board_games import Pawns
from fake_games import DicedNim, Nim
from helpers import run

import randori
from randori.envs.builtin.board_games import TicTacToe

SMALL = {"envs": 8, "eval_opponent": None, "replay_fill": 50, "play_simulations": 40}


def searcher(trainer, env, algorithm="alphazero"):
    made = trainer(env, SMALL, algorithm)
    made.fit(iterations=3)
    return made


def started(game):
    game.reset()
    return game


@pytest.mark.parametrize(
    ("env", "start", "play"),
    [
        ("fake_games:Nim", lambda: started(Nim()), lambda game, a: game.step(a)),
        ("tictactoe", lambda: started(TicTacToe()), lambda game, a: game.step(a, np.zeros(2))),
        (
            "openspiel:tic_tac_toe",
            pyspiel.load_game("tic_tac_toe").new_initial_state,
            lambda state, action: state.apply_action(action),
        ),
    ],
    ids=["Game", "CompiledGame", "OpenSpiel"],
)
def test_an_agent_searches_a_live_game_as_in_the_arena_and_leaves_it_alone(
    env, start, play, trainer
):
    made = searcher(trainer, env)
    lines = [[], [0], [0, 1], [2, 1, 0]]
    Path("positions").write_text("\n".join(" ".join(map(str, line)) or "-" for line in lines))
    said = run(f"analyse {env} {made.run} --positions positions --json").stdout.splitlines()
    for line, expected in zip(lines, map(json.loads, said), strict=True):
        game = start()
        for action in line:
            play(game, action)
        before = repr(getattr(game, "__dict__", None) or game)
        assert made.agent.search(game).visits.tolist() == expected["visits"]
        assert made.agent.act(game) == (expected["action"], None)
        assert repr(getattr(game, "__dict__", None) or game).startswith(before[:-1])


def test_a_search_neither_uses_nor_foresees_the_games_dice(trainer):
    agent = searcher(trainer, DicedNim).agent
    visits = []
    for seed in range(2):
        game = DicedNim()
        game.rng = np.random.default_rng(seed)
        game.reset()
        before = pickle.dumps(game.rng)
        agent.seed(0)
        visits.append(agent.search(game).visits.tolist())
        assert pickle.dumps(game.rng) == before
    assert visits[0] == visits[1]


def test_any_agent_takes_the_observation_mask_and_seat_from_a_game_or_its_copy(trainer):
    made = trainer(Nim)
    made.train()
    game = started(Nim())
    observation, *_ = [game.step(action) for action in (2, 2, 1)][-1]
    expected = made.agent.probabilities(observation, mask=[1, 1, 0], seat=1)
    for each in game, game.copy(), copy.deepcopy(game):
        np.testing.assert_array_equal(made.agent.probabilities(each), expected)
        assert made.agent.value(each) == made.agent.value(observation, seat=1)


def test_a_position_that_was_set_by_hand_is_read_with_observe(trainer):
    made = trainer(Pawns)
    made.train()
    game = started(Pawns())
    game.columns = [3, 1]
    assert made.agent.value(game) == made.agent.value([3, 1]) != made.agent.value([0, 0])


def test_a_game_with_no_one_to_move_is_refused(trainer):
    agent = trainer(Nim).agent
    with pytest.raises(randori.UsageError, match="reset"):
        agent.act(Nim())
    game = started(Nim())
    for action in 2, 2, 2, 0:
        game.step(action)
    with pytest.raises(randori.UsageError, match="over"):
        agent.act(game)
    with pytest.raises(randori.UsageError, match="Chance moves next"):
        agent.act(pyspiel.load_game("kuhn_poker").new_initial_state())
