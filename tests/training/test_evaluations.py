import numpy as np
import pytest
from fake_envs import Counter, Noise
from fake_user_code import Mixed
from helpers import assert_same_run, flat_weights, metric_lines

import randori
from randori import Trainer, UsageError


def test_evaluation_comes_at_its_steps_and_leaves_training_alone(trainer):
    plain, examined = trainer(), trainer(config={"eval_steps": 600, "eval_episodes": 7})
    for each in (plain, examined):
        each.fit(iterations=8)
    lines = [line for line in metric_lines("run-1") if line["evaluation"]]
    assert [line["steps"] for line in lines] == [768, 1280, 2048]
    assert {line["evaluation"]["episodes"] for line in lines} == {7}
    assert examined.result["episodes"] == plain.result["episodes"]
    np.testing.assert_array_equal(flat_weights(plain.agent), flat_weights(examined.agent))

    with trainer(config={"eval_steps": 600, "eval_episodes": 7}) as half:
        half.fit(iterations=4)
    with Trainer.resume("run-2") as rest:
        rest.fit(iterations=8)
    assert_same_run("run-1", "run-2")


def test_evaluation_shares_no_episode_with_training_or_with_a_later_eval(trainer):
    def log(transition):
        transition.log(transition.reward)

    training = trainer(
        Noise, {"eval_steps": 1}, metrics=log, evaluator=lambda agent, play: {"all": play().returns}
    )
    first, second = (training.train()["evaluation"]["all"] for _ in range(2))
    assert first == second
    others = training.read_records() + randori.evaluate(Noise, "random").returns
    assert len(set(first) - set(others)) == 10


def corridors(agent, play):
    short, long = (play(env_args={"length": n}, episodes=3, greedy=True) for n in (4, 7))
    return {"short": short, "long": long.length_mean, "value": np.float32(agent.value([0]))}


def test_an_evaluator_gives_each_environment_its_own_parameters_and_adds_metrics(trainer):
    with trainer("corridor", {"lr": 0.01}, evaluator=corridors, env_args={"length": 5}) as training:
        training.fit(iterations=1)
    with Trainer.resume("run-0") as training:
        found = training.fit(10_000)["evaluation"]
        assert training.result["length_min"] == 5
    assert (found["short"]["length_mean"], found["long"]) == (4, 7)
    assert found["short"]["return_mean"] == pytest.approx(0.7)
    assert found["value"] == pytest.approx(0.57, abs=0.1)


def test_eval_env_args_reach_only_the_evaluation(trainer):
    result = trainer(Counter, {"eval_steps": 1, "eval_env_args.length": 5}).train()
    assert (result["length_mean"], result["evaluation"]["length_mean"]) == (3, 5)


@pytest.mark.parametrize(
    ("env", "config", "message"),
    [
        (Counter(), {"eval_steps": 10}, "environments of its own"),
        (Counter, {"eval_steps": 10, "eval_env_args": {"size": 1}}, "Evaluation: Unknown"),
    ],
)
def test_an_evaluation_that_cannot_work_is_refused_at_the_start(trainer, env, config, message):
    with pytest.raises(UsageError, match=message):
        trainer(env, config)


@pytest.mark.parametrize(
    ("evaluator", "message"),
    [(lambda agent, play: 5, "dict of metrics"), (lambda agent, play: play(episode=2), "episodes")],
)
def test_an_evaluators_mistake_is_named_and_the_run_is_saved(trainer, evaluator, message):
    with pytest.raises(UsageError, match=message):
        trainer(config={"eval_steps": 1}, evaluator=evaluator).train()
    assert randori.load("run-0").act(np.zeros(4))[0] in (0, 1)


def each_step(transition):
    transition.log((transition.copy, transition.episode_length))


def each_episode(transition):
    if transition.terminated or transition.truncated:
        transition.log({"return": transition.episode_return})
        return {"last": transition.reward}


def test_the_log_keeps_the_latest_records_until_they_are_read(trainer):
    training = trainer(Counter, {"envs": 2, "rollout": 2, "keep_records": 5}, metrics=each_step)
    assert training.train()["records_dropped"] == 0
    assert training.read_records() == [(0, 1), (1, 1), (0, 2), (1, 2)]
    assert training.read_records() == []
    assert [training.train()["records_dropped"] for _ in range(2)] == [0, 3]
    assert training.read_records() == [(1, 1), (0, 2), (1, 2), (0, 3), (1, 3)]


def test_a_callback_can_read_the_log(trainer):
    def count(control):
        control.result["read"] = len(control.read_records())

    training = trainer(Counter, {"envs": 2, "rollout": 6}, metrics=each_episode, callback=count)
    assert [training.train()["read"] for _ in range(2)] == [4, 4]


def test_an_evaluation_has_metrics_and_records_of_the_counted_episodes_only():
    found = randori.evaluate("corridor", "random", episodes=25, metrics=each_episode)
    assert sorted(record["return"] for record in found.records) == sorted(found.returns)
    assert -0.1 < found.metrics["last"] < 1


def test_a_metrics_function_sees_the_environments_own_values(trainer):
    training = trainer(Mixed, metrics=lambda step: step.log((step.observation, step.action)))
    training.train()
    for observation, action in training.read_records():
        assert Mixed.observation_space.contains(observation)
        assert Mixed.action_space.contains(action)


def test_an_evaluator_may_key_by_number_and_stays_off_once_it_is_turned_off(trainer):
    def by_length(agent, play):
        return {n: play(env_args={"length": n}).length_mean for n in (4, 7)}

    with trainer(Counter, {"eval_steps": 1}, evaluator=by_length) as training:
        assert training.train()["evaluation"] == {"4": 4, "7": 7}
    Trainer.resume("run-0", {"eval_steps": None}).close()
    with Trainer.resume("run-0") as training:
        assert training.config["eval_steps"] is None
