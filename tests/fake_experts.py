"""Players whose play is worth copying, functions for their records, and ways to read frames."""

import itertools
import shutil
from pathlib import Path

import numpy as np

import randori
from randori.datasets.store import FrameStore
from randori.registry.environments import opened

FILE = Path(__file__)
_numbers = itertools.count()


def balance(observation):
    return int(observation[2] + 0.5 * observation[3] + 0.02 * observation[1] > 0)


def echo(seen):
    """Perfect at `brought.Mixed`."""
    number, rest = seen["more"]
    pick = np.array([number, 5 + rest["bits"][0]])
    return {"turn": 400 + 100 * seen["left"], "pick": pick}, rest["bits"][1:]


def aim(state):
    return np.float32([350 if state == 5 else 450])


def spot(picture):
    """Perfect at `brought.Spot`."""
    red = picture[..., 0].astype(int) - picture[..., 1]
    return int(red.reshape(2, len(red) // 2, 2, -1).sum(axis=(1, 3)).argmax())


class Mindful:
    """Perfect at `brought.Recall`. Until the end it says whatever is legal."""

    cue = None

    def act(self, observation, legal):
        self.cue = observation if self.cue is None else self.cue
        return 10 + self.cue if 10 + self.cue in legal else legal[0]


def letters(moves):
    return ["abcdefghi".index(letter) for letter in moves]


def late_only(frame):
    frame.weight *= 2
    return frame if frame.step >= 2 else None


def frames_in(folder, env, side="training", group=0, **env_args):
    with opened(env, 1, env_args) as one:
        store = FrameStore(Path(folder), one.layout)
    parts = [store.read(entry)[group] for entry in getattr(store.manifest, side)]
    frames = np.concatenate(parts)
    return frames[frames["span"] > 0]  # Without closing rows.


def extracted(env, data, env_args=None, **settings):
    """The first group's training frames. Nothing is held out unless the settings say so."""
    out = f"frames-{next(_numbers)}"
    randori.extract(env, data, {"validation_share": 0} | settings, out=out, env_args=env_args)
    frames = frames_in(out, env, **env_args or {})
    shutil.rmtree(out)
    return frames


def written(text, name="games.csv", encoding="utf-8"):
    Path(name).write_bytes(text.encode(encoding))
    return name


def assert_same_frames(one, other, but=()):
    assert len(one) == len(other)
    for name in set(one.dtype.names) - set(but):
        np.testing.assert_array_equal(one[name], other[name], name)
