import numpy as np
import pytest
from fake_games import HighCard, Nim
from helpers import as_json, run

import randori
from randori.evaluation.balance import seat_scores
from randori.maths.intervals import score_interval


@pytest.mark.parametrize(("stones", "first_score"), [(8, 0), (10, 1)])
def test_nim_is_won_by_the_seat_that_theory_says(stones, first_score):
    found = randori.balance(Nim, "minimax:10", games=30, env_args={"stones": stones})
    assert [each.score for each in found.seats] == [first_score, 1 - first_score]
    winning = [each.action for each in found.openings if each.score == 1]
    assert winning == ([1] if first_score else [])
    assert found.draw_share == 0


def test_tic_tac_toe_is_a_draw_from_every_opening_and_strength_pays():
    found = as_json("balance tictactoe expert --games 80")
    assert [(s["seat"], s["score"]) for s in found["seats"]] == [(0, 0.5), (1, 0.5)]
    assert all(s["score_ci95"][0] < 0.5 < s["score_ci95"][1] for s in found["seats"])
    assert [each["score"] for each in found["openings"]] == [0.5] * 9
    assert (found["draw_share"], set(found["lengths"])) == (1, {9})
    assert found["distinct_games"] > 60
    assert found["strengths"][0]["seat_scores"][0] > 0.5  # At random, the first move counts.
    assert np.mean([each["score"] for each in found["strengths"][1:]]) > 0.55


def test_actions_that_are_never_and_always_chosen_are_found_among_three_seats():
    found = randori.balance(HighCard, lambda: 2, games=20)
    assert [each.verdict for each in found.actions] == ["never", "never", "always"]
    assert [each.score for each in found.seats] == pytest.approx([1 / 3] * 3)
    assert [each.score for each in found.openings] == pytest.approx([0, 0, 1 / 3])
    assert {each.games for each in found.strengths} == {21}  # Seven in each seat.


def test_a_team_shares_its_sides_score():
    sides = np.array([[1, 1, 0], [0, 0, 1]], bool)
    scores = seat_scores(np.array([[3.0, 0, 1], [1, 1, 1], [0, 0, 1]]), sides)
    assert scores.tolist() == [[1, 1, 0], [0.5, 0.5, 0.5], [0, 0, 1]]


def test_the_interval_of_wins_alone_is_clopper_and_pearsons():
    assert score_interval(np.ones(20)) == pytest.approx((0.025 ** (1 / 20), 1), abs=0.01)


def test_the_table_names_each_part_and_a_task_for_one_is_refused():
    said = run("balance fake_games:Nim mcts:20 --games 20").stdout
    assert all(word in said for word in ("return", "opening", "strength", "Draws", "Never chosen"))
    assert "No one wins" in run("balance cartpole random").stderr
