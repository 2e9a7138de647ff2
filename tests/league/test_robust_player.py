"""The player that a league's run loads as."""

from pathlib import Path

import numpy as np
import onnxruntime
import pytest
from helpers import as_json, flat_weights, run

import randori
from randori.collect.outcomes import outcome_type
from randori.league.final_ratings import rate
from randori.league.standings import Founder, LeagueStandings


@pytest.mark.slow
def test_a_main_agent_that_goes_in_circles_gives_way_to_a_mixture(league, trainer):
    config = {"envs": 128, "turn_steps": 4096, "freeze_steps": 4096, "minibatch": 512}
    config |= {"magnet_weight": 0, "entropy_bonus": 0, "lr": 0.05, "epochs": 4}
    with league("rps", config, out="a") as made:
        made.fit(200_000)
    found = as_json("standings a")
    main, loaded = (randori.exploit("rps", each).exploitability for each in ("a#main", "a"))
    assert loaded == pytest.approx(min(found["exploitability"].values()))
    assert loaded < main / 2
    assert "The run loads as" in run("standings a").stdout

    randori.export("a", "a.onnx")
    feeds = {"observation": np.zeros((1000, 1), "f4"), "seat": np.zeros(1000, "i8")}
    feeds["draw"] = (np.arange(1000, dtype="f4") + 0.5) / 1000
    (probs,) = onnxruntime.InferenceSession("a.onnx").run(["probabilities"], feeds)
    assert probs.mean(axis=0) == pytest.approx(randori.load("a").probabilities([0]), abs=0.005)

    main_weights = flat_weights(randori.load("a#main"))
    assert np.array_equal(flat_weights(trainer("rps", init="a").agent), main_weights)
    page = randori.report("a", episodes=0)
    assert "worst win rate against its past selves" in Path(page).read_text("utf-8")
    with randori.Trainer.resume("a") as resumed:  # The choice is of one checkpoint.
        resumed.train()
        resumed.save()
    assert as_json("standings a")["loads_as"] == {"kind": "main", "shares": {"main": 1}}


@pytest.mark.parametrize(("main_loses_to", "kind"), [(1, "past selves"), (None, "main")])
def test_in_a_large_game_the_worst_case_against_the_pool_decides(main_loses_to, kind):
    beats = np.zeros((4, 4))
    beats[1, 2] = beats[2, 3] = beats[3, 1] = 1  # The snapshots go round.
    if main_loses_to:
        beats[main_loses_to, 0] = 1
    beats -= beats.T

    def play(pairs):
        rows = [(pair, [beats[*pair], -beats[*pair]]) for pair in pairs.repeat(100, axis=0)]
        return [np.array(rows, outcome_type(2))]

    standings = LeagueStandings(32, by_returns=True)
    standings.add_founder(Founder("main", "main"))
    members = [standings.freeze(0) for _ in range(3)]
    robust = rate(standings, 0, members, members, play, lambda shares: None).robust
    assert robust.kind == kind
    assert robust.shares == pytest.approx([0, *[1 / 3] * 3] if main_loses_to else [1, 0, 0, 0])
