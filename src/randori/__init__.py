"""Randori trains, spars and rates reinforcement-learning agents.

The names listed here and in `randori.toolkit` are the public interface. These are imported on
first use, so that the command line starts quickly.
"""

import importlib
from typing import TYPE_CHECKING, Any

from randori.base.errors import RandoriError, UsageError
from randori.base.version import __version__

if TYPE_CHECKING:
    from randori.agents.agent import Agent
    from randori.api.arena import arena
    from randori.api.check import check
    from randori.api.evaluate import evaluate
    from randori.api.extract import extract
    from randori.api.record import record
    from randori.collect.user_metrics import Transition
    from randori.datasets.frames import Frame
    from randori.distributed.queue import Queue
    from randori.envs.board import Board
    from randori.envs.game import Game
    from randori.evaluation.env_check import Checkup
    from randori.evaluation.episodes import Evaluation
    from randori.exporting.onnx_file import export
    from randori.importing.sb3 import import_sb3
    from randori.league.matchmaking import Matchups
    from randori.playtest.balance import balance
    from randori.playtest.play import play
    from randori.playtest.view import view
    from randori.registry.league_members import matches, pool
    from randori.registry.players import load
    from randori.reporting.report import report
    from randori.tracking.tracker import TrackedRun, Tracker
    from randori.training.best_response import exploit
    from randori.training.callbacks import Control
    from randori.training.trainer import Trainer
    from randori.training.tune import trainable
    from randori.tuning.study import tune

__all__ = [
    "Agent",
    "Board",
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
    "balance",
    "check",
    "evaluate",
    "exploit",
    "export",
    "extract",
    "import_sb3",
    "load",
    "matches",
    "play",
    "pool",
    "record",
    "report",
    "trainable",
    "tune",
    "view",
]

_MODULES = {
    "Agent": "agents.agent",
    "Board": "envs.board",
    "Checkup": "evaluation.env_check",
    "Control": "training.callbacks",
    "Evaluation": "evaluation.episodes",
    "Frame": "datasets.frames",
    "Game": "envs.game",
    "Matchups": "league.matchmaking",
    "Queue": "distributed.queue",
    "TrackedRun": "tracking.tracker",
    "Tracker": "tracking.tracker",
    "Trainer": "training.trainer",
    "Transition": "collect.user_metrics",
    "arena": "api.arena",
    "balance": "playtest.balance",
    "check": "api.check",
    "evaluate": "api.evaluate",
    "exploit": "training.best_response",
    "export": "exporting.onnx_file",
    "extract": "api.extract",
    "import_sb3": "importing.sb3",
    "load": "registry.players",
    "matches": "registry.league_members",
    "play": "playtest.play",
    "pool": "registry.league_members",
    "record": "api.record",
    "report": "reporting.report",
    "trainable": "training.tune",
    "tune": "tuning.study",
    "view": "playtest.view",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module 'randori' has no attribute {name!r}")
    return getattr(importlib.import_module(f"randori.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
