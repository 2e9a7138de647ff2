import numpy as np
import pytest
from fake_envs import Counter, Scripted
from helpers import started_actor
from hypothesis import given
from hypothesis import strategies as st

from randori.buffers.sequences import Sequences
from randori.envs.adapters.gym import GymCopies


def remembering(env, rollout, **settings):
    """An actor whose memory is not idle, and its agent."""
    actor = started_actor(env, rollout, **{"memory": "lstm", "memory_size": 3} | settings)
    actor._policies[0].network.initialise(np.random.default_rng(0))
    return actor, actor._policies[0]


def memories_of(agent, observations, seat=0):
    """The network's memory before each of `observations`, and after the last."""
    found = [np.zeros(agent.memory_size, np.float32)]
    for observation in observations:
        found.append(agent.act([observation], found[-1], seat=seat)[1])
    return np.array(found)[:, : agent.network.memory_size]


@pytest.mark.parametrize("memory", ["lstm", "gru"])
@pytest.mark.parametrize("frames", [1, 3])
def test_lengths_of_4_4_2_and_then_4_1_4_1_with_memory_carried_between(memory, frames):
    actor, agent = remembering(GymCopies([Counter(15)]), 10, memory=memory, frames=frames)
    first, second = (actor.collect().experience for _ in range(2))
    cuts = [Sequences.cut(each.terminated | each.cut, 4) for each in (first, second)]
    assert [each.lengths.tolist() for each in cuts] == [[4, 4, 2], [4, 1, 4, 1]]

    wanted = memories_of(agent, range(15))
    assert not wanted[0].any()
    assert wanted[2:].all()
    np.testing.assert_array_equal(first.memories[cuts[0].starts], wanted[[0, 4, 8]])
    np.testing.assert_array_equal(second.memories[cuts[1].starts], wanted[[10, 14, 0, 4]])
    # The truncated episode is valued with the memory that it had, and not the next one's zeros.
    np.testing.assert_array_equal(second.cut_memories, wanted[[15, 5]])
    assert second.cut_observations[0].ravel().tolist() == [13, 14, 15][-frames:]


@pytest.mark.parametrize("length", [1, 2, 3])
def test_each_seat_has_its_own_memory_when_they_take_turns(length):
    script = [([line % 2], [0, 0], "--") for line in range(5)] + [([1], [0, 0], "cc")]
    state, seen = None, {}
    for _ in range(12):
        actor, agent = remembering(Scripted(1, script), length)
        assert state is None or actor.restore(state)
        rollout, state = actor.collect().experience, actor.state()
        for observations, memories in [
            (rollout.observations, rollout.memories),
            (rollout.cut_observations, rollout.cut_memories),
        ]:
            for observation, memory in zip(observations[:, 0], memories, strict=True):
                seen.setdefault(observation, []).append(memory)
    for seat, own in enumerate([[0, 20, 40, 60], [11, 31, 51, 61]]):
        for observation, memory in zip(own, memories_of(agent, own[:-1], seat), strict=True):
            np.testing.assert_array_equal(seen[observation], [memory] * len(seen[observation]))


@given(st.lists(st.integers(1, 20), min_size=1, max_size=12), st.integers(1, 9), st.integers(1, 9))
def test_minibatches_hold_every_step_once_in_whole_sequences(lengths, longest, parts):
    episodes = np.repeat(np.arange(len(lengths)), lengths)
    sequences = Sequences.cut(np.diff(episodes, append=-1) != 0, longest)
    whole = {
        tuple(range(a, a + n)) for a, n in zip(sequences.starts, sequences.lengths, strict=True)
    }
    assert len(whole) == sum(-(-length // longest) for length in lengths)
    found, lots = [], list(sequences.random_minibatches(parts, np.random.default_rng(0)))
    assert len(lots) <= parts
    for rows, counts in lots:
        assert len(rows) <= len(episodes) / parts + longest
        times = np.split(rows, counts.cumsum()[:-1])
        found += [tuple(time[k] for time in times if k < len(time)) for k in range(counts[0])]
    assert set(found) == whole
    assert sorted(row for each in found for row in each) == list(range(len(episodes)))
    assert all(len(each) <= longest and len(set(episodes[list(each)])) == 1 for each in found)
