"""Datasets that Minari opens, and datasets that Minari wrote."""

import json
from pathlib import Path

import fake_games
import fake_user_code
import gymnasium
import minari
import numpy as np
import pytest
from fake_envs import Counter, Faulty
from fake_experts import balance, echo, extracted, frames_in
from gymnasium.spaces import Box, Dict, Discrete
from helpers import as_json, run
from minari.data_collector import EpisodeBuffer

import randori
from randori import UsageError

pytestmark = pytest.mark.filterwarnings("ignore:.*(is set to None|env_spec is None)")


@pytest.fixture(autouse=True)
def _minari_lives_here(tmp_path, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path / "root"))


def counted(**changes):
    """An episode of `Counter`."""
    fields = {
        "observations": np.float32([[0], [1], [2], [3]]),
        "actions": np.array([1, 0, 1]),
        "rewards": [1.0, 2.0, 3.0],
        "terminations": [False, False, True],
        "truncations": [False] * 3,
    }
    return EpisodeBuffer(**fields | changes)


def theirs(buffers, env=Counter, **options):
    spaces = {"observation_space": env.observation_space, "action_space": env.action_space}
    minari.create_dataset_from_buffers("theirs-v0", buffers, **spaces | options)
    return "theirs-v0"


def test_minari_opens_a_recording_whose_episodes_the_environment_repeats():
    done = as_json("record CartPole-v1 random --episodes 23 --out root/pole-v0")
    dataset = minari.load_dataset("pole-v0")
    assert (dataset.total_episodes, dataset.total_steps) == (23, done["frames"])
    assert (dataset.spec.dataset_name, dataset.spec.version) == ("pole", 0)
    returns = [each.rewards.sum() for each in dataset]
    assert returns != randori.evaluate("CartPole-v1", "random", episodes=23).returns
    assert done["return_mean"] == pytest.approx(np.mean(returns))
    env = dataset.recover_environment()
    for episode, about in zip(
        dataset, dataset.storage.get_episode_metadata(range(23)), strict=True
    ):
        seen = [env.reset(seed=about["seed"])[0], *(env.step(a)[0] for a in episode.actions)]
        np.testing.assert_array_equal(episode.observations, seen)
        assert episode.terminations.tolist() == [False] * (len(episode) - 1) + [True]


@pytest.mark.parametrize(("most", "length"), [(None, 3), (2, 2)])
def test_a_truncated_episode_ends_with_its_true_last_observation_though_arrays_are_reused(
    most, length
):
    randori.record(Counter, "random", episodes=2, out="d", env_args={"reuse": True}, max_steps=most)
    for episode in minari.MinariDataset("d/data"):
        assert episode.observations.ravel().tolist() == list(range(length + 1))
        assert (episode.truncations[-1], episode.terminations.any()) == (True, False)


@pytest.mark.parametrize("mode", gymnasium.vector.AutoresetMode)
def test_a_vector_environment_gives_the_same_episodes_in_each_mode(mode):
    env = gymnasium.vector.SyncVectorEnv([Counter] * 2, autoreset_mode=mode)
    randori.record(env, "random", episodes=5, out="d")
    seen = [each.observations.ravel().tolist() for each in minari.MinariDataset("d/data")]
    assert seen == [[0, 1, 2, 3]] * 5


def test_nested_spaces_with_starts_and_images_come_back_exactly():
    randori.record(fake_user_code.Mixed, echo, episodes=5, out="mixed")
    for episode in minari.MinariDataset("mixed/data"):
        assert episode.actions[0]["turn"][0] == 400 + 100 * episode.observations["left"][0]
        assert episode.actions[0]["pick"][0, 0] == episode.observations["more"][0][0]
    frames = extracted(fake_user_code.Mixed, "mixed")
    assert (frames["action"]["0"]["turn"] == 400 + 100 * frames["observation"]["left"]).all()
    env = fake_user_code.Anything(Box(0, 255, (32, 32, 3), np.uint8), Discrete(3, start=-1))
    randori.record(env, "random", episodes=1, out="pictures")
    np.testing.assert_array_equal(
        minari.MinariDataset("pictures/data")[0].observations, env.shown[-4:]
    )


def test_each_trajectory_is_an_episode_and_each_kind_of_seat_has_a_dataset():
    returns = randori.evaluate(fake_games.Visitors, "random", episodes=1).seat_returns
    randori.record(fake_games.Visitors, "random", episodes=1, out="d")
    assert len(minari.MinariDataset("d/seat-2-v0/data")) == 1
    randori.extract(fake_games.Visitors, "d", out="f")
    plain, other = (frames_in("f", fake_games.Visitors, group=group) for group in (0, 1))
    paid = [each["reward"][each["seat"] == s].sum() for s, each in enumerate([plain, plain, other])]
    assert paid == returns
    for seat, name in enumerate("ab"):
        times = [time for time, present in enumerate(fake_games.PRESENT) if name in present]
        own = plain[plain["seat"] == seat]
        assert own["observation"].ravel().tolist() == times
        assert own["first"].tolist() == [time - 1 not in times for time in times]


@pytest.mark.slow
def test_both_seats_of_a_game_fall_on_one_side_of_the_split_and_winners_are_known():
    randori.record("tictactoe", "random", episodes=30, out="d")
    randori.extract("tictactoe", "d", out="f")
    held = set(frames_in("f", "tictactoe", "validation")["episode"].tolist())
    assert held == {episode ^ 1 for episode in held} != set()
    winners = extracted("tictactoe", "d", keep_seats="winner")
    assert set(winners["reward"][winners["terminated"]]) == {1}


@pytest.mark.parametrize("data_format", ["hdf5", "arrow", "parquet"])
def test_it_reads_what_minari_wrote_by_id_or_by_folder(data_format):
    name = theirs([counted(), counted(actions=np.array([0, 0, 1]))], data_format=data_format)
    for data in (name, f"root/{name}", f"root/{name}/data", "root"):
        frames = extracted(Counter, data)
        assert frames["action"].tolist() == [1, 0, 1, 0, 0, 1]
        assert frames["observation"].ravel().tolist() == [0, 1, 2] * 2


@pytest.mark.parametrize(
    ("changes", "why"),
    [
        ({"observations": np.float32([[0], [1], [2]])}, "it has 3 actions and 3 observations"),
        ({"observations": np.float32([[0], [np.inf], [2], [3]])}, "step 1 has an observation"),
        ({"observations": np.zeros((4, 2), np.float32)}, "it does not fit its own spaces"),
        ({"actions": np.array([0, 1, 2])}, "step 2 has an action"),
        ({"actions": np.array([0, 0.5, 1])}, "it does not fit its own spaces"),
        ({"rewards": [np.nan, 0, 0]}, "step 0 has a reward"),
        ({"rewards": [0, 0]}, "it has 3 actions, and so needs that many rewards"),
    ],
)
def test_a_bad_demonstration_is_named_and_never_shifted(changes, why):
    name = theirs([counted(), counted(**changes)])
    with pytest.raises(UsageError, match=f"episode 1: {why}"):
        extracted(Counter, name)
    assert len(extracted(Counter, name, max_bad_share=0.5)) == 3


def test_an_action_that_a_mask_forbids_is_bad_unless_masks_are_only_advice():
    class Masked(Counter):
        def action_masks(self):
            return [1, 0]

    name = theirs([counted(infos={"action_mask": np.int8([[1, 0]] * 4)})])
    with pytest.raises(
        UsageError, match=r"step 0 has an action that its mask forbids.*columns.mask"
    ):
        extracted(Masked, name)
    assert extracted(Masked, name, columns={"mask": None})["mask"].all()


def test_spaces_that_do_not_fit_are_refused_before_training():
    randori.record("cartpole", balance, episodes=1, out="d", max_steps=5)
    randori.extract("cartpole", "d", out="f")
    for env, data in (("pendulum", "d"), ("Acrobot-v1", "f"), ("connect4", "d")):
        done = run(f"train bc {env} --data {data} --out r")
        assert (done.exit_code, "not fit this environment" in done.stderr) == (2, True)
        assert not Path("r").exists()
    assert as_json("train bc CartPole-v1 --data f --iterations 1")["steps"] == 5


def test_a_dataset_cannot_run_code_unasked_and_a_damaged_one_is_named():
    randori.record("CartPole-v1", "random", episodes=1, out="d")
    about = json.loads((file := Path("d/data/metadata.json")).read_text())
    del about["action_space"]
    file.write_text(json.dumps(about))
    with pytest.raises(UsageError, match="trust_code=True"):
        extracted("cartpole", "d")
    assert randori.extract("cartpole", "d", out="f", trust_code=True).replays == 1
    Path("d/data/main_data.hdf5").write_bytes(b"junk")
    with pytest.raises(UsageError, match="episode 0: Minari cannot read it"):
        randori.extract("cartpole", "d", out="g", trust_code=True)
    file.write_text("{")
    with pytest.raises(UsageError, match="Minari cannot open"):
        extracted("cartpole", "d")


def test_recording_overwrites_nothing_and_keeps_what_it_has_when_broken_off():
    with pytest.raises(ZeroDivisionError):
        randori.record(
            Faulty, "random", episodes=99, out="d", env_args={"fault": "raise", "at": 17}
        )
    assert len(minari.MinariDataset("d/data")) == 40
    with pytest.raises(UsageError, match="already exists"):
        randori.record(Counter, "random", episodes=1, out="d")
    with pytest.raises(UsageError, match="needs Discrete actions"):
        randori.record(gymnasium.make("Pendulum-v1"), "random", episodes=1, out="e.csv")
    assert [path.name for path in Path().iterdir()] == ["d"]


@pytest.mark.parametrize(
    ("out", "name"), [("plain", "plain-v0"), ("lab/deep/x-v2", "lab/deep/x-v2")]
)
def test_minari_lists_and_loads_what_is_recorded_in_its_folder(out, name):
    def list_meanwhile(_):
        assert minari.list_local_datasets() == {}

    done = randori.record(Counter, "random", episodes=2, out=f"root/{out}", progress=list_meanwhile)
    assert Path(done.path) == Path("root", name)
    assert list(minari.list_local_datasets()) == [name]
    assert minari.load_dataset(name).total_episodes == 2
    assert len(extracted(Counter, name)) == 6


@pytest.mark.parametrize("name", ["my data", "a/b-v0", "data/b"])
def test_a_name_that_would_spoil_minaris_list_is_refused(name):
    with pytest.raises(UsageError, match="must be a dataset's id"):
        randori.record(Counter, "random", episodes=1, out=f"root/{name}")


class OddKeys(gymnasium.Env):
    observation_space = Dict(
        {"arm/angle": Discrete(9), "more": Dict({2: Discrete(9), 10: Discrete(9)})}
    )
    action_space = Dict({0: Discrete(2)})

    def reset(self, *, seed=None, options=None):
        return {"arm/angle": 1, "more": {2: 3, 10: 5}}, {}

    def step(self, action):
        return self.reset()[0], float(action[0]), True, False, {}


def test_keys_with_slashes_or_of_numbers_are_stored_and_read_back():
    randori.record(OddKeys, "random", episodes=8, out="d")
    seen = minari.MinariDataset("d/data")[0].observations
    assert (seen["arm%2Fangle"][0], seen["more"]["2"][0], seen["more"]["10"][0]) == (1, 3, 5)
    frames = extracted(OddKeys, "d", max_bad_share=0)
    assert frames["observation"][0].tolist() == (1, (5, 3))
    assert [action for (action,) in frames["action"].tolist()] == frames["reward"].tolist()


@pytest.mark.parametrize("form", ["arrow", "parquet"])
def test_an_episode_that_minari_cuts_short_is_refused(form):
    steps = 40_000
    never = np.zeros(steps, bool)
    seen, done = np.zeros((steps + 1, 1), np.float32), np.zeros(steps, int)
    long = counted(
        observations=seen, actions=done, rewards=done, terminations=never, truncations=never
    )
    with pytest.raises(UsageError, match="of its 40,000 steps"):
        extracted(Counter, theirs([long], data_format=form))
