import threading
import time

import fake_games
import numpy as np
import pytest
from server_processes import serving

import randori
from randori.client import Client
from randori.envs.builtin.board_games import TicTacToe

pytestmark = pytest.mark.slow
SMALL = {"hidden": [16], "envs": 8, "eval_opponent": None, "replay_fill": 50}
BOARD = {"observation": np.zeros((2, 3, 3)).tolist(), "mask": [True] * 9}


@pytest.fixture(scope="module")
def muzero(tmp_path_factory):
    """A server, and its agent, which searches in episodes too."""
    run = tmp_path_factory.mktemp("moves") / "run"
    with randori.Trainer("muzero", "tictactoe", SMALL, out=run) as trainer:
        trainer.fit(500)
    with serving(run, "--env", "tictactoe", "--limit", "simulations=30000") as server:
        yield server, randori.load(run)


def test_a_move_is_the_one_that_the_agent_makes_in_that_position(muzero):
    server, agent = muzero
    game = TicTacToe()
    game.reset()
    with Client(server.url) as client:
        for count, action in enumerate(moves := [4, 0, 8]):
            game.step(action, np.zeros(2))
            reply, found = client.move(moves[: count + 1]), agent.search(game)
            assert (reply["action"], reply["seat"]) == (found.action, game.to_move())
            assert reply["value"] == pytest.approx(found.value)
            np.testing.assert_allclose(reply["probabilities"], found.probabilities, atol=1e-6)


@pytest.mark.parametrize(
    ("body", "field", "words"),
    [
        ({"moves": [4, 0, 4]}, "moves", "action number 3, 4, is illegal"),
        ({"moves": [0, 3, 1, 4, 2]}, "moves", "over"),
        ({"moves": [True]}, "moves", "moves"),
        ({"moves": [0] * 10_001}, "moves", "10000"),
        ({}, "moves", "required"),
        ({"moves": [], "simulations": 30_001}, "simulations", "30,000"),
        ({"moves": [], "strength": 2}, "strength", "1"),
    ],
)
def test_a_bad_position_or_option_is_named(body, field, words, muzero):
    status, reply = muzero[0].send("/v1/move", body)
    assert (status, reply["field"], words in reply["detail"]) == (422, field, True), reply


def test_each_move_and_each_episode_has_its_own_level(muzero):
    server, _ = muzero
    assert server.send("/v1/move", {"moves": [], "strength": 0})[1]["probabilities"] == [1 / 9] * 9

    def actions(**options):
        episode = server.begin(**options)
        return {server.send(f"{episode}/act", BOARD)[1]["action"] for _ in range(12)}

    assert len(actions()) == 1 < len(actions(strength=0))


@pytest.mark.parametrize("route", ["move", "act"])
def test_a_long_search_holds_up_no_other_call(route, muzero):
    server, _ = muzero
    call = "/v1/move", {"moves": [], "simulations": 30_000}
    if route == "act":
        call = f"{server.begin(simulations=30_000)}/act", BOARD
    slow = threading.Thread(target=server.send, args=call)
    slow.start()
    time.sleep(0.05)
    assert server.health()["status"] == "ok"
    assert server.send("/v1/move", {"moves": [4], "simulations": 2})[0] == 200
    assert server.send(f"{server.begin(simulations=2)}/act", BOARD)[0] == 200
    assert slow.is_alive()
    slow.join()


def test_a_search_is_served_by_names_and_needs_a_seed_where_moves_leave_luck_open():
    with serving("mcts:50", "--env", f"{fake_games.__file__}:DicedNim") as server:
        assert server.send("/v1/move", {"moves": [0]})[1]["field"] == "seed"
        assert server.send("/v1/move", {"moves": [0], "seed": "0x1f"})[1]["seat"] == 1
        assert "/v1/move" in server.send("/v1/episodes", {})[1]["detail"]
