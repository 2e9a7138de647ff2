"""The loading of the player to serve, and of its run's later checkpoints with `--follow`."""

import contextlib
import logging
import threading
import time
from collections.abc import Mapping
from pathlib import Path
from types import SimpleNamespace
from typing import Any, cast

from randori.agents.agent import Agent
from randori.agents.options import split_options
from randori.agents.player import NamedPlayer
from randori.base import user_code
from randori.base.errors import RandoriError, UsageError
from randori.envs.env import Env, EnvSpec, SeatGroup
from randori.league.lineage_config import NASH
from randori.registry import environments, players
from randori.registry.env_arguments import arguments_for
from randori.registry.players import GREEDY, PlayerSpec
from randori.registry.space_files import find_env_spec
from randori.serving.limits import SEARCH_THREADS
from randori.serving.policy_server import NeedsLiveGame, PolicyServer
from randori.storage.run import checkpoints_of, is_run

_POLL_SECONDS = 0.5

log = logging.getLogger(__name__)


class AgentLoader:
    """A loader of the player `name`. Close it.

    A script needs `spaces` or `env`, and `follow` needs a run. With `env`, it opens the `envs` in
    which positions are followed.
    """

    def __init__(
        self,
        name: str,
        spaces: str | None,
        env_args: Mapping[str, Any],
        *,
        env: str | None = None,
        follow: bool,
        greedy: bool,
        simulations: int | None,
        trust_code: bool,
    ) -> None:
        self._name = name
        self.greedy = greedy
        self._simulations = simulations
        self._trust_code = trust_code
        self._stack = contextlib.ExitStack()
        self.envs: list[Env] = []
        bare_name = split_options(name.removeprefix(GREEDY))[0]
        is_general = bare_name == "random" or user_code.is_reference(bare_name)
        self._needs_live_game = players.is_script(bare_name) and not is_general
        if bare_name == "human":
            raise UsageError("`human` cannot be served. Use `randori play --web`.")
        if self._needs_live_game and env is None:
            raise UsageError(
                f"`{bare_name}` needs the live environment, and a server has only observations. "
                "Give --env, or imitate it with `randori train bc` and serve that agent."
            )
        if spaces is not None and env is not None:
            raise UsageError("--env gives the spaces too. Leave --spaces out.")
        self._run, member = players.locate(bare_name)
        if follow:
            if not players.is_script(bare_name):
                players.require_present(bare_name)
            if not is_run(self._run) or member == NASH:
                raise UsageError("--follow needs a run's folder, RUN#best or a league's lineage.")
            if self._latest_checkpoint() is None:
                log.warning("Waiting for the first checkpoint of %s.", self._run)
            while self._latest_checkpoint() is None:
                time.sleep(_POLL_SECONDS)
        self._checkpoint = self._latest_checkpoint() if is_run(self._run) else None
        self.player_spec = player_spec = self._find_player()
        env_spec = None if spaces is None else find_env_spec(spaces, env_args)
        if env is not None:
            self._open_envs(env, env_args)
            env_spec = self.envs[0].layout
        if env_spec is None and env_args:
            raise UsageError("--env-arg is for the environment in --spaces or --env. Leave it out.")
        if env_spec is None and player_spec.agent is None:
            raise UsageError(f"`{name}` has no spaces of its own. Give --spaces ENV or FILE.")
        self.groups = _groups_of(player_spec.agent) if env_spec is None else list(env_spec.groups)
        self.named_player = self._build_player(player_spec)

    def close(self) -> None:
        """Close any environments."""
        self._stack.close()

    def status(self) -> dict[str, Any]:
        """The fields that the loader adds to the health route."""
        return {} if self._checkpoint is None else {"iteration": int(self._checkpoint.name)}

    def follow(self, policy_server: PolicyServer, stopping: threading.Event) -> None:
        """Give the server each new checkpoint until `stopping`. Open episodes switch to it too."""
        tried = self._checkpoint
        while not stopping.wait(_POLL_SECONDS):
            latest = self._latest_checkpoint()
            if latest in (tried, None):
                continue
            tried = latest
            try:
                player_spec = self._find_player()
                named_player = self._build_player(player_spec)
                if named_player.player.memory_size != self.named_player.player.memory_size:
                    raise UsageError("Its hidden state has a different size.")
            except (RandoriError, OSError) as error:
                log.warning("Skipping the checkpoint %s, and serving as before. %s", latest, error)
                continue
            self._checkpoint, self.player_spec = latest, player_spec
            policy_server.named_player = named_player
            policy_server.status = self.status()

    def _open_envs(self, env: str, env_args: Mapping[str, Any]) -> None:
        arguments = arguments_for(env, env_args, self.player_spec, trust_code=self._trust_code)
        is_single = arguments.one_copy or environments.is_built(env)
        is_single = is_single or environments.find_limit(env, arguments.initial) is not None
        for _ in range(1 if is_single else SEARCH_THREADS):
            opened = environments.opened(env, 1, arguments.initial, arguments.changes)
            self.envs.append(self._stack.enter_context(opened))

    def _latest_checkpoint(self) -> Path | None:
        return next(iter(checkpoints_of(self._run).newest_first()), None)

    def _find_player(self) -> PlayerSpec:
        player_spec = players.find_player(self._name, self._trust_code)
        return players.searching([player_spec], self._simulations)[0]

    def _build_player(self, player_spec: PlayerSpec) -> NamedPlayer:
        if self._needs_live_game:
            return player_spec.seat(self.envs[0], self.greedy)._replace(player=NeedsLiveGame())
        # The only script that is built from its environment reads just the spaces.
        spaces_only_env = cast(Env, SimpleNamespace(layout=EnvSpec(tuple(self.groups))))
        named_player = player_spec.seat(spaces_only_env, greedy=self.greedy)
        for group in self.groups:
            named_player.player.check_fit(group)
        return named_player


def _groups_of(agent: object) -> list[SeatGroup]:
    return list(agent.groups) if isinstance(agent, Agent) else []
