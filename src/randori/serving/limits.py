"""The server's limits on sizes, counts and waiting times."""

from collections.abc import Mapping
from typing import Any, Self

from pydantic import Field

from randori.agents.options import MAX_SIMULATIONS
from randori.base.setting_types import Positive, Whole
from randori.base.settings import Checked, validated

MAX_NESTING = 200  # The JSON parser's own limit.
MAX_HEADER_BYTES = 2**16  # For headers that are still incomplete after a read.
MAX_CALLS = 4096  # In one request.
MAX_NUMBER = 10**15  # Whole numbers are exact up to here, and squares stay within float32.
MAX_REWARD = 10**12
KEPT_REPLIES = 16  # Cached for retries, in each open episode.
KEPT_ENDINGS = 10_000  # Episodes that are remembered after they are over.
MAX_MOVES = 10_000  # In a position.
SEARCH_THREADS = 4  # Searches at a time, for positions and again for episodes.
MAX_WAITING_MOVES = 256
MAX_CONNECTIONS = 4096  # By default.
HEADER_SECONDS = 30  # For a new connection to send its first request's headers.
BODY_SECONDS = 30
KEEP_ALIVE_SECONDS = 75  # From a reply to the end of the next request's headers.
GRACE_SECONDS = 10  # For the requests in progress, once the server is told to stop.


class ServerLimits(Checked):
    """The limits that `--limit` can change."""

    # None is a default that depends on the spaces or the settings.
    body_bytes: Whole | None = Field(
        None, ge=100, le=2**30, description="Maximum size of a request's body."
    )
    connections: Whole | None = Field(
        None, ge=4, le=10**6, description="Maximum number of open connections."
    )
    episodes: Whole | None = Field(
        None, ge=1, le=10**7, description="Maximum number of open episodes."
    )
    episode_steps: Whole = Field(1_000_000, ge=1, description="Maximum timesteps in an episode.")
    idle_seconds: Positive = Field(
        300, description="Seconds with no call after which an episode is truncated."
    )
    queued_steps: Whole | None = Field(
        None, ge=1, description="Maximum timesteps that may wait for the learner."
    )
    simulations: Whole = Field(
        10_000, ge=0, le=MAX_SIMULATIONS, description="Maximum simulations that a call may ask for."
    )

    @classmethod
    def parse(cls, values: Mapping[str, Any]) -> Self:
        """The limits in `values`. A `UsageError` names the first bad one."""
        return validated(cls, values, "limit")

    def max_body_bytes(self, obs_size: int) -> int:
        """The largest request body, for observations of `obs_size` numbers."""
        return self.body_bytes or max(4 * 2**20, 32 * obs_size)

    def max_episodes(self, episode_bytes: int) -> int:
        """The most episodes that may be open, if each holds `episode_bytes`."""
        return self.episodes or min(50_000, max(512 * 2**20 // max(episode_bytes, 1), 1))
