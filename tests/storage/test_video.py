import sys
from pathlib import Path

import av
import numpy as np
import pytest
from fake_envs import Counter
from fake_user_code import Spot
from PIL import Image

import randori
from randori import UsageError
from randori.envs.builtin import BUILT_IN
from randori.storage import video


def read(path):
    with av.open(str(path)) as container:
        return [frame.to_ndarray(format="rgb24") for frame in container.decode(video=0)]


@pytest.mark.parametrize("name", ["walk.gif", "new folder/walk.MP4"])
def test_a_video_shows_each_step_of_the_first_episode(name):
    randori.evaluate("corridor", "expert", episodes=3, video=name, env_args={"length": 5})
    frames = read(name)
    blue = [np.nonzero(f[..., 2].astype(int) - f[..., 1] > 40)[1].mean() for f in frames]
    assert blue == pytest.approx(40 + 80 * np.arange(5), abs=2)
    assert not list(Path().rglob("*.partial"))


@pytest.mark.parametrize("env", [*sorted(BUILT_IN.keys() - {"rps", "two-step"}), "CartPole-v1"])
def test_the_filmed_episode_is_the_first_one_that_is_scored(env, monkeypatch):
    monkeypatch.setenv("SDL_VIDEODRIVER", "dummy")
    found = randori.evaluate(env, "random", episodes=1, seed=3, max_steps=30, video="a.mp4")
    frames = read("a.mp4")
    assert len(frames) == found.length_mean + (len(found.seat_returns) > 1)  # A game's end too.
    assert any((frame != frames[0]).any() for frame in frames)


def test_a_users_class_is_asked_for_pictures_even_of_an_odd_size():
    randori.evaluate(Spot, "random", episodes=1, video="a.mp4", env_args={"side": 13})
    randori.evaluate(lambda: Spot(), "random", episodes=1, video="a.gif")
    assert (read("a.mp4")[0].shape, read("a.gif")[0].shape) == ((14, 14, 3), (12, 12, 3))


def test_a_fast_gif_drops_frames_to_keep_time_and_a_long_one_stops(monkeypatch, caplog):
    monkeypatch.setattr(video, "MAX_FRAMES", 30)
    video.Video("a.gif").write((np.full((4, 4, 3), 8 * n, np.uint8) for n in range(32)), 150)
    with Image.open("a.gif") as gif:
        assert (gif.n_frames, gif.info["duration"]) == (10, 20)
    assert "limit of 30 frames" in caplog.text


@pytest.mark.parametrize(
    ("env", "name", "message"),
    [
        ("corridor", "old.avi", "ends in .gif or .mp4"),
        ("corridor", "old.mp4", "pip install av"),
        ("corridor", "old.gif/a.gif", "Cannot write|cannot be used"),
        (Counter, "old.gif", r"render\(\) must return an array"),
    ],
)
def test_a_video_that_cannot_be_made_is_refused_and_nothing_is_lost(
    env, name, message, monkeypatch
):
    monkeypatch.setitem(sys.modules, "av", None)
    Path("old.gif").write_text("precious")
    with pytest.raises(UsageError, match=message):
        randori.evaluate(env, "random", video=name, overwrite=True)
    assert [path.read_text() for path in Path().iterdir()] == ["precious"]
