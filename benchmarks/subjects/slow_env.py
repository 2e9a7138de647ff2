"""CartPole-v1 as a slow simulator, for `cluster.py`."""

import os
import time
from pathlib import Path

import gymnasium


class SlowCartPole(gymnasium.Wrapper):
    """Sleeps in each step. A process that steps it leaves its id in any `folder`."""

    def __init__(self, seconds=0.005, folder=None):
        super().__init__(gymnasium.make("CartPole-v1", disable_env_checker=True))
        self.seconds, self.folder = seconds, folder

    def step(self, action):
        if self.folder is not None:
            Path(self.folder, str(os.getpid())).touch()
            self.folder = None
        if self.seconds:
            time.sleep(self.seconds)
        return self.env.step(action)
