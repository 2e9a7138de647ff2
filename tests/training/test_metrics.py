import json

import pytest
from fake_envs import Counter, lean
from helpers import metric_lines

from randori import UsageError
from randori.collect.episode_stats import Report
from randori.toolkit import Lesson
from randori.training.metrics import RunCounters, Timings


def add(counters, returns, window, **fields):
    report = Report(10, 20, 0.5, returns=returns, lengths=list(map(abs, returns)), **fields)
    return counters.add(report, Lesson(18, 4, {"loss": float("nan")}), Timings(1, 3, 1), window)


def pick(result, *names):
    return tuple(result[name] for name in names)


def test_an_iterations_episodes_are_all_used_and_topped_up_with_the_latest():
    counters, names = RunCounters(), ("return_min", "return_mean", "return_max", "new_episodes")
    assert pick(add(counters, [], 3), *names, "length_mean") == (None, None, None, 0, None)
    assert pick(add(counters, [-9, -1, -2, -3, -5], 3), *names) == (-9, -4, -1, 5)
    assert pick(add(counters, [], 3), *names) == (-5, -10 / 3, -2, 0)
    result = add(counters, [2], 3)
    assert pick(result, *names, "episodes", "window_episodes") == (-5, -2, 2, 1, 6, 3)
    assert pick(result, "length_min", "length_mean", "length_max") == (2, 10 / 3, 5)


def test_a_window_of_zero_means_no_top_up():
    counters = RunCounters()
    assert [add(counters, new, 0)["return_mean"] for new in ([1, 3], [], [7])] == [2, None, 7]


def test_counters_add_up_and_each_phase_has_its_throughput():
    counters = RunCounters()
    add(counters, [], 0)
    result = add(counters, [], 0)
    counters = pick(
        result, "iteration", "steps", "agent_steps", "trained_steps", "updates", "seconds"
    )
    assert counters == (2, 20, 40, 36, 8, 10)
    rates = (f"{phase}steps_per_second" for phase in ("", "sample_", "env_", "learn_"))
    assert pick(result, *rates) == (2, 10, 20, 6)


def test_fields_are_summarised_and_the_result_is_strict_json():
    result = add(RunCounters(), [], 0, info={"a": [-4, -4, -1, float("nan")], "b": [float("inf")]})
    histogram = {"low": -4, "high": -1, "counts": [2, *[0] * 14, 1]}
    assert result["info"]["a"] == {
        "count": 3,
        "min": -4,
        "mean": -3,
        "max": -1,
        "histogram": histogram,
    }
    assert (result["info"]["b"]["mean"], result["loss"]) == (None, None)
    assert json.loads(json.dumps(result, allow_nan=False)) == result


def test_each_result_is_a_line_of_the_metrics_file(trainer):
    training = trainer(Counter)
    results = [training.train(), training.train()]
    assert metric_lines("run-0") == results
    assert pick(results[1], "run", "steps", "healthy_workers") == ("run-0", 512, 0)
    assert pick(results[1], "episodes", "return_mean", "length_mean") == (160, 6, 3)
    assert pick(results[1]["info"]["debt"], "min", "max") == (-3, -1)


def test_a_users_function_adds_metrics_for_steps_and_for_episodes(trainer):
    result = trainer(config={"window": 0}, metrics=lean).train()
    assert result["custom"]["lean"]["count"] == result["steps"]
    assert -0.21 < result["custom"]["lean"]["min"] < result["custom"]["lean"]["max"] < 0
    assert result["custom"]["lasted"]["mean"] == result["length_mean"]


def test_a_metrics_function_must_return_numbers(trainer):
    with pytest.raises(UsageError, match="dict of numbers"):
        trainer(metrics=lambda transition: {"all": transition.observation}).train()


def test_the_number_of_fields_is_bounded(trainer, caplog):
    result = trainer(metrics=lambda transition: {str(transition.observation): 1}).train()
    assert len(result["custom"]) == 64
    assert caplog.text.count("Only the first 64") == 1


def test_a_lucky_first_episode_does_not_meet_the_return_limit(trainer):
    counters = RunCounters()
    settled = [add(counters, [each], 3)["return_settled"] for each in (9, 9, -9, 9)]
    assert settled == [False, False, True, True]
    result = trainer("corridor", {"window": 10_000}).fit(iterations=2, stop_return=-1000)
    assert (result["iteration"], result["score"]) == (2, None)
