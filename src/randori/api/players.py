"""Turns a player's name into the player."""

import os
from pathlib import Path
from typing import TypeAlias

from randori.base.errors import UsageError, brief, unknown
from randori.players.agent import Agent
from randori.players.player import Player
from randori.players.scripts import RandomPlayer
from randori.storage import checkpoints
from randori.storage.files import user_path
from randori.storage.run import is_run, shelf_of

PlayerLike: TypeAlias = str | os.PathLike[str] | Player

SCRIPTS = {"random": RandomPlayer}
_BEST = "#best"


def load(player: str | os.PathLike[str]) -> Agent:
    """The agent of a run's latest checkpoint, of its best (`RUN#best`), or of a checkpoint folder.

    This needs no environment, and runs no code from the files.
    """
    if player in SCRIPTS and not Path(player).exists():
        raise UsageError(f"`{player}` is a script with nothing to load. Pass its name to evaluate.")
    folder, best = locate(player)
    if is_run(folder):
        found = shelf_of(folder).read(["agent"], best)
        if found is None:
            raise UsageError(f"The run {folder} has no checkpoint yet. Let it train for longer.")
    elif checkpoints.is_checkpoint(folder):
        found = checkpoints.read(folder, ["agent"])
    else:
        beside = [str(path) for path in folder.parent.glob("*") if is_run(path)]
        advice = f"Give a run's folder, a checkpoint's folder, or one of: {', '.join(SCRIPTS)}."
        raise unknown("player", str(player), [*SCRIPTS, *beside], advice)
    return Agent.from_state(found.parts["agent"])


def locate(player: str | os.PathLike[str]) -> tuple[Path, bool]:
    """The folder that `player` names, and whether it asks for that run's best checkpoint."""
    folder = user_path(player)
    best = str(folder).endswith(_BEST) and not folder.exists()
    return Path(str(folder).removesuffix(_BEST)) if best else folder, best


def find_player(player: PlayerLike) -> tuple[str, Player]:
    """A name to report, and the player."""
    if isinstance(player, str) and player in SCRIPTS:
        return player, SCRIPTS[player]()
    if isinstance(player, str | os.PathLike):
        return os.fspath(player), load(player)
    if not isinstance(player, Player):
        raise UsageError(f"{brief(player)} is not a player. Give an agent, or a run's folder.")
    return type(player).__name__.lower(), player
