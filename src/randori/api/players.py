"""Turns a player's name into the player."""

import functools
import logging
import os
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, TypeAlias

from randori.api import members
from randori.api.origins import Origin, read_origin
from randori.base import user_code
from randori.base.errors import UsageError, blaming, brief, unknown, whole_or_none
from randori.base.paths import user_path
from randori.base.types import State
from randori.envs.shape import Env, NamesExpert
from randori.league.charters import BEST
from randori.players.agent import Agent
from randori.players.human import HumanPlayer
from randori.players.loading import agent_from
from randori.players.own import OwnPlayer
from randori.players.planner import MOST_SIMULATIONS, Planner
from randori.players.player import Entrant, Player
from randori.players.saving import require_trust
from randori.players.scripts import ExpertPlayer, RandomPlayer
from randori.players.searchers import MctsPlayer, MinimaxPlayer
from randori.storage import checkpoints
from randori.storage.run import is_run, shelf_of
from randori.tracking import fetching

PlayerLike: TypeAlias = str | os.PathLike[str] | Agent | Callable[..., Any]

SCRIPTS: dict[str, Any] = {"random": RandomPlayer, "expert": ExpertPlayer, "human": HumanPlayer}
SEARCHES: dict[str, Any] = {"minimax:D": MinimaxPlayer, "mcts:N": MctsPlayer}
GREEDY = "greedy:"
UNSAVED = "<agent>"  # The lasting name of an agent that was given as an object.

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Candidate:
    """A player that has been found, and has yet to meet an environment."""

    name: str
    build: Callable[[Env], Player]
    lasting_name: str  # By which it can be found from another folder.
    agent: Agent | None = None
    greedy: bool = False
    origin: Origin | None = None

    @property
    def is_human(self) -> bool:
        """Whether it needs a terminal."""
        return self.build is HumanPlayer

    def is_same_as(self, other: "Candidate") -> bool:
        """Whether both are one agent or script, greedy or not."""
        own, theirs = (each.lasting_name.removeprefix(GREEDY) for each in (self, other))
        return own == theirs and (own != UNSAVED or self.agent is other.agent)

    def seat(self, env: Env, greedy: bool = False) -> Entrant:
        """The player for `env`."""
        with blaming(self.name):
            return Entrant(self.name, self.build(env), greedy or self.greedy)

    def searching(self, simulations: int | None) -> "Candidate":
        """The same with that many simulations, if it is an agent that searches."""
        if simulations is None or not isinstance(self.agent, Planner):
            return self
        agent = self.agent.with_simulations(simulations)
        return replace(self, build=lambda env: agent, agent=agent)

    def __reduce__(self) -> tuple[Any, ...]:
        # An agent goes as it is now, since its run may move on or be out of a worker's reach.
        saved = None if self.agent is None else self.agent.state()
        return _arrived, (self.name, self.lasting_name.removeprefix(GREEDY), saved, self.greedy)


def load(player: str | os.PathLike[str], *, trust_code: bool = False) -> Agent:
    """The agent of a run's latest checkpoint, of its best (`RUN#best`), of a checkpoint folder, or
    one of a league's (`RUN#member`).

    This needs no environment. An agent with your own encoder or network names a Python file, which
    is run only if you pass `trust_code`.
    """
    script = is_script(player) and not Path(player).exists()
    member, origin = (None, None) if script else _read(player)
    if member is None or member.agent is None:
        raise UsageError(
            f"`{player}` is a script with nothing to load, and plays only in a live game. Pass its "
            "name to evaluate or arena."
        )
    return with_origin(agent_from(member.agent, trust_code), origin)


def with_origin(agent: Agent, origin: Origin | None) -> Agent:
    """`agent`, which is from now on measured as the run of this `origin` would be."""
    agent.origin = origin
    return agent


def origin_of(player: str) -> Origin | None:
    """That of a named player, without building its agent. A script has none."""
    name = player.removeprefix(GREEDY)
    return None if is_script(name) else _read(name)[1]


def is_script(player: object) -> bool:
    """Whether `player` names anything but a saved agent."""
    return isinstance(player, str) and (
        player in SCRIPTS or _search_in(player) is not None or user_code.is_reference(player)
    )


def require_present(player: str | os.PathLike[str]) -> None:
    """Raise an error unless `player` names a run or a checkpoint."""
    folder = locate(player)[0]
    if not (is_run(folder) or checkpoints.is_checkpoint(folder)):
        beside = [str(path) for path in folder.parent.glob("*") if is_run(path)]
        names = [*SCRIPTS, *SEARCHES]
        advice = (
            f"Give a run's folder, a checkpoint's, file.py:name, or one of: {', '.join(names)}."
        )
        raise unknown("player", str(player), [*names, *beside], advice)


def locate(player: str | os.PathLike[str]) -> tuple[Path, str | None]:
    """The folder that `player` names, and what it asks for after a #."""
    if fetching.is_tracked(player):
        return fetching.fetch(str(player)), None
    folder = user_path(player)
    stem, mark, member = str(folder).rpartition("#")
    return (Path(stem), member) if stem and mark and not folder.exists() else (folder, None)


def find_player(player: PlayerLike | Candidate, trust_code: bool = False) -> Candidate:
    """Whatever the user gave as a player."""
    if isinstance(player, Candidate):
        return player
    if isinstance(player, str) and player.startswith(GREEDY):
        found = find_player(re.sub(f"^({GREEDY})+", "", player), trust_code)
        lasting = GREEDY + found.lasting_name.removeprefix(GREEDY)
        return replace(found, name=player, lasting_name=lasting, greedy=True)
    if isinstance(player, str) and fetching.is_tracked(player):
        pinned = fetching.pin_one(player)
        return replace(_saved(fetching.fetch(pinned), trust_code), name=player, lasting_name=pinned)
    if isinstance(player, str) and player in SCRIPTS:
        return Candidate(player, _expert if player == "expert" else SCRIPTS[player], player)
    if isinstance(player, str) and (search := _search_in(player)) is not None:
        kind, size = search
        if not re.fullmatch("[0-9][0-9_]{0,11}", size):
            raise UsageError(
                f"Write {brief(player)} with a whole number, as in minimax:4 or mcts:1000."
            )
        return Candidate(player, lambda env: kind(env, int(size.replace("_", ""))), player)
    if isinstance(player, str) and user_code.is_reference(player):
        return _own(player, user_code.find(player), user_code.absolute(player))
    if isinstance(player, str | os.PathLike):
        return _saved(player, trust_code)
    if isinstance(player, Agent):
        return of_agent("agent", player, UNSAVED)
    return _own(getattr(player, "__name__", type(player).__name__), player, user_code.hold(player))


def searching(found: Sequence[Candidate], simulations: int | None) -> list[Candidate]:
    """`found`, with that many simulations for each agent that searches."""
    whole_or_none("simulations", simulations, 0, MOST_SIMULATIONS)
    if simulations and not any(isinstance(each.agent, Planner) for each in found):
        names = ", ".join(each.name for each in found[:3])
        log.warning("`simulations` is for `muzero` and `alphazero` agents, so not for %s.", names)
    return [each.searching(simulations) for each in found]


def find_searching(player: PlayerLike, simulations: int | None, trust_code: bool) -> Candidate:
    """The one player that a command is about."""
    return searching([find_player(player, trust_code)], simulations)[0]


def of_agent(name: str, agent: Agent, lasting_name: str) -> Candidate:
    """The candidate for an agent that is already loaded."""
    return Candidate(name, lambda env: agent, lasting_name, agent, origin=agent.origin)


def _read(player: str | os.PathLike[str]) -> tuple[members.Member, Origin | None]:
    folder, member = locate(player)
    if not fetching.is_tracked(player):
        require_present(player)
    if member not in (None, BEST):
        own, latest = members.read(folder, member), shelf_of(folder).newest_first()[:1]
        return own, read_origin(latest[0]) if latest and own.agent is not None else None
    found = (
        shelf_of(folder).read(["agent"], best=member is not None)
        if is_run(folder)
        else checkpoints.read(folder, ["agent"])
    )
    if found is None:
        raise UsageError(f"The run {folder} has no checkpoint yet. Let it train for longer.")
    return members.Member(found.parts["agent"]), read_origin(found.folder)


def _saved(player: str | os.PathLike[str], trust_code: bool) -> Candidate:
    name = os.fspath(player)
    (agent, script, greedy), origin = _read(player)
    if agent is None:
        source = str(script).removeprefix(GREEDY)
        require_trust(source if user_code.is_reference(source) else None, trust_code)
        return replace(find_player(str(script), trust_code), name=name)
    lasting = GREEDY * greedy + str(user_path(player).absolute())
    found = of_agent(name, agent_from(agent, trust_code), lasting)
    return replace(found, greedy=greedy, origin=origin)


def _arrived(name: str, lasting_name: str, saved: State | None, greedy: bool) -> Candidate:
    """A candidate that another process had found, and so trusted."""
    agent = None if saved is None else agent_from(saved, trust_code=True)
    found = find_player(lasting_name) if agent is None else of_agent(name, agent, lasting_name)
    return replace(found, name=name, lasting_name=GREEDY * greedy + lasting_name, greedy=greedy)


def _search_in(name: str) -> tuple[Any, str] | None:
    kind, _, size = name.partition(":")
    found = [search for title, search in SEARCHES.items() if title.startswith(f"{kind}:")]
    # A run may be called `mcts`.
    return (found[0], size) if found and (":" in name or not Path(name).exists()) else None


def _expert(env: Env) -> Player:
    named = isinstance(env, NamesExpert)
    return find_player(env.expert_name).build(env) if named else ExpertPlayer(env)  # type: ignore[attr-defined]


def _own(name: str, source: Any, lasting_name: str) -> Candidate:
    if isinstance(source, Agent):
        return of_agent(name, source, lasting_name)
    build = functools.partial(OwnPlayer, name, source)
    try:
        build()
    except UsageError as error:
        raise UsageError(f"{name} is not a player. {error}") from None
    return Candidate(name, lambda env: build(), lasting_name)
