"""A league's pool of frozen members, each in a folder of its own that is written once.

They are not linked into checkpoints, which would then slow down as the pool grew.
"""

import collections
import logging
import shutil
from collections.abc import Callable, Collection
from pathlib import Path

from randori.base.types import State
from randori.players.opponent_sampler import PlayerFactory
from randori.storage import checkpoints, files

ABOUT, AGENT, OPTIMISER = "member", "agent", "optimiser"  # The parts of a member's folder.
_MAX_LOADED, _MAX_BYTES = 64, 256 * 2**20

log = logging.getLogger(__name__)


class Pool:
    """The members in `folder`, of which only those that played lately are kept in memory.

    `load_player` makes a player from a name, an agent's state, and whether it is greedy.
    """

    def __init__(
        self, folder: Path, load_player: Callable[[str, State, bool], PlayerFactory]
    ) -> None:
        self._folder, self._load_player = folder, load_player
        self._loaded: collections.OrderedDict[str, PlayerFactory] = collections.OrderedDict()
        self.lost: set[str] = set()

    def add(self, about: State, agent: State | None, optimiser: State | None = None) -> None:
        """Write a member. One that is a script has no `agent`."""
        parts = {ABOUT: about, AGENT: agent, OPTIMISER: optimiser}
        present = {name: part for name, part in parts.items() if part is not None}
        checkpoints.write(self._folder / about["name"], present)

    def player(self, name: str) -> PlayerFactory | None:
        """The member with this name, unless its files are damaged."""
        if name not in self._loaded and name not in self.lost:
            try:
                parts = checkpoints.read(self._folder / name, [ABOUT, AGENT]).parts
            except checkpoints.DamagedError as error:
                # Every checkpoint shares it, so to stop here would lose the whole run.
                log.warning("%s The league goes on without %s.", error, name)
                self.lost.add(name)
                return None
            size = (self._folder / name / f"{AGENT}.safetensors").stat().st_size
            while len(self._loaded) >= min(_MAX_LOADED, max(_MAX_BYTES // size, 1)):
                self._loaded.popitem(last=False)
            self._loaded[name] = self._load_player(name, parts[AGENT], parts[ABOUT]["greedy"])
        if name in self.lost:
            return None
        self._loaded.move_to_end(name)
        return self._loaded[name]

    def weights(self, name: str) -> State | None:
        """The saved agent of the member with this name, unless its files are damaged."""
        if self.player(name) is None:
            return None
        return checkpoints.read(self._folder / name, [AGENT]).parts[AGENT]

    def keep_only(self, names: Collection[str]) -> None:
        """Set aside the members that were frozen after the last checkpoint, to free their names."""
        for folder in sorted(self._folder.glob("*")):
            if folder.name.endswith(files.PARTIAL):
                shutil.rmtree(folder, ignore_errors=True)
            elif folder.name not in names and "." not in folder.name:
                files.set_aside(folder, "unsaved")
