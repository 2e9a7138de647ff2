import numpy as np
import pytest
from fake_goal_envs import BitFlips
from gymnasium.wrappers import ClipReward, TransformReward

from randori.base.errors import BrokenEnvError
from randori.envs.goals import GoalFunctions

ACHIEVED = np.eye(12, 8)
ARGUMENTS = ACHIEVED, ACHIEVED[[0] * 12], np.array([{}] * 12)
MISSES = np.array([0] + [1] * 11)


def functions(**methods):
    return GoalFunctions([type("FakeGoalEnv", (), methods)()])


@pytest.mark.parametrize("axis", [None, 0, 1, -1])
def test_compute_reward_may_take_single_goals_or_batches_or_both(axis):
    found = functions(compute_reward=lambda _, a, b, info: -1.0 * (a != b).any(axis=axis))
    assert (found.rewards(*ARGUMENTS) == -MISSES).all()


def test_a_sum_over_the_first_axis_is_not_taken_for_a_batch():
    found = functions(compute_reward=lambda _, a, b, info: -np.abs(a - b).sum(axis=0))
    assert found.rewards(ACHIEVED, ACHIEVED, ARGUMENTS[2]).tolist() == [0] * 12


def test_reward_wrappers_apply_to_other_goals_from_the_innermost_out():
    env = BitFlips(8)
    scaled = TransformReward(env, lambda reward: 100 * reward)
    found = GoalFunctions([ClipReward(scaled, -30, 30), scaled, env])
    assert (found.rewards(*ARGUMENTS) == -30 * MISSES).all()


def test_compute_terminated_may_be_left_unimplemented_but_may_not_fail():
    def raising(error):
        def compute_terminated(*arguments):
            raise error

        return functions(compute_terminated=compute_terminated)

    assert raising(NotImplementedError).terminated(*ARGUMENTS) is None
    with pytest.raises(BrokenEnvError, match="compute_terminated"):
        raising(KeyError).terminated(*ARGUMENTS)
