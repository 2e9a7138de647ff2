import numpy as np
import pytest
from fake_experts import assert_same_frames, extracted, written
from fake_user_code import Mixed
from gymnasium.spaces import Box, Discrete
from hypothesis import given
from hypothesis import strategies as st

from randori.agents.codecs import ActionCodec
from randori.agents.network_config import NetworkConfig
from randori.agents.policy_agent import PolicyAgent
from randori.datasets.examples import apply_symmetries, examples_of
from randori.datasets.frames import frame_type, keep_frames
from randori.envs.env import SeatGroup
from randori.envs.space_spec import SpaceSpec
from randori.envs.symmetries import symmetries_of
from randori.learning.outliers import OutlierGuard
from randori.registry.environments import opened

GROUP = SeatGroup((0,), Box(0, 9, (1,)), Discrete(2))


def two_trajectories():
    """The first ends. The second is cut, and its first frame stands for two decisions."""
    frames = np.zeros(6, frame_type(GROUP))
    frames["observation"][:, 0], frames["reward"], frames["weight"] = range(6), range(1, 7), 1
    frames["span"], frames["first"][::3], frames["terminated"][2] = [1, 1, 1, 2, 1, 1], True, True
    return frames


def examples(max_reward=None, horizon=9, **design):
    policy = PolicyAgent(GROUP, NetworkConfig((4,), "tanh", False, True, **design))
    return examples_of(two_trajectories(), policy, 0.1, horizon, max_reward, OutlierGuard(1))


def test_returns_match_hand_arithmetic_and_a_truncated_trajectory_bootstraps_from_its_last_frame():
    found = examples()
    assert found.returns == pytest.approx([1.23, 2.3, 3, 4.05, 5, 0])
    assert found.discounts == pytest.approx([0, 0, 0, 0.001, 0.1, 1])
    assert examples(max_reward=1).returns[0] == pytest.approx(1.11)


def test_a_short_horizon_bootstraps_from_a_later_value_of_the_same_trajectory():
    found = examples(horizon=2)
    assert found.returns == pytest.approx([1.2, 2.3, 3, 4.05, 5, 0])
    assert found.discounts == pytest.approx([0.01, 0, 0, 0.001, 0.1, 1])
    assert found.ahead.tolist() == [2, 1, 0, 2, 1, 0]


def test_picked_rows_bring_the_frames_whose_values_they_need():
    with_bootstrap_rows = examples().with_bootstrap_rows(np.array([4, 0, 3]))
    assert with_bootstrap_rows.weights.tolist() == [1, 1, 1, 0]
    assert with_bootstrap_rows.preprocessed_obs[
        np.arange(4) + with_bootstrap_rows.ahead
    ].ravel().tolist() == [
        5,
        0,
        5,
        5,
    ]


def test_stacked_frames_never_reach_into_another_trajectory():
    preprocessed_obs = examples(frames=3).preprocessed_obs[..., 0].tolist()
    assert preprocessed_obs == [[0, 0, 0], [0, 0, 1], [0, 1, 2], [3, 3, 3], [3, 3, 4], [3, 4, 5]]


@given(st.lists(st.booleans(), min_size=6, max_size=6))
def test_thinning_loses_no_reward_that_follows_a_kept_frame(kept):
    frames, kept = two_trajectories(), np.array(kept)
    left = keep_frames(frames, kept)
    followed = np.maximum.accumulate(kept.reshape(2, 3), axis=1).ravel()
    assert left["reward"].sum() == frames["reward"][followed].sum()
    assert left["first"].sum() == kept.reshape(2, 3).any(axis=1).sum()
    assert left["terminated"].sum() == kept[:3].any()


def test_a_mirrored_trajectory_is_that_of_the_mirrored_game_and_comes_at_the_rate():
    with opened("connect4", 1, {}) as env:
        symmetries = symmetries_of(env, env.layout.groups[0].observations, 7)
    frames, mirrored = (
        extracted("connect4", written(f"moves\n{m}")) for m in ("00000012", "66666654")
    )
    many = np.tile(frames, 500)
    apply_symmetries(frames, GROUP, symmetries, 1, np.random.default_rng(0))
    assert_same_frames(frames, mirrored)
    apply_symmetries(many, GROUP, symmetries, 0.2, np.random.default_rng(0))
    turned = many["action"].reshape(-1, 4) > 3
    assert (turned == turned[:, :1]).all()
    assert turned.mean() == pytest.approx(0.2, abs=0.04)


def test_turned_boards_keep_their_actions_on_the_same_pieces():
    with opened("tictactoe", 1, {}) as env:
        symmetries = symmetries_of(env, env.layout.groups[0].observations, 9)
    frames = np.tile(extracted("tictactoe", written("moves\n1 3 2")), 50)
    apply_symmetries(frames, GROUP, symmetries, 1, np.random.default_rng(0))
    first, second = frames[::3], frames[1::3]
    assert (second["observation"][:, 0].reshape(50, 9).argmax(axis=1) == first["action"]).all()
    assert not second["mask"][range(50), first["action"]].any()


@given(st.integers(0, 10**6))
def test_encoding_an_action_undoes_decoding(seed):
    form, space = SpaceSpec(Mixed.action_space, "action"), Mixed.action_space
    codec, actions = ActionCodec(form), form.zeros(1)
    space.seed(seed)
    form.write(actions[0, ...], space.sample())
    for got, wanted in zip(
        *map(form.parts, (codec.decode(codec.encode(actions)), actions)), strict=True
    ):
        np.testing.assert_allclose(got, wanted, rtol=1e-6)
