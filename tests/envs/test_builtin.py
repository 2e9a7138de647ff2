import gymnasium
import numpy as np
import pytest

from randori import UsageError
from randori.envs.builtin import BUILT_IN
from randori.maths.rng import spawn


def balance(observation, generator):
    return int(observation @ [0.1, 0.3, 3, 1] > 0)


@pytest.mark.parametrize(
    ("name", "original", "policy", "endings"),
    [
        ("cartpole", "CartPole-v1", lambda _, generator: generator.integers(2), {(True, False)}),
        ("cartpole", "CartPole-v1", balance, {(False, True)}),
        ("pendulum", "Pendulum-v1", lambda _, g: g.uniform(-3, 3, 1).astype("f"), {(False, True)}),
        ("pendulum", "Pendulum-v1", lambda o, _: 2 * np.sign(o[2:]), {(False, True)}),
    ],
)
def test_it_matches_gymnasium_step_for_step(name, original, policy, endings):
    ours, theirs, generator = BUILT_IN[name](1), gymnasium.make(original), np.random.default_rng(0)
    assert ours.layout.groups[0].observation_space == theirs.observation_space
    assert ours.layout.groups[0].action_space == theirs.action_space
    step, finished, seen = ours.reset(spawn(0, 1)), True, set()
    for _ in range(2000):
        if finished:
            theirs.reset(seed=0)
        # An upright pole doubles a last-bit difference every few steps, so align them each time.
        theirs.unwrapped.state = ours.states[0].copy()
        action = policy(step.observations[0][0, 0], generator)
        observation, reward, terminated, truncated, _ = theirs.step(action)
        step = ours.step([np.array([[action]])])
        assert (step.terminated[0, 0], step.truncated[0, 0]) == (terminated, truncated)
        assert step.rewards[0, 0] == pytest.approx(reward, rel=1e-7)
        if finished := step.finished[0]:
            seen.add((terminated, truncated))
        else:
            np.testing.assert_allclose(ours.states[0], theirs.unwrapped.state, atol=1e-12, rtol=0)
        found = (step.final_observations if finished else step.observations)[0][0, 0]
        np.testing.assert_allclose(found, observation, atol=1e-6, rtol=0)
    assert seen == endings


@pytest.mark.parametrize(("name", "reach"), [("cartpole", [0.05] * 4), ("pendulum", [np.pi, 1])])
def test_first_states_fill_gymnasiums_ranges(name, reach):
    env = BUILT_IN[name](4000)
    env.reset(spawn(0, 4000))
    quartiles = np.quantile(env.states / reach, [0, 0.25, 0.5, 0.75, 1], axis=0)
    assert np.abs(quartiles.T - [-1, -0.5, 0, 0.5, 1]).max() < 0.06


def test_the_corridor_by_hand():
    env = BUILT_IN["corridor"](2, length=2, max_episode_steps=3)
    env.reset(spawn(0, 2))
    seen = []
    for actions in ([0, 1], [1, 0], [1, 1]):
        step = env.step([np.array(actions)[:, None]])
        seen.append((step.observations[0].ravel().tolist(), step.rewards.ravel().tolist()))
    assert seen == [([0, 1], [-0.1, -0.1]), ([1, 0], [-0.1, -0.1]), ([0, 0], [1, -0.1])]
    assert step.final_observations[0].ravel().tolist() == [2, 1]
    assert step.terminated.ravel().tolist() == [True, False]
    assert step.truncated[1, 0]


@pytest.mark.parametrize("length", [0, 2.5, "long", True, 10**7])
def test_a_bad_length_is_refused(length):
    with pytest.raises(UsageError, match="`length` must be a whole number"):
        BUILT_IN["corridor"](1, length=length)
