import numpy as np
import pytest
from fake_games import Visitors, VisitorsInTurn
from fake_team_envs import Cameras, Favours, Lottery, Mortals, Relay, Treadmill

import randori

QUICK = {"envs": 8, "rollout": 32, "lr": 0.01, "epochs": 4}


@pytest.mark.parametrize(
    ("arguments", "config"),
    [
        ({"scale": 0.01}, {}),
        ({"scale": 1000}, {"policies": "separate", "fused": False}),
        ({"delay": 1}, {"memory": "gru", "memory_size": 16}),
    ],
)
@pytest.mark.slow
def test_members_with_different_spaces_learn_to_pay_each_other(arguments, config, trainer):
    training = trainer(Favours, QUICK | config, "mappo", env_args=arguments)
    training.fit(5000)
    found = randori.evaluate(Favours, training.run, episodes=20, greedy=True, env_args=arguments)
    assert found.return_mean == pytest.approx(2 * arguments.get("scale", 1))


@pytest.mark.slow
def test_independent_learners_are_paid_only_their_own_rewards(trainer):
    assert trainer(Favours, QUICK).fit(5000)["return_mean"] < 1.6


@pytest.mark.slow
@pytest.mark.parametrize(("state", "explained"), [("own", 1), ("joined", 0)])
def test_the_critic_reads_what_no_member_can_see(state, explained, trainer):
    result = trainer(Lottery, QUICK | {"global_state": state}, "mappo").fit(3000)
    assert result["explained_variance"] == pytest.approx(explained, abs=0.05)


@pytest.mark.slow
def test_values_bootstrap_through_a_time_limit(trainer):
    training = trainer(Treadmill, QUICK | {"gamma": 0.9}, "mappo")
    training.fit(10_000)
    assert training.agent.value(0, seat=1) == pytest.approx(10, abs=0.3)


@pytest.mark.parametrize(
    ("algorithm", "config"),
    [
        ("mappo", QUICK | {"lr": 1e-3}),
        ("qmix", {"envs": 8, "replay_fill": 50, "updates_per_step": 0.03}),
    ],
)
@pytest.mark.slow
def test_a_global_state_may_be_joined_from_images(algorithm, config, trainer):
    training = trainer(Cameras, config, algorithm)
    training.fit(1500)
    assert randori.evaluate(Cameras, training.run, episodes=10, greedy=True).return_mean == 2


@pytest.mark.slow
@pytest.mark.parametrize("env", [Visitors, VisitorsInTurn])
def test_members_may_come_and_go_and_have_continuous_actions(env, trainer):
    training = trainer(env, QUICK | {"gamma": 0.5}, "mappo")
    assert training.fit(2000)["explained_variance"] > 0.9
    action, _ = randori.load(training.run).act([1, 1], seat=2)
    assert action.shape == (1,)


@pytest.mark.slow
@pytest.mark.parametrize(("arguments", "best"), [({"wage": 1}, 40), ({"wage": -1, "fee": 3}, -40)])
def test_a_member_gains_nothing_by_dying(arguments, best, trainer):
    training = trainer(Mortals, QUICK | {"gamma": 0.8}, "mappo", env_args=arguments)
    training.fit(3000)
    found = randori.evaluate(Mortals, training.run, episodes=1, greedy=True, env_args=arguments)
    assert found.returns == [best]


@pytest.mark.parametrize(
    ("algorithm", "config"),
    [
        ("mappo", QUICK | {"gae_lambda": 0}),
        ("qmix", {"envs": 8, "memory": "none", "trace_lambda": 0, "updates_per_step": 0.05}),
    ],
)
@pytest.mark.slow
def test_members_who_take_turns_are_credited_with_their_own_moves(algorithm, config, trainer):
    training = trainer(Relay, config | {"gamma": 0.5, "opening": 1, "frames": 2}, algorithm)
    training.fit(4000)
    assert randori.evaluate(Relay, training.run, episodes=5, greedy=True).return_mean == 6


def test_a_teacher_is_followed_and_may_leave(trainer):
    config = QUICK | {"teacher": "expert", "teacher_weight": 10}
    training = trainer("two-step", config, "mappo")
    assert training.fit(2000)["teacher_kl"] < 0.1
    training.close()
    with randori.Trainer.resume(training.run, {"teacher": None}) as alone:
        assert "teacher_kl" not in alone.train()


def test_a_new_run_keeps_the_critic_and_ppo_and_mappo_can_start_each_other(trainer):
    first = trainer("two-step", QUICK, "mappo")
    first.fit(iterations=1)
    second = trainer("two-step", {}, "mappo", init=first.run, seed=1)
    np.testing.assert_equal(second.agent.auxiliary_state, first.agent.auxiliary_state)
    plain = trainer("two-step", init=first.run)
    plain.fit(iterations=1)
    assert plain.agent.auxiliary_state is None
    assert trainer("two-step", {}, "mappo", init=plain.run).train()["updates"]
