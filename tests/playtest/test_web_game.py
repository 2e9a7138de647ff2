"""What the page is told, and what is saved."""

import contextlib
import json
import time
from pathlib import Path

import pytest
from fake_board_games import Secrets
from fake_games import DicedNim, WildNim

import randori
from randori.envs.board import board_data
from randori.playtest.web_game import WebGame
from randori.registry import environments
from randori.registry.players import find_player
from randori.storage.outputs import Output


@pytest.fixture
def begin():
    with contextlib.ExitStack() as stack:

        def begun(env, player="random", seats=None, out="games.jsonl"):
            instance = stack.enter_context(environments.opened(env, 1, {}))
            output = Output(out, False, is_data=True)
            return WebGame(instance, find_player(player), False, seats, 0, output)

        yield begun


def play_on(game, moves=1000):
    """Takes the first legal move, and gives every view on the way."""
    views = [game.view()]
    while views[-1]["status"] != "over" and (moves or views[-1]["status"] == "waiting"):
        if views[-1]["status"] == "yours":
            game.move(views[-1]["legal"][0]["action"])
            moves -= 1
        else:
            game.reply()
        views.append(game.view())
    return views


def test_hidden_cards_and_secret_moves_stay_on_the_server_until_the_end(begin):
    game = begin(Secrets, seats=[1])
    *during, last = play_on(game)
    hands = game._env.matches[0]._checked.game.hands
    assert (str(hands[0]) in json.dumps(during), str(hands[1]) in json.dumps(during)) == (
        False,
        True,
    )
    others = [move["name"][:3] for move in during[-1]["moves"] if move["seat"] == 0]
    assert (others, len(last["moves"])) == (["bet", "bet"], 6)


@pytest.mark.parametrize(("env", "shown"), [("kuhn_poker", 1), ("phantom_ttt", 0)])
def test_openspiels_public_moves_are_told_from_its_secret_ones(env, shown, begin):
    game = begin(f"openspiel:{env}", seats=[1])
    game.reply()
    assert [move["chance"] for move in game.view()["moves"]] == [[]] * shown


def test_a_simultaneous_move_is_not_shown_before_the_persons(begin):
    game = begin("rps", seats=[1])
    game.reply()
    assert (game.view()["status"], game.view()["moves"]) == ("yours", [])
    assert len(play_on(game)[-1]["moves"]) == 2


def test_an_undo_brings_back_the_same_view_and_the_same_luck(begin):
    game = begin(DicedNim)
    before = play_on(game, 2)[-1]
    after = play_on(game, 1)[-1]
    game.undo()
    assert game.view() | {"version": 0} == before | {"version": 0}
    assert play_on(game, 1)[-1] | {"version": 0} == after | {"version": 0}


def test_a_game_that_ignores_its_seed_cannot_be_undone(begin):
    game = begin(lambda: WildNim(10_000))
    play_on(game, 1)
    with pytest.raises(randori.UsageError, match="randomness"):
        game.undo()


@pytest.mark.parametrize("out", ["games.jsonl", "games.csv"])
def test_finished_and_abandoned_games_are_saved_for_cloning(out, begin):
    game = begin(DicedNim, out=out)
    first = play_on(game)[-1]
    game.begin(1, 0.4)
    play_on(game, 2)
    game.begin(0, 1.0)  # It has no move of the person's.
    found = randori.extract(DicedNim, out, {"validation_share": 0}, out="frames", strict=True)
    own = sum(move["seat"] == 0 for move in first["moves"])
    assert (found.replays, found.training_frames) == (2, own + 2)


def test_a_move_that_fails_leaves_the_game_as_it_was(begin):
    class Fragile(Secrets):
        def step(self, action):
            stepped = super().step(action)
            assert action == 0 or self.turn != 3
            return stepped

    game = begin(Fragile)
    before = play_on(game, 1)[-1]
    with pytest.raises(Exception, match="assert"):
        game.move(1)
    assert game.view() == before
    assert len(play_on(game)[-1]["moves"]) == 6


def test_the_last_move_is_saved_though_the_last_position_cannot_be_drawn(begin):
    class Undrawable(Secrets):
        def render(self):
            return "012345"[self.turn]

    with pytest.raises(IndexError):
        play_on(begin(Undrawable))
    assert len(json.loads(Path("games.jsonl").read_text())["moves"]) == 6


def test_a_later_server_has_later_versions(begin):
    earlier = begin("tictactoe").version
    time.sleep(0.01)
    assert begin("tictactoe").version > earlier


def test_a_file_that_something_else_has_replaced_is_left_alone(begin):
    game = begin("tictactoe")
    play_on(game, 1)
    Path("games.jsonl").write_text("precious")
    assert "not saved" in play_on(game, 1)[-1]["problem"]
    assert Path("games.jsonl").read_text() == "precious"


@pytest.mark.parametrize(
    ("board", "words"),
    [
        (randori.Board([[0, 1], [0]]), "equally long"),
        (randori.Board([[0.5]]), "A cell is"),
        ([[0]], "randori.Board"),
        (randori.Board([[0] * 51]), "50"),
        (randori.Board([[0]], lambda action: (1, 0)), "on the board"),
        (randori.Board([[0]], "rows"), "columns"),
    ],
)
def test_a_bad_board_is_explained(board, words):
    with pytest.raises(randori.RandoriError, match=words):
        board_data(board, [0])


def test_a_game_that_has_shown_its_cards_cannot_be_undone(begin):
    game = begin("openspiel:kuhn_poker")
    assert not play_on(game)[-1]["can_undo"]
    with pytest.raises(randori.UsageError, match="shown what was hidden"):
        game.undo()
