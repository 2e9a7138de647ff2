import shutil

import fake_games
import numpy as np
import pytest
import torch
from fake_envs import Relay
from helpers import assert_same_run, flat_weights, metric_lines

import randori
from randori import UsageError

FILE = fake_games.FILE
QUICK = {"envs": 64, "rollout": 16, "hidden": [64], "lr": 0.01, "minibatch": 256}


@pytest.mark.parametrize("policies", ["shared", "separate"])
@pytest.mark.slow
def test_self_play_learns_tictactoe_and_shows_its_strength(policies, trainer):
    training = trainer("tictactoe", QUICK | {"policies": policies, "schedule_steps": 80_000})
    result = training.fit(80_000)
    assert result["return_mean"] == 0
    assert result["seats"]["0"]["return_mean"] == -result["seats"]["1"]["return_mean"]
    assert len(result["policies"]) == (1 if policies == "shared" else 2)
    evaluations = [line["evaluation"] for line in metric_lines(training.run) if line["evaluation"]]
    assert {(each["opponent"], each["episodes"]) for each in evaluations} == {("random", 100)}
    assert len(evaluations) == 1 + (result["episodes"] - 100) // 1000
    assert evaluations[0]["wins"] < 60 < 75 < evaluations[-1]["wins"]


@pytest.mark.slow
@pytest.mark.parametrize("algorithm", ["ppo", "pg"])
def test_separate_policies_share_nothing_and_report_their_own_losses(algorithm, trainer):
    training = trainer(Relay, {"policies": "separate", "lr": 0.03, "entropy_bonus": 0}, algorithm)
    result = training.fit(12_000)
    first, second = result["policies"].values()
    assert (first["seats"], second["seats"]) == ([0], [1])
    assert min(first["return_mean"], second["return_mean"]) > 0.9
    assert result["entropy"] == pytest.approx((first["entropy"] + second["entropy"]) / 2)
    agent = randori.load(training.run)
    assert [agent.act(0, mask=[1, 1, 0], seat=seat, greedy=True)[0] for seat in (0, 1)] == [0, 1]
    with pytest.raises(UsageError, match=r"plays seats \(0, 1\), not 2"):
        agent.value(0, seat=2)
    follower = trainer(Relay, init=training.run)
    assert follower.config["policies"] == "separate"
    np.testing.assert_equal(follower.agent.state(), agent.state())


@pytest.mark.slow
def test_against_an_opponent_only_the_agents_seats_count_and_even_one_copy_rotates(trainer):
    seats = []
    training = trainer(
        "rps",
        {"envs": 1, "rollout": 64, "lr": 0.03},
        opponent=fake_games.lowest,
        metrics=lambda t: seats.append(t.seat),
    )
    result = training.fit(1280)
    assert seats == [0, 1] * 640
    assert (result["agent_steps"], result["trained_steps"]) == (2560, 1280)
    assert min(result["return_mean"], *(s["return_mean"] for s in result["seats"].values())) > 0.9


@pytest.mark.slow
def test_seats_keep_the_agent_on_one_side(trainer):
    training = trainer("tictactoe", {"seats": [1], "policies": "separate"}, opponent="expert")
    result = training.fit(iterations=2)
    assert (list(result["seats"]), result["return_max"] <= 0) == (["1"], True)
    found = randori.evaluate("tictactoe", training.agent, opponent="random")
    assert found.seat_returns[0] is None


def test_a_frozen_opponent_is_unchanged_by_training_on_and_by_the_loss_of_its_run(trainer):
    with trainer("tictactoe", {"memory": "gru"}, out="rival") as rival:
        rival.fit(iterations=2)
        frozen, config = flat_weights(rival.agent), {"envs": 5, "rollout": 7}
        trainer("tictactoe", config, opponent="greedy:rival", out="whole").fit(iterations=6)
        with trainer("tictactoe", config, opponent="greedy:rival", out="split") as first:
            first.fit(iterations=3)
        rival.fit(iterations=4)
    shutil.rmtree("rival")
    with randori.Trainer.resume("split") as second:
        second.fit(iterations=6)
    assert_same_run("whole", "split")
    np.testing.assert_array_equal(flat_weights(randori.load("split/opponents/00000001")), frozen)


@pytest.mark.parametrize("env", ["connect4", "rps"])
def test_a_split_run_with_separate_policies_equals_an_unbroken_one(env, trainer):
    config = {"envs": 5, "rollout": 7, "policies": "separate", "memory": "lstm", "opening": 2}
    trainer(env, config, out="whole").fit(iterations=8)
    with trainer(env, config, out="split") as first:
        first.fit(iterations=3)
    with randori.Trainer.resume("split") as second:
        second.fit(iterations=8)
    assert_same_run("whole", "split")


def test_random_openings_are_played_and_never_learned_from(trainer):
    counts = []
    training = trainer(
        "connect4",
        {"opening": 3, "envs": 400, "rollout": 6},
        metrics=lambda t: counts.append(t.observation.sum()),
    )
    result = training.train()
    assert np.bincount(counts) / 400 == pytest.approx([0.25, 0.5, 0.75, 1, 1, 1], abs=0.07)
    assert (result["steps"], result["trained_steps"]) == (2400, len(counts) - 400)


def test_a_board_game_explores_more_in_self_play(trainer):
    def bonus(env, config=None, **options):
        return trainer(env, config, **options).config["entropy_bonus"]

    assert min(bonus(fake_games.Nim, algorithm=each)[0] for each in ("ppo", "pg")) > 0.1
    assert (
        bonus(fake_games.Nim, opponent="random") == bonus("openspiel:tiny_hanabi") == [0.01, 0.001]
    )
    assert bonus(fake_games.Nim, {"entropy_bonus": 0}) == 0


def test_a_users_module_is_not_blamed_for_decisions_that_waited_for_their_outcome(trainer):
    def encoder():
        return torch.nn.Flatten()

    config = {"encoder": encoder, "rollout": 2, "lr": 0.1, "epochs": 10, "opening": 0}
    assert trainer("tictactoe", config).fit(iterations=10)["iteration"] == 10


def test_a_resume_can_change_or_drop_the_opponent(trainer):
    with trainer("rps", opponent=f"{FILE}:lowest", out="a") as first:
        first.train()
    for opponent, share in [(None, 0.5), ("a", 0.5), (None, 0.5), ("none", 1)]:
        with randori.Trainer.resume("a", opponent=opponent) as again:
            before, after = again.result, again.train()
        gained = [after[name] - before[name] for name in ("trained_steps", "agent_steps")]
        assert gained[0] == share * gained[1]


@pytest.mark.slow
def test_the_evaluation_opponent_can_be_changed_or_dropped(trainer):
    config = {"eval_opponent": "minimax:9", "eval_steps": 1, "eval_episodes": 6}
    found = trainer("tictactoe", config).train()["evaluation"]
    assert (found["opponent"], found["wins"], found["draws"] + found["losses"]) == (
        "minimax:9",
        0,
        6,
    )
    assert trainer("rps", {"eval_opponent": "none"}).train()["evaluation"] is None
    assert trainer("openspiel:tiny_hanabi").train()["evaluation"] is None


@pytest.mark.parametrize(
    ("env", "config", "opponent", "message"),
    [
        ("cartpole", {}, "random", "single-agent"),
        ("rps", {}, "human", "cannot play in training"),
        ("rps", {"seats": [0]}, None, "Give `opponent=`"),
        ("rps", {"seats": [2]}, "random", "seats from 0 to 1"),
        ("rps", {"eval_opponent": "mcts:5"}, None, "`eval_opponent`: mcts:5: Players move at once"),
        ("rps", {"eval_opponent": "nobody"}, None, "`eval_opponent`: Unknown player"),
        ("rps", {"opponent": "random"}, None, "Pass it as `opponent=`"),
    ],
)
def test_a_mistake_is_refused_before_a_run_exists(
    env, config, opponent, message, trainer, tmp_path
):
    with pytest.raises(UsageError, match=message):
        trainer(env, config, opponent=opponent)
    assert list(tmp_path.iterdir()) == []
