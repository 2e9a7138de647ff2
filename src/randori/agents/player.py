"""The interface of everything that acts: agents, scripts, searches and people.

A player maps a batch of decisions to a batch of actions, and keeps nothing between calls. The
runner owns each seat's memory and random state, so one player can fill many seats, and an episode
does not depend on what shares its batch.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple, Protocol, Self, runtime_checkable

from randori.base.types import Array
from randori.envs.env import Env, SeatGroup
from randori.envs.game_state import GameState
from randori.search.guided import SearchOutput


@dataclass(frozen=True)
class ActInput:
    """A batch of decisions that one player must make. Rows are independent of each other."""

    group: SeatGroup
    copies: Array  # [row] the copy that each decision is for
    seats: Array  # [row] and its seat
    observations: Array  # [row, ...] in the environment's own terms; see `randori.envs.space_spec`
    masks: Array | None  # [row, action] true where legal
    memory: Array  # [row, memory_size] float32, zero at the start of a seat's episode
    streams: Array  # [row] random states: all the randomness that the player may use
    greedy: bool  # Whether to take the best action instead of sampling one.
    position: Callable[[int], GameState] | None = None  # Of a copy, where the game has rules.
    env: Env | None = None  # The live one. Only a search of its snapshots may touch it.
    # [copy, seat] random numbers that last an episode, for a player with memory under a runner.
    episode_seeds: Array | None = None

    @property
    def is_single_agent(self) -> bool:
        """Whether the environment is known to have one seat, so that messages need name none."""
        return self.env is not None and self.env.layout.seats == 1

    def take(self, rows: Array) -> Self:
        """A copy of some rows."""
        return replace(
            self,
            copies=self.copies[rows],
            seats=self.seats[rows],
            observations=self.observations.take(rows, 0),
            masks=None if self.masks is None else self.masks.take(rows, 0),
            memory=self.memory[rows],
            streams=self.streams[rows],
        )


@dataclass(frozen=True)
class ActOutput:
    """A player's actions for an `ActInput`."""

    actions: Array  # [row, ...] in the environment's own terms
    memory: Array  # [row, memory_size] to come back in each seat's next input
    # Only a player that samples from a policy has these, and only its actions can be recorded.
    preprocessed_obs: Array | None = None  # [row, ...] the preprocessed observations
    samples: Array | None = None  # [row, part] the samples that the actions were decoded from
    log_probs: Array | None = None  # [row] of those samples
    probs: Array | None = None  # [row, action] probabilities, if it cannot safely be asked twice
    teacher_params: Array | None = None  # [row, ...] the parameters of a teacher's distribution

    def take(self, rows: Array) -> Self:
        """A copy of some rows."""
        return type(self)(*(None if a is None else a.take(rows, 0) for a in vars(self).values()))  # type: ignore[arg-type]


@dataclass(frozen=True)
class PolicyValue:
    """A player's policy and value, where the action is one discrete choice counted from 0."""

    probabilities: Array  # [row, action]
    best: Array  # [row]
    values: Array  # [row] to the seat that moves, or NaN if the player has no estimate
    is_policy: bool = True  # Whether it samples its actions with just these probabilities.
    heeds_greedy: bool = True  # Whether it takes `best` when asked to be greedy.
    found: SearchOutput | None = None  # The search behind it, if there was one.
    preferences: Array | None = None  # [row, action] logits that rank even the unlikely actions


@runtime_checkable
class Player(Protocol):
    """Anything that acts."""

    @property
    def memory_size(self) -> int:
        """The number of floats that it carries from one step to the next in each seat."""

    def check_fit(self, group: SeatGroup) -> None:
        """Raise `UsageError` if it cannot play in these seats."""

    def choose(self, turn: ActInput) -> ActOutput:
        """An action and the next memory for every row of `turn`."""


@runtime_checkable
class Analysable(Protocol):
    """A player that can report its policy and value."""

    def analyse(self, turn: ActInput) -> PolicyValue:
        """The policy and value for every row of `turn`. Only its random states change."""


@runtime_checkable
class RemembersActions(Protocol):
    """A player whose memory holds its own actions."""

    def recall(self, memory: Array, actions: Array) -> Array:
        """The `memory` of an `ActOutput`, as it would be had these `actions` been chosen."""


class NamedPlayer(NamedTuple):
    """A player with the name that errors call it by, and whether it is to act greedily."""

    name: str
    player: Player
    greedy: bool = False
