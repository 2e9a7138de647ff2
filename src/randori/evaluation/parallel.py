"""Episodes that are played on workers, in chunks."""

import contextlib
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

from randori.distributed.jobs import JobFactory, JobPool
from randori.distributed.placement import Placement
from randori.envs.adapters.gym_vector import GymVector
from randori.envs.env import Env

_CHUNKS = 128  # That the episodes of one `map` are cut into, if there are so many.


class ParallelEpisodes(contextlib.ExitStack):
    """Workers that play ranges of `episodes`, `at_once` in each `map`. Use it in a `with` block.

    `open_env` opens a given number of copies on a worker, and `local_env` is the same environment
    in this process. A chunk's size does not depend on the number of workers, so no result can.
    """

    def __init__(
        self,
        open_env: Callable[[int], contextlib.AbstractContextManager[Env]],
        local_env: Env,
        episodes: int,
        at_once: int,
        placement: Placement,
    ) -> None:
        super().__init__()
        if isinstance(local_env, GymVector):  # It may seed all its copies from one seed.
            self._chunk_size = local_env.copies
        else:
            self._chunk_size = min(math.ceil(at_once / _CHUNKS), episodes, local_env.copies)
        self._open_env = functools.partial(open_env, self._chunk_size)
        self._placement = placement
        self._jobs: JobPool | None = None

    def chunks(self, episodes: range) -> list[range]:
        """The ranges into which `episodes` are cut, one for each job."""
        size = self._chunk_size
        return [episodes[first : first + size] for first in range(0, len(episodes), size)]

    def map(self, method: JobFactory, jobs: Sequence[Any]) -> list[Any]:
        """The result of each job. Workers start at the first call, after all other checks."""
        if self._jobs is None:
            self._jobs = self.enter_context(JobPool(self._open_env, self._placement))
        return self._jobs.map(method, jobs)
