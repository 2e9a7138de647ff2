"""The one interface of everything that acts."""

from dataclasses import dataclass
from typing import Protocol, runtime_checkable

from randori.base.types import Array
from randori.envs.shape import Group


@dataclass(frozen=True)
class Turn:
    """A batch of decisions that one player must make. Rows are independent of each other."""

    group: Group
    copies: Array  # [row] the copy that each decision is for
    seats: Array  # [row] and its seat
    observations: Array  # [row, ...] in the environment's own terms; see `randori.envs.forms`
    masks: Array | None  # [row, action] true where legal
    memory: Array  # [row, memory_size] float32, zero at the start of a life
    streams: Array  # [row] all the randomness that the player may use
    greedy: bool  # Whether to take the best action instead of sampling one.


@dataclass(frozen=True)
class Choice:
    """A player's answer to a turn."""

    actions: Array  # [row, ...] in the environment's own terms
    memory: Array  # [row, memory_size] to come back in each seat's next turn
    # Only a player that draws from a policy has these, and only its choices can be recorded.
    views: Array | None = None  # [row, ...] the observations as it saw them
    samples: Array | None = None  # [row, part] the draws that the actions were decoded from
    log_probs: Array | None = None  # [row] of those draws


@runtime_checkable
class Player(Protocol):
    """Anything that acts. It keeps nothing between turns, so it can fill many seats at once."""

    @property
    def memory_size(self) -> int:
        """How many numbers it carries from one turn to the next in each seat."""

    def check_fit(self, group: Group) -> None:
        """Raise `UsageError` if it cannot play in these seats."""

    def choose(self, turn: Turn) -> Choice:
        """Decide every row of `turn`."""
