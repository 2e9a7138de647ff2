"""Cloning, distillation, and what a clone is then good for."""

import shutil
from pathlib import Path

import fake_experts
import fake_games
import fake_user_code
import gymnasium
import numpy as np
import pytest
from fake_envs import Aim, Counter, Forever, Match
from fake_experts import written
from helpers import as_json, assert_same_run, flat_weights, metric_lines, run

import randori
from randori import UsageError
from randori.algorithms.bc.cloning import fill_hidden_states
from randori.buffers.sequences import Sequences

QUICK = {"lr": 0.02, "rollout": 512, "eval_opponent": None, "validation_steps": 2000}


@pytest.fixture
def clone(trainer):
    def make(env, data, config=None, **options):
        return trainer(env, QUICK | (config or {}), "bc", data=data, **options)

    return make


def recorded(env, player, episodes, out="data", **options):
    return randori.record(env, player, episodes=episodes, out=out, **options).path


@pytest.mark.slow
def test_a_clone_balances_the_pole_and_needs_its_data_no_longer(clone):
    data = recorded("cartpole", fake_experts.balance, 10, "data.csv")
    with clone("cartpole", data, {"epochs": 10}, out="a") as training:
        result = training.fit()
    assert (result["finished"], result["epoch"], result["steps"]) == ("epochs", 10, 45_000)
    assert result["validation_accuracy"] > 0.85
    assert randori.evaluate("cartpole", "a", episodes=10).return_mean > 450
    Path(data).unlink()
    shutil.move("a", "b")
    assert as_json("resume b")["steps"] == 45_000
    assert as_json("resume b --set epochs=11")["steps"] == 49_500


@pytest.mark.slow
def test_the_likelihood_is_weighted(clone):
    rows = "0 0,6,\n1 1,3,\n2 2,1,\n2 2,0,\n0 0,3,x\n1 1,1,x\n"
    training = clone("rps", written(f"moves,weight,validation\n{rows}"), {"epochs": 300})
    result = training.fit()
    assert training.agent.probabilities([0]) == pytest.approx([0.6, 0.3, 0.1], abs=0.01)
    assert result["validation_accuracy"] == 0.75
    loss = -0.75 * np.log(0.6) - 0.25 * np.log(0.3)
    assert result["validation_loss"] == pytest.approx(loss, abs=0.02)


@pytest.mark.slow
def test_a_temperature_sharpens_the_saved_agent_and_can_change_once_it_has_finished(clone):
    with clone("rps", written("moves\n0 0\n0 0\n1 1"), {"epochs": 300}, out="a") as training:
        loss = training.fit()["policy_loss"]
    assert as_json("resume a --set temperature=0.5")["policy_loss"] == pytest.approx(loss, abs=1e-3)
    assert randori.load("a").probabilities([0]) == pytest.approx([0.8, 0.2, 0], abs=0.01)
    assert as_json("resume a --set epochs=302")["policy_loss"] == pytest.approx(loss, abs=1e-3)


@pytest.mark.slow
def test_validation_is_never_trained_on_and_its_best_agent_is_kept(clone):
    rows = "0 0,\n" * 9 + "0 0,x\n1 1,x\n"
    config = {"validation_steps": 1, "patience": 3, "lr": 0.05, "hidden": []}
    with clone("rps", written(f"moves,validation\n{rows}"), config, out="a") as training:
        result = training.fit()
    losses = [line["validation_loss"] for line in metric_lines("a")]
    assert (result["finished"], np.argmin(losses) + 1 < len(losses)) == ("patience", True)
    probs = [randori.load("a").probabilities([0], seat=seat) for seat in (0, 1)]
    assert -np.log(probs)[:, :2].mean() == pytest.approx(min(losses), abs=1e-5)
    assert result["best_validation_loss"] == min(losses)
    assert probs[0][1] == pytest.approx(probs[0][2])
    with randori.Trainer.resume("a", {"patience": 4}) as training:
        assert (training.result["finished"], training.train()["lr"]) == (None, 0.05)
    with randori.Trainer.resume("a", {"patience": None, "epochs": 100}) as training:
        assert training.fit()["finished"] == "epochs"
        assert training.agent.probabilities([0])[0] > 0.99


@pytest.mark.slow
def test_it_clones_nested_discrete_and_continuous_actions(clone):
    training = clone(
        fake_user_code.Mixed,
        recorded(fake_user_code.Mixed, fake_experts.echo, 100),
        {"epochs": 200},
    )
    result = training.fit()
    assert (result["validation_accuracy"], result["validation_action_error"] < 0.1) == (1, True)
    assert randori.evaluate(fake_user_code.Mixed, training.agent, greedy=True).return_mean > 3.95


@pytest.mark.parametrize("scale", [0.01, 1000])
def test_it_learns_at_any_scale_of_observations_and_rewards(clone, scale):
    arguments = {"env_args": {"scale": scale, "offset": 1000}}
    data = recorded(Match, lambda seen: int(seen[0] - 1000), 60, "data.csv", **arguments)
    with clone(Match, data, {"epochs": 60}, out="a", **arguments) as training:
        training.fit()
    assert randori.evaluate(Match, "a", greedy=True, **arguments).return_mean == pytest.approx(
        scale
    )
    assert randori.load("a").value([1000]) == pytest.approx(scale, rel=0.01)


def test_with_few_of_many_actions_legal_all_stays_finite(clone):
    class Wide(Counter):
        action_space = gymnasium.spaces.Discrete(5000)

        def action_masks(self):
            return np.isin(range(5000), [7, 4000][: self.count + 1]) & (self.count < 3)

    training = clone(Wide, recorded(Wide, fake_games.highest, 5), {"epochs": 20, "lr": 1})
    assert 0 <= training.fit()["validation_loss"] < 0.01
    assert training.agent.probabilities([1], mask=np.arange(5000) < 9)[9:].max() == 0


@pytest.mark.slow
@pytest.mark.parametrize("out", ["data", "data.csv"])
def test_the_reward_at_a_time_limit_is_learned(clone, out):
    data = recorded(Counter, "random", 4, out)
    training = clone(Counter, data, {"gamma": 0, "epochs": 200})
    training.fit()
    assert [training.agent.value([n]) for n in range(3)] == pytest.approx([1, 2, 3], abs=0.1)


@pytest.mark.slow
def test_it_clones_from_images(clone):
    data = recorded(fake_user_code.Spot, fake_experts.spot, 80)
    training = clone(fake_user_code.Spot, data, {"epochs": 30, "lr": 0.003, "minibatch": 32})
    training.fit()
    assert randori.evaluate(fake_user_code.Spot, training.agent, greedy=True).return_mean > 0.9


@pytest.mark.slow
@pytest.mark.parametrize(
    ("config", "remembers"),
    [
        ({"memory": "lstm", "memory_size": 16}, True),
        ({"memory": "gru", "memory_size": 16, "shared_network": True}, True),
        ({"frames": 4}, True),
        ({"network": f"{fake_user_code.FILE}:Remembering"}, True),
        ({}, False),
    ],
)
def test_it_recalls_a_cue_only_with_memory(clone, config, remembers):
    arguments = {"env_args": {"where": "info"}}
    data = recorded(fake_user_code.Recall, fake_experts.Mindful, 40, "data.csv", **arguments)
    training = clone(fake_user_code.Recall, data, config | {"epochs": 80}, **arguments)
    training.fit()
    found = randori.evaluate(fake_user_code.Recall, training.agent, greedy=True, **arguments)
    assert found.return_mean == 1 if remembers else found.return_mean < 0.7


@pytest.mark.parametrize("max_length", [1, 3, 50])
def test_sequences_carry_the_hidden_state_that_play_would_have(trainer, max_length):
    agent = trainer(config={"memory": "lstm", "memory_size": 4}).agent
    observations, first = (
        np.random.default_rng(0).normal(size=(20, 4)),
        np.isin(range(20), [0, 1, 8, 14]),
    )
    inputs = agent.inputs(
        observations, np.zeros((20, agent.memory_size), np.float32), np.zeros(20, int)
    )
    fill_hidden_states(agent.network, inputs, Sequences.cut(np.roll(first, -1), max_length), first)
    for obs, is_first, given in zip(observations, first, inputs.memory, strict=True):
        memory = np.zeros(agent.memory_size, np.float32) if is_first else memory  # noqa: F821
        np.testing.assert_allclose(given, memory, atol=1e-5)
        _, memory = agent.act(obs, memory)


@pytest.mark.parametrize(
    ("both", "config", "value"),
    [
        (False, {"gamma": 0.9}, 10),
        (False, {"gamma": 0.9, "memory": "gru", "memory_size": 2}, 10),
        (True, {"gamma": 0.9}, 2.63),
        (False, {"value_weight": 0}, 0),
    ],
)
@pytest.mark.slow
def test_the_value_bootstraps_past_a_cut_and_not_past_an_end(clone, both, config, value):
    data = recorded(Forever, "random", 4, env_args={"both": both})
    config = config | {"epochs": 400, "weight_decay": 0}
    training = clone(Forever, data, config, env_args={"both": both})
    training.fit()
    assert training.agent.value([1]) == pytest.approx(value, rel=0.05)


@pytest.mark.slow
@pytest.mark.parametrize(
    "config", [{"symmetry_rate": 0.5}, {"memory": "gru", "memory_size": 4, "policies": "separate"}]
)
def test_a_run_split_in_mid_epoch_equals_an_unbroken_one(clone, config):
    data = recorded("tictactoe", "mcts:5", 1100, "data.csv")
    config = config | {"rollout": 100, "shuffle_frames": 100, "lr": 0.1}
    for name, count in (("whole", 9), ("split", 3)):
        with clone("tictactoe", data, config, out=name) as training:
            assert training.fit(iterations=count)["epoch"] % 1
    for count in (6, 9):
        with randori.Trainer.resume("split") as training:
            training.fit(iterations=count)
    for one, other in zip(*map(metric_lines, ("whole", "split")), strict=True):
        assert one["policy_loss"] == other["policy_loss"]
    shutil.move("split", "other")
    assert_same_run("whole", "other")


def test_a_run_that_loses_its_frames_goes_on(clone):
    data = recorded("tictactoe", "random", 200, "data.csv")
    with clone("tictactoe", data, {"rollout": 10_000, "patience": None}, out="a") as training:
        training.fit(iterations=2)
    shutil.rmtree("a/frames")
    with randori.Trainer.resume("a") as training:
        assert training.result["epoch"] + 1 == training.train()["epoch"] > 2
    shutil.rmtree("a/frames")
    written("moves\n1 2", data)
    with pytest.raises(UsageError, match="not those that this run began with"):
        randori.Trainer.resume("a")


def test_a_games_strength_is_shown_while_it_is_cloned(clone):
    data = recorded("tictactoe", "minimax:2", 100, "data.csv")
    with clone("tictactoe", data, {"eval_opponent": "random", "epochs": 6}, out="a") as training:
        training.fit()
    assert [line["epoch"] for line in metric_lines("a") if line["evaluation"]] == [1, 2, 4, 6]


@pytest.mark.slow
def test_ppo_warms_its_critic_first_and_keeps_a_clones_skill(clone, trainer):
    data = recorded("cartpole", fake_experts.balance, 10, "data.csv")
    with clone("cartpole", data, {"epochs": 10, "value_weight": 0}, out="a") as cloning:
        cloning.fit()
    with trainer(config={"rollout": 128, "epochs": 8}, init="a", out="b") as training:
        before = training.agent.probabilities([0, 0, 0.01, 0])
        training.fit(training.config["warmup_steps"])
        assert training.agent.probabilities([0, 0, 0.01, 0]) == pytest.approx(before)
        assert training.agent.value([0, 0, 0, 0]) > 10
        training.fit(iterations=training.result["iteration"] + 5)
    assert randori.evaluate("cartpole", "b", episodes=10).return_mean > 450
    assert trainer(init="b").config["warmup_steps"] == 0
    assert trainer(init="a", config={"warmup_steps": 0}).config["warmup_steps"] == 0


def test_a_run_from_a_clone_is_gentler_unless_told_otherwise(clone):
    data = recorded("CartPole-v1", fake_experts.balance, 2, "data.csv")
    with clone("CartPole-v1", data, {"epochs": 1}, out="a") as cloning:
        cloning.fit()
    cloned = randori.load("a").observations.moments.count
    names = "lr", "batch", "hold_statistics", "gamma"
    own = {"lr": 0.01, "batch": 1, "hold_statistics": False, "gamma": 0.9}
    for given, expected in ({}, [[1e-3, 1e-4], 2048, True, 0.996]), (own, list(own.values())):
        config = given | {"warmup_steps": 0}
        with randori.Trainer("ppo", "CartPole-v1", config=config, init="a") as training:
            assert [training.config[name] for name in names] == expected
            training.train()
            measured = training.agent.observations.moments.count
        assert (measured == cloned) == training.config["hold_statistics"]


@pytest.mark.parametrize("holding", [{"hold_statistics": True}, {"warmup_steps": 10**6}])
def test_a_fresh_clone_takes_its_first_statistics_even_if_they_are_to_be_held(clone, holding):
    data = recorded("cartpole", fake_experts.balance, 2, "data.csv")
    training = clone("cartpole", data, holding | {"rollout": 128})
    counts = []
    for _ in range(2):
        training.train()
        counts.append(training.agent.observations.moments.count)
    assert counts[0] == counts[1] > 0


def test_a_mistake_in_a_later_stages_environment_shows_before_cloning(clone):
    stages = [{"until_steps": 10**6}, {"env_args": {"lenght": 3}}]
    with pytest.raises(UsageError, match="lenght"):
        clone("corridor", recorded("corridor", "random", 2, "data.csv"), {"stages": stages})


@pytest.mark.slow
def test_a_clone_starts_teaches_and_resets_a_league(clone, trainer):
    with clone("rps", written("moves\n0 0\n0 0\n0 1"), {"epochs": 20}, out="a") as cloning:
        cloning.fit()
    config = {"teacher": "a", "freeze_steps": 256, "turn_steps": 256, "warmup_steps": 256}
    config |= {"reset_to": "start", "idle_share": 1}
    league = trainer("rps", config | {"envs": 16, "spare_share": 0}, init="a", league=True, out="b")
    while not (result := league.train())["lineages"]["main_exploiter"]["resets"]:
        assert result["iteration"] < 100
    league.save()
    assert "teacher_kl" in result
    cloned = flat_weights(randori.load("a"))
    for name, same in (("main-0", True), ("main_exploiter", True), ("main", False)):
        assert np.array_equal(flat_weights(randori.load(f"b#{name}")), cloned) == same


@pytest.mark.parametrize(
    ("env", "teacher", "min_return"),
    [
        (Aim, f"{fake_experts.FILE}:aim", -3),
        (fake_user_code.Mixed, f"{fake_experts.FILE}:echo", 3.9),
        (fake_user_code.Recall, f"{fake_experts.FILE}:Mindful", 0.99),
    ],
)
@pytest.mark.slow
def test_it_distils_a_script_in_any_space(trainer, env, teacher, min_return):
    config = {"teacher": teacher, "lr": 0.02, "memory": "gru", "memory_size": 8, "minibatch": 64}
    training = trainer(env, config, "bc")
    assert training.fit(4000)["validation_loss"] < metric_lines(training.run)[0]["validation_loss"]
    assert randori.evaluate(env, training.agent, greedy=True).return_mean > min_return


@pytest.mark.slow
def test_it_distils_a_search_and_not_the_bare_policy_on_the_students_own_states(trainer):
    game = {"env_args": {"stones": 6}}
    with trainer(fake_games.Nim, {"simulations": 32}, "alphazero", out="t", **game) as teacher:
        teacher.save()  # It knows nothing but how to search.
    config = {"teacher": "t", "lr": 0.03, "envs": 8, "eval_opponent": None}
    training = trainer(fake_games.Nim, config, "bc", **game)
    assert training.train()["length_max"] > 4  # The teacher would have won in three moves.
    training.fit(1000)
    agent = training.agent
    acts = [agent.act(np.eye(7)[n], mask=np.arange(3) < n, greedy=True)[0] for n in (6, 3, 2)]
    assert acts == [1, 2, 1]


@pytest.mark.slow
def test_a_muzero_teaches_its_searchs_probabilities(trainer):
    with trainer(Forever, {"simulations": 8, "replay_fill": 64}, "muzero", out="t") as teacher:
        teacher.fit(iterations=2)
    training = trainer(Forever, {"teacher": "greedy:t", "lr": 0.05}, "bc")
    training.fit(4000)
    best = randori.load("t").act([1], greedy=True)[0]
    assert training.agent.probabilities([1])[best] > 0.95


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("train bc rps", "either --data PATH or --set teacher"),
        ("train bc rps --data games.csv --set teacher=random", "and not both"),
        ("train bc rps --data nothing", "There is no nothing"),
        ("train bc rps --set teacher=random --set frame_skip=2", "It needs --data"),
        ("train bc rps --data games.csv --set opening=2", "needs rollouts"),
        ("train bc rps --data games.csv --opponent random", "runs no episodes"),
        (
            "train bc rps --data games.csv --set policies=separate",
            "no training frames for seats [1]",
        ),
        ("train bc cartpole --data games.csv --set symmetry_rate=1", "no symmetries"),
        ("train bc cartpole --data games.csv --set keep_seats=winner", "no winners or losers"),
        ("train bc pendulum --data games.csv --set columns.weight_1=none", "needs Discrete"),
        ("train ppo rps --data games.csv --strict", "`mbmpo` take --data"),
        ("train bc rps --data games.csv --stop-return 1", "no return to wait for"),
        ("train ppo rps --strict", "--strict is for"),
        ("league rps --data games.csv", "as --init"),
        ("league rps --algo bc --set teacher=random", "as --init"),
    ],
)
def test_a_mistake_is_refused_and_leaves_no_run(line, message):
    written("moves,weight_0,weight_1\n0 1,1,0")
    done = run(f"{line} --out r")
    assert (done.exit_code, message in done.stderr, Path("r").exists()) == (2, True, False)
