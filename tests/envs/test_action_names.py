"""A game's names for its moves, wherever a move is shown or typed."""

import io

import pytest
from fake_games import Nim

import randori
from randori.api.analyse import analyse
from randori.envs.action_names import action_named
from randori.playtest import play as playing


class Named(Nim):
    def action_name(self, action):
        return "take all" if action + 1 == self.left else ("one", "two", "three")[action]


def play(game, typed, monkeypatch, capsys):
    monkeypatch.setattr("sys.stdin", io.StringIO(typed))
    options = {"games": 1, "seed": 0, "greedy": False, "simulations": None, "seats": [0]}
    playing.play(
        game, "minimax:9", **options, env_args={}, trust_code=False, perfect_information=None
    )
    return capsys.readouterr().out


def test_a_person_sees_and_types_names(monkeypatch, capsys):
    shown = play(lambda: Named(4), "TWO\n", monkeypatch, capsys)
    assert "(0 one, 1 two, 2 three; hint, undo; q quits)" in shown
    assert "plays 1 take all\n  probabilities  take all: 100%" in shown


def test_names_that_are_numbers_take_the_place_of_the_actions_numbers(monkeypatch, capsys):
    counted = type("Counted", (Nim,), {"action_name": lambda self, action: action + 1})
    shown = play(lambda: counted(3), "0\n3\n", monkeypatch, capsys)
    assert "(1, 2, 3; hint, undo; q quits)" in shown
    assert "'0' is not a legal move" in shown
    assert "You win" in shown


def test_positions_are_written_and_answered_in_names(tmp_path):
    def analysed(text):
        (tmp_path / "lines.txt").write_text(text)
        return list(analyse(Named, "minimax:9", tmp_path / "lines.txt", 0, None, {}, False))

    found = analysed("three, Three, one\n2 2 0\none\n")
    assert [(each.position, each.action_name) for each in found] == [
        ("2 2 0", "take all"),
        ("2 2 0", "take all"),
        ("0", "one"),
    ]
    with pytest.raises(randori.UsageError, match=r"Line 1.*'four', is illegal.*'one', 'two'"):
        analysed("one four")


def test_records_may_hold_names(tmp_path):
    rows = ["three three one take_all", "2 2 0 2"] * 5 + ["three three four take_all"]
    (tmp_path / "games.csv").write_text("moves\n" + "\n".join(rows))
    randori.extract(Named, tmp_path / "games.csv", out=tmp_path / "frames")
    (skipped,) = (tmp_path / "frames" / "skipped.jsonl").read_text().splitlines()
    assert "move 3 is 'four', and not one of the legal ['one', 'two', 'three']" in skipped


def test_case_matters_only_where_it_tells_two_moves_apart():
    names = {0: "bxc3", 1: "Bxc3", 2: "O-O", 3: None}
    assert [action_named(word, names) for word in ("bxc3", "Bxc3", "BXC3", "o-o")] == [
        0,
        1,
        None,
        2,
    ]
