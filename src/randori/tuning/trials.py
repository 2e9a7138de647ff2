"""The processes in which a study's trials train, one on each core."""

import base64
import functools
import logging
import os
import pickle
import shutil
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

from randori.agents.agent import Agent
from randori.base.child_process import ChildProcess, Parent
from randori.base.code_bundle import CodeBundle
from randori.base.errors import RandoriError, describe
from randori.base.secrets import scrubbed
from randori.base.types import State
from randori.evaluation.episodes import Evaluation
from randori.training.trainer import Trainer

_FRESH_SEED = 2**31 - 1


class TrialError(RandoriError):
    """A trial that could not train, or gave no score."""


class TrialProcess:
    """A process that trains trials in `folder`, with these `arguments` of a `Trainer`. Close it."""

    def __init__(self, arguments: State, folder: Path, threads: int) -> None:
        bundle = base64.b64encode(pickle.dumps(CodeBundle.pack(arguments))).decode()
        variables = os.environ | {"OMP_NUM_THREADS": str(threads)}
        self._start = functools.partial(ChildProcess, _serve, str(folder), env=variables)
        self._bundle = bundle
        self._child: ChildProcess | None = None
        self._is_closed = False

    def run(
        self, config: State, seed: int, steps: int, is_final: bool, goes_on: Callable[[float], bool]
    ) -> float | None:
        """A trial's last score, or None if `goes_on` refused one of its earlier ones."""
        if self._child is None and not self._is_closed:
            self._child = self._start()
            self._child.send(self._bundle)
        if (child := self._child) is None:
            raise TrialError("The study has stopped.")
        child.send([config, seed, steps, is_final])
        try:
            while "interim" in (message := child.receive()):
                child.send(goes_on(message["interim"]))
        except (EOFError, ValueError):
            self._child = None
            raise TrialError(f"Its process ended with status {child.close_within(1)}.") from None
        if "error" in message:
            raise TrialError(message["error"])
        score: float | None = message["score"]
        return score

    def close(self) -> None:
        """End the process, and any trial in it."""
        self._is_closed = True
        if self._child is not None:
            self._child.kill()


def fresh_episodes(agent: Agent, play: Callable[..., Evaluation]) -> Evaluation:
    """The evaluator of the final round, whose episodes had no part in choosing its settings."""
    return play(seed=_FRESH_SEED)


class _PrunedError(Exception):
    pass


def _serve(parent: Parent, folder: str) -> None:
    logging.getLogger("randori").setLevel(logging.ERROR)  # The study has said what there is to say.
    scratch = Path(tempfile.mkdtemp(dir=folder))
    arguments = pickle.loads(base64.b64decode(parent.receive())).open(scratch)
    parent.on_close(lambda: os._exit(0))
    while True:
        order = parent.receive()
        try:
            parent.send({"score": _train(parent, arguments | {"out": scratch / "run"}, *order)})
        except _PrunedError:
            parent.send({"score": None})
        except Exception as error:
            parent.send({"error": scrubbed(describe(error))})
        shutil.rmtree(scratch / "run", ignore_errors=True)


def _train(
    parent: Parent, arguments: State, config: State, seed: int, steps: int, is_final: bool
) -> float:
    def report(result: State) -> None:
        if result["evaluation"] is not None and result["steps"] < steps and not is_final:
            parent.send({"interim": _score(result["evaluation"])})
            if not parent.receive():
                raise _PrunedError

    options: dict[str, Any] = {"evaluator": fresh_episodes} if is_final else {}
    with Trainer(**arguments, **options, config=config, seed=seed) as trainer:
        result = trainer.fit(steps, progress=report)
        return _score(result["evaluation"] or trainer._loop.setup.evaluate())


def _score(evaluation: State) -> float:
    if evaluation["return_mean"] is None:
        raise TrialError("Its return was not finite.")
    return float(evaluation["return_mean"])
