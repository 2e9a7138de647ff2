"""What `record` keeps when it is stopped, and how it varies games that would repeat."""

import contextlib
import csv
import itertools
import os
import resource
import signal
from pathlib import Path

import minari
import numpy as np
import pytest
from fake_games import highest, lowest
from helpers import as_json, run

import randori
from randori.datasets.store import FrameStore
from randori.registry import environments


def games_in(path):
    with Path(path).open(newline="") as file:
        return list(csv.DictReader(file))


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
def test_a_signal_saves_the_games_so_far(number, hang_ups):
    def stop(so_far):
        if so_far.episodes == 40:
            os.kill(os.getpid(), number)

    with pytest.raises(KeyboardInterrupt):
        randori.record("tictactoe", "random", episodes=10**6, out="games.csv", progress=stop)
    assert (len(games_in("games.csv")), os.listdir()) == (40, ["games.csv"])  # noqa: PTH208


@pytest.mark.slow
def test_what_a_killed_recording_left_is_kept_and_named(caplog):
    left = {}

    def note(_):
        left.update({path: path.read_bytes() for path in Path().glob("*.partial")})

    randori.record("tictactoe", "random", episodes=3, out="games.csv", progress=note)
    ((draft, content),) = left.items()
    Path("games.csv").rename(draft)
    Path("games.csv.partial/mine").mkdir(parents=True)
    randori.record("tictactoe", "random", episodes=1, out="games.csv")
    assert (draft.read_bytes(), Path("games.csv.partial/mine").exists()) == (content, True)
    assert f"{draft.name} was left by a command that was killed" in caplog.text


@contextlib.contextmanager
def room_for(size):
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


@pytest.mark.slow
def test_a_full_disk_is_one_line_and_keeps_the_whole_episodes():
    whole = as_json("record cartpole random --episodes 20 --out whole")
    with room_for(2_000_000):
        done = run("record cartpole random --episodes 10000 --out d")
    errors = [line for line in done.stderr.splitlines() if not line.startswith("episodes ")]
    assert (done.exit_code, len(errors)) == (1, 1)
    episodes = list(minari.MinariDataset("d/data"))
    assert f"The first {len(episodes)} episodes are in d." in done.stderr
    assert sum(map(len, episodes[:20])) == whole["frames"]
    assert all(each.terminations[-1] for each in episodes)


@pytest.mark.slow
@pytest.mark.parametrize("out", ["games.csv", "games.jsonl", "dataset"])
def test_deterministic_games_are_varied_and_a_clone_sees_only_the_players_own_moves(out):
    assert randori.record("connect4", lowest, episodes=40, out=out).opening == 3
    assert randori.extract("connect4", out, {"validation_share": 0}, out="frames").skipped == 0
    with environments.opened("connect4", 1, {}) as env:
        store = FrameStore(Path("frames"), env.layout)
    frames = np.concatenate([store.read(each)[0] for each in store.manifest.training])
    is_own = frames["action"] == frames["mask"].argmax(axis=1)
    assert (frames["weight"] == is_own).all()
    assert is_own[frames["step"] == 0].any()
    games = itertools.groupby(frames[["episode", "action"]].tolist(), lambda frame: frame[0])
    assert len({tuple(action for _, action in game) for _, game in games}) > 20


def test_games_that_vary_by_themselves_get_no_opening_and_nor_do_those_told_not_to():
    assert randori.record("connect4", "random", episodes=5, out="a.csv").opening == 0
    assert randori.record("connect4", lowest, opponent=highest, episodes=9, out="b.csv").opening
    randori.record("connect4", lowest, episodes=5, out="c.csv", opening=0)
    assert len({game["moves"] for game in games_in("c.csv")}) == 1
