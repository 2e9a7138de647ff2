import math

import numpy as np
import pytest
from fake_envs import Aim, Forever, Match, Relay, Scripted
from helpers import flat_weights
from home_battery import HomeBattery

import randori


def trained(env, steps, config=None, **options):
    with randori.Trainer("ppo", env, config, **options) as trainer:
        trainer.fit(steps)
        return trainer.agent


@pytest.mark.parametrize("config", [{}, {"shared_network": True}])
@pytest.mark.slow
def test_it_learns_cartpole(config):
    agent = trained("cartpole", 100_000, config)
    assert randori.evaluate("CartPole-v1", agent, episodes=10, greedy=True).return_mean > 300


@pytest.mark.slow
def test_it_learns_with_an_activation_that_is_not_fused(trainer):
    training = trainer(Match, {"activation": "silu", "lr": 0.01, "entropy_bonus": 0})
    training.fit(10_000)
    assert randori.evaluate(Match, training.agent, greedy=True).return_mean == 1


@pytest.mark.slow
def test_it_learns_to_swing_the_pendulum_up():
    assert randori.evaluate("pendulum", trained("pendulum", 200_000)).return_mean > -250


@pytest.mark.slow
def test_it_finds_the_corridors_best_return_and_value():
    agent = trained("corridor", 40_000, {"gamma": 0.9}, env_args={"length": 3})
    found = randori.evaluate("corridor", agent, episodes=1, greedy=True, env_args={"length": 3})
    assert found.return_mean == pytest.approx(0.8)
    assert agent.value([0]) == pytest.approx(-0.1 - 0.09 + 0.81, abs=0.02)


@pytest.mark.slow
@pytest.mark.parametrize("scale", [0.01, 1000])
def test_the_defaults_learn_at_any_scale_of_reward(scale):
    agent = trained(Match, 20_000, env_args={"scale": scale})
    assert min(agent.probabilities([cue])[cue + 1] for cue in (-1, 0, 1)) > 0.9
    assert agent.value([1]) == pytest.approx(scale, rel=0.15)


@pytest.mark.slow
def test_it_learns_continuous_actions_far_from_zero():
    agent = trained(Aim, 30_000)
    actions = [agent.act(state, greedy=True)[0].item() for state in (5, 6)]
    assert actions == pytest.approx([350, 450], abs=10)


@pytest.mark.slow
def test_one_policy_learns_a_different_legal_action_in_each_seat():
    agent = trained(Relay, 20_000)
    assert min(agent.probabilities(0, mask=[1, 1, 0], seat=seat)[seat] for seat in (0, 1)) > 0.9


@pytest.mark.slow
@pytest.mark.parametrize(
    ("both", "config", "value"),
    [
        (False, {}, 10),
        (False, {"normalise_returns": False, "normalise_observations": False}, 10),
        # Returns from five, four ... steps before the end look alike, so the value is their mean.
        (True, {"gae_lambda": 1}, np.mean([10 * (1 - 0.9**n) for n in range(1, 6)])),
    ],
)
def test_truncation_bootstraps_and_termination_wins(trainer, both, config, value):
    common = {"gamma": 0.9, "envs": 4, "rollout": 10, "epochs": 8, "lr": 0.01}
    training = trainer(Forever, common | config, env_args={"both": both})
    training.fit(iterations=100)
    assert training.agent.value([1]) == pytest.approx(value, rel=0.02)


@pytest.mark.parametrize("fused", [True, False])
@pytest.mark.parametrize("env", ["cartpole", "pendulum"])
def test_before_the_first_gradient_step_log_probabilities_equal_the_collected(trainer, env, fused):
    training = trainer(env, {"epochs": 1, "minibatch": 10**6, "lr": 0.05, "fused": fused})
    for _ in range(4):
        result = training.train()
        assert (result["kl"], result["policy_loss"]) == pytest.approx((0, 0), abs=1e-6)


@pytest.mark.parametrize(("rollout", "updates"), [(65, 4), (1, 2)])
def test_awkward_batches_of_constant_reward_give_a_finite_update(trainer, rollout, updates):
    training = trainer(Forever, {"envs": 1, "rollout": rollout, "minibatch": 64, "gamma": 0})
    assert training.train()["updates"] == updates
    training.fit(iterations=5)
    assert np.isfinite([*flat_weights(training.agent), training.agent.value([1])]).all()


def test_a_decision_is_trained_on_only_once_its_outcome_is_known(trainer):
    script = [([0], [0, 0], "--"), ([1], [-1, 1], "tt")]
    training = trainer(Scripted, {"envs": 1, "rollout": 1}, env_args={"script": script})
    assert [training.train()["trained_steps"] for _ in range(4)] == [0, 2, 2, 4]


@pytest.mark.parametrize("env", ["cartpole", "pendulum"])
def test_fused_and_plain_training_take_the_same_steps(trainer, env):
    both = [trainer(env, {"fused": fused, "entropy_bonus": 0.01}) for fused in (True, False)]
    for each in both:
        each.fit(iterations=2)
    # The value's bias begins with a gradient of about 0, whose rounding Adam magnifies.
    np.testing.assert_allclose(*(flat_weights(each.agent) for each in both), atol=2e-4)


def test_the_kl_limit_ends_the_epochs_early(trainer):
    config = {"epochs": 50, "lr": 0.01}
    assert trainer(config=config).train()["updates"] == 50
    assert 1 <= trainer(config=config | {"max_kl": 0.002}).train()["updates"] < 10


@pytest.mark.slow
def test_an_entropy_bonus_keeps_the_entropy_high(trainer):
    low, high = (trainer(Match, {"entropy_bonus": b, "lr": 0.01}).fit(8000) for b in (0, 20))
    assert low["entropy"] < 0.6 < 0.98 * math.log(3) < high["entropy"]


def test_schedules_follow_steps_and_then_hold(trainer):
    config = {"schedule_steps": 512, "lr": [3e-3, 1e-3], "clip": [0.3, 0.1]}
    training = trainer(config=config | {"entropy_bonus": [2, 0]})
    results = [training.train() for _ in range(4)]
    assert [each["lr"] for each in results] == pytest.approx([3e-3, 2e-3, 1e-3, 1e-3])
    assert [each["clip"] for each in results] == pytest.approx([0.3, 0.2, 0.1, 0.1])
    assert [each["entropy_bonus"] for each in results] == [2, 1, 0, 0]


def test_the_discount_and_the_batch_follow_episodes_that_are_all_as_long():
    with randori.Trainer("ppo", HomeBattery, env_args={"config.days": 4}) as trainer:
        trainer.fit(40_000)
        assert trainer.config["gamma"] == pytest.approx(1 - 1 / 96, abs=1e-4)
        assert trainer.history[-1]["steps"] - trainer.history[-2]["steps"] == 2048
    with randori.Trainer("ppo", HomeBattery, {"gamma": 0.995}) as trainer:
        trainer.fit(3000)
        assert trainer.config["gamma"] == 0.995
