"""Finds a player to serve, and keeps up with its run."""

import logging
import threading
import time
from collections.abc import Mapping
from pathlib import Path
from types import SimpleNamespace
from typing import Any, cast

from randori.agents.mixture import Mixture
from randori.agents.multi_policy import policies_of
from randori.agents.player import NamedPlayer
from randori.agents.search_agent import SearchAgent
from randori.base import user_code
from randori.base.errors import RandoriError, UsageError
from randori.envs.env import Env, EnvSpec, SeatGroup
from randori.league.lineage_config import NASH
from randori.registry import players
from randori.registry.players import GREEDY, PlayerSpec
from randori.serving.policy_server import PolicyServer
from randori.serving.space_files import find_layout
from randori.storage.run import checkpoints_of, is_run

_LOOK_SECONDS = 0.5

log = logging.getLogger(__name__)


class AgentLoader:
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
        self.named_player = self._seat(found)

    def news(self) -> dict[str, Any]:
        """For the health route."""
        return {} if self._seen is None else {"iteration": int(self._seen.name)}

    def follow(self, policy_server: PolicyServer, stopping: threading.Event) -> None:
        """Give `desk` each new checkpoint, until `stopping`. Open episodes go on with it."""
        tried = self._seen
        while not stopping.wait(_LOOK_SECONDS):
            if (latest := self._latest()) in (tried, None):
                continue
            tried = latest
            try:
                named_player = self._seat(self._find())
                if named_player.player.memory_size != self.named_player.player.memory_size:
                    raise UsageError("Its memory has another size.")
            except (RandoriError, OSError) as error:
                log.warning("Passing over %s, and serving as before. %s", latest, error)
                continue
            self._seen = latest
            policy_server.named_player, policy_server.news = named_player, self.news()

    def _latest(self) -> Path | None:
        return next(iter(checkpoints_of(self._run).newest_first()), None)

    def _find(self) -> PlayerSpec:
        _, simulations, trust_code = self._options
        return players.searching([players.find_player(self._name, trust_code)], simulations)[0]

    def _seat(self, found: PlayerSpec) -> NamedPlayer:
        # The only script that is built from its environment reads just this.
        spaces_alone = cast(Env, SimpleNamespace(layout=EnvSpec(tuple(self.groups))))
        named_player = found.seat(spaces_alone, greedy=self._options[0])
        for group in self.groups:
            named_player.player.check_fit(group)
        return named_player


def _groups_of(agent: object) -> list[SeatGroup]:
    if isinstance(agent, Mixture):
        return _groups_of(agent.members[0])
    if isinstance(agent, SearchAgent):
        return [agent.group]
    return [policy.group for policy in policies_of(agent)]
