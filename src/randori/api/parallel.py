"""Shares episodes out among workers."""

import contextlib
import functools
from collections.abc import Sequence
from typing import Any

from randori.api.task_arguments import EnvArguments
from randori.base.errors import UsageError
from randori.distributed.jobs import Jobs, Method
from randori.distributed.placement import Placement
from randori.envs.adapters.gym_vector import GymVector
from randori.envs.env import Env
from randori.registry import env_ids, environments
from randori.registry.environments import EnvLike

_LOTS = 128  # That the episodes in hand are cut into, if there are so many.


class ParallelEpisodes(contextlib.ExitStack):
    """Workers for runs of `episodes`, of which `at_once` are in hand. Use it in a `with` block.

    `own` is `env` as this process has opened it. The size of a lot takes no account of the number
    of workers, so that no result can.
    """

    def __init__(
        self,
        env: EnvLike,
        env_args: EnvArguments,
        own: Env,
        episodes: int,
        at_once: int,
        placement: Placement,
    ) -> None:
        super().__init__()
        # A vector environment may draw all its copies' luck from one seed.
        whole = isinstance(own, GymVector)
        self._size = own.copies if whole else min(-(-at_once // _LOTS), episodes, own.copies)
        how = self._size, env_args.initial, env_args.changes
        opener = functools.partial(environments.opened_untested, env_ids.portable(env), *how)
        self._start = functools.partial(Jobs, opener, placement)
        self._jobs: Jobs | None = None

    @staticmethod
    def require_possible(env: EnvLike, placement: Placement, shown: bool) -> None:
        """Refuse what workers cannot do."""
        if placement.workers and shown:
            raise UsageError("Workers have no terminal. Leave --workers out to watch or to play.")
        if placement.workers:
            environments.require_factory(env)

    def lots(self, episodes: range) -> list[range]:
        """`episodes`, cut into jobs."""
        return [
            episodes[first : first + self._size] for first in range(0, len(episodes), self._size)
        ]

    def map(self, method: Method, jobs: Sequence[Any]) -> list[Any]:
        """`Jobs.map`. The workers start at the first call, once all else has been checked."""
        if self._jobs is None:
            self._jobs = self.enter_context(self._start())
        return self._jobs.map(method, jobs)
