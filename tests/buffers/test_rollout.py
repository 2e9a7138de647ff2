import numpy as np
import pytest
from fake_envs import Scripted
from helpers import started_actor
from hypothesis import given
from hypothesis import strategies as st

from randori.buffers.rollout import Rollout


def transitions(rollout):
    """(observation, reward, next observation or None) for each row, as a learner reads them."""
    observations, cuts = rollout.observations[:, 0].tolist(), iter(rollout.cut_observations[:, 0])
    assert not (rollout.terminated & rollout.cut).any()
    assert (rollout.seats == rollout.observations[:, 0] % 10).all()
    rows = []
    for row, observation in enumerate(observations):
        ended = rollout.terminated[row]
        after = None if ended else next(cuts) if rollout.cut[row] else observations[row + 1]
        rows.append((observation, rollout.rewards[row], after))
    assert next(cuts, None) is None
    return rows


def play(script, length, copies=1):
    """The transitions of `length` whole episodes, cut into rollouts of `length` steps.

    Each rollout is collected by a new actor, from the state of the one before.
    """
    state, rollouts = None, []
    for _ in script:
        actor = started_actor(Scripted(copies, script), length)
        assert state is None or actor.restore(state)
        rollouts.append(actor.collect().experience)
        state = actor.state()
    return sorted(transitions(Rollout.join(rollouts)), key=lambda row: row[0])


@pytest.mark.parametrize("length", [1, 2, 3, 5])
def test_a_loss_on_the_opponents_move_reaches_the_last_action_once(length):
    script = [([0], [0, 0], "--"), ([1], [-1, 1], "tt")]
    assert play(script, length) == [(0, -1, None)] * length + [(11, 1, None)] * length


def test_a_seat_that_never_acted_gets_no_invented_action():
    assert play([([0], [1, -1], "tt")], 2) == [(0, 1, None)] * 2


@pytest.mark.parametrize("length", [1, 2, 3, 4, 7])
def test_turns_deaths_and_returns_survive_a_cut_at_every_offset(length):
    script = [
        ([0], [1, 0], "--"),
        ([0], [2, 0], "--"),
        ([1], [4, 8], "--"),
        ([0, 1], [16, 32], "-t"),
        ([0], [64, 0], "--"),
        ([1], [128, 256], "cc"),
    ]
    once = [(0, 1, 10), (10, 6, 30), (21, 8, 31), (30, 16, 40), (31, 32, None), (40, 192, 60)]
    expected = [row for row in [*once, (51, 256, 61)] for _ in range(2 * length)]
    assert play(script, length, copies=2) == expected


@pytest.mark.slow
@given(
    st.lists(
        st.tuples(st.sampled_from([[0], [1], [0, 1]]), st.text("--tc", min_size=2, max_size=2))
    ),
    st.integers(1, 6),
)
def test_any_script_gives_what_following_each_seat_by_hand_gives(lines, length):
    lines = [*lines, ([0], "tc")]
    script = [(who, [i + 1, -i], ending) for i, (who, ending) in enumerate(lines)]
    expected = []
    for first, seat in np.ndindex(len(script), 2):
        if seat in script[first][0]:
            last = first
            while script[last][2][seat] == "-" and seat not in script[last + 1][0]:
                last += 1
            reward = sum(rewards[seat] for _, rewards, _ in script[first : last + 1])
            after = None if script[last][2][seat] == "t" else 10 * (last + 1) + seat
            expected += [(10 * first + seat, reward, after)] * length
    assert play(script, length) == expected


def test_a_step_is_one_transition_of_a_copy_however_many_seats_act():
    script = [([0, 1], [1, 2], "--"), ([1], [0, 4], "tt")]
    report = started_actor(Scripted(3, script), 2).collect().report
    assert (report.steps, report.agent_steps) == (6, 9)
    assert (report.returns, report.lengths) == ([7] * 3, [2] * 3)


def test_a_fragment_is_untouched_by_later_play():
    actor = started_actor(Scripted(1, [([0], [i, 0], "--") for i in range(9)]), 3)
    first = actor.collect().experience
    actor.collect()
    assert transitions(first) == [(0, 0, 10), (10, 1, 20), (20, 2, 30)]
