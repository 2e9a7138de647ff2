"""Child processes that take a share of the searches in a game that runs in Python.

Each child has its own copies of the game. The children start in the background once searches have
taken long enough, and are used when they are ready. What they do is in `agents.shared_search`.
"""

import logging
import sys
from collections.abc import Callable, Mapping
from typing import Any

from randori.base.code_bundle import CodeBundle
from randori.base.threads import cores
from randori.envs.adapters.env_process import Call, EnvProcess, spec_signature
from randori.envs.env import Env

_MAX_PROCESSES = 8
_MIN_SHARE_SECONDS = 2e-3  # Least work per process and search, or messages would dominate.
_START_AFTER_SECONDS = 1.0  # Time spent on searches that could be shared, before any child starts.

log = logging.getLogger(__name__)


class SearchProcesses:
    """The children of the copies `env`. `get_bundle` is as for `SubprocessEnv`. Close it.

    `limit` is the most processes to use, with this one.
    """

    def __init__(
        self, env: Env, get_bundle: Callable[[], CodeBundle], changes: Mapping[str, Any]
    ) -> None:
        self.limit = 1 if sys.platform == "win32" else min(cores(), _MAX_PROCESSES)
        self._get_bundle = get_bundle
        self._opening = env.copies, dict(changes), spec_signature(env.layout)
        self._starting: dict[EnvProcess, list[Call]] = {}  # With each one's unsent calls.
        self._ready: list[EnvProcess] = []
        self._seconds = 0.0
        self._simulation_seconds = 0.0  # What one takes, as a moving average.

    def ready_for(self, simulations: int, prepare: Call) -> list[EnvProcess]:
        """The children to share so many `simulations` with. A new one is first sent `prepare`."""
        useful = int(simulations * self._simulation_seconds / _MIN_SHARE_SECONDS)
        wanted = max(min(useful, self.limit) - 1, 0)
        try:
            self._advance_start(wanted, prepare)
        except Exception as error:
            self.give_up(error)
        return self._ready[:wanted]

    def record(self, seconds: float, simulations: int) -> None:
        """Note how long this process took over so many `simulations`."""
        self._simulation_seconds += 0.3 * (seconds / simulations - self._simulation_seconds)
        if seconds > 2 * _MIN_SHARE_SECONDS:
            self._seconds += seconds

    def give_up(self, error: BaseException) -> None:
        """Go on in this process alone. Nobody asked for others, and none is needed."""
        log.debug("Searches stay in this process: %s", error)
        self.limit = 1
        self.close()

    def close(self) -> None:
        """End the children."""
        children, self._starting, self._ready = [*self._starting, *self._ready], {}, []
        for child in children:
            child.request_exit(is_idle=False)
        for child in children:
            child.wait()

    def _advance_start(self, wanted: int, prepare: Call) -> None:
        if self._seconds > _START_AFTER_SECONDS:
            for _ in range(wanted - len(self._starting) - len(self._ready)):
                opening = self._get_bundle(), *self._opening
                self._starting[EnvProcess()] = [("open", opening), prepare]
        for child, calls in list(self._starting.items()):
            if child.has_result():
                child.result()
                if calls:
                    child.send_call(calls.pop(0))
                else:
                    del self._starting[child]
                    self._ready.append(child)
