"""The whole algorithm."""

import fake_dynamics
import fake_user_code
import numpy as np
import pytest
from helpers import as_json, assert_same_run, flat_weights, run

import randori
from randori.algorithms.mbmpo import dynamics_trainer, learner

SMALL = {
    **{"rollout": 60, "replay_fill": 50, "meta_steps": 2, "epochs": 2, "horizon": 5},
    **{"ensemble": 3, "imagined_envs": 8, "model_hidden": [16], "model_updates": 50},
}
LEARNING = {
    **{"rollout": 100, "replay_fill": 100, "lr": 0.02, "gamma": 0.8, "meta_steps": 10},
    **{"horizon": 10, "imagined_envs": 16, "epochs": 4, "entropy_bonus": 0},
    **{"model_hidden": [32], "model_lr": 0.02, "model_updates": 200},
}


@pytest.fixture
def small(trainer):
    def make(env=fake_dynamics.PointMass, config=None, **options):
        return trainer(env, SMALL | (config or {}), "mbmpo", **options)

    return make


@pytest.mark.parametrize("inner_steps", [1, 0])
@pytest.mark.slow
def test_it_learns_the_point_mass_in_300_real_steps(small, inner_steps):
    training = small(config=LEARNING | {"inner_steps": inner_steps})
    result = training.fit(300)
    found = randori.evaluate(fake_dynamics.PointMass, training.agent, episodes=200, greedy=True)
    assert (
        found.return_mean > fake_dynamics.best_return() - 0.8
    )  # Random play is 11 below the best.
    assert abs(result["return_gap"]) < 1


@pytest.mark.slow
def test_real_steps_that_gather_at_the_goal_do_not_change_the_policy_elsewhere(small):
    """The learning rate is too low to matter, so only new statistics could."""
    stages = [{"until_steps": 100}, {"lr": 1e-12, "meta_steps": 1, "model_updates": 1}]
    training = small(config=LEARNING | {"stages": stages})
    training.train()
    before = training.agent.act(np.array([0.2, -0.1]), greedy=True)[0]
    training.fit(400)
    assert training.agent.act(np.array([0.2, -0.1]), greedy=True)[0] == pytest.approx(before)


@pytest.mark.slow
def test_the_statistics_of_the_policy_widen_when_observations_outgrow_them(small):
    stages = [{"until_steps": 60}, {"env_args": {"unit": 1000.0}}]
    training = small(config={"stages": stages})
    training.fit(120)
    assert training.agent.observations.scale == pytest.approx(350, rel=0.5)


@pytest.mark.slow
def test_a_mean_far_beyond_the_bounds_of_the_action_is_brought_back_and_corrected(small):
    """Every sample is then the same action, so the policy gradient says nothing."""
    training = small(config=LEARNING | {"inner_steps": 0, "meta_steps": 20, "activation": "tanh"})
    training.train()
    mlp = training._loop.setup.learner.agent.network.policy.mlp
    *_, (_, bias) = mlp.layers(mlp.weights.detach())
    bias += 5
    training.fit(300)
    found = randori.evaluate(fake_dynamics.PointMass, training.agent, greedy=True)
    assert found.return_mean > -8  # Random play scores -12, and that one action -29.


@pytest.mark.slow
def test_it_learns_discrete_actions_and_endings(small):
    training = small(fake_dynamics.Ledge, LEARNING)
    training.fit(100)
    assert randori.evaluate(fake_dynamics.Ledge, training.agent, episodes=50).return_mean > 0.95
    start = {"cell": 3, "lamp": 0, "place": np.array([3])}
    assert training.agent.value(start) == pytest.approx(0.8, abs=0.1)


@pytest.mark.parametrize(
    "network",
    [
        {},
        {"encoder": fake_user_code.Encoder},
        {"network": fake_user_code.Whole},
        {"shared_network": True},
    ],
    ids=lambda config: "".join(config),
)
def test_an_inner_step_raises_the_imagined_return(small, network):
    changes = {"lr": 1e-9, "inner_steps": 2, "inner_lr": 0.6, "imagined_envs": 64, "meta_steps": 1}
    changes |= {"epochs": 1, "model_updates": 100} | network
    first, second = small(config=LEARNING | changes).train()["inner"].values()
    assert first["return_before"] + 0.5 < first["return_after"] == second["return_before"]
    assert second["return_before"] < second["return_after"]


def test_each_task_has_its_own_standardised_advantages_and_adapted_weights(small, monkeypatch):
    seen, outer_loss = [], learner.outer_loss

    def spy(policy, weights, batches, config):
        loss, terms = outer_loss(policy, weights, batches, config)
        seen.append((batches, terms))
        return loss, terms

    monkeypatch.setattr(learner, "outer_loss", spy)
    small(config={"meta_steps": 1, "epochs": 1, "inner_steps": 2, "inner_lr": 0.5}).train()
    assert [[len(batch) for batch in batches] for batches, _ in seen] == [[40] * 3] * 3
    for batches, terms in seen:
        moments = [(batch.advantages.mean(), batch.advantages.std()) for batch in batches]
        np.testing.assert_allclose(moments, [(0, 1)] * 3, atol=1e-5)
        # The steps that are differentiated lead to just the policies that played.
        np.testing.assert_allclose(terms[3:], 0, atol=1e-7)


@pytest.mark.slow
def test_real_and_imagined_steps_are_counted_apart(small):
    training = small(config={"replay_fill": 100})
    filling, first, second = (training.train() for _ in range(3))
    assert filling.keys() == second.keys()
    assert (filling["updates"], filling["imagined_steps"], filling["models"]) == (0, 0, {})
    rollout = 3 * 8 * 5
    assert (first["imagined_steps"], first["return_gap"]) == (2 * 2 * rollout, None)
    assert second["imagined_steps"] == (2 * 2 * 2 + 1) * rollout
    assert (second["steps"], second["replay_steps"], second["episodes"]) == (180, 180, 18)
    assert (second["length_mean"], second["updates"]) == (fake_dynamics.LENGTH, 8)
    assert second["real_return"] == pytest.approx(second["return_mean"] / 2, rel=0.3)
    assert second["return_gap"] == second["imagined_return"] - second["real_return"]
    errors = [each["validation_error"] for each in second["models"].values()]
    assert (len(set(errors)), second["validation_error"]) == (3, np.mean(errors))
    assert second["disagreement"] > 0 == small(config={"ensemble": 1}).train()["disagreement"]


def test_the_penalty_grows_while_the_kl_is_too_large(small):
    training = small(config={"inner_kl_target": 1e-12, "lr": 0.01})
    assert [training.train()["inner"]["0"]["kl_weight"] for _ in range(2)] == [4, 16]


@pytest.mark.slow
def test_a_split_run_that_drops_old_steps_equals_an_unbroken_one(small):
    config = {"envs": 2, "replay_megabytes": 0.02}
    whole, split = small("cartpole", config), small("cartpole", config)
    assert whole.fit(iterations=4)["replay_steps"] < 480
    split.fit(iterations=2)
    split.close()
    with randori.Trainer.resume(split.run) as resumed:
        resumed.fit(iterations=4)
    assert_same_run(whole.run, split.run)


@pytest.mark.slow
def test_a_resume_can_change_the_inner_steps_but_not_the_ensemble(small):
    with small("Pendulum-v1", {"envs": 1}) as training:
        training.fit(iterations=1)
    assert "needs a new run" in run(f"resume {training.run} --set ensemble=2").stderr
    result = as_json(f"resume {training.run} --steps 120 --set inner_steps=3")
    assert (result["replay_steps"], len(result["inner"])) == (120, 3)
    assert result["return_gap"] is not None


@pytest.mark.slow
def test_agents_pass_to_and_from_other_algorithms_and_models_go_with_them(small, trainer):
    first, ppo = small("pendulum"), trainer("pendulum")
    first.fit(iterations=1)
    ppo.fit(iterations=1)
    auxiliary_state = small("pendulum", init=first.run).agent.auxiliary_state
    assert (auxiliary_state["models"] == first.agent.auxiliary_state["models"]).all()
    assert small("pendulum", {"ensemble": 2}, init=first.run).train()["updates"]
    assert small("pendulum", init=ppo.run).train()["updates"]
    assert trainer("pendulum", {"epochs": 1}, "mappo", init=first.run).train()["updates"]


@pytest.mark.slow
def test_first_order_changes_the_update(small):
    def weights(**config):
        (training := small(config=config)).train()
        return flat_weights(training.agent).tolist()

    assert weights() != weights(first_order=True)


@pytest.mark.slow
def test_the_steps_of_an_earlier_task_are_set_aside_but_not_lost(small, caplog):
    stages = [{"until_steps": 120}, {"env_args": {"unit": 2.0}}]
    with small(f"{fake_dynamics.FILE}:PointMass", {"stages": stages}) as training:
        assert [training.train()["replay_steps"] for _ in range(3)] == [60, 120, 60]
    assert "ignore the 120 earlier real steps" in caplog.text
    assert as_json(f"resume {training.run} --steps 240 --env-arg offset=1")["replay_steps"] == 60
    again = as_json(f"resume {training.run} --steps 300 --set earlier_tasks=true")
    assert again["replay_steps"] == 300
    with randori.Trainer.resume(training.run, {"reward_weights": {"reward": 2}}) as training:
        training.train()
    assert "set `earlier_tasks=false`" in caplog.text


@pytest.mark.slow
def test_new_reward_weights_set_the_earlier_steps_aside(small):
    stages = [{"until_steps": 120}, {"reward_weights": {"reward": 2}}]
    with small(config={"stages": stages}) as training:
        assert [training.train()["replay_steps"] for _ in range(3)] == [60, 120, 60]


@pytest.mark.slow
def test_a_diverged_model_is_reported_left_out_and_replaced(small, caplog):
    def spoiled(ensemble, *arguments):
        ensemble.weights.detach()[1] = np.nan
        monkeypatch.undo()
        return dynamics_trainer.fit(ensemble, *arguments)

    training = small(config=LEARNING)
    monkeypatch = pytest.MonkeyPatch()
    monkeypatch.setattr(dynamics_trainer, "fit", spoiled)
    result = training.train()
    assert "Models [1] diverged" in caplog.text
    assert (result["diverged_models"], result["imagined_steps"]) == (1, 10 * 2 * 2 * 16 * 10)
    assert result["models"]["1"] == {"validation_error": None, "updates": 0, "diverged": True}
    assert training.fit(300)["diverged_models"] == 0
    assert randori.evaluate(fake_dynamics.PointMass, training.agent, greedy=True).return_mean > -2


@pytest.mark.slow
@pytest.mark.parametrize("model_lr", [1e3, 1e30])
def test_when_all_diverge_the_policy_is_untouched_and_no_more_steps_are_spent(small, model_lr):
    with small(config={"model_lr": model_lr}) as training:
        before = flat_weights(training.agent)
        with pytest.raises(randori.RandoriError, match="lower `model_lr`"):
            training.fit(10_000)
        assert (flat_weights(training.agent) == before).all()
    assert (training.result["steps"], training.result["diverged_models"]) == (180, 3)
    result = as_json(f"resume {training.run} --steps 240 --set model_lr=0.01")
    assert (result["replay_steps"], result["diverged_models"]) == (240, 0)


def only_real(observations, actions, next_observations):
    assert np.allclose(next_observations, observations + fake_dynamics.SPEED * actions)
    return fake_dynamics.cost(observations, actions, next_observations)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"inner_lr": 1e6}, "large `inner_lr`"),
        ({"reward_function": only_real}, "called on imagined steps"),
        (
            {"reward_function": lambda *step: fake_dynamics.cost(*step)[:1].repeat(len(step[0]))},
            "Fix it",
        ),
    ],
)
def test_a_failure_in_learning_is_undone_and_costs_no_real_step(small, config, message):
    with small(config=config) as training:
        before = flat_weights(training.agent)
        with pytest.raises((randori.RandoriError, AssertionError), match=message):
            training.fit(1000)
    assert (flat_weights(randori.load(training.run)) == before).all()
    mended = "--set inner_lr=0.02 --set reward_function=none"
    assert as_json(f"resume {training.run} --steps 120 {mended}")["replay_steps"] == 120


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (
            {"reward_function": lambda o, a, n: fake_dynamics.cost(n, a, o)},
            "gave .* raise `reward_tol",
        ),
        (
            {"reward_function": lambda o, a, n: fake_dynamics.cost(o, a, n) * np.nan},
            "gave nan where",
        ),
        ({"reward_function": lambda o, a, n: -np.abs(n).sum()}, "one number for each row"),
        ({"reward_function": lambda o, a, n: -np.abs(n).sum(keepdims=True)[0]}, "batch of 60"),
        ({"ending_function": lambda o, a, n: n[:, 0] < 9}, "gave 1 where the environment gave 0"),
        ({"ending_function": lambda n: False}, r"must be a function f\(observations, actions"),
    ],
)
def test_a_function_that_disagrees_with_real_steps_is_refused(small, config, message):
    with pytest.raises(randori.UsageError, match=message):
        small(config=config).train()


def test_a_function_may_be_as_far_out_as_it_is_allowed(small):
    def rough(*step):
        return fake_dynamics.cost(*step) + 0.05

    assert small(config={"reward_function": fake_dynamics.cost}).train()["updates"]
    assert small(config={"reward_function": rough, "reward_tolerance": 0.05}).train()["updates"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (f"{fake_user_code.FILE}:Spot", "cannot model pixels"),
        ("rps", "has 2 seats"),
        ("Taxi-v4", "has action masks"),
        ("cartpole --set memory=lstm", "takes no `memory`"),
        ("cartpole --set opening=2", "random steps of an `opening`"),
        ("cartpole --set frames=2", "takes no `memory` or `frames`"),
        (f"cartpole --set network={fake_user_code.FILE}:Remembering", "a recurrent network"),
        ("cartpole --set horizon=10000 --set imagined_envs=10000", "Lower `imagined_envs`"),
        ("cartpole --set replay_megabytes=0.001", "Raise `replay_megabytes`"),
    ],
)
def test_what_cannot_be_modelled_is_refused_at_the_start(arguments, message, tmp_path):
    done = run(f"train mbmpo {arguments} --out refused")
    assert (done.exit_code, (tmp_path / "refused").exists()) == (2, False)
    assert message in " ".join(done.stderr.split())
