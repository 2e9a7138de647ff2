"""The public face of training: builds a run from names, or picks one up."""

import contextlib
import json
import logging
import os
import platform
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, Self

import gymnasium
import numba
import numpy as np
import torch

from randori.api import environments, user_code
from randori.api.algorithms import find_algorithm
from randori.api.configs import ConfigLike, presets, read_config
from randori.api.environments import EnvLike
from randori.base.errors import RandoriError, UsageError, brief, whole_number
from randori.base.settings import Settings
from randori.base.types import State
from randori.base.version import __version__
from randori.experience.tally import Measure
from randori.maths.streams import MOST_SEED
from randori.players.agent import Agent
from randori.runtime.source import LocalSource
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
        _require_no_workers(workers)
        folder = None if out is None else Path(out).expanduser()
        if folder is not None:
            require_vacant(folder)
        record = RunRecord(
            algorithm=algorithm,
            env=environments.lasting_name(env),
            env_args=_storable(env_args or {}),
            metrics=_lasting_name_of(metrics),
            seed=whole_number("seed", seed, 0, MOST_SEED),
            device=str(device),
            settings={},
            versions=_versions(),
        )
        with contextlib.ExitStack() as held:
            parts = _build(record, settings, given, env, env_args or {}, metrics, held)
            if folder is None:
                stem = re.sub(r"[^\w-]+", "-", (record.env or "env").rpartition(":")[2])
                run = Run.create_numbered(Path("runs", f"{algorithm}-{stem}"), record)
            else:
                run = Run.create(folder, record)
            held.callback(run.close)
            self._loop = Loop(*parts, run, record)
            self._held = held.pop_all()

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
        _require_no_workers(workers)
        with contextlib.ExitStack() as held:
            folder = Run.open(Path(run).expanduser())
            held.callback(folder.close)
            record = folder.read_record()
            kind = find_algorithm(record.algorithm).settings
            before, settings = kind.parse(record.settings), kind.parse(record.settings | given)
            for name in kind.fixed:
                if getattr(settings, name) != getattr(before, name):
                    raise UsageError(f"`{name}` shapes the agent, so it needs a new run to change.")
            checkpoint = folder.shelf.read(CHECKPOINT_PARTS)

            if env is not None:
                record.env = environments.lasting_name(env)
            elif (env := record.env) is None:
                raise UsageError(
                    "This run's environment was a Python object with no importable name. Give it "
                    "again, as Trainer.resume(run, env=...) or --env path/to/file.py:name."
                )
            arguments = _recalled(record.env_args, env_args or {})
            record.env_args = _storable(arguments)
            record.metrics = record.metrics if metrics is None else _lasting_name_of(metrics)
            record.device = str(device or record.device)
            parts = _build(record, settings, given, env, arguments, metrics or record.metrics, held)

            self = cls.__new__(cls)
            self._loop = Loop(*parts, folder, record, checkpoint)
            held.callback(self._loop.close)
            steps = self.result["steps"]
            record.changes += [
                {"steps": steps, "setting": name, "old": old, "new": record.settings[name]}
                for name, old in before.plain().items()
                if record.settings[name] != old
            ]
            folder.write_record(record)
            if checkpoint is None:
                log.warning("The run had no checkpoint yet, so it begins again from its seed.")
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
        """The latest iteration's result."""
        return self._loop.result

    @property
    def agent(self) -> Agent:
        """A copy of the agent as it is now, which further training leaves alone."""
        return Agent.from_state(self._loop.learner.weights())

    def train(self) -> dict[str, Any]:
        """Run one iteration, and return its result."""
        return self._loop.train()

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
        return self._loop.fit(Limits(steps, updates, iterations, seconds, stop_return), progress)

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
        settings = settings.parse(settings.plain() | {"envs": batched.copies, "rollout": rollout})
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


def _require_no_workers(workers: int) -> None:
    if workers != 0:
        raise UsageError("`workers` must be 0: this version runs its actor in the same process.")


def _lasting_name_of(metrics: Measure | str | None) -> str | None:
    if isinstance(metrics, str):
        return user_code.absolute(metrics)
    return user_code.reference_to(metrics)


_UNSTORED = {"$unstored": True}


def _storable(arguments: Mapping[str, Any]) -> State:
    """`arguments`, with a marker for each one that JSON would not give back as it was."""

    def survives(value: Any) -> bool:
        try:
            return bool(json.loads(json.dumps(value, allow_nan=False)) == value)
        except (TypeError, ValueError):
            return False

    return {name: value if survives(value) else _UNSTORED for name, value in arguments.items()}


def _recalled(stored: State, given: Mapping[str, Any]) -> State:
    if lost := [name for name, value in stored.items() if value == _UNSTORED and name not in given]:
        raise UsageError(
            f"The environment argument `{lost[0]}` was not plain JSON, so the run could not keep "
            "it. Give it again, with env_args= or --env-arg."
        )
    return {**stored, **given}


def _versions() -> dict[str, str]:
    libraries = {
        module.__name__: str(module.__version__) for module in (torch, np, numba, gymnasium)
    }
    return {"randori": __version__, "python": platform.python_version(), **libraries}
