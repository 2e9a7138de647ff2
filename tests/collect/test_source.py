import numpy as np
import pytest
from fake_envs import Noise, Scripted
from helpers import started_actor

import randori
from randori.agents.policy_agent import PolicyAgent
from randori.algorithms.ppo import PPOSettings
from randori.collect.source import LocalSource
from randori.envs.adapters.gym import GymCopies


def collect(env, seed=0, min_steps=1, state=None):
    source = LocalSource(started_actor(env, 5), seed)
    if state is not None:
        source.restore(state)
    weights = PolicyAgent(env.layout.groups[0], PPOSettings(hidden=(4,)).design()).state()
    return source.collect(weights, min_steps), source.state()


def noise(seed, state=None):
    """The environment's numbers, each copy's actions, and the state of the source."""
    (fragment,), state = collect(GymCopies([Noise(), Noise()]), seed, state=state)
    actions = {tuple(row) for row in fragment.experience.samples.reshape(2, 5)}
    return set(fragment.experience.rewards), actions, state


def test_copies_seeds_and_evaluation_share_no_stream():
    assert noise(0) == noise(0)
    runs = [noise(seed) for seed in (0, 1)]
    evaluated = [randori.evaluate(Noise, "random", episodes=10, seed=s).returns for s in (0, 1)]
    assert len(set().union(*(numbers for numbers, _, _ in runs), *evaluated)) == 40
    assert len(set().union(*(actions for _, actions, _ in runs))) == 4


def test_fresh_episodes_after_a_resume_are_new_ones_and_the_loss_is_reported():
    before, _, state = noise(0)
    assert not before & noise(0, state)[0]
    assert not LocalSource(started_actor(GymCopies([Noise()]), 5), 0).restore(state)


@pytest.mark.parametrize(("min_steps", "steps"), [(1, 10), (10, 10), (11, 20), (35, 40)])
def test_a_batch_is_made_of_whole_fragments(min_steps, steps):
    fragments, _ = collect(GymCopies([Noise(), Noise()]), min_steps=min_steps)
    assert np.sum([fragment.report.steps for fragment in fragments]) == steps


def test_an_environment_in_which_nobody_ever_acts_is_an_error_not_a_hang():
    with pytest.raises(randori.RandoriError, match="never marks an agent"):
        collect(Scripted(1, [([], [0, 0], "tt")]))
