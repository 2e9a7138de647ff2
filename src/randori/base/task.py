"""What can be seen of a run's task, from which its default settings are derived.

Nothing here depends on an environment's name or on the clock, so a seed still fixes a run.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple


class RandomPlay(NamedTuple):
    """The facts that a little random play shows."""

    episode_steps: float  # The mean length of an episode, or the steps played if none ended.
    branching: float  # The mean number of legal discrete actions.
    is_simultaneous: bool  # Whether several seats ever act in one step.
    binary_share: float  # Of the numbers in an observation, those that were only ever 0 or ±1.


@dataclass(frozen=True, kw_only=True)
class Task:
    """An environment, and whom the agent meets in it.

    The two properties that play the environment do so only when a rule asks.
    """

    seats: int
    is_one_team: bool  # As far as is known. One seat is one team.
    has_opponent: bool  # Whether a fixed player takes some of the seats.
    in_league: bool
    is_hidden: bool | None  # Whether a seat may not see all that others do; None if unsaid.
    is_masked: bool
    continuous_actions: int
    observation_size: int
    has_images: bool
    time_limit: int | None  # The most steps in an episode, if the environment states that.
    is_compiled: bool  # Whether a step of all its copies is one call to a kernel.
    shaping: Mapping[str, float]  # The `reward_weights` that it suggests.
    play_at_random: Callable[[], RandomPlay]
    find_chance: Callable[[], bool]

    @cached_property
    def random_play(self) -> RandomPlay:
        """What random play shows."""
        return self.play_at_random()

    @cached_property
    def has_chance(self) -> bool:
        """Whether a move's result can depend on what its mover has not seen."""
        return self.find_chance()

    @property
    def is_board_game(self) -> bool:
        """Whether it looks like one: rivals take turns, with masks, and none is known to hide."""
        is_contest = self.is_masked and not (self.is_one_team or self.is_hidden)
        return is_contest and not self.random_play.is_simultaneous


class Defaults(NamedTuple):
    """Some settings that suit a task, and why."""

    reason: str  # In words that follow "for", such as "a board game".
    values: Mapping[str, Any]
