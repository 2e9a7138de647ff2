"""An environment whose processes can be told to misbehave."""

import contextlib
import os
import signal
import time
from pathlib import Path

import gymnasium
import numpy as np
import psutil
from gymnasium.spaces import Box, Discrete


class Unruly(gymnasium.Env):
    """Shows noise near 1,000 for five steps, and pays it on the action 1.

    A Ray worker that steps it leaves PID.pid in `folder`, and does as PID.order or all.order says.
    The trainer, which steps it to check it, does neither.
    """

    observation_space = Box(-np.inf, np.inf, (1,))
    action_space = Discrete(2)

    def __init__(self, folder):
        self.folder, self.announced = Path(folder), False

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 0
        return self.look(), {}

    def look(self):
        self.seen = self.np_random.normal()
        return np.array([1000 + self.seen], np.float32)

    def step(self, action):
        on_worker = "RAY_RAYLET_PID" in os.environ
        if on_worker and not self.announced:
            self.announced = True
            (self.folder / f"{os.getpid()}.pid").write_text(os.environ["HOME"])
        reward = self.seen * action + (self.obey() if on_worker else 0)
        self.time += 1
        return self.look(), reward, self.time == 5, False, {"pid": os.getpid()}

    def close(self):
        if self.announced:
            (self.folder / f"{os.getpid()}.closed").touch()

    def obey(self):
        def order():
            for name in (os.getpid(), "all"):
                with contextlib.suppress(FileNotFoundError):
                    return (self.folder / f"{name}.order").read_text()

        while order() == "hang":
            time.sleep(0.01)
        if order() == "raise":
            raise ZeroDivisionError("as ordered")
        with contextlib.suppress(FileNotFoundError):
            (self.folder / "someone.dies").unlink()
            os.kill(os.getpid(), signal.SIGKILL)
        return np.nan if order() == "nan" else 0


class Leaky(Unruly):
    """Ends its process in its 35th step."""

    def __init__(self):
        self.announced, self.steps = True, 0

    def close(self):
        pass

    def obey(self):
        self.steps += 1
        return os._exit(1) if self.steps == 35 else 0


def witness(transition):
    """A metrics function that logs every step."""
    transition.log((os.getpid(), float(transition.observation[0]), bool(transition.terminated)))
    return {"reward": transition.reward}


def is_alive(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def players(folder):
    """The living processes that have played."""
    return sorted(pid for path in Path(folder).glob("*.pid") if is_alive(pid := int(path.stem)))


def tell(folder, who, order):
    Path(folder, f"{who}.order").write_text(order)


def eventually(condition, seconds=300):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)
