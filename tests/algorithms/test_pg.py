import inspect
from pathlib import Path

import numpy as np
import pytest
from fake_envs import Aim, Forever, Match
from fake_user_code import Mixed, Recall
from helpers import assert_same_run, flat_weights

import randori
from randori import UsageError
from randori.algorithms import pg


@pytest.mark.slow
def test_it_learns_cartpole_without_a_baseline():
    with randori.Trainer("pg", "cartpole", {"baseline": False}) as trainer:
        assert trainer.fit(150_000, stop_return=200)["return_mean"] >= 200


@pytest.mark.parametrize(
    ("env", "arguments", "config", "min_return"),
    [
        (Match, {"scale": 0.01}, {}, 0.0095),
        (Match, {"scale": 1000}, {"baseline": False}, 950),
        (Aim, {}, {}, -15),
        (Mixed, {}, {}, 3.7),
        (Recall, {"where": "observation"}, {"memory": "lstm", "memory_size": 16}, 0.95),
    ],
)
@pytest.mark.slow
def test_it_learns_with_every_feature_and_at_any_scale(trainer, env, arguments, config, min_return):
    training = trainer(env, {"lr": 0.01, "minibatch": 128} | config, "pg", env_args=arguments)
    training.fit(15_000)
    assert (
        randori.evaluate(env, training.run, greedy=True, env_args=arguments).return_mean
        > min_return
    )


@pytest.mark.parametrize(("baseline", "weights"), [(False, [1.5, 1.0]), (True, [-0.5, -1.0])])
def test_each_action_is_weighted_by_the_return_that_followed(trainer, baseline, weights):
    class Twice(Forever):
        def step(self, action):
            self.count += 1
            return np.ones(1, np.float32), 1.0, self.count == 2, False, {}

    config = {"baseline": baseline, "gamma": 0.5, "envs": 1, "rollout": 2}
    training = trainer(Twice, config, "pg")
    training._loop.setup.learner.agent.returns.mean[:] = 2  # Every value is now 2.
    scaled = np.array(weights) / np.sqrt(np.mean(np.square(weights)))
    assert training.train()["policy_loss"] == pytest.approx(np.log(2) * scaled.mean())


@pytest.mark.parametrize("baseline", [True, False])
@pytest.mark.slow
def test_truncation_bootstraps(trainer, baseline):
    config = {"gamma": 0.9, "envs": 4, "rollout": 10, "minibatch": 8, "lr": 0.01}
    training = trainer(Forever, config | {"baseline": baseline}, "pg")
    training.fit(iterations=100)
    assert training.agent.value([1]) == pytest.approx(10, rel=0.03)


def test_a_copy_of_its_file_runs_and_resumes_as_the_users_own(trainer):
    source = inspect.getsource(pg)
    assert {line.split()[1] for line in source.splitlines() if "from randori" in line} == {
        "randori.toolkit"
    }
    Path("mine.py").write_text(source)
    built_in = trainer(algorithm="pg")
    built_in.fit(iterations=4)
    with trainer(algorithm="mine.py:PG") as own:
        own.fit(iterations=2)
    Path("mine.py").rename("moved.py")
    with pytest.raises(UsageError, match="no file"):
        randori.Trainer.resume("run-1")
    with pytest.raises(UsageError, match="init="):
        randori.Trainer.resume("run-1", algorithm="ppo")
    with randori.Trainer.resume("run-1", algorithm="moved.py:PG") as rest:
        rest.fit(iterations=4)
    assert_same_run("run-0", "run-1")
    # Its agent names no code.
    assert (flat_weights(randori.load("run-1")) == flat_weights(built_in.agent)).all()
    with pytest.raises(UsageError, match=r"must be a randori\.toolkit\.Algorithm"):
        trainer(algorithm="moved.py:PGLearner")


def test_a_users_learner_may_call_zero_grad_and_keep_notes(trainer):
    source = inspect.getsource(pg).replace(
        "            scores =", "            self.agent.network.zero_grad()\n            scores ="
    )
    counting = (
        "        self.notes['calls'] = self.notes.get('calls', 0) + 1\n        return self.notes"
    )
    Path("mine.py").write_text(source.replace("        names =", f"{counting}\n        names ="))
    options = {"callback": lambda control: control.set(keep_checkpoints=control.result["steps"])}
    built_in = trainer(algorithm="pg")
    built_in.fit(iterations=3)
    with trainer(algorithm="mine.py:PG", **options) as own:
        own.fit(iterations=2)
    with randori.Trainer.resume("run-1") as own:
        assert own.train()["calls"] == 3
        np.testing.assert_array_equal(flat_weights(own.agent), flat_weights(built_in.agent))
