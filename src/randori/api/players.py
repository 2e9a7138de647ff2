"""Turns a player's name into the player."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import TypeAlias

from randori.base.errors import UsageError, brief, unknown
from randori.base.paths import user_path
from randori.envs.shape import Env
from randori.players.agent import Agent
from randori.players.player import Player
from randori.players.scripts import ExpertPlayer, RandomPlayer
from randori.storage import checkpoints
from randori.storage.run import is_run, shelf_of

PlayerLike: TypeAlias = str | os.PathLike[str] | Player
Seating: TypeAlias = Callable[[Env], Player]  # A script may need the environment.

SCRIPTS: dict[str, Seating] = {"random": RandomPlayer, "expert": ExpertPlayer}
_BEST = "#best"


def load(player: str | os.PathLike[str], *, trust_code: bool = False) -> Agent:
    """The agent of a run's latest checkpoint, of its best (`RUN#best`), or of a checkpoint folder.

    This needs no environment. An agent with your own encoder or network names a Python file, which
    is run only if you pass `trust_code`.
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
    return Agent.from_state(found.parts["agent"], trust_code)


def locate(player: str | os.PathLike[str]) -> tuple[Path, bool]:
    """The folder that `player` names, and whether it asks for that run's best checkpoint."""
    folder = user_path(player)
    best = str(folder).endswith(_BEST) and not folder.exists()
    return Path(str(folder).removesuffix(_BEST)) if best else folder, best


def find_player(player: PlayerLike, trust_code: bool = False) -> tuple[str, Seating]:
    """A name to report, and what seats the player in an environment."""
    if isinstance(player, str) and player in SCRIPTS:
        return player, SCRIPTS[player]
    if isinstance(player, str | os.PathLike):
        agent = load(player, trust_code=trust_code)
        return os.fspath(player), lambda env: agent
    if not isinstance(player, Player):
        raise UsageError(f"{brief(player)} is not a player. Give an agent, or a run's folder.")
    return type(player).__name__.lower(), lambda env: player
