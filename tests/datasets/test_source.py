"""The shuffle buffer, on frames that each show their own number."""

from pathlib import Path

import numpy as np
import pytest
from fake_experts import written
from gymnasium.spaces import Box, Discrete

from randori import RandoriError, UsageError
from randori.agents.policy_agent import PolicyAgent
from randori.algorithms.bc.settings import ImitationSettings
from randori.datasets import store
from randori.datasets.frames import frame_type
from randori.datasets.source import DatasetSource, LoaderConfig
from randori.envs.env import EnvSpec

LAYOUT = EnvSpec.single(Box(0, 9999, (1,)), Discrete(2))


@pytest.fixture
def make_source():
    """Frames 0 to 999 are for training, in 20 shards and in lives of 10. 50 more are held out."""
    frames = np.zeros(1050, frame_type(LAYOUT.groups[0]))
    frames["observation"][:, 0], frames["first"][::10] = range(1050), True
    frames["span"] = frames["terminated"][9::10] = 1
    frames["weight"] = np.where(np.arange(1050) < 500, 10, 30)
    packed = [store.pack([part], LAYOUT) for part in np.split(frames, 21)]
    for each in packed:
        Path(each.entry.name).write_bytes(each.content)
    *training, validation = (each.entry for each in packed)
    manifest = store.Manifest(source="", options={}, training=training, validation=[validation])
    store.write_manifest(Path(), manifest, LAYOUT)

    def make(seed=0, size=64, **given):
        settings = ImitationSettings.parse({"shuffle_frames": 220, "td_steps": 10} | given)
        policy = PolicyAgent(LAYOUT.groups[0], settings.design())
        config = LoaderConfig(settings, size, 500, 0.9, None, None)
        return DatasetSource(store.FrameStore(Path(), LAYOUT), LAYOUT, [policy], None, config, seed)

    return make


def read(source):
    (fragment,) = source.collect({}, 1)
    return fragment.experience


def numbers(examples):
    return examples.preprocessed_obs.ravel().astype(int).tolist()


def epoch_of(source):
    readings = [read(source)]
    while readings[-1].epoch % 1:
        readings.append(read(source))
    return readings


@pytest.mark.parametrize("room", [1, 50, 220, 999, None])
def test_each_epoch_has_every_training_frame_once_in_a_new_order(make_source, room):
    source = make_source(shuffle_frames=room)
    epochs = [[n for each in epoch_of(source) for n in numbers(each.examples)] for _ in range(2)]
    assert sorted(epochs[0]) == sorted(epochs[1]) == list(range(1000))
    assert epochs[0] != epochs[1]
    assert np.mean(np.diff(epochs[0]) == 1) < 0.05


def test_no_more_is_read_than_the_buffer_holds(make_source, monkeypatch):
    reads, plain = [], store.FrameStore.read
    monkeypatch.setattr(store.FrameStore, "read", lambda *given: reads.append(1) or plain(*given))
    source, dealt = make_source(), 0
    while dealt < 1000:
        dealt += len(read(source).examples)
        assert 50 * len(reads) - dealt < 220


def test_validation_comes_when_it_is_due_and_holds_only_its_own_frames(make_source):
    *early, last = epoch_of(make_source())
    assert [each.validation for each in early] == [None] * len(early)
    assert [numbers(each) for each in last.validation] == [list(range(1000, 1050))]
    assert (
        sum(each.validation is not None for each in epoch_of(make_source(validation_steps=200)))
        == 5
    )


def test_with_memory_trajectories_stay_whole_and_their_first_frames_are_marked(make_source):
    for reading in epoch_of(make_source(memory="gru")):
        lives = np.reshape(numbers(reading.examples), (-1, 10))
        assert (lives - lives[:, :1] == range(10)).all()
        assert (reading.examples.first == (lives.ravel() % 10 == 0)).all()


def test_weights_are_relative_to_all_the_data_and_not_to_the_frames_in_hand(make_source):
    for examples, *_ in epoch_of(make_source(shuffle_frames=1)):
        assert (examples.weights == np.where(np.array(numbers(examples)) < 500, 0.5, 1.5)).all()


def test_it_goes_on_from_any_point_even_with_another_buffer(make_source):
    whole, state, seen = make_source(), make_source().state(), []
    for _ in range(25):
        (resumed := make_source()).restore(state)
        assert numbers(read(resumed).examples) == numbers(read(whole).examples)
        state = resumed.state()
    first, second = make_source(), make_source(size=7, shuffle_frames=500)
    seen += numbers(read(first).examples)
    second.restore(first.state())
    seen += [n for each in epoch_of(second) for n in numbers(each.examples)]
    assert sorted(seen) == list(range(1000))
    assert numbers(read(make_source(seed=1)).examples) != numbers(read(make_source()).examples)


def test_damage_and_a_newer_format_are_named(make_source):
    source = make_source(shuffle_frames=None)
    for shard in Path().glob("shard-*"):
        shard.write_bytes(shard.read_bytes()[:-1])
    with pytest.raises(RandoriError, match=r"shard-.* is damaged"):
        read(source)
    for text, message in (("{", "is damaged"), ('{"format": 2}', "Upgrade")):
        written(text, store.MANIFEST)
        with pytest.raises(UsageError, match=message):
            make_source()
