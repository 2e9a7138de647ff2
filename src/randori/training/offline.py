"""Builds a run whose experience is a dataset. Its environment is played only to evaluate."""

import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any, cast

from randori.agents.multi_policy import policies_of
from randori.algorithms.bc import ImitationSettings
from randori.api.extract import counts_of, extract_into, find_data
from randori.base.errors import UsageError, error_context
from randori.base.memory import require_memory
from randori.base.settings import Settings, iteration_steps
from randori.base.types import State
from randori.collect.episode_stats import Report
from randori.datasets.settings import ExtractionSettings
from randori.datasets.source import DatasetSource, LoaderConfig
from randori.datasets.store import Store, is_store
from randori.envs.symmetries import symmetries_of
from randori.envs.teams import teamed
from randori.registry import environments
from randori.storage.run import FRAMES, Run, RunRecord
from randori.training.curriculum import Curriculum
from randori.training.rollout_worker import require_same_spaces
from randori.training.setup import BaseSetup, RunSpec

NO_RETURNS = "Nothing is played while --data is cloned, so there is no return to wait for."

log = logging.getLogger(__name__)


def require_one_source(record: RunRecord, settings: Settings, given: Mapping[str, Any]) -> None:
    """Refuse data where it would not be used, and imitation with nothing to imitate."""
    if not isinstance(settings, ImitationSettings):
        if record.data is not None:
            raise UsageError(
                "Only `bc` learns from --data. Clone it with `randori train bc`, then give that "
                "run here as --init."
            )
    elif record.league:
        raise UsageError("`bc` does not play to win. Train it alone, and give it here as --init.")
    elif (record.data is None) == (settings.teacher is None):
        raise UsageError("`bc` needs either --data PATH or --set teacher=PLAYER, and not both.")
    elif record.data is None:
        return
    elif any("until_return" in stage for stage in settings.stages):
        raise UsageError(f"{NO_RETURNS} End each stage with `until_steps`.")
    elif record.opponent is not None or record.metrics is not None:
        raise UsageError(
            "Nothing is played while --data is cloned, so leave --opponent and --metrics out. To "
            "see its strength, set `eval_steps` or `eval_opponent`."
        )


class OfflineSetup(BaseSetup):
    """The rig of `bc` on data. Workers only extract."""

    source: DatasetSource

    def __init__(self, commission: RunSpec) -> None:
        super().__init__(commission)
        record, task, base, given, course, self._placement = commission
        self._given = {str(name).partition(".")[0] for name in given}
        ahead: list[State] = []  # The arguments of each stage's evaluations.
        with environments.opened(task.env, 1, task.env_args) as env:
            self._layout = layout = teamed(env.layout, cast(ImitationSettings, base).teams)
            (group, *others), self._symmetries = layout.groups, None
            if not others and len(group.actions.choices) == 1 and not group.actions.nested:
                self._symmetries = symmetries_of(env, group.observations, *group.actions.choices)
            self._settle(layout, base, course)
            self.learner = self._new_learner(layout, self.settings, record.seed)
            for stage in range(course.stage, max(len(base.stages), 1)):
                later = Curriculum(stage).settings_over(self.base)
                self._manner(later)
                with error_context("`eval_opponent`"):
                    self.periodic_evaluator.rehearse(env, self.agent, later)
                if later.eval_steps is not None:
                    self.periodic_evaluator.require_own_environments()
                ahead.append(Curriculum(stage).env_changes(self.base) | later.eval_env_args)
        for changes in ahead:
            if changes and not environments.is_built(task.env):
                with environments.opened(task.env, 1, task.env_args, changes) as other:
                    require_same_spaces(other.layout, env.layout)
        self._manner(self.settings)

    def attach_to_run(self, run: Run, resumed: bool) -> None:
        """Extract the frames into `run`, unless they are there."""
        record, task, folder = self._record, self._task, run.folder / FRAMES
        settings, policies = cast(ImitationSettings, self.settings), policies_of(self.agent())
        if is_store(folder):
            found = Store(folder, self._layout)
        else:
            chosen = {
                name: value
                for name, field in ExtractionSettings.model_fields.items()
                if (value := getattr(settings, name)) != field.default or name in self._given
            }
            how = (
                ExtractionSettings(**chosen),
                self._placement,
                record.trust_code,
                self._layout.teams,
            )
            found = extract_into(folder, task.env, task.env_args, find_data(str(record.data)), *how)
            log.warning("%s", counts := counts_of(found, str(Path(run.name, FRAMES))))
            if not found.manifest.validation:
                log.warning("No episode is held out, so only `epochs` or a limit will stop this.")
            elif counts.validation_frames > counts.training_frames:
                log.warning("Most of the frames are held out. Check the records' flag.")
            if found.manifest.options["frame_skip"] > 1 and policies[0].memory_size:
                log.warning("In play this agent will remember every frame, and not one in several.")
        manner = self._manner(settings)
        self.source = DatasetSource(
            found, self._layout, policies, self._symmetries, manner, record.seed
        )

    def reconfigure(self, settings: Settings, env_changes: State) -> None:
        self.source.retune(self._manner(settings))
        self.learner.retune(settings)
        self.settings, self.env_changes = settings, env_changes

    def evaluation_is_due(self, result: State, report: Report) -> bool:
        """A game's strength is shown unasked after 1, 2, 4 and so on epochs, and at the end."""
        if self.settings.eval_steps is not None:
            return super().evaluation_is_due(result, report)
        epoch = int(result["epoch"])
        due = result["finished"] or (epoch == result["epoch"] and epoch.bit_count() == 1)
        return bool(due) and self.periodic_evaluator.has_eval_opponent(self.settings)

    def _manner(self, given: Settings) -> LoaderConfig:
        settings = cast(ImitationSettings, given)
        require_memory(*settings.memory_needs(self._layout))
        if settings.symmetry_rate and (self._symmetries is None or len(self._symmetries[0]) == 1):
            raise UsageError("This environment lists no symmetries. Leave `symmetry_rate` out.")
        rest = settings.epochs, settings.gamma, settings.max_reward, settings.seats
        return LoaderConfig(settings, iteration_steps(settings), *rest)
