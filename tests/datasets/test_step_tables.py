"""Tables with a row for each step."""

import itertools
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from helpers import as_json

import randori
from randori.datasets import step_reading
from randori.datasets.frames import concat_frames
from randori.datasets.store import FrameStore, spaces_of

SPACES = 'observation = { type = "box", shape = [1] }\naction = { type = "discrete", n = 2 }'
HEADER = "episode,observation_0,action,reward,terminated,truncated\n"
# One episode terminates, one is truncated and has its final observation, and one just stops.
ROWS = "a,1.5,0,1,0,0\na,2,1,2,1,0\nb,3,0,3,0,1\nb,4,,,,\nc,5,1,5,0,0\nc,6,0,6,0,0\n"
EXPECTED = [  # The observation, reward, and whether it is first, terminated and a decision.
    (1.5, 1, 1, 0, 1),
    (2, 2, 0, 1, 1),
    (3, 3, 1, 0, 1),
    (4, 0, 0, 0, 0),
    (5, 5, 1, 0, 1),
    (6, 6, 0, 0, 1),
]


@pytest.fixture(autouse=True)
def _files(_in_a_scratch_folder):
    Path("spaces.toml").write_text(SPACES)
    Path("steps.csv").write_text(HEADER + ROWS)


def read(data, **config):
    config = {"validation_share": 0, "max_bad_share": 0} | config
    randori.extract("spaces.toml", data, config, out="frames", overwrite=True)
    store = FrameStore(Path("frames"), spaces_of(Path("frames")))
    frames = concat_frames([store.read(each)[0] for each in store.manifest.training])
    names = "reward", "first", "terminated", "span"
    return list(zip(frames["observation"][:, 0], *(frames[name] for name in names), strict=True))


def test_every_format_gives_the_same_frames():
    table = pd.read_csv("steps.csv")
    table.to_parquet("steps.parquet")
    table.to_json("steps.jsonl", orient="records", lines=True)
    table.to_csv("german.csv", sep=";", decimal=",", encoding="utf-8-sig", lineterminator="\r\n")
    table.rename(columns=str.title).to_csv("wide.tsv", sep="\t", encoding="utf-16")
    arrays = {name: table[name].to_numpy(str if name == "episode" else float) for name in table}
    arrays["observations"] = arrays.pop("observation_0")[:, None]
    np.savez_compressed("steps.npz", **arrays)
    files = "steps.csv", "steps.parquet", "steps.jsonl", "german.csv", "wide.tsv", "steps.npz"
    for data in *files, table, arrays:
        assert read(data) == EXPECTED


def test_own_headings_and_next_observations_are_read():
    table = {"soc": [1, 2], "then": [2, 3], "u": [0, 1], "r": [0, 9]}
    columns = {"observation": "soc", "next_observation": "then", "action": "u", "reward": "r"}
    assert read(table, columns=columns) == [(1, 0, 1, 0, 1), (2, 9, 0, 0, 1), (3, 0, 0, 0, 0)]


@pytest.mark.parametrize("seed", range(5))
def test_batches_and_pieces_lose_no_transition_and_invent_none(seed, monkeypatch):
    monkeypatch.setattr(step_reading, "CHUNK_BYTES", 1)
    monkeypatch.setattr(step_reading, "_MAX_TRAJECTORY", 7)
    generator = np.random.default_rng(seed)
    episode, ended = (generator.random(300) < 0.05).cumsum(), generator.random(300) < 0.05
    table = {"episode": episode, "obs": np.arange(300), "action": np.zeros(300, int)}
    found = read(table | {"reward": np.ones(300), "terminated": ended})
    assert [row[0] for row in found if row[4]] == list(range(300))
    pairs = [(a[0], b[0]) for a, b in itertools.pairwise(found) if not b[2]]
    assert pairs == [
        (n, n + 1) for n in range(299) if episode[n] == episode[n + 1] and not ended[n]
    ]


def test_a_bad_row_is_skipped_and_splits_its_trajectory(caplog):
    Path("gap.csv").write_text("obs,action,reward\n1,0,0\n#N/A,0,0\n3,0,0\n")
    assert read("gap.csv", max_bad_share=0.5) == [(1, 0, 1, 0, 1), (3, 0, 1, 0, 1)]
    assert "row 3, column 'obs': '#N/A' is not a finite number" in caplog.text


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (HEADER + "a,1,2,0,0,0", "row 2, column 'action': 2 is not within"),
        (HEADER + "a,1,0,0,maybe,0", "column 'terminated'"),
        (HEADER + "a,1,0,0,0,0\nb,1,0,0,0,0\n" * 20, "Sort them"),
        ("obs,action,reward,done\n1,0,0,1", "only cut short"),
        ("obs,action\n1,0", "no column for the reward"),
        ("obs_0,obs_1,action,reward\n1,1,0,0", "has 1 numbers, and"),
    ],
)
def test_a_doubtful_table_is_refused_with_its_cause(text, words):
    Path("bad.csv").write_text(text)
    with pytest.raises(randori.UsageError, match=words):
        read("bad.csv")


def test_cloning_needs_no_simulator():
    seen = np.random.default_rng(0).normal(size=3000)
    table = pd.DataFrame({"episode": np.arange(3000) // 30, "obs": seen, "action": seen > 0})
    table.assign(reward=0).to_csv("log.csv")
    as_json("train bc --data log.csv --spaces spaces.toml --out a --steps 20000")
    assert [randori.load("a").act([x], greedy=True)[0] for x in (-1, 1)] == [0, 1]
    assert as_json("resume a --steps 30000")["steps"] >= 30_000
    with randori.Trainer("bc", data="a/frames") as from_own_spaces:
        assert from_own_spaces.train()["updates"]
    with pytest.raises(randori.UsageError, match="does not state its spaces"):
        randori.Trainer("bc", data=table)


def test_a_minari_datasets_own_spaces_serve():
    randori.record("cartpole", "random", episodes=5, out="pole")
    with randori.Trainer("bc", data="pole") as trainer:
        assert trainer.train()["updates"]


def test_a_step_whose_action_is_missing_is_not_taken_for_an_ending():
    Path("gap.csv").write_text("obs,action,reward\n1,0,1\n2,,5\n3,0,1\n")
    with pytest.raises(randori.UsageError, match="row 3, column 'action': a blank"):
        read("gap.csv")


@pytest.mark.parametrize("other", ["timeout", "terminated"])
def test_done_is_not_ignored_while_it_alone_marks_some_endings(other):
    with pytest.raises(randori.UsageError, match="only cut short"):
        read({"obs": [1, 2], "action": [0, 0], "reward": [0, 0], "done": [1, 0], other: [0, 0]})


def test_a_reward_too_large_to_store_is_a_bad_row():
    with pytest.raises(randori.UsageError, match="row 1, column 'reward'"):
        read({"obs": [1, 2], "action": [0, 0], "reward": [0, 1e300]})


def test_a_blank_label_in_a_later_batch_does_not_end_the_episode(monkeypatch):
    monkeypatch.setattr(step_reading, "CHUNK_BYTES", 1)
    table = {"obs": range(40), "action": [0] * 40, "reward": [0] * 40}
    pd.DataFrame(table | {"episode": pd.array([7] * 39 + [None])}).to_parquet("steps.parquet")
    assert sum(row[2] for row in read("steps.parquet")) == 1


def test_a_run_that_holds_the_log_is_not_replaced():
    randori.Trainer("bc", data="steps.csv", spaces="spaces.toml", out="run").close()
    log = Path("steps.csv").rename("run/steps.csv")
    with pytest.raises(randori.UsageError, match="would delete it"):
        randori.Trainer("bc", data=log, spaces="spaces.toml", out="run", overwrite=True)
    assert log.exists()
