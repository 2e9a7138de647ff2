"""One line of descent: an agent that learns, and leaves frozen members behind it."""

import contextlib
import datetime
from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np

from randori.base.errors import UsageError
from randori.base.types import Shard, State
from randori.league import mutation
from randori.league.lineage_config import LineageConfig
from randori.league.matchmaking import MAIN
from randori.league.settings import LeagueSettings
from randori.league.worker import LineageState
from randori.storage.trees import with_shards


def now() -> str:
    """The time, as members record it."""
    return datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds")


@dataclass
class Lineage:
    """A learning agent of the league, with its counters. They count its own steps."""

    number: int  # In the standings.
    progress: LineageState
    parent: str | None  # The player that its weights last were.
    served: float = 0.0  # Its steps over its share. The one with the least goes next.
    changes: int = 0  # Of `progress`.
    steps: int = 0
    unfrozen_steps: int = 0  # Since it was last frozen.
    warmup_steps: int = 0  # That are left.
    resets: int = 0
    effort: float = 0.0  # The fraction of its share that an exploiter has earned.
    begun_at: str = field(default_factory=now)
    # By setting: the configured value, and the value that has taken its place.
    mutated: dict[str, list[object]] = field(default_factory=dict)

    def settings(self, config: LineageConfig) -> LeagueSettings:
        """The settings in force. A mutation lapses once its setting is changed."""
        configured = config.settings
        changes = {
            name: new
            for name, (old, new) in self.mutated.items()
            if name in configured.mutate and mutation.value_of(configured, name) == old
        }
        try:
            return configured.revised(changes) if changes else configured
        except UsageError:  # A setting that they must agree with has been changed.
            return configured

    def share(self, config: LineageConfig) -> float:
        """Its share of the league's steps, against the other lineages'."""
        if config.options.role == MAIN:
            return config.options.share
        return config.options.share * max(self.effort, config.settings.idle_share)

    def adapt_effort(self, config: LineageConfig, has_found_weakness: bool) -> None:
        """Double the effort of an exploiter that has found a weakness, or else halve it."""
        effort = max(self.effort, config.settings.idle_share)
        self.effort = min(2 * effort, 1) if has_found_weakness else effort / 2

    def set_state(self, progress: LineageState) -> None:
        """Take new weights, and all that goes with them."""
        self.progress = progress
        self.changes += 1

    def begin_task(self) -> None:
        """Abandon its games in progress, and have its learner told that the game has changed."""
        self._abandon_games(replace(self.progress, task_changed=True))

    def take_over(self, other: "Lineage", settings: LeagueSettings, config: LineageConfig) -> None:
        """Take the weights of `other`, and those of its `settings` that are open to mutation."""
        self._abandon_games(other.progress)
        self.parent = other.parent
        for name, (low, high) in config.settings.mutate.items():
            value = mutation.value_of(settings, name)
            if value is not None and low <= np.max(value) <= high:
                self.mutated[name] = [mutation.value_of(config.settings, name), value]

    def _abandon_games(self, progress: LineageState) -> None:
        source = self.progress.source | {"actors": [None]}
        self.set_state(replace(progress, source=source, facing=[], unfinished=[]))

    def mutate(self, config: LineageConfig, generator: np.random.Generator) -> None:
        """Perhaps mutate some settings. Only the value function then learns for a while."""
        settings = self.settings(config)
        for name, new in mutation.mutations(settings, generator).items():
            with contextlib.suppress(UsageError):  # It may disagree with another setting.
                settings = settings.revised({name: new})
                self.mutated[name] = [mutation.value_of(config.settings, name), new]
                share = settings.mutation_warmup if settings.can_warm_up else 0
                self.warmup_steps = round(share * settings.min_freeze_steps)

    def state(self) -> State:
        """The lineage as a checkpoint holds it."""
        return vars(self) | {"progress": vars(self.progress), "mutated": dict(self.mutated)}

    @classmethod
    def from_state(cls, state: State) -> Self:
        """The lineage that gave `state`. It needs that checkpoint no longer."""
        saved = {key: value for key, value in state["progress"].items() if key != "env_changes"}
        progress = LineageState(**with_shards(saved, Shard.sealed))
        return replace(cls(**state), progress=progress)
