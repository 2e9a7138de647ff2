"""Schedules span the run that was asked for, unless `schedule_steps` is given."""

import pytest

import randori
from randori.storage.run import SpanRecord
from randori.training.limits import Limits
from randori.training.schedule_span import ScheduleSpan

LINEAR = {"envs": 4, "rollout": 16, "lr": [1e-2, 1e-10]}  # 64 steps an iteration.


def rates(training, *limit):
    found = []
    training.fit(*limit, progress=lambda result: found.append(round(result["lr"] * 1e4)))
    return found


def test_they_end_at_the_limit_and_rise_again_when_a_run_is_extended(trainer):
    with trainer(config=LINEAR, out="run") as first:
        assert rates(first, 256) == [100, 75, 50, 25]
    with randori.Trainer.resume("run") as second:
        assert second.config["schedule_steps"] == 256
        assert rates(second, 640) == [60, 50, 40, 30, 20, 10]


def test_with_no_limit_they_span_the_budget(trainer):
    assert rates(trainer(config=LINEAR | {"budget": 128})) == [100, 50]


def test_a_span_that_is_given_is_kept_whatever_the_limit(trainer):
    with trainer(config=LINEAR | {"schedule_steps": 640}, out="run") as first:
        assert rates(first, 128) == [100, 90]
    with randori.Trainer.resume("run") as second:
        assert rates(second, 1280)[:3] == [80, 70, 60]


def test_a_span_that_is_given_on_a_resume_is_kept_from_then_on(trainer):
    with trainer(config=LINEAR, out="run") as first:
        first.fit(128)
    with randori.Trainer.resume("run", {"schedule_steps": 640}) as second:
        assert rates(second, 256) == [80, 70]


def test_a_run_that_states_its_final_limit_is_the_same_wherever_it_stops(trainer):
    training = trainer(config=LINEAR, limits={"steps": 256})
    assert rates(training, 128) + rates(training, 256) == [100, 75, 50, 25]


def test_a_run_that_is_trained_in_slices_does_not_stay_at_the_end_of_its_schedules(trainer):
    training = trainer(config=LINEAR | {"budget": 6400})
    assert [rates(training, 64 * count) for count in range(1, 6)] == [[100], [50], [33], [97], [96]]


@pytest.mark.parametrize(("steps", "expected"), [(None, 95_000), (50_000, 50_000)])
def test_seconds_become_steps_early_and_once_by_the_speed_after_compiling(steps, expected):
    span, limits = ScheduleSpan(SpanRecord()), Limits(steps=steps, seconds=100)
    span.for_limits(limits, {"steps": 0, "seconds": 0}, 10**6, 10**6)
    results = [{"steps": 1000 * count, "seconds": 5 + count} for count in range(1, 90)]
    found = {each["seconds"]: span.after(each, limits, 10**6) for each in results}
    assert {seconds: new for seconds, new in found.items() if new} == {7: expected, 11: expected}


def test_the_span_of_a_limit_of_seconds_is_recorded(trainer):
    with trainer(config=LINEAR, out="run") as first:
        first.fit(seconds=10**6, iterations=3)
        span = first.config["schedule_steps"]
    with randori.Trainer.resume("run") as second:
        assert second.config["schedule_steps"] == span > 10**6
