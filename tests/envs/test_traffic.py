import functools
import itertools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import randori
from randori import UsageError
from randori.envs.builtin.traffic import Traffic, tuned_cycle, waiting
from randori.maths.rng import spawn


def test_one_junction_by_hand():
    # A car enters each of four roads at every step, and reaches the junction 3 steps later.
    env = Traffic(1, rows=1, columns=1, rate=1)
    env.reset(spawn(0, 1))
    switches = [0, 0, 0, 0, 0, 1, 1, 1, 1]
    rewards = [env.step([np.int8([[[switch]]])]).rewards.item() for switch in switches]
    # Two queues grow on red, all four during 2 steps of amber, and then the other two.
    assert rewards == [0, 0, 0, -2, -4, -8, -12, -14, -16]


@given(st.integers(1, 3), st.integers(1, 3), st.integers(0, 100))
def test_it_matches_a_plain_model_that_follows_each_car(rows, columns, seed):
    env, generator = Traffic(1, rows, columns, rate=0.3), np.random.default_rng(seed)
    env.reset(spawn(seed, 1))
    moves = [(1, 0), (-1, 0), (0, 1), (0, -1)]
    places = list(itertools.product(range(rows), range(columns)))
    cars = {(*place, heading): [] for place in places for heading in range(4)}  # Arrival times.
    lights, opens = np.zeros((rows, columns), np.int8), np.zeros((rows, columns))
    for time in range(40):
        flips = generator.random((rows, columns)) < 0.2
        lights, opens = lights ^ flips, np.where(flips, time + 2, opens)
        step = env.step([lights.reshape(1, 1, -1)])
        entered = step.observations[0].reshape(rows, columns, -1)[..., 5::4]
        for (row, column, heading), road in cars.items():
            down, right = moves[heading]
            if (row - down, column - right) not in places and entered[row, column, heading]:
                road.append(time + 3)
            green = lights[row, column] == heading // 2 and time >= opens[row, column]
            if green and road and road[0] <= time:
                road.pop(0)
                cars.get((row + down, column + right, heading), []).append(time + 3)
        assert -step.rewards.item() == sum(due <= time for road in cars.values() for due in road)


def test_cars_enter_at_the_rate():
    env = Traffic(2000, rows=1, columns=1, rate=0.3)
    env.reset(spawn(0, 2000))
    entered = env.step([np.zeros((2000, 1, 1), np.int8)]).observations[0][..., 5::4]
    assert entered.mean() == pytest.approx(0.3, abs=0.015)


@pytest.mark.slow
def test_no_other_fixed_cycle_does_much_better_than_the_expert():
    make, own = functools.partial(Traffic, rows=1, columns=2), tuned_cycle(1, 2, 0.2)
    plans = [
        [first, period, 0, offset]
        for period in range(6, 19)
        for first in range(3, period - 2)
        for offset in range(period)
    ]
    best = np.array(plans)[waiting(make, np.array(plans)).argsort()[:10]]
    ours = np.concatenate([own.first, own.period, own.offsets])
    found = waiting(make, np.vstack([ours, best]), 200)
    assert found[0] < 1.02 * found[1:].min()
    played = randori.evaluate("traffic", "expert", episodes=200, env_args={"rows": 1, "columns": 2})
    assert -played.return_mean == pytest.approx(found[0], rel=0.03)


@pytest.mark.slow
def test_ppo_learns_to_beat_the_expert():
    one = {"rows": 1, "columns": 1}
    with randori.Trainer("ppo", "traffic", {"schedule_steps": 300_000}, env_args=one) as trainer:
        trainer.fit(300_000)
    ours, expert = (randori.evaluate("traffic", p, env_args=one) for p in (trainer.run, "expert"))
    assert ours.return_mean > 0.9 * expert.return_mean


@pytest.mark.parametrize("arguments", [{"rows": 0}, {"columns": 11}, {"rate": 2}, {"rate": "a"}])
def test_bad_arguments_are_refused(arguments):
    with pytest.raises(UsageError, match=next(iter(arguments))):
        Traffic(1, **arguments)
