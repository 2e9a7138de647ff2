"""Randori trains, spars and rates reinforcement-learning agents.

The names listed here and in `randori.toolkit` are the public interface. These are imported on
first use, so that the command line starts quickly.
"""

import importlib
from typing import TYPE_CHECKING, Any

from randori.base.errors import RandoriError, UsageError
from randori.base.version import __version__

if TYPE_CHECKING:
    from randori.api.checking import check
    from randori.api.collecting import record
    from randori.api.contests import arena
    from randori.api.evaluation import evaluate
    from randori.api.exploiting import exploit
    from randori.api.extracting import extract
    from randori.api.players import load
    from randori.api.trainer import Trainer
    from randori.api.tuning import trainable
    from randori.envs.game import Game
    from randori.evaluation.checkup import Checkup
    from randori.evaluation.episodes import Evaluation
    from randori.experience.frames import Frame
    from randori.experience.watching import Transition
    from randori.league.matchmaking import Matchups
    from randori.players.agent import Agent
    from randori.reporting.report import report
    from randori.runtime.queue import Queue
    from randori.serving.exporting import export
    from randori.tracking.tracker import TrackedRun, Tracker
    from randori.training.control import Control

__all__ = [
    "Agent",
    "Checkup",
    "Control",
    "Evaluation",
    "Frame",
    "Game",
    "Matchups",
    "Queue",
    "RandoriError",
    "TrackedRun",
    "Tracker",
    "Trainer",
    "Transition",
    "UsageError",
    "__version__",
    "arena",
    "check",
    "evaluate",
    "exploit",
    "export",
    "extract",
    "load",
    "record",
    "report",
    "trainable",
]

_HOMES = {
    "Agent": "players.agent",
    "Checkup": "evaluation.checkup",
    "Control": "training.control",
    "Evaluation": "evaluation.episodes",
    "Frame": "experience.frames",
    "Game": "envs.game",
    "Matchups": "league.matchmaking",
    "Queue": "runtime.queue",
    "TrackedRun": "tracking.tracker",
    "Tracker": "tracking.tracker",
    "Trainer": "api.trainer",
    "Transition": "experience.watching",
    "arena": "api.contests",
    "check": "api.checking",
    "evaluate": "api.evaluation",
    "exploit": "api.exploiting",
    "export": "serving.exporting",
    "extract": "api.extracting",
    "load": "api.players",
    "record": "api.collecting",
    "report": "reporting.report",
    "trainable": "api.tuning",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'randori' has no attribute {name!r}")
    return getattr(importlib.import_module(f"randori.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
