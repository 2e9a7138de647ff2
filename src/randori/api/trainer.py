"""The public face of training: builds a run from names, or picks one up."""

import contextlib
import copy
import logging
import os
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, Self

import torch

from randori.api import environments, recording, user_code
from randori.api.algorithms import find_algorithm
from randori.api.configs import ConfigLike, presets, read_config
from randori.api.environments import EnvLike
from randori.base.errors import RandoriError, UsageError, brief, whole_number
from randori.base.settings import Settings
from randori.experience.tally import Measure
from randori.maths.streams import MOST_SEED
from randori.players.agent import Agent
from randori.runtime.source import LocalSource, require_no_workers
from randori.storage.files import user_path
from randori.storage.run import Run, RunRecord, require_vacant
from randori.training.limits import Limits
from randori.training.loop import CHECKPOINT_PARTS, Loop

log = logging.getLogger(__name__)


class Trainer:
    """Trains `algorithm` on `env` in a new run. Use it in a `with` block, or call `close`.

    `config` is a dict or a TOML file of settings, laid over the environment's preset. `out` is the
    run's folder, by default a new one under `runs`. `env_args` go to the environment, and
    `metrics` is a function from a `Transition` to a dict of numbers to track.
    """

    def __init__(
        self,
        algorithm: str,
        env: EnvLike,
        config: ConfigLike = None,
        *,
        seed: int = 0,
        workers: int = 0,
        out: str | os.PathLike[str] | None = None,
        env_args: Mapping[str, Any] | None = None,
        device: str | torch.device = "cpu",
        metrics: Measure | str | None = None,
    ) -> None:
        kind = find_algorithm(algorithm)
        given = read_config(config)
        preset = presets(algorithm).get(env, {}) if isinstance(env, str) else {}
        settings = kind.settings.parse(preset | given)
        require_no_workers(workers)
        folder = None if out is None else user_path(out)
        if folder is not None:
            require_vacant(folder)
        record = RunRecord(
            algorithm=algorithm,
            env=recording.lasting_name(env),
            env_args=recording.store_arguments(env_args or {}),
            metrics=recording.lasting_name(metrics),
            seed=whole_number("seed", seed, 0, MOST_SEED),
            device=str(device),
            settings={},
            versions=recording.versions(),
        )
        with contextlib.ExitStack() as held:
            parts = _build(record, settings, given, env, env_args or {}, metrics, held)
            if folder is None:
                stem = re.sub(r"[^\w-]+", "-", recording.short_name(record.env))
                run = Run.create_numbered(Path("runs", f"{algorithm}-{stem}"), record)
            else:
                run = Run.create(folder, record)
            held.callback(run.close)
            self._loop = Loop(*parts, run, record)
            self._held = held.pop_all()
        recording.warn_of_lost_arguments(record)

    @classmethod
    def resume(
        cls,
        run: str | os.PathLike[str],
        config: ConfigLike = None,
        *,
        workers: int = 0,
        env: EnvLike | None = None,
        env_args: Mapping[str, Any] | None = None,
        device: str | torch.device | None = None,
        metrics: Measure | str | None = None,
    ) -> Self:
        """Continue a run from its last whole checkpoint, with the settings in `config` changed.

        This imports the run's environment. The other arguments replace what the run recorded;
        they are needed when a file has moved, or for an object that has no importable name.
        """
        given = read_config(config)
        require_no_workers(workers)
        with contextlib.ExitStack() as held:
            folder = Run.open(user_path(run))
            held.callback(folder.close)
            checkpoint = folder.shelf.read(CHECKPOINT_PARTS)
            spare = checkpoint.parts["trainer"]["record"] if checkpoint else None
            before = folder.read_record(spare)
            kind = find_algorithm(before.algorithm)
            settings = kind.settings.parse(before.settings).revised(given)
            env, arguments = recording.recall_environment(before, env, env_args or {})
            record = before.model_copy(deep=True)
            record.env = recording.lasting_name(env)
            record.env_args = recording.store_arguments(arguments)
            record.task += recording.is_new_task(record, before)
            record.metrics = recording.lasting_name(metrics or before.metrics)
            record.device = str(device or before.device)
            parts = _build(record, settings, given, env, arguments, metrics or record.metrics, held)

            self = cls.__new__(cls)
            self._loop = Loop(*parts, folder, record, checkpoint)
            held.callback(self._loop.close)
            recording.note_changes(record, before, self.result["steps"])
            folder.write_record(record)
            if checkpoint is None:
                log.warning("The run has no checkpoint, so it begins again from its seed.")
            self._held = held.pop_all()
        return self

    @property
    def run(self) -> Path:
        """The run's folder."""
        return self._loop.run.folder

    @property
    def config(self) -> dict[str, Any]:
        """A copy of every setting in force."""
        return self._loop.settings.plain()

    @property
    def limits(self) -> dict[str, float]:
        """The totals at which `fit` stops if it is given no others."""
        return self._loop.limits.given()

    @property
    def result(self) -> dict[str, Any]:
        """A copy of the latest iteration's result."""
        return copy.deepcopy(self._loop.result)

    @property
    def agent(self) -> Agent:
        """A copy of the agent as it is now, which further training leaves alone."""
        return Agent.from_state(self._loop.learner.weights())

    def train(self) -> dict[str, Any]:
        """Run one iteration, and return its result."""
        self._loop.train()
        return self.result

    def fit(
        self,
        steps: float | None = None,
        *,
        updates: float | None = None,
        iterations: float | None = None,
        seconds: float | None = None,
        stop_return: float | None = None,
        progress: Callable[[dict[str, Any]], object] | None = None,
    ) -> dict[str, Any]:
        """Train up to the first limit that is met, save, and return the last result.

        `steps`, `updates` and `iterations` are totals for the run, and `seconds` counts from now.
        With no limit, the run's last limits apply, or else its `budget`. `progress` is called
        with each result. Ctrl-C and SIGTERM save, then raise `KeyboardInterrupt`.
        """
        limits = Limits(steps, updates, iterations, seconds, stop_return)
        self._loop.fit(limits, lambda: progress and progress(self.result))
        return self.result

    def save(self) -> Path:
        """Write a checkpoint, and return its folder."""
        return self._loop.save()

    def close(self) -> None:
        """Save any progress, close the environment, and free the run for another trainer."""
        with self._held, contextlib.closing(self._loop):
            self._loop.save_progress()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        # An error on its way out says more than a second one from saving.
        with contextlib.suppress(*([] if error is None else [RandoriError])):
            self.close()
        if isinstance(error, UsageError) and self._loop.result["iteration"] == 0:
            self._loop.run.discard_if_unused()  # It would only block the corrected command.


def _build(
    record: RunRecord,
    settings: Settings,
    given: Mapping[str, Any],
    env: EnvLike,
    env_args: Mapping[str, Any],
    metrics: Measure | str | None,
    held: contextlib.ExitStack,
) -> tuple[Any, LocalSource, Settings]:
    """The learner, the source and the final settings, which are also put in `record`."""
    algorithm, device = find_algorithm(record.algorithm), _find_device(record.device)
    measure = user_code.find(metrics) if isinstance(metrics, str) else metrics
    if measure is not None and not callable(measure):
        raise UsageError(f"`metrics` must be a function, not {brief(measure)}.")
    batched = held.enter_context(environments.opened(env, settings.envs, env_args))
    if batched.copies != settings.envs:
        if "envs" in given:
            raise UsageError(
                f"`envs` is {settings.envs}, but this environment comes with {batched.copies} "
                "copies. Leave `envs` out, or give a factory that makes one copy."
            )
        # Keep the size of a fragment, which the other settings were chosen for.
        rollout = given.get("rollout", -(-settings.envs * settings.rollout // batched.copies))
        settings = settings.revised({"envs": batched.copies, "rollout": rollout})
    record.settings = settings.plain()
    source = LocalSource(algorithm.actor(batched, settings, measure), record.seed)
    return algorithm.learner(batched.layout, settings, record.seed, device), source, settings


def _find_device(name: str) -> torch.device:
    try:
        device = torch.device(name)
        torch.zeros(1, device=device).item()
    except Exception as error:  # Each backend fails in its own way.
        reason = str(error).partition("\n")[0][:120]
        raise UsageError(f"The device {name!r} cannot be used ({reason}). Try cpu.") from None
    return device
