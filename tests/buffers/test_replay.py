from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from randori.buffers.replay import Episodes, ReplayBuffer, capacity
from randori.learning.off_policy import OffPolicyLearner, OffPolicySettings
from randori.maths.sum_tree import SumTree
from randori.nets.optimisers import Adam
from randori.storage import checkpoints

SMALL = np.dtype([("number", "i8")])
LARGE = np.dtype([("number", "i8"), ("inner", [("pixels", "u1", (2**20 - 8,))])])


def episodes(lengths, first=0, dtype=SMALL, unplayed=0):
    rows = np.zeros(sum(lengths), dtype)
    rows["number"] = first + np.arange(len(rows))
    return Episodes(rows, np.array(lengths), np.array(lengths) - unplayed)


def held(replay):
    return replay.read(np.arange(replay.first, replay.end))["number"].tolist()


@pytest.fixture
def generator():
    return np.random.default_rng(0)


@given(st.lists(st.floats(0, 10), min_size=1, max_size=20).filter(any), st.floats(0, 1))
def test_the_sum_tree_finds_what_a_running_total_does(weights, share):
    tree, totals = SumTree(len(weights)), np.cumsum([0, *weights])
    tree.set(np.arange(len(weights)), np.array(weights))
    (index,) = tree.find(np.array([share]))
    assert weights[index] > 0
    assert totals[index] - 1e-9 <= share * totals[-1] <= totals[index + 1] + 1e-9


@given(
    st.lists(st.lists(st.integers(1, 9), min_size=1, max_size=6), min_size=1, max_size=8),
    st.integers(1, 8),
    st.floats(4e-4, 1.5e-3),
)
def test_it_holds_the_latest_whole_episodes_that_fit_both_bounds(batches, max_episodes, megabytes):
    replay, lengths, generator = (
        ReplayBuffer(SMALL, max_episodes, megabytes),
        [],
        np.random.default_rng(0),
    )
    for batch in batches:
        replay.add(episodes(batch, sum(lengths)), generator)
        lengths += batch
        kept = lengths[-max_episodes:]
        while sum(kept) > capacity(SMALL, megabytes):
            kept = kept[1:]
        assert held(replay) == list(range(sum(lengths) - sum(kept), sum(lengths)))
        assert (replay.num_episodes, replay.num_starts) == (len(kept), sum(kept))
        assert replay.megabytes <= megabytes
        indices, _ = replay.sample(5, generator)
        assert replay.read(indices)["number"].tolist() == indices.tolist()


def test_samples_follow_priorities_and_weights_undo_that(generator):
    replay = ReplayBuffer(SMALL, 10, 1000 / 2**20)
    replay.add(episodes([3, 2], unplayed=1), generator)
    replay.update_priorities(np.array([0, 1, 3]), np.array([1.0, 2.0, 5.0]))
    indices, weights = replay.sample(800, generator)
    assert np.bincount(indices).tolist() == [100, 200, 0, 500]
    assert np.bincount(indices, weights) == pytest.approx(np.array([1, 1, 0, 1]) * 800 / 3)
    assert set(replay.sample(8, generator, correction=0)[1]) == {1}
    replay.add(episodes([1], 5), generator)
    assert np.mean(replay.sample(1300, generator)[0] == 5) == pytest.approx(5 / 13, abs=0.002)


def test_whole_episodes_are_admitted_by_chance(generator):
    replay = ReplayBuffer(SMALL, 10_000, 1)
    replay.add(episodes([2] * 4000), generator, admit=0.25)
    assert replay.num_episodes == pytest.approx(1000, abs=80)
    assert set(np.diff(np.reshape(held(replay), (-1, 2))).ravel()) == {1}


def test_updates_to_rows_that_have_gone_are_ignored(generator):
    replay = ReplayBuffer(SMALL, 1, 100 / 2**20)
    replay.add(episodes([2, 2]), generator)
    replay.update_rows(np.array([0, 3]), number=np.array([-1, -2]))
    replay.update_priorities(np.array([0, 3]), np.array([99.0, 1.0]))
    assert held(replay) == [2, -2]
    assert np.bincount(replay.sample(10, generator)[0]).tolist() == [0, 0, 5, 5]


def saved(replay, iteration):
    return checkpoints.CheckpointManager(Path("checkpoints")).write(
        iteration, {"replay": replay.state()}, None
    )


def restored(folder, max_episodes=100):
    replay = ReplayBuffer(LARGE, max_episodes, 32)
    replay.restore(checkpoints.read(folder, ["replay"]).parts["replay"])
    return replay


def files(folder):
    return {path.stat().st_ino for path in folder.glob("shard-*")}


def test_a_save_writes_only_the_shards_that_changed_even_after_a_restore(generator):
    replay = ReplayBuffer(LARGE, 100, 32)  # Four rows to a shard.
    replay.add(episodes([3, 3, 3], dtype=LARGE), generator)
    first = saved(replay, 1)
    replay = restored(first)
    replay.add(episodes([2], 9, LARGE), generator)
    second = saved(replay, 2)
    assert (len(files(second)), len(files(second) - files(first))) == (3, 1)
    replay.update_rows(np.array([5]), number=np.array([-5]))
    third = saved(replay, 3)
    assert len(files(third) - files(second)) == 1
    assert held(restored(first)) == list(range(9))
    assert held(restored(third)) == [0, 1, 2, 3, 4, -5, 6, 7, 8, 9, 10]
    assert held(restored(third, max_episodes=2)) == [6, 7, 8, 9, 10]


def test_a_damaged_shard_costs_old_games_and_not_the_run(generator, caplog):
    replay = ReplayBuffer(LARGE, 100, 32)
    replay.add(episodes([3, 3, 3, 3], dtype=LARGE), generator)
    folder = saved(replay, 1)
    replay.state()["shards"][0].file.write_bytes(b"torn")
    assert held(restored(folder)) == list(range(4, 12))
    assert "is damaged or missing" in caplog.text


class FakeOffPolicyLearner(OffPolicyLearner):
    """It stores single transitions, as DQN would, and learns nothing."""

    def __init__(self, **settings):
        self.target_updated_at = []
        optimiser = Adam(torch.nn.Linear(1, 1).parameters())
        super().__init__(OffPolicySettings(**settings), 0, 1, SMALL, optimiser)

    def retune(self, settings):
        self.require_replay_capacity(settings, 1)
        self.settings = settings

    def update_target(self):
        self.target_updated_at.append(self.updates)

    def learn(self, new_steps):
        self.begin_iteration(self.steps, new_steps)
        ones = np.ones(new_steps, int)
        self.replay.add(Episodes(np.zeros(new_steps, SMALL), ones, ones), self.generator)
        return len(list(self.gradient_steps()))


def test_updates_wait_for_the_buffer_and_then_catch_up_with_the_replay_ratio():
    learner = FakeOffPolicyLearner(replay_fill=25, updates_per_step=0.25, target_updates=4)
    assert [learner.learn(10) for _ in range(4)] == [0, 0, 7, 3]
    assert learner.target_updated_at == [0, 4, 8]


def test_a_buffer_that_drops_episodes_before_it_fills_is_learned_from():
    learner = FakeOffPolicyLearner(replay_fill=100, replay_games=15, updates_per_step=0.1)
    assert [learner.learn(10) for _ in range(2)] == [0, 2]


def test_a_new_task_drops_the_experience_and_the_updates_due_for_it():
    learner = FakeOffPolicyLearner(replay_fill=20, updates_per_step=0.5)
    learner.learn(10)
    learner.begin_task()
    assert (learner.learn(20), learner.replay_metrics()["replay_steps"]) == (10, 20)
