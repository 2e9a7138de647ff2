from helpers import run


def test_a_hint_is_the_players_own_move():
    assert "Hint: 1" in run("play fake_games:Nim minimax:10 --seat 0", "hint\nq\n").stdout


def test_an_undo_returns_to_the_same_position_with_the_same_dice():
    line = "play fake_games:DicedNim random --seat 0 --seed 1"
    plain = run(line, "0\n1\nq\n").stdout
    undone = run(line, "undo\n0\n2\nundo\n1\nq\n").stdout
    assert "no move to take back" in undone
    assert undone.endswith(plain.partition("quits): 1")[2])


def test_only_public_moves_are_shown_before_the_end():
    said = run("play fake_board_games:Secrets random --seat 0", "0\n0\nq\n").stdout
    shown = [line for line in said.splitlines() if "(seat 1) plays" in line]
    assert len(shown) == 1
    assert "bet" in shown[0]
    assert "probabilities" not in said
