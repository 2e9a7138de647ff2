"""A league's ledger of matches, and the list of its pool."""

import collections
from pathlib import Path

import fake_games
import pytest
from helpers import as_json, run

import randori


def test_every_game_is_entered_with_its_seats_steps_and_outcome(league):
    result = league(out="a").fit(iterations=12)
    found = randori.matches("a")
    played = [each for each in found if not each["dropped"]]
    assert len(played) == result["episodes"]
    assert {each["purpose"] for each in played} == {"training", "rating"}
    assert all(0 <= each["start"] < each["end"] <= result["steps"] for each in found)
    assert {(*each["returns"], *each["placings"]) for each in played} == {
        *((1, -1, 1, 2), (-1, 1, 2, 1), (0, 0, 1, 1))
    }
    assert all(each["seats"] == [[0], [1]] for each in found)
    assert as_json("matches a --last 3")["matches"] == found[-3:]
    assert len(run("matches a").stdout.splitlines()) == 21


def test_it_keeps_only_the_most_recent(league):
    for name, size in [("few", 5), ("all", 10_000), ("none", 0)]:
        league(config={"keep_matches": size}, out=name).fit(iterations=4)
    assert randori.matches("few") == randori.matches("all")[-5:]
    assert randori.matches("none") == []


@pytest.mark.slow
def test_games_that_a_reset_or_a_new_task_cuts_short_are_entered_as_dropped(league):
    config = {"lineages.main.share": 1, "opening": 0}
    with league(fake_games.Nim, config, out="a") as made:
        made.fit(iterations=12)
    with randori.Trainer.resume("a", env_args={"stones": 10}) as resumed:
        resumed.fit(iterations=13)
    dropped = [each for each in randori.matches("a") if each["dropped"]]
    reasons = collections.Counter(each["dropped"] for each in dropped)
    assert set(reasons) == {"its lineage took other weights", "the task changed"}
    assert reasons["the task changed"] <= 3 * 16
    assert all(each["returns"] is each["placings"] is None for each in dropped)


def test_games_that_cannot_be_restored_are_entered_as_dropped(league):
    league(lambda: fake_games.Tug(2, length=7), out="a").fit(iterations=6)
    assert "it could not be restored" in {each["dropped"] for each in randori.matches("a")}


def test_the_pool_lists_every_member_though_few_are_rated_and_one_is_damaged(league, caplog):
    config = {"freeze_steps": 1, "rated": 2}
    result = league("rps", config, opponent="random", out="a").fit(iterations=8)
    Path("a/members/main-1/member.json").write_text("torn")
    members = as_json("pool a")["members"]
    assert members == randori.pool("a")
    assert len(members) == result["members"] == len(run("pool a").stdout.splitlines()) - 1 > 4
    assert len({tuple(each) for each in members}) == 1
    assert [each["name"] for each in members if not each["frozen_at"]] == ["main-1"]
    assert "main-1" in caplog.text


def test_an_ordinary_run_has_neither(trainer):
    trainer(out="a").save()
    for listing in (randori.pool, randori.matches):
        with pytest.raises(randori.UsageError, match="not the run of a league"):
            listing("a")
