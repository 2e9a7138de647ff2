"""Training on a server's clients: an ordinary run, whose `Source` is an `ExternalEnvSource`.

The learner is a thread beside the event loop, since kernels and PyTorch release the GIL.
"""

import contextlib
import logging
import math
import threading
import time
from collections.abc import Callable, Collection
from dataclasses import replace
from pathlib import Path
from typing import Any, cast

from randori.agents.agent import Agent
from randori.agents.multi_policy import policies_of
from randori.base.conditions import RunFacts
from randori.base.errors import UsageError, brief
from randori.base.memory import require_memory
from randori.base.settings import Settings, iteration_steps
from randori.base.types import State
from randori.buffers.rollout import require_room
from randori.collect.episode_stats import Report
from randori.registry.algorithms import ALGORITHMS, find_algorithm
from randori.registry.space_files import find_env_spec
from randori.serving.external_source import ExternalEnvSource, SourceClosedError
from randori.serving.policy_server import PolicyServer
from randori.storage.run import is_run, peek_record
from randori.tracking.tracker import FINISHED
from randori.training.defaults import task_of
from randori.training.limits import Limits
from randori.training.setup import OpenRun, RunSpec, TrainingSetup
from randori.training.trainer import Trainer

_ALGORITHMS = [name for name, each in ALGORITHMS.items() if each.can_be_served]
_ENV_SETTINGS = "teacher", "opening", "reward_weights", "seats", "eval_steps", "eval_env_args"
_STATUS_KEYS = "iteration", "steps", "return_mean"

log = logging.getLogger(__name__)


def _require_servable(settings: Settings, chosen: Collection[str]) -> None:
    for name in _ENV_SETTINGS:
        if name in chosen and getattr(settings, name):
            raise UsageError(f"`{name}` needs an environment that Randori steps. Leave it out.")


class ExternalEnvSetup(TrainingSetup):
    """The setup of a served run. It steps no environment, and reads only the spaces of one."""

    source: ExternalEnvSource

    def __init__(self, spec: RunSpec) -> None:
        super().__init__(spec)
        self.placement = None  # A later resume without the server has the run's workers again.
        record, base = spec.record, spec.settings
        _require_servable(base, {str(name).partition(".")[0] for name in spec.given})
        if any(stage.keys() & {"env_args", *_ENV_SETTINGS} for stage in base.stages):
            raise UsageError(
                "On a server, a stage can change only learning settings, not the simulator."
            )
        unused = [name for name in ("teacher", "reward_weights") if getattr(base, name)]
        if record.opponent is not None:
            unused.append("--opponent")
        for name in unused:
            log.warning("The run's `%s` is not used while it is served.", name)
        self._env_spec = find_env_spec(cast(str, spec.worker.env), self.env_args)
        if spec.kept is not None:
            task = task_of(None, self._env_spec)
            kept = {*spec.kept, *_ENV_SETTINGS, "noise_period"}  # No actor holds noise here.
            base = self._with_defaults(spec, base, base.defaults_for(task), kept)
        self.base, self.settings = base, spec.curriculum.settings_over(base)
        self.learner = self._new_learner(self._env_spec, self.settings, record.seed)
        if spec.warm_start is not None:
            spec.warm_start.load_into(self.learner)
        self.source = ExternalEnvSource(self.agent(), iteration_steps(self.settings), record.seed)

    def reconfigure(self, settings: Settings, env_changes: State) -> None:
        if self._is_new_task(env_changes):
            raise UsageError("A server cannot change its clients' simulator. Leave set_env() out.")
        changed = {name for name, value in settings if value != getattr(self.settings, name)}
        _require_servable(settings, changed)
        require_memory(*settings.memory_needs(self._env_spec))
        self.learner.retune(settings)
        self.settings, self.source.min_steps = settings, iteration_steps(settings)

    def evaluation_is_due(self, result: State, report: Report) -> bool:
        return False

    def evaluation_conditions(self) -> None:
        return None

    def _run_facts(self, settings: Settings) -> RunFacts:
        return self._facts_of(self._env_spec)._replace(served=True)


class ServedTrainer(Trainer):
    """A `Trainer` that learns from a server's clients. Its `env` gives only the spaces."""

    @classmethod
    def opened(
        cls, algorithm: str, spaces: str, out: Path, config: State, new: State, **always: Any
    ) -> "ServedTrainer":
        """The run in `out` if there is one, and otherwise a new one, which also takes `new`."""
        if algorithm not in _ALGORITHMS:
            raise UsageError(f"--learn takes {' or '.join(_ALGORITHMS)}, not {brief(algorithm)}.")
        if not is_run(out):
            return cls(algorithm, spaces, config, out=out, **new, **always)
        if (record := peek_record(out)) is not None and record.league:
            raise UsageError(f"{out} is a league. Give it as --init, with another --out.")
        if any(value and value != getattr(record, name, value) for name, value in new.items()):
            log.warning("%s has begun already, so --seed and --init are not used.", out)
        if record is not None and record.algorithm == algorithm:
            config = (
                find_algorithm(algorithm).settings.parse(record.settings).effective_changes(config)
            )
        return cls.resume(out, config, env=spaces, algorithm=algorithm, workers=0, **always)

    @staticmethod
    def _make_setup(spec: RunSpec, open_run: OpenRun) -> TrainingSetup:
        return ExternalEnvSetup(spec)

    @property
    def external_source(self) -> ExternalEnvSource:
        """The source in which the server records its clients' steps."""
        return cast(ExternalEnvSetup, self._loop.setup).source

    def require_room(self, queued_steps: int | None) -> None:
        """Let `queued_steps` wait for the learner, or raise if memory cannot hold them."""
        self.external_source.max_steps = queued_steps
        for policy in policies_of(self.agent):
            try:
                require_room(policy, self.external_source.capacity // len(policy.group.seats))
            except UsageError as error:
                raise UsageError(f"{error} Or lower the limit `queued_steps`.") from None

    def status(self, learning: bool = True) -> State:
        """The fields that the trainer adds to the health route."""
        return {"learning": learning} | {name: self._loop.result[name] for name in _STATUS_KEYS}

    def learn_from(
        self,
        policy_server: PolicyServer,
        limits: Limits,
        show: Callable[[State], object],
        stopping: threading.Event,
    ) -> None:
        """Train until the source is shut or a limit is met, and leave the server the last agent."""
        loop = self._loop
        source = self.external_source
        # The server checks the time limit itself, since it mostly waits and serves on afterwards.
        deadline = time.monotonic() + (limits.seconds or math.inf)
        count_limits = replace(limits, seconds=None)

        def on_idle() -> None:
            loop.save_if_due()
            if time.monotonic() >= deadline:
                source.shut()

        def publish(agent: Agent) -> None:
            policy_server.named_player = policy_server.named_player._replace(player=agent)

        source.publish = publish
        source.on_idle = on_idle
        is_done = bool(count_limits.met(loop.result))
        with contextlib.suppress(SourceClosedError):
            while not is_done:
                loop.train()
                policy_server.status = self.status()
                show(loop.result)
                is_late = time.monotonic() >= deadline
                is_done = bool(count_limits.met(loop.result) or loop.result["stopped"] or is_late)
        loop.trackers.outcome = FINISHED  # A closed source is no failure.
        if not stopping.is_set():
            source.shut()
            source.set_weights(loop.setup.learner.weights())
            self.save()
            policy_server.status = self.status(learning=False)
            log.warning(
                "Training has finished, and the run is saved. Its agent is still being served."
            )
