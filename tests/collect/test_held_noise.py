import gymnasium
import numpy as np
import pytest
from gymnasium.spaces import Box
from helpers import assert_same_run

import randori


class Still(gymnasium.Env):
    """Nothing changes, so an untrained agent's actions are its noise."""

    observation_space, action_space = Box(0, 1, (1,)), Box(-np.inf, np.inf, (1,))

    def reset(self, seed=None, options=None):
        self.steps = 0
        return np.zeros(1, np.float32), {}

    def step(self, action):
        self.steps += 1
        return np.zeros(1, np.float32), 0.0, self.steps == 40, False, {}


def log_action(transition):
    if transition.copy == 0:
        transition.log(float(transition.action[0]))


def repeats(training):
    training.train()
    return np.unique(training.read_records(), return_counts=True)[1].tolist()


CONFIG = {"envs": 2, "rollout": 64, "lr": 1e-30}


def test_noise_is_held_through_the_first_episode_and_no_further(trainer):
    counts = repeats(trainer(Still, CONFIG, metrics=log_action))
    assert sorted(counts)[-3:] in ([8, 16, 16], [9, 16, 16])
    assert len(counts) >= 3 + 23


def test_neither_a_resume_nor_a_warm_start_holds_it_again(trainer):
    first = trainer(Still, CONFIG)
    first.fit(iterations=1)
    assert max(repeats(trainer(Still, CONFIG, init=first.run, metrics=log_action))) == 1
    first.close()
    with randori.Trainer.resume(first.run, metrics=log_action) as resumed:
        assert max(repeats(resumed)) == 1


@pytest.mark.slow
def test_a_run_that_is_split_while_it_is_held_is_the_same(trainer):
    config = {"rollout": 10, "schedule_steps": 1000}
    whole, part = trainer("pendulum", config), trainer("pendulum", config)
    whole.fit(iterations=3)
    part.fit(iterations=1)
    part.close()
    with randori.Trainer.resume(part.run) as resumed:
        resumed.fit(iterations=3)
    assert_same_run(whole.run, part.run)
