"""The scripts in examples/, on small budgets. Those that need a server or Ray are tested there."""

import re
from pathlib import Path

import battery
import board_game
import compare
import curriculum
import pytest
import replays
from helpers import as_json, metric_lines, run


@pytest.mark.slow
def test_the_curriculum_reaches_its_last_stage_while_plain_training_has_yet_to_moor():
    scores = curriculum.main(steps=40_000)
    assert scores["With a curriculum"] > 0.9 > 0.3 > scores["Without"]
    assert metric_lines("runs/ppo-Mooring-1")[-1]["stage"] == 5
    assert "distance=16" in Path("runs/curriculum.html").read_text("utf-8")


@pytest.mark.slow
def test_muzero_learns_the_board_game_and_the_command_that_it_prints_plays_it(capsys):
    assert board_game.main(steps=12_000, games=40)["random"].return_mean > 0.5
    line = re.search("randori (play .*)", capsys.readouterr().out)[1]
    done = run(line, typed="0\n1\n2\n3\n" * 16)
    assert (done.exit_code, "0 1 2 3" in done.stdout, "Returns: " in done.stdout) == (0, True, True)
    assert as_json(f'check "{board_game.GAME}" --steps 300')["problems"] == []


@pytest.mark.slow
def test_the_clone_and_its_league_both_beat_random_play():
    standings = replays.main("tictactoe", replays=200, steps=20_000, games=40)
    assert standings.ratings[-1].player == "random"
    assert "Payoffs" in Path("runs/replays.html").read_text("utf-8")


@pytest.mark.slow
def test_the_comparison_has_a_band_for_each_rate():
    compare.main(steps=8000, rates=(0.001, 0.01), seeds=2)
    assert Path("runs/compare.html").read_text("utf-8").count("2 seeds") == 2


@pytest.mark.slow
def test_the_battery_is_cloned_from_its_logs_and_then_improved():
    clone, better = battery.main()
    assert abs(clone.difference) < 0.1 < better.difference_ci95[0]
    assert "Step by step" in Path("runs/battery.html").read_text("utf-8")
