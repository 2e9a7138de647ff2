"""A league's win rates and mixture, on games whose true ones are known."""

import functools
from pathlib import Path

import numpy as np
import pytest
from fake_league_games import SMALL, Duel, RestorableDuel, against_the_script
from helpers import as_json

import randori
from randori import Trainer, UsageError
from randori.collect.outcomes import MAX_GAME_STEPS, PendingOutcomes, outcome_type
from randori.league.final_ratings import rate
from randori.league.standings import Founder, LeagueStandings


@pytest.mark.slow
def test_a_level_game_that_a_time_limit_ends_is_a_draw(trainer):
    totals = against_the_script(trainer, functools.partial(Duel, 0.1, draws=True), 10)
    assert totals / totals.sum() == pytest.approx([0.1, 0.9, 0], abs=0.05)


@pytest.mark.slow
def test_long_games_count_as_much_as_short_ones_where_they_cannot_be_saved(trainer):
    wins, _, losses = against_the_script(trainer, functools.partial(Duel, 0.5), 16)
    assert losses > 0.9 * 16 * 16  # Nearly every copy begins a long game in every turn.
    assert wins / (wins + losses) == pytest.approx(0.5, abs=0.06)


@pytest.mark.slow
def test_long_games_count_as_much_as_short_ones_while_they_are_still_in_play(trainer):
    config = {"envs": 64, "rollout": 8}
    assert against_the_script(trainer, RestorableDuel, 4, config).sum() == 0
    wins, _, losses = against_the_script(trainer, RestorableDuel, 6, config)
    assert wins / (wins + losses) == pytest.approx(0.5, abs=0.08)


def test_an_outcome_waits_for_the_games_that_began_no_later_even_across_a_resume():
    def end(copy, number, counts=True):
        pending.now += 1
        pending.end(np.array([copy]), np.array([([number, 0], [0, 0])], outcome_type(2)))
        pending.begin(np.array([copy]), counts)
        return pending.release()["players"][:, 0].tolist()

    pending = PendingOutcomes(2)
    assert end(0, 1) == end(0, 2) == []
    state, pending = pending.state(), PendingOutcomes(2)
    pending.restore(state)
    assert end(1, 3, counts=False) == [1, 2, 3]
    assert (end(1, 4, counts=False), pending.waiting) == ([], True)
    assert (end(0, 5, counts=False), pending.waiting) == ([5], False)
    pending.begin(np.array([0]), counts=True)
    pending.now += MAX_GAME_STEPS + 1
    with pytest.raises(UsageError, match="time limit"):
        pending.release()


def test_the_final_mixture_is_that_of_the_whole_table_and_needs_only_part_of_it():
    beats = np.triu(-np.ones((9, 9)), 1)  # The later member wins, but the last three go round.
    beats[6, 8] = 1
    beats -= beats.T

    def play(pairs):
        played.extend(pairs.tolist())
        rows = [(pair, [beats[*pair], -beats[*pair]]) for pair in pairs.repeat(8, axis=0)]
        return [np.array(rows, outcome_type(2))]

    standings, played = LeagueStandings(32, by_returns=True), []
    standings.add_founder(Founder("main", "main"))
    members = [standings.freeze(0) for _ in range(8)]
    final = rate(standings, 0, members, members[:-1], play, None)
    assert final.standings.nash == pytest.approx([0] * 6 + [1 / 3] * 3)
    assert final.agents_nash.tolist() == np.eye(9)[7].tolist()
    assert len(played) == len(set(map(tuple, played)))
    assert (len(standings.payoffs.pairs), standings.nash[1]) == (0, 1)


@pytest.mark.slow
def test_the_nash_mixture_at_the_end_has_members_that_had_no_rating_games(trainer, caplog):
    Path("paper.py").write_text("def paper(): return 1")
    config = SMALL | {"lineages": {"main": {"opponents": "itself"}}, "freeze_steps": 512}
    config |= {"teacher": "paper.py:paper", "teacher_weight": 50, "lr": 0.05, "turn_steps": 512}
    Path("rock.py").write_text("def rock(): return 0")
    (rock := trainer("rps", {"teacher": "rock.py:rock", "teacher_weight": 50, "lr": 0.05})).fit(
        2000
    )
    with trainer("rps", config, league=True, init=rock.run, out="a") as made:
        for _ in range(6):
            made.train()
    assert randori.load("a#nash").probabilities([0])[0] > 0.9
    assert "members that have yet to play it" in caplog.text
    caplog.clear()
    with Trainer.resume("a") as resumed:
        resumed.fit(steps=1)
    assert randori.load("a#nash").probabilities([0])[1] > 0.9
    shares = {row["player"]: row["nash"] for row in as_json("standings a")["standings"]}
    assert shares["main-0"] == 0
    assert "yet to play" not in caplog.text
