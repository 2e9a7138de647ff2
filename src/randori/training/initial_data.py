"""Logged steps that a learner is given before its first real one."""

import logging
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any, cast

from randori.agents.loading import agent_from
from randori.agents.multi_policy import policies_of
from randori.api.extract import extract_into, find_data, store_counts
from randori.base.errors import UsageError
from randori.base.settings import Settings
from randori.buffers.rollout import Rollout
from randori.datasets.rollouts import rollout_of
from randori.datasets.settings import DataSettings, ExtractionSettings
from randori.datasets.store import is_store
from randori.distributed.placement import Placement
from randori.envs.env import EnvSpec
from randori.learning.algorithm import Learner, TakesLoggedSteps
from randori.learning.multi_policy import learners_in
from randori.training.setup import RunSpec

log = logging.getLogger(__name__)


def give_initial_data(
    spec: RunSpec, settings: Settings, env_spec: EnvSpec, learner: Learner[Any]
) -> None:
    """Check the run's `initial_data`, and give each policy's learner all its steps."""
    data = spec.data or find_data(str(spec.record.initial_data))
    options = settings.model_dump(include=set(DataSettings.model_fields), exclude_defaults=True)
    if options.get("columns", {}).get("reward", "") is None:
        raise UsageError("Only `bc` can do without rewards. Name their column in `columns.reward`.")
    options |= {} if isinstance(data, Path) and is_store(data) else {"validation_share": 0}
    with tempfile.TemporaryDirectory() as folder:
        store = extract_into(
            Path(folder, "frames"),
            spec.worker.env,
            spec.worker.env_args,
            data,
            ExtractionSettings(**options),
            Placement(),
            spec.record.trust_code,
            env_spec.teams,
        )
        counts = store_counts(store, str(data))
        frames = counts.training_frames + counts.validation_frames
        log.warning("Starting from %s logged steps.", f"{frames:,}")
        for each in learners_in(learner):
            (policy,) = policies_of(agent_from(each.weights(), trust_code=True))
            group_index = env_spec.place_of(policy.group.seats[0])[0]
            entries = [*store.manifest.training, *store.manifest.validation]
            rollouts: Iterator[Rollout] = (
                rollout_of(store.read(entry)[group_index], policy) for entry in entries
            )
            cast(TakesLoggedSteps, each).take_logged(rollouts)
