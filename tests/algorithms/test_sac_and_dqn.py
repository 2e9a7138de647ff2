"""What SAC and DQN learn, on tasks whose answers are known."""

import logging
import shutil

import numpy as np
import pytest
from fake_goal_envs import Aim, BitFlips, Constant, Lock
from fake_user_code import Recall, Spot

import randori
from randori.learning import transition_learner

QUICK = {"hidden": [32, 32], "replay_fill": 200, "tensorboard": False, "eval_opponent": None}


def trained(algorithm, env, steps, config=None, out="run", **options):
    with randori.Trainer(algorithm, env, QUICK | (config or {}), out=out, **options) as trainer:
        trainer.fit(steps)
        return trainer.agent


def greedy_return(env, agent, **options):
    return randori.evaluate(env, agent, episodes=50, greedy=True, **options).return_mean


@pytest.mark.parametrize("algorithm", ["sac", "dqn"])
@pytest.mark.parametrize("td_steps", [1, 3])
@pytest.mark.parametrize(("terminates", "value"), [(True, 1.875), (False, 2)])
def test_a_truncation_is_bootstrapped_and_a_termination_is_not(
    algorithm, td_steps, terminates, value
):
    config = {"gamma": 0.5, "td_steps": td_steps, "target_updates": 10, "updates_per_step": 1}
    config |= {"initial_temperature": 1e-6} if algorithm == "sac" else {}
    arguments = {"terminates": terminates, "continuous": algorithm == "sac"}
    agent = trained(algorithm, Constant, 1500, config, env_args=arguments)
    assert agent.value(np.zeros(1, np.float32)) == pytest.approx(value, abs=0.04)


def test_sac_takes_nested_and_unbounded_actions():
    assert greedy_return(Aim, trained("sac", Aim, 3000)) > -0.15


@pytest.mark.parametrize("algorithm", ["sac", "dqn"])
@pytest.mark.parametrize("minibatch", [33, 1000])  # The larger is halved between threads.
def test_the_kernel_makes_the_same_updates_as_plain_pytorch(algorithm, minibatch, monkeypatch):
    monkeypatch.setattr(transition_learner, "_MAX_SAMPLED_FLOATS", 1)  # So that both sample alike.
    env = "pendulum" if algorithm == "sac" else "tictactoe"
    config = {"minibatch": minibatch, "envs": 4, "rollout": 64, "updates_per_step": 0.04}
    config |= {"schedule_steps": 10**6, "lr": 1e-3}
    fused, plain = (
        trained(algorithm, env, 512, config | {"fused": fused}, f"run-{fused}").state()["weights"]
        for fused in (True, False)
    )
    assert any(np.abs(each[-20:]).sum() > 0 for each in fused.values())  # Last layers began at 0.
    for name in fused:
        assert fused[name] == pytest.approx(plain[name], abs=1e-4)


@pytest.mark.parametrize("option", [{"quantiles": 8}, {"priority_power": 0.6}, {"frames": 3}])
def test_dqn_learns_with_each_option(option):
    agent = trained("dqn", Lock, 3000, option | {"gamma": 0.8}, env_args={"length": 3})
    assert greedy_return(Lock, agent, env_args={"length": 3}) == 1


@pytest.mark.slow
def test_dqn_remembers():
    config = {"memory": "gru", "memory_size": 16, "lr": 0.005, "updates_per_step": 0.15}
    assert greedy_return(Recall, trained("dqn", Recall, 8000, config)) > 0.9


@pytest.mark.slow
def test_dqn_reads_images():
    config = {"updates_per_step": 0.15, "lr": 0.002}
    agent = trained("dqn", Spot, 2000, config, env_args={"side": 8})
    assert greedy_return(Spot, agent, env_args={"side": 8}) > 0.9


@pytest.mark.slow
@pytest.mark.parametrize("league", [False, True])
def test_dqn_learns_a_game_by_playing_itself(league):
    config = {"hidden": [64], "updates_per_step": 0.1}
    agent = trained("dqn", "tictactoe", 30_000, config, league=league)
    assert greedy_return("tictactoe", agent, opponent="random") > 0.6


def test_hindsight_is_on_by_itself_and_solves_what_is_hopeless_without():
    found = {
        her: greedy_return(BitFlips, trained("dqn", BitFlips, 10_000, config, f"run-{her}"))
        for her, config in [(True, {"hidden": [128]}), (False, {"hidden": [128], "her": False})]
    }
    assert found[True] > -6 > -9 > found[False]


class PaidBitFlips(BitFlips):
    """Its reward is 1,000 at the goal, and 0 elsewhere."""

    def compute_reward(self, achieved_goal, desired_goal, info):
        return 1000.0 * np.array_equal(achieved_goal, desired_goal)


def test_rewards_for_other_goals_set_the_unit_of_values_and_end_random_play():
    config = QUICK | {"epsilon": 0.1}
    with randori.Trainer("dqn", PaidBitFlips, config, env_args={"bits": 30}) as trainer:
        result = trainer.train()
        assert result["return_max"] == 0
        assert result["epsilon"] == 0.1
        assert 100 < trainer.agent.returns.scale[0] < 1000


class GlitchingBitFlips(BitFlips):
    """Its fiftieth reward is absurd."""

    steps = 0

    def step(self, action):
        seen, reward, *rest = super().step(action)
        self.steps += 1
        return seen, 1e12 if self.steps == 50 else reward, *rest


def test_an_outlying_reward_does_not_come_back_with_other_goals():
    config = QUICK | {"envs": 1, "rollout": 200, "replay_fill": 100}
    with randori.Trainer("dqn", GlitchingBitFlips, config) as trainer:
        trainer.train()
        assert trainer.train()["td_loss"] < 100
        assert trainer.agent.returns.scale[0] < 100


@pytest.mark.parametrize("algorithm", ["ppo", "impala", "dqn"])
def test_the_bonus_finds_a_rare_reward_and_stays_out_of_the_returns(algorithm):
    config = {"exploration_bonus": 0.01, "tensorboard": False}
    with randori.Trainer(algorithm, Lock, config, out="run") as trainer:
        results = []
        trainer.fit(60_000, stop_return=0.5, progress=results.append)
    assert results[-1]["return_mean"] > 0.3
    assert {each[key] for each in results for key in ("return_min", "return_max")} <= {0, 1}


def test_a_run_that_sees_no_reward_names_the_bonus_once(caplog):
    with caplog.at_level(logging.WARNING), randori.Trainer("ppo", Lock, {"epochs": 1}) as trainer:
        trainer.fit(60_000)
    assert caplog.text.count("exploration_bonus") == 1


@pytest.mark.parametrize("algorithm", ["dqn", "mbmpo"])
def test_logged_steps_come_before_the_first_real_one_and_are_not_needed_again(algorithm):
    randori.record("corridor", "expert", episodes=30, out="steps.csv")
    config = {"model_updates": 10, "meta_steps": 1, "replay_fill": 50}
    config = config if algorithm == "mbmpo" else {}
    randori.Trainer(algorithm, "corridor", config, data="steps.csv", out="run").close()
    shutil.move("steps.csv", "elsewhere.csv")
    with randori.Trainer.resume("run") as trainer:
        result = trainer.train()
    assert result["replay_steps"] > result["steps"] + 100


def test_logged_steps_that_do_not_fit_are_reported(caplog):
    randori.record("corridor", "expert", episodes=60, out="steps.csv")
    config = {"replay_size": 100, "replay_fill": 50}
    randori.Trainer("dqn", "corridor", config, data="steps.csv").close()
    assert "Raise `replay_size`" in caplog.text


def test_logged_steps_with_frames_left_out_are_refused():
    randori.record("corridor", "expert", episodes=30, out="steps.csv")
    randori.extract("corridor", "steps.csv", out="frames", config={"frame_skip": 2})
    with pytest.raises(randori.UsageError, match="frame_skip"):
        randori.Trainer("dqn", "corridor", data="frames")


def test_logged_steps_teach_what_exploration_would_not_find():
    def opener(observation):
        return observation**2 % 7 % 4

    randori.record(Lock, opener, episodes=20, out="steps.csv")
    assert (
        greedy_return(
            Lock, trained("dqn", Lock, 6000, {"gamma": 0.8, "target_updates": 10}, data="steps.csv")
        )
        == 1
    )


@pytest.mark.parametrize(
    ("algorithm", "env", "config", "words"),
    [
        ("sac", "cartpole", {}, "Use `dqn`"),
        ("dqn", "pendulum", {}, "Use `sac`"),
        ("sac", "pendulum", {"memory": "gru"}, "no recurrent"),
        ("sac", "pendulum", {"her": True}, "compute_reward"),
        ("sac", "pendulum", {"replay_size": 10**11}, r"100,000,000,000 steps.* [GT]i?B"),
        ("dqn", "cartpole", {"replay_size": 10}, "Raise `replay_size`"),
        ("dqn", "cartpole", {"buffer_size": 10}, "replay_size"),
    ],
)
def test_what_cannot_work_is_refused_at_the_start(algorithm, env, config, words):
    with pytest.raises(randori.UsageError, match=words):
        randori.Trainer(algorithm, env, config)


def test_a_rare_goals_reward_is_not_taken_for_an_outlier(caplog):
    class Jackpot(Lock):
        def step(self, action):
            seen, reward, *rest = super().step(action)
            return seen, 1000 * reward - 0.01, *rest

    agent = trained("dqn", lambda: Jackpot(4), 4000, {"gamma": 0.8})
    assert agent.value(3) > 500
    assert "Check the simulator" not in caplog.text
