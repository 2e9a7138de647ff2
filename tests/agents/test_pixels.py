import gymnasium
import numpy as np
import pytest
from fake_envs import Forever
from fake_user_code import Anything, Spot
from gymnasium.spaces import Box, Dict, Discrete
from helpers import flat_weights, started_actor

import randori
from randori.agents.preprocessing import FramePreprocessor
from randori.envs.adapters.gym import GymCopies
from randori.envs.space_spec import SpaceSpec
from randori.envs.spaces import Leaf
from randori.registry import environments

PONG = "ale_py:ALE/Pong-v5"


def image(*shape):
    return Box(0, 255, shape, np.uint8)


@pytest.mark.parametrize(
    ("side", "config"),
    [(12, {}), (48, {"image_size": 36, "greyscale": True, "memory": "gru", "memory_size": 8})],
)
@pytest.mark.slow
def test_it_learns_from_pixels(trainer, side, config):
    training = trainer(Spot, {"epochs": 4, "minibatch": 64} | config, env_args={"side": side})
    training.fit(3000)
    found = randori.evaluate(Spot, training.run, greedy=True, env_args={"side": side})
    assert found.return_mean > 0.95


@pytest.mark.slow
def test_channels_first_and_last_learn_exactly_alike(trainer):
    both = [trainer(Spot, env_args={"channels": channels}) for channels in ("first", "last")]
    for each in both:
        each.fit(iterations=2)
    np.testing.assert_array_equal(*(flat_weights(each.agent) for each in both))


@pytest.mark.parametrize(
    ("space", "form"),
    [
        (image(84, 84), (1, 84, 84)),
        (image(210, 160, 3), (3, 210, 160)),
        (image(3, 210, 160), (3, 210, 160)),
        (image(4, 96, 96, 3), (12, 96, 96)),
        (image(4, 3, 96, 96), (12, 96, 96)),
        (image(10, 10, 16), (16, 10, 10)),
        (image(16, 10, 10), (16, 10, 10)),
        (image(7, 7, 3), None),
        (image(128), None),
        (Box(0, 1, (84, 84, 3)), None),
    ],
)
def test_what_counts_as_an_image(space, form):
    assert Leaf.of(space).image == form


def test_images_stay_uint8_until_the_encoder_beside_other_parts():
    space = Dict(eye=image(300, 200, 3), map=image(2, 9, 20), speed=Box(0, 1, (2,)))
    actor = started_actor(GymCopies([Anything(space, Discrete(2))]), 2, frames=2)
    rollout = actor.collect().experience
    assert rollout.observations["eye"].dtype == np.uint8
    inputs = actor._policies[0].inputs(rollout.observations, rollout.memories, rollout.seats)
    assert [(each.dtype, each.shape) for each in inputs.images] == [
        (np.uint8, (2, 300, 200, 6)),
        (np.uint8, (2, 9, 20, 4)),
    ]
    assert inputs.features.shape == (2, 4)


def test_frames_are_stacked_as_gymnasium_stacks_them():
    space = Dict(eye=image(8, 8), cue=Discrete(5, start=3), speed=Box(0, 1, (2,)))
    ours = GymCopies([Anything(space, Discrete(2), length=4)])
    actor = started_actor(ours, 9, frames=3)
    rollout, shown = actor.collect().experience, iter(ours.envs[0].shown[1:])
    replay = Anything(space, Discrete(2), length=4)
    replay.show = lambda: next(shown)
    theirs = gymnasium.wrappers.FrameStackObservation(replay, 3)
    wanted, cuts = [], []
    for _ in range(2):
        wanted += [theirs.reset()[0], *(theirs.step(0)[0] for _ in range(3))]
        cuts.append(theirs.step(0)[0])
    for key in space:
        assert np.array_equal(rollout.observations[key][:8], [each[key] for each in wanted])
        assert np.array_equal(rollout.cut_observations[key][:2], [each[key] for each in cuts])


def test_grey_and_resize_by_hand():
    picture = np.zeros((1, 12, 16, 3), np.uint8)
    picture[0, 0, :2] = 255, 0, 0  # 76.2 in grey, over 2/3 of the first new pixel.
    picture[0, 1, 3] = 0, 200, 100  # 128.8, over 1/6 of the new pixels above and below.
    preprocessed_obs, _ = FramePreprocessor(SpaceSpec(image(12, 16, 3)), 1, 8, True).preprocess(
        picture, np.zeros((1, 0))
    )
    assert preprocessed_obs.shape == (1, 1, 8, 8)
    assert preprocessed_obs[0, 0, :2, :2].tolist() == [[51, 21], [0, 21]]
    assert preprocessed_obs.sum() == 93


@pytest.mark.slow
def test_atari_skips_four_frames_shows_the_brighter_of_the_last_two_and_idles_first():
    plain = gymnasium.make(PONG, frameskip=1, repeat_action_probability=0)
    arguments = {"repeat_action_probability": 0}
    with environments.opened(PONG, 1, arguments) as batched:
        (ours,) = batched.envs
        starts = {ours.reset(seed=seed)[1]["episode_frame_number"] for seed in range(3)}
        assert len(starts) > 1
        assert starts <= set(range(1, 31))
        plain.reset(seed=0)
        for _ in range(ours.reset(seed=0)[1]["episode_frame_number"]):
            plain.step(0)
        total = 0
        for number in range(150):
            frames, rewards, *_ = zip(*(plain.step(number % 6) for _ in range(4)), strict=True)
            frame, reward, *_ = ours.step(number % 6)
            assert np.array_equal(frame, np.maximum(frames[2], frames[3]))
            assert reward == sum(rewards)
            total += reward
        assert total < 0
    with environments.opened(PONG, 1, {"preprocess": False}) as batched:
        assert batched.envs[0].reset(seed=0)[1]["episode_frame_number"] == 0


@pytest.mark.slow
def test_an_atari_agent_takes_the_games_own_frames(trainer):
    training = trainer(PONG, {"envs": 1, "rollout": 8})
    training.fit(iterations=1)
    agent = randori.load(training.run)
    assert agent.preprocessor.form.space == image(4, 1, 84, 84)
    action, memory = agent.act(np.zeros((210, 160, 3), np.uint8))
    assert action in range(6)
    assert len(memory) == 1 + 3 * 84 * 84


def test_clipped_rewards_are_learned_from_but_not_reported(trainer):
    config = {"gamma": 0, "max_reward": 0.25}
    training = trainer(Forever, config)
    assert training.train()["return_mean"] == 5
    assert training.agent.value([1]) == pytest.approx(0.25, abs=0.01)


@pytest.mark.parametrize(
    ("space", "form"), [(image(10), None), (image(8, 12), (8, 8, 12)), (image(9, 9, 3), (24, 9, 9))]
)
def test_stacking_changes_only_an_images_channels(space, form):
    assert FramePreprocessor(SpaceSpec(space), 8, None, False).form.leaves[0].image == form
