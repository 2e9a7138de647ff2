"""Finds a player to serve, and keeps up with its run."""

import logging
import threading
import time
from collections.abc import Mapping
from pathlib import Path
from types import SimpleNamespace
from typing import Any, cast

from randori.api import players
from randori.api.players import GREEDY, Candidate
from randori.base import user_code
from randori.base.errors import RandoriError, UsageError
from randori.envs.shape import Env, Group, Layout
from randori.league.charters import NASH
from randori.players.mixture import Mixture
from randori.players.planner import Planner
from randori.players.player import Entrant
from randori.players.squad import policies_of
from randori.serving.desk import Desk
from randori.serving.space_files import find_layout
from randori.storage.run import is_run, shelf_of

_LOOK_SECONDS = 0.5

log = logging.getLogger(__name__)


class Lender:
    """Loads `name`, which with `spaces` may be a script. To `follow`, it must be a run."""

    def __init__(
        self,
        name: str,
        spaces: str | None,
        env_args: Mapping[str, Any],
        *,
        follow: bool,
        greedy: bool,
        simulations: int | None,
        trust_code: bool,
    ) -> None:
        self._name, self._options = name, (greedy, simulations, trust_code)
        bare = name.removeprefix(GREEDY)
        if players.is_script(bare) and bare != "random" and not user_code.is_reference(bare):
            raise UsageError(
                f"`{bare}` needs the live game, and a server has only observations. Clone it with "
                "`randori train bc`, and serve that."
            )
        self._run, member = players.locate(bare)
        if follow:
            if not players.is_script(bare):
                players.require_present(bare)
            if not is_run(self._run) or member == NASH:
                raise UsageError("--follow takes a run's folder, or its #best, or a lineage.")
            if self._latest() is None:
                log.warning("Waiting for the first checkpoint of %s.", self._run)
            while self._latest() is None:
                time.sleep(_LOOK_SECONDS)
        self._seen = self._latest() if is_run(self._run) else None
        found = self._find()
        if spaces is None and env_args:
            raise UsageError("--env-arg is for the environment in --spaces. Leave it out.")
        if spaces is None and found.agent is None:
            raise UsageError(f"`{name}` has no spaces of its own. Give --spaces ENV or FILE.")
        layout = None if spaces is None else find_layout(spaces, env_args)
        self.groups = _groups_of(found.agent) if layout is None else list(layout.groups)
        self.entrant = self._seat(found)

    def news(self) -> dict[str, Any]:
        """For the health route."""
        return {} if self._seen is None else {"iteration": int(self._seen.name)}

    def follow(self, desk: Desk, stopping: threading.Event) -> None:
        """Give `desk` each new checkpoint, until `stopping`. Open episodes go on with it."""
        tried = self._seen
        while not stopping.wait(_LOOK_SECONDS):
            if (latest := self._latest()) in (tried, None):
                continue
            tried = latest
            try:
                entrant = self._seat(self._find())
                if entrant.player.memory_size != self.entrant.player.memory_size:
                    raise UsageError("Its memory has another size.")
            except (RandoriError, OSError) as error:
                log.warning("Passing over %s, and serving as before. %s", latest, error)
                continue
            self._seen = latest
            desk.entrant, desk.news = entrant, self.news()

    def _latest(self) -> Path | None:
        return next(iter(shelf_of(self._run).newest_first()), None)

    def _find(self) -> Candidate:
        _, simulations, trust_code = self._options
        return players.searching([players.find_player(self._name, trust_code)], simulations)[0]

    def _seat(self, found: Candidate) -> Entrant:
        # The only script that is built from its environment reads just this.
        spaces_alone = cast(Env, SimpleNamespace(layout=Layout(tuple(self.groups))))
        entrant = found.seat(spaces_alone, greedy=self._options[0])
        for group in self.groups:
            entrant.player.check_fit(group)
        return entrant


def _groups_of(agent: object) -> list[Group]:
    if isinstance(agent, Mixture):
        return _groups_of(agent.members[0])
    if isinstance(agent, Planner):
        return [agent.group]
    return [policy.group for policy in policies_of(agent)]
