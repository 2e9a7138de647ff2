"""Real steps, the models that are fitted to them, and play inside those."""

import functools
import itertools

import fake_dynamics
import numpy as np
import pytest
import torch
from fake_envs import Counter
from gymnasium.spaces import Box

from randori.algorithms.mbmpo import MBMPO
from randori.algorithms.mbmpo.dynamics import Ensemble
from randori.algorithms.mbmpo.dynamics_trainer import DynamicsTrainer, fit, validation_split
from randori.algorithms.mbmpo.real_steps import RealSteps
from randori.algorithms.mbmpo.settings import MBMPOSettings
from randori.envs.adapters.gym import GymCopies
from randori.maths.rng import spawn
from randori.toolkit import Context

CPU = torch.device("cpu")
SMALL = {"ensemble": 3, "model_hidden": [32], "model_lr": 0.02, "model_updates": 300}


def actor_in(make, copies=1, **settings):
    env = GymCopies([make() for _ in range(copies)])
    actor = MBMPO.actor(env, MBMPOSettings.parse(settings), Context())
    actor.start(0)
    return env.layout.groups[0], actor


def fitted(make, **changes):
    group, actor = actor_in(make, rollout=400)
    settings, generator = MBMPOSettings.parse(SMALL | changes), np.random.default_rng(0)
    dynamics = DynamicsTrainer(group, settings, 0, CPU)
    dynamics.retune(settings)
    dynamics.add(actor.collect().experience.steps, generator)
    return dynamics, dynamics.fit_models(generator)


def imagined(dynamics, actions):
    """Copies of what a step holds, before each of `actions` [time, copy, ...] and after it."""
    env = dynamics.imagined_env()
    step = env.reset(spawn(0, env.copies))
    for each in actions:
        before = step.observations[0][:, 0].copy()
        yield before, (step := env.step([each[:, None]]))


@pytest.mark.parametrize("truncate", [False, True])
@pytest.mark.parametrize("rollout", [1, 2, 7])
def test_real_steps_end_on_the_true_last_observation(truncate, rollout):
    _, actor = actor_in(lambda: Counter(truncate=truncate, reuse=True), rollout=rollout)
    steps = RealSteps.join([actor.collect().experience for _ in range(7)]).steps[:7]
    assert steps["observation"][:, 0].tolist() == [0, 1, 2, 0, 1, 2, 0]
    assert steps["next"][:, 0].tolist() == steps["reward"].tolist() == [1, 2, 3, 1, 2, 3, 1]
    assert steps["first"].tolist() == [1, 0, 0, 1, 0, 0, 1]
    assert steps["terminated"].sum() == (0 if truncate else 2)


@pytest.mark.parametrize(("truncate", "limits"), [(True, [2, 1, 2]), (False, [2, 2, 2])])
def test_only_a_truncation_or_the_fragments_end_shortens_a_segment(truncate, limits):
    _, actor = actor_in(lambda: Counter(truncate=truncate), copies=2, rollout=6)
    found = actor.collect().experience.segments(horizon=2)
    assert found.starts[:, 0].tolist() == [0, 2, 0, 2] * 2
    assert found.limits.tolist() == [*limits, 1] * 2
    assert found.returns.tolist() == [1 + 2, 3] * 4


def test_each_member_has_its_own_split_and_a_step_keeps_its_side():
    is_validation = validation_split(0, 4, 0, 5000, 0.2)
    np.testing.assert_allclose(is_validation.mean(axis=1), 0.2, atol=0.02)
    assert (is_validation[0] & is_validation[1]).mean() == pytest.approx(0.04, abs=0.01)
    assert (validation_split(0, 4, 3000, 6000, 0.2)[:, :2000] == is_validation[:, 3000:]).all()


def test_the_batch_of_members_is_each_member_alone():
    ensemble = fitted(fake_dynamics.PointMass, model_updates=50)[0].ensemble
    inputs = torch.randn(3, 7, 4, generator=torch.Generator().manual_seed(0))
    alone = [ensemble.mlp.plain(*pair) for pair in zip(inputs, ensemble.weights, strict=True)]
    torch.testing.assert_close(ensemble.mlp.plain(inputs, ensemble.weights), torch.stack(alone))


@pytest.mark.parametrize(("unit", "offset"), [(1, 0), (0.01, 1000), (1000, 0)])
def test_every_member_learns_the_point_mass_at_any_scale(unit, offset):
    dynamics, models = fitted(functools.partial(fake_dynamics.PointMass, unit, offset), horizon=3)
    assert all(each["validation_error"] < 0.05 for each in models.values())
    actions = np.random.default_rng(1).uniform(-1, 1, (4, 96, 2)).astype(np.float32)
    for time, (before, step) in enumerate(imagined(dynamics, actions)):
        place = (before - offset) / unit + fake_dynamics.SPEED * actions[time]
        assert np.abs((step.final_observations[0][:, 0] - offset) / unit - place).mean() < 0.01
        assert np.abs(step.rewards[:, 0] / unit + np.abs(place).sum(axis=1)).mean() < 0.1
        assert step.truncated.tolist() == [[time == 2]] * 96


@pytest.mark.slow
def test_choices_chance_and_endings_are_learned_and_episodes_begin_as_real_ones_do():
    dynamics, _ = fitted(fake_dynamics.Ledge, start_from="first", imagined_envs=200)
    right = np.arange(600) % 2
    for time, (before, step) in enumerate(imagined(dynamics, [right - 1] * 3)):
        after, moved = step.final_observations[0][:, 0], (2 * right - 1) * (time % 2 + 1)
        assert time == 1 or (before["cell"] == 3).mean() > 0.98
        assert ((after["cell"] == 3 + moved) & (after["place"][:, 0] == 3 + moved)).mean() > 0.95
        assert after["lamp"].mean() == pytest.approx(0.25, abs=0.1)
        assert step.terminated.mean() == pytest.approx(int(time == 1), abs=0.03)
        assert np.abs(step.rewards[:, 0] - right * (time == 1)).mean() < 0.05


def test_a_function_overrules_the_models_wherever_it_has_an_answer():
    def root(observations, actions, next_observations):
        return 100 + np.sqrt(next_observations[:, 0])

    dynamics, _ = fitted(fake_dynamics.PointMass, model_updates=50, reward_function=root)
    ((_, step),) = imagined(dynamics, np.zeros((1, 96, 2), np.float32))
    place, rewards = step.final_observations[0][:, 0, 0], step.rewards[:, 0]
    np.testing.assert_allclose(rewards[place > 0], 100 + np.sqrt(place[place > 0]))
    assert (rewards[place < 0] < 1).all()
    assert 10 < (place < 0).sum() < 86


def test_a_function_can_end_imagined_episodes_and_its_huge_rewards_are_clipped():
    functions = {
        "reward_function": lambda _, actions, __: np.full(len(actions), -1e9),
        "ending_function": lambda observations, *_: observations["cell"] == 3,
    }
    dynamics, _ = fitted(fake_dynamics.Ledge, model_updates=50)
    dynamics.retune(MBMPOSettings.parse(SMALL | functions))
    ((before, step),) = imagined(dynamics, np.zeros((1, 96), int))
    assert (step.terminated[:, 0] == (before["cell"] == 3)).all()
    np.testing.assert_allclose(step.rewards, -200, rtol=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("wreck", [1e6, np.nan])
def test_a_simulator_that_ends_by_blowing_up_is_still_modelled(wreck):
    class Fragile(fake_dynamics.PointMass):
        def step(self, action):
            place, reward, _, over, info = super().step(action)
            broken = place[0] > 1.5
            return place * wreck if broken else place, reward, broken, over, info

    def wrecked(observations, actions, next_observations):
        return ~(np.abs(next_observations[:, 0]) < 100)

    dynamics, _ = fitted(Fragile, ending_function=wrecked)
    dynamics.check_user_fns()
    assert dynamics.ensemble.state()["ending"] > -6  # It did blow up.
    ((before, step),) = imagined(dynamics, np.zeros((1, 96, 2), np.float32))
    assert np.abs(step.final_observations[0][:, 0] - before).mean() < 0.02


@pytest.mark.slow
def test_a_whole_number_that_rises_by_chance_does_so_in_imagination():
    class Sticky(Counter):
        observation_space = Box(0, 99, (1,), int)

        def step(self, action):
            self.count -= self.np_random.random() > 0.3
            return super().step(action)

    dynamics, _ = fitted(lambda: Sticky(length=20), imagined_envs=300)
    ((before, step),) = imagined(dynamics, np.zeros((1, 900), int))
    assert (step.final_observations[0][:, 0] - before).mean() == pytest.approx(0.3, abs=0.08)


@pytest.mark.parametrize("wrong", [1e6, np.nan])
def test_a_wild_prediction_ends_its_episode_and_stays_near_what_is_real(wrong):
    dynamics, _ = fitted(fake_dynamics.PointMass, model_updates=50)
    dynamics.ensemble.weights.detach()[1] *= wrong
    ((_, step),) = imagined(dynamics, np.zeros((1, 96, 2), np.float32))
    assert step.finished.tolist() == [False] * 32 + [True] * 32 + [False] * 32
    assert np.abs(step.final_observations[0]).max() < 12
    assert np.abs(step.rewards).max() < 12


def three_members(spoil):
    group, actor = actor_in(fake_dynamics.PointMass, rollout=200)
    ensemble, generator = Ensemble(group, 3, [32], CPU), np.random.default_rng(0)
    for member in range(3):
        ensemble.initialise(member, generator)
    examples = ensemble.prepare(actor.collect().experience.steps)
    is_validation = np.arange(200) // 20 == np.arange(5, 8)[:, None]  # Rows 100 to 119, and so on.
    spoil(ensemble, examples)
    settings = MBMPOSettings.parse(SMALL | {"model_patience": 50})
    found = fit(ensemble, examples, is_validation, settings, generator)
    validation = examples.take(np.array([np.flatnonzero(each) for each in is_validation]))
    return found, ensemble.errors(ensemble.weights, validation).mean(1).detach().numpy()


def test_each_member_stops_by_itself_and_keeps_its_best_weights():
    def contradict_the_first(ensemble, examples):
        examples.deltas[100:120] *= -1

    found, errors = three_members(contradict_the_first)
    assert found.updates[0] == 50 < found.updates[1:].min()
    np.testing.assert_allclose(found.errors, errors, rtol=1e-4)
    assert not found.diverged.any()


@pytest.mark.slow
@pytest.mark.parametrize("wrong", [1e30, np.nan])
def test_a_member_that_diverges_leaves_the_others_unharmed(wrong):
    found, errors = three_members(lambda ensemble, _: ensemble.weights.detach()[1].fill_(wrong))
    assert found.diverged.tolist() == [False, True, False]
    assert errors[[0, 2]].max() < 0.1


@pytest.mark.slow
def test_a_member_that_runs_away_in_the_middle_of_a_fit_stops_alone():
    def spoil_the_tenth_step(ensemble, examples):
        calls, errors = itertools.count(), ensemble.errors
        ensemble.errors = lambda *given: (
            errors(*given) * (torch.tensor([[1], [np.inf], [1]]) if next(calls) == 10 else 1)
        )

    found, errors = three_members(spoil_the_tenth_step)
    assert found.diverged.tolist() == [False, True, False]
    assert found.updates[1] == 50 < found.updates[[0, 2]].min()
    assert errors[[0, 2]].max() < 0.1
