import numpy as np
import pytest
from fake_user_code import FILE, Recall
from helpers import assert_same_run, flat_weights

import randori
from randori import UsageError

QUICK = {"lr": 0.01, "epochs": 4}
OWN = {"network": f"{FILE}:Remembering"}


@pytest.mark.parametrize(
    ("config", "where"),
    [
        ({"memory": "lstm"}, None),
        ({"memory": "gru", "shared_network": True}, None),
        ({"memory": "lstm", "rollout": 7}, "method"),
        ({"memory": "gru", "encoder": f"{FILE}:Encoder"}, "info"),
        ({"frames": 4}, None),
        (OWN, None),
    ],
)
@pytest.mark.slow
def test_it_learns_to_recall_a_cue(trainer, config, where):
    size = {"memory_size": 16} if "memory" in config else {}
    training = trainer(Recall, QUICK | size | config, env_args={"where": where})
    training.fit(10_000)
    agent = randori.load(training.run, trust_code=True)
    found = randori.evaluate(Recall, agent, env_args={"where": where}, greedy=True)
    assert found.return_mean == 1
    for cue in range(3):
        mask, memory = [1, 1, 1], None
        for observation in (cue, -1, -1):
            _, memory = agent.act(observation, memory, mask)
        assert agent.act(-1, memory, mask, greedy=True)[0] == 10 + cue
        assert agent.probabilities(-1, memory.tolist(), mask).argmax() == cue
        assert agent.value(-1, memory) > 0.7


def test_without_memory_it_can_only_guess(trainer):
    assert trainer(Recall, QUICK).fit(10_000)["return_mean"] < 0.5


@pytest.mark.parametrize(
    "config",
    [
        {"memory": "lstm"},
        {"memory": "lstm", "fused": False},
        {"memory": "gru", "frames": 2, "encoder": f"{FILE}:Encoder"},
        OWN,
    ],
)
def test_across_a_cut_recomputed_log_probabilities_equal_the_collected(trainer, config):
    once = {"epochs": 1, "minibatch": 10**6, "lr": 0.05, "rollout": 10, "sequence": 4}
    arguments = {"length": 15, "where": "info", "truncate": True}
    training = trainer(Recall, once | config, env_args=arguments)
    results = [training.train() for _ in range(5)]
    assert results[-1]["entropy"] < 0.99 * np.log(2)  # The policy has moved.
    assert results[-1]["trained_steps"] == results[-1]["steps"]
    for result in results:
        assert (result["kl"], result["policy_loss"]) == pytest.approx((0, 0), abs=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize("fused", [True, False])
def test_a_greatest_length_of_8_or_64_gives_the_same_update_on_short_episodes(trainer, fused):
    config = {"memory": "lstm", "fused": fused, "minibatch": 50}
    both = [trainer(Recall, config | {"sequence": n}, env_args={"length": 7}) for n in (8, 64)]
    short, long = (each.fit(iterations=3) for each in both)
    assert all(short[key] == long[key] for key in ("policy_loss", "value_loss", "grad_norm"))
    np.testing.assert_array_equal(*(flat_weights(each.agent) for each in both))


@pytest.mark.parametrize(
    ("env", "config"),
    [
        ("cartpole", {"memory": "lstm", "frames": 2}),
        ("traffic", {"memory": "gru"}),
        ("pendulum", {"encoder": f"{FILE}:Encoder"}),
    ],
)
def test_a_split_run_equals_an_unbroken_one(trainer, env, config):
    trainer(env, config).fit(iterations=4)
    with trainer(env, config) as half:
        half.fit(iterations=2)
    with randori.Trainer.resume("run-1") as rest:
        rest.fit(iterations=4)
    assert_same_run("run-0", "run-1")


@pytest.mark.parametrize("memory", [np.zeros(3), "text", np.full(256, np.nan), (1, np.zeros(256))])
def test_a_memory_from_elsewhere_is_refused(trainer, memory):
    with pytest.raises(UsageError, match="`memory` must be"):
        trainer(Recall, {"memory": "lstm"}).agent.act(0, memory)
