"""A run's curriculum: the changes that its stages and its callback have made so far."""

import copy
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, replace
from typing import Any, Self, TypeVar

from randori.base import arguments
from randori.base.errors import UsageError, error_context
from randori.base.settings import Settings, merge_changes
from randori.base.types import State

AnySettings = TypeVar("AnySettings", bound=Settings)

_STAGE_KEYS = ("until_steps", "until_return", "env_args")


@dataclass(frozen=True)
class Curriculum:
    """The present stage, and the changes that a callback or a resume has made by hand.

    In force are the run's own values, then each stage's so far, then those changes. It is kept in
    checkpoints, and not in the run's record, so that it always matches the weights.
    """

    stage: int = 0
    settings: State = field(default_factory=dict)  # Changed by hand.
    env_args: State = field(default_factory=dict)
    tasks: int = 0  # How many times it has changed the environment.
    notes: State = field(default_factory=dict)  # The callback's own.

    def settings_over(self, base: AnySettings) -> AnySettings:
        """The settings in force."""
        changes: State = {}
        for each in [*map(_settings_of, self._stages_so_far(base)), self.settings]:
            changes = merge_changes(changes, base.itemised(each))
        if changes.get("tensorboard", base.tensorboard) != base.tensorboard:
            raise UsageError("`tensorboard` is for the whole run. Set it at the top level.")
        return base.revised(changes) if changes else base

    def env_changes(self, base: Settings) -> State:
        """The arguments in force that lie over the run's own."""
        stages = self._stages_so_far(base)
        return {k: v for s in stages for k, v in s.get("env_args", {}).items()} | self.env_args

    def changed(self, settings: Mapping[str, Any], env_args: Mapping[str, Any]) -> Self:
        """This curriculum with more changes by hand."""
        return replace(
            self,
            settings=merge_changes(self.settings, settings),
            env_args={**self.env_args, **env_args},
        )

    def after(self, result: State, base: Settings) -> Self:
        """This curriculum, in its next stage if `result` ends the present one."""
        if self.stage + 1 >= len(base.stages):
            return self
        present, following = base.stages[self.stage : self.stage + 2]
        goal = present.get("until_return")
        settled = result["return_mean"] if result["return_settled"] else None
        reached = result["score"] if result["self_play"] else settled
        good = goal is not None and reached is not None and reached >= goal
        if not good and result["steps"] < present.get("until_steps", float("inf")):
            return self
        new_args = following.get("env_args", {})
        return replace(
            self,
            stage=self.stage + 1,
            settings={k: v for k, v in self.settings.items() if k not in base.itemised(following)},
            env_args={k: v for k, v in self.env_args.items() if k not in new_args},
        )

    def state(self) -> State:
        """Plain data, from which `Curriculum(**state)` brings it back, but for any secrets."""
        state: State = arguments.masked_within(asdict(self))
        return state | {"notes": copy.deepcopy(self.notes)}

    def _stages_so_far(self, base: Settings) -> tuple[State, ...]:
        return base.stages[: self.stage + 1]


def check_stages(base: Settings) -> None:
    """Refuse a mistake in any stage before the first one begins."""
    latest = 0
    for index, stage in enumerate(base.stages):
        with error_context(f"Stage {index + 1}"):
            _check_thresholds(stage, is_last=index == len(base.stages) - 1, latest=latest)
            if "stages" in stage or not isinstance(stage.get("env_args", {}), dict):
                raise UsageError("It may hold settings, thresholds, and a table of `env_args`.")
            Curriculum(index).settings_over(base)
        latest = stage.get("until_steps", latest)


def _check_thresholds(stage: State, is_last: bool, latest: float) -> None:
    for wrong, meant in [("steps", "steps"), ("return", "return"), ("stop_return", "return")]:
        if wrong in stage:
            raise UsageError(f"Write `until_{meant}` in place of `{wrong}`.")
    given = [name for name in _STAGE_KEYS[:2] if name in stage]
    for name in given:
        if isinstance(stage[name], bool) or not isinstance(stage[name], int | float):
            raise UsageError(f"`{name}` must be a number.")
    if is_last and given:
        raise UsageError(
            f"The last stage lasts until the run stops. Remove `{given[0]}`, and use --steps or "
            "--stop-return."
        )
    if not is_last and not given:
        raise UsageError("The stage would never end. Give it `until_steps` or `until_return`.")
    if stage.get("until_steps", float("inf")) <= latest:
        raise UsageError(f"`until_steps` is a total for the run, so must be above {latest:,}.")


def _settings_of(stage: State) -> State:
    return {name: value for name, value in stage.items() if name not in _STAGE_KEYS}
