"""The setup of a run that learns from a dataset. It plays its environment only to evaluate."""

import logging
import os
from pathlib import Path
from typing import Any, cast

from randori.agents.multi_policy import policies_of
from randori.algorithms.bc.settings import ImitationSettings
from randori.api.extract import extract_into, find_data, store_counts
from randori.base.errors import UsageError, error_context
from randori.base.memory import require_memory
from randori.base.paths import user_path
from randori.base.settings import Settings, iteration_steps
from randori.base.types import State
from randori.collect.episode_stats import Report
from randori.datasets.settings import ExtractionSettings
from randori.datasets.source import DatasetSource, LoaderConfig
from randori.datasets.step_files import Data
from randori.datasets.store import FrameStore, is_store
from randori.distributed.placement import Placement
from randori.envs.symmetries import symmetries_of
from randori.envs.teams import teamed
from randori.learning.algorithm import OptionalSettings
from randori.registry import environments
from randori.registry.algorithms import find_algorithm
from randori.registry.env_ids import is_space_file
from randori.registry.space_files import SpacesOnly, own_space_file
from randori.storage.run import FRAMES, Run, RunRecord
from randori.training.curriculum import Curriculum
from randori.training.defaults import task_of
from randori.training.rollout_worker import require_same_spaces
from randori.training.setup import OpenRun, RunSpec, TrainingSetup

NO_RETURNS = "Training on --data runs no episodes, so there is no return to wait for."

log = logging.getLogger(__name__)


def require_one_source(record: RunRecord, settings: Settings) -> None:
    """Refuse data where it would not be used, and imitation with nothing to imitate."""
    algorithm = find_algorithm(record.algorithm)
    if record.league and not algorithm.can_join_league:
        raise UsageError(
            "`bc` imitates and does not maximise reward. Train it alone, and give that run here "
            "as --init."
        )
    if not algorithm.learns_from_data:
        if record.data is not None:
            raise UsageError(
                "Only `bc`, `sac`, `dqn` and `mbmpo` take --data. Clone it with `randori train "
                "bc`, then give that run here as --init."
            )
        if record.league and record.initial_data is not None:
            raise UsageError("A league takes no --data. Train one agent, and give it as --init.")
    elif (record.data is None) == (OptionalSettings.of(settings).teacher is None):
        raise UsageError("`bc` needs either --data PATH or --set teacher=PLAYER, and not both.")
    elif record.data is None:
        return
    elif any("until_return" in stage for stage in settings.stages):
        raise UsageError(f"{NO_RETURNS} End each stage with `until_steps`.")
    elif record.opponent is not None or record.metrics is not None:
        raise UsageError(
            "Training on --data runs no episodes, so leave --opponent and --metrics out. To "
            "evaluate the agent, set `eval_steps` or `eval_opponent`."
        )


def env_or_spaces(env: Any, spaces: str | os.PathLike[str] | None, cloned: Data | None) -> Any:
    """The environment that was given, or else for data that is to be `cloned`, a file of spaces."""
    if env is not None and spaces is not None:
        raise UsageError("Give ENV or --spaces, not both.")
    if cloned is None:
        if env is None:
            raise UsageError("Give the environment, ENV. Only `bc` with --data can do without.")
        return env
    if env is None:
        env = own_space_file(cloned) if spaces is None else spaces
    is_file = isinstance(env, str | os.PathLike) and is_space_file(os.fspath(env))
    return str(user_path(env).absolute()) if is_file else env


class OfflineSetup(TrainingSetup):
    """Behaviour cloning's learner, and the frames that are extracted into the run's folder.

    `run` opens the run, or is its folder if the frames are known to be there.
    """

    source: DatasetSource

    def __init__(self, spec: RunSpec, run: OpenRun | Path) -> None:
        super().__init__(spec)
        others = spec.placement._replace(workers=0)  # They only extract, so a resume needs none.
        self.placement = others if others.needs_ray else Placement()
        env_source, seed = spec.worker.env, spec.record.seed
        eval_changes: list[State] = []  # The arguments of each stage's evaluations.
        with environments.opened(env_source, 1, self.env_args) as env:
            self._env_spec = teamed(env.layout, cast(ImitationSettings, spec.settings).teams)
            group, *other_groups = self._env_spec.groups
            self._symmetries = None
            if not other_groups and len(group.actions.choices) == 1 and not group.actions.nested:
                self._symmetries = symmetries_of(env, group.observations, *group.actions.choices)
            settings = spec.settings
            if spec.kept is not None:
                task = task_of(None if isinstance(env, SpacesOnly) else env, self._env_spec)
                settings = self._with_defaults(
                    spec, settings, settings.defaults_for(task), spec.kept
                )
            self._finalise_settings(spec, settings, self._env_spec)
            self.learner = self._new_learner(self._env_spec, self.settings, seed)

            # Each stage is tried now, so that a mistake shows before any training.
            for stage in range(spec.curriculum.stage, max(len(self.base.stages), 1)):
                later = Curriculum(stage).settings_over(self.base)
                self._loader_config(later)
                with error_context("`eval_opponent`"):
                    self.periodic_evaluator.check_players(env, self.agent, later)
                if later.eval_steps is not None:
                    self.periodic_evaluator.require_own_environments()
                eval_changes.append(Curriculum(stage).env_changes(self.base) | later.eval_env_args)
        for changes in eval_changes:
            if changes and not environments.is_built(env_source):
                with environments.opened(env_source, 1, self.env_args, changes) as other:
                    require_same_spaces(other.layout, env.layout)
        config = self._loader_config(self.settings)
        if spec.warm_start is not None:
            spec.warm_start.load_into(self.learner)

        if isinstance(run, Path):
            store = FrameStore(run / FRAMES, self._env_spec)
        else:
            store = self._open_frames(spec, run(self))
        policies = policies_of(self.agent())
        self.source = DatasetSource(store, self._env_spec, policies, self._symmetries, config, seed)

    def reconfigure(self, settings: Settings, env_changes: State) -> None:
        self.source.retune(self._loader_config(settings))
        self.learner.retune(settings)
        self.settings, self.env_changes = settings, env_changes

    def evaluation_is_due(self, result: State, report: Report) -> bool:
        """By default, a game is evaluated after 1, 2, 4 and so on epochs, and at the end."""
        if self.settings.eval_steps is not None:
            return super().evaluation_is_due(result, report)
        epoch = int(result["epoch"])
        due = result["finished"] or (epoch == result["epoch"] and epoch.bit_count() == 1)
        return bool(due) and self.periodic_evaluator.has_eval_opponent(self.settings)

    def _open_frames(self, spec: RunSpec, run: Run) -> FrameStore:
        """The run's frames. If it has none yet, extract them, and warn of anything odd in them."""
        if is_store(run.folder / FRAMES):
            return FrameStore(run.folder / FRAMES, self._env_spec)
        given = {str(name).partition(".")[0] for name in spec.given}
        options = {
            name: getattr(self.settings, name)
            for name, field in ExtractionSettings.model_fields.items()
            if getattr(self.settings, name) != field.default or name in given
        }
        store = extract_into(
            run.folder / FRAMES,
            spec.worker.env,
            self.env_args,
            spec.data or find_data(str(spec.record.data)),
            ExtractionSettings(**options),
            spec.placement,
            spec.record.trust_code,
            self._env_spec.teams,
        )
        counts = store_counts(store, str(Path(run.name, FRAMES)))
        log.warning("%s", counts)
        if not store.manifest.validation:
            log.warning(
                "No episode is held out for validation, so only `epochs` or a limit will stop "
                "training."
            )
        elif counts.validation_frames > counts.training_frames:
            log.warning("Most of the frames are held out. Check the records' flag.")
        if store.manifest.options["frame_skip"] > 1 and policies_of(self.agent())[0].memory_size:
            log.warning(
                "This recurrent agent trains on subsampled frames, but will see every frame when "
                "it runs."
            )
        return store

    def _loader_config(self, given: Settings) -> LoaderConfig:
        settings = cast(ImitationSettings, given)
        require_memory(*settings.memory_needs(self._env_spec))
        if settings.symmetry_rate and (self._symmetries is None or len(self._symmetries[0]) == 1):
            raise UsageError("This environment lists no symmetries. Leave `symmetry_rate` out.")
        rest = settings.epochs, settings.gamma, settings.max_reward, settings.seats
        return LoaderConfig(settings, iteration_steps(settings), *rest)
