"""Players by name: scripts, searches, the user's own code, and saved agents with their origin."""

import contextlib
import functools
import json
import logging
import os
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, TypeAlias

from randori.agents.agent import Agent
from randori.agents.levels import agent_with_options, player_with_options
from randori.agents.loading import agent_from
from randori.agents.options import MAX_SIMULATIONS, NO_OPTIONS, PlayerOptions, split_options
from randori.agents.player import NamedPlayer, Player
from randori.agents.saving import require_trust
from randori.base import secrets, user_code
from randori.base.errors import UsageError, brief, error_context, unknown, whole_or_none
from randori.base.paths import user_path
from randori.base.types import State
from randori.envs.env import Env, NamesExpert
from randori.league.lineage_config import BEST
from randori.players.human import HumanPlayer
from randori.players.ismcts import IsmctsPlayer
from randori.players.scripts import ExpertPlayer, RandomPlayer
from randori.players.searchers import MctsPlayer, MinimaxPlayer
from randori.players.user import UserPlayer
from randori.registry import league_members
from randori.storage import checkpoints
from randori.storage.run import RunRecord, checkpoints_of, is_run, peek_record
from randori.tracking import downloads

PlayerLike: TypeAlias = str | os.PathLike[str] | Agent | Callable[..., Any]

SCRIPTS: dict[str, Any] = {"random": RandomPlayer, "expert": ExpertPlayer, "human": HumanPlayer}
SEARCHES: dict[str, Any] = {
    "minimax:D": MinimaxPlayer,
    "mcts:N": MctsPlayer,
    "ismcts:N": IsmctsPlayer,
}
GREEDY = "greedy:"
UNSAVED = "<agent>"  # The portable name of an agent that was given as an object.

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Origin:
    """The run that an agent comes from, as of its checkpoint. It holds no secret."""

    record: RunRecord
    env_changes: State | None  # Arguments from stages and callbacks, or None if they are unknown.
    iteration: int
    is_trusted: bool = False  # Whether this process is training it, and so has run its code.


def read_origin(checkpoint: Path) -> Origin | None:
    """The origin of the agent in a checkpoint's folder, or None if that is not recorded."""
    with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
        # The JSON alone, since the arrays beside it may be very large.
        state = json.loads((checkpoint / "trainer.json").read_bytes())
        record = RunRecord.model_validate(state["record"]).masked()
        return Origin(record, secrets.masked(state["env_changes"]), state["ledger"]["iteration"])
    found = peek_record(checkpoint.parent.parent)  # A tracker keeps only this and the agent.
    if found is None or not checkpoint.name.isdecimal():
        return None
    return Origin(found, None, int(checkpoint.name))


@dataclass(frozen=True)
class PlayerSpec:
    """A player that has been looked up, and can be built for any environment."""

    name: str
    build: Callable[[Env], Player]
    portable_name: str  # By which it can be found from another folder.
    agent: Agent | None = None
    greedy: bool = False
    origin: Origin | None = None
    options: PlayerOptions = NO_OPTIONS  # They are in force already, and override a command's.

    @property
    def is_human(self) -> bool:
        """Whether it needs a terminal."""
        return self.build is HumanPlayer

    def is_same_as(self, other: "PlayerSpec") -> bool:
        """Whether both are one agent or script, greedy or not."""
        name = self.portable_name.removeprefix(GREEDY)
        if name != other.portable_name.removeprefix(GREEDY):
            return False
        return name != UNSAVED or self.agent is other.agent

    def seat(self, env: Env, greedy: bool = False) -> NamedPlayer:
        """The player, built for `env`."""
        with error_context(self.name):
            greedy = self.greedy or (greedy and self.options.greedy is None)
            return NamedPlayer(self.name, self.build(env), greedy)

    def with_options(self, options: PlayerOptions) -> "PlayerSpec":
        """The same player under `options`, which override any that it has."""
        if self.is_human and options.given():
            raise UsageError("`human` takes no options. Leave them out.")
        every = self.options.updated(options)
        greedy = self.greedy if options.greedy is None else options.greedy
        name = split_options(self.name)[0] + every.suffix
        portable = split_options(self.portable_name.removeprefix(GREEDY))[0]
        portable += replace(every, greedy=None).suffix
        spec = replace(
            self, name=name, portable_name=_prefixed(portable, greedy), greedy=greedy, options=every
        )
        if self.agent is None:
            return replace(spec, build=lambda env: player_with_options(self.build(env), options))
        with error_context(name):
            agent = agent_with_options(self.agent, replace(options, greedy=None))
        return replace(spec, build=lambda env: agent, agent=agent)

    def searching(self, simulations: int | None) -> "PlayerSpec":
        """A spec with that many simulations, if this is of an agent that searches."""
        if simulations is None or self.agent is None or self.agent.simulations is None:
            return self
        if self.options.simulations is not None:
            return self
        agent = self.agent.with_simulations(simulations)
        return replace(self, build=lambda env: agent, agent=agent)

    def __reduce__(self) -> tuple[Any, ...]:
        # An agent goes as it is now, since its run may move on or be out of a worker's reach.
        saved = None if self.agent is None else self.agent.state()
        portable = self.portable_name.removeprefix(GREEDY)
        return _unpickle, (self.name, portable, saved, self.greedy, self.options)


def load(player: str | os.PathLike[str], *, trust_code: bool = False) -> Agent:
    """The agent of a run's latest checkpoint, of its best (`RUN#best`), of a checkpoint folder, or
    one of a league's (`RUN#member`). A league's run gives its most robust player.

    This needs no environment. An agent with your own encoder or network names a Python file, which
    is run only if you pass `trust_code`. Options may follow the name, as in `RUN@strength=0.5`.
    """
    name, options = _name_and_options(player)
    agent = _load(name, trust_code, to_train=False)
    with error_context(os.fspath(player)):
        return agent_with_options(agent, options)


def load_to_train(player: str | os.PathLike[str], trust_code: bool) -> Agent:
    """As `load`, but a league's run is always its main agent, since a mixture cannot learn."""
    if _name_and_options(player)[1].given():
        raise UsageError(f"A player's options are for play, not for training from it: {player}.")
    return _load(player, trust_code, to_train=True)


def _load(player: str | os.PathLike[str], trust_code: bool, to_train: bool) -> Agent:
    script = is_script(player) and not Path(player).exists()
    member, origin = (None, None) if script else _read(player, to_train)
    if member is None or member.agent is None:
        raise UsageError(
            f"`{player}` is a scripted player, not a saved agent, so it cannot be loaded. Pass "
            "its name to evaluate or arena."
        )
    return with_origin(agent_from(member.agent, trust_code), origin)


def with_origin(agent: Agent, origin: Origin | None) -> Agent:
    """`agent`, with the origin from which evaluations take their environment arguments."""
    agent.origin = origin
    return agent


def origin_of(player: str) -> Origin | None:
    """The origin of a named player, without building its agent. A script has none."""
    name = split_options(player.removeprefix(GREEDY))[0]
    return None if is_script(name) else _read(name, to_train=True)[1]


def is_script(player: object) -> bool:
    """Whether `player` names anything but a saved agent."""
    if not isinstance(player, str):
        return False
    name = split_options(player)[0]
    return name in SCRIPTS or _parse_search(name) is not None or user_code.is_reference(name)


def require_present(player: str | os.PathLike[str]) -> None:
    """Raise an error unless `player` names a run or a checkpoint."""
    folder = locate(player)[0]
    if not (is_run(folder) or checkpoints.is_checkpoint(folder)):
        nearby_runs = [str(path) for path in folder.parent.glob("*") if is_run(path)]
        names = [*SCRIPTS, *SEARCHES]
        advice = (
            f"Give a run's folder, a checkpoint's, file.py:name, or one of: {', '.join(names)}."
        )
        raise unknown("player", str(player), [*names, *nearby_runs], advice)


def locate(player: str | os.PathLike[str]) -> tuple[Path, str | None]:
    """The folder that `player` names, and what it asks for after a #."""
    player = split_options(player)[0] if isinstance(player, str) else player
    if downloads.is_tracked(player):
        return downloads.fetch(str(player)), None
    folder = user_path(player)
    stem, mark, member = str(folder).rpartition("#")
    return (Path(stem), member) if stem and mark and not folder.exists() else (folder, None)


def find_player(player: PlayerLike | PlayerSpec, trust_code: bool = False) -> PlayerSpec:
    """The spec of whatever the user gave as a player."""
    if isinstance(player, PlayerSpec):
        return player
    if isinstance(player, str) and split_options(player)[1]:
        name, options = _name_and_options(player)
        return replace(find_player(name, trust_code).with_options(options), name=player)
    if isinstance(player, str) and player.startswith(GREEDY):
        found = find_player(re.sub(f"^({GREEDY})+", "", player), trust_code)
        portable = GREEDY + found.portable_name.removeprefix(GREEDY)
        return replace(found, name=player, portable_name=portable, greedy=True)
    if isinstance(player, str) and downloads.is_tracked(player):
        pinned = downloads.pin_one(player)
        return replace(
            _saved_player(downloads.fetch(pinned), trust_code), name=player, portable_name=pinned
        )
    if isinstance(player, str) and player in SCRIPTS:
        return PlayerSpec(player, _expert if player == "expert" else SCRIPTS[player], player)
    if isinstance(player, str) and (search := _parse_search(player)) is not None:
        searcher, size = search
        if not re.fullmatch("[0-9][0-9_]{0,11}", size):
            raise UsageError(
                f"Write {brief(player)} with a whole number, as in minimax:4 or mcts:1000."
            )
        return PlayerSpec(player, lambda env: searcher(env, int(size.replace("_", ""))), player)
    if isinstance(player, str) and user_code.is_reference(player):
        return _user_player(player, user_code.find(player), user_code.absolute(player))
    if isinstance(player, str | os.PathLike):
        return _saved_player(player, trust_code)
    if isinstance(player, Agent):
        return spec_of_agent("agent", player, UNSAVED)
    return _user_player(
        getattr(player, "__name__", type(player).__name__), player, user_code.hold(player)
    )


def searching(found: Sequence[PlayerSpec], simulations: int | None) -> list[PlayerSpec]:
    """The specs in `found`, with that many simulations for each agent that searches."""
    whole_or_none("simulations", simulations, 0, MAX_SIMULATIONS)
    agents = [each.agent for each in found if each.agent is not None]
    if simulations and all(agent.simulations is None for agent in agents):
        names = ", ".join(each.name for each in found[:3])
        log.warning("`simulations` is for `muzero` and `alphazero` agents, so not for %s.", names)
    return [each.searching(simulations) for each in found]


def find_with_simulations(
    player: PlayerLike, simulations: int | None, trust_code: bool
) -> PlayerSpec:
    """The spec of one player, with that many simulations if it searches."""
    return searching([find_player(player, trust_code)], simulations)[0]


def spec_of_agent(name: str, agent: Agent, portable_name: str) -> PlayerSpec:
    """The spec of an agent that is already loaded."""
    return PlayerSpec(name, lambda env: agent, portable_name, agent, origin=agent.origin)


def _read(
    player: str | os.PathLike[str], to_train: bool = False
) -> tuple[league_members.Member, Origin | None]:
    folder, member = locate(player)
    if not downloads.is_tracked(player):
        require_present(player)
    if member not in (None, BEST):
        saved = league_members.read(folder, member)
        latest = checkpoints_of(folder).newest_first()[:1]
        return saved, read_origin(latest[0]) if latest and saved.agent is not None else None
    if is_run(folder):
        found = checkpoints_of(folder).read(["agent"], best=member is not None)
    else:
        found = checkpoints.read(folder, ["agent"])
    if found is None:
        raise UsageError(f"The run {folder} has no checkpoint yet. Let it train for longer.")
    is_whole_run = member is None and is_run(folder) and not to_train
    mixture = league_members.robust_mixture(folder) if is_whole_run else None
    return league_members.Member(mixture or found.parts["agent"]), read_origin(found.folder)


def _saved_player(player: str | os.PathLike[str], trust_code: bool) -> PlayerSpec:
    name = os.fspath(player)
    (agent, script, greedy), origin = _read(player)
    if agent is None:
        source = split_options(str(script).removeprefix(GREEDY))[0]
        require_trust(source if user_code.is_reference(source) else None, trust_code)
        return replace(find_player(str(script), trust_code), name=name)
    portable = _prefixed(str(user_path(player).absolute()), greedy)
    found = spec_of_agent(name, agent_from(agent, trust_code), portable)
    return replace(found, greedy=greedy, origin=origin)


def _unpickle(
    name: str, portable_name: str, saved: State | None, greedy: bool, options: PlayerOptions
) -> PlayerSpec:
    """A spec that another process had looked up, and so trusted."""
    agent = None if saved is None else agent_from(saved, trust_code=True)
    found = (
        find_player(portable_name) if agent is None else spec_of_agent(name, agent, portable_name)
    )
    portable_name = _prefixed(portable_name, greedy)
    return replace(found, name=name, portable_name=portable_name, greedy=greedy, options=options)


def _name_and_options(player: str | os.PathLike[str]) -> tuple[Any, PlayerOptions]:
    name, suffix = split_options(player) if isinstance(player, str) else (player, "")
    with error_context(f"The player {brief(str(player))}"):
        return name, PlayerOptions.parse(suffix[1:]) if suffix else NO_OPTIONS


def _prefixed(name: str, greedy: bool) -> str:
    return GREEDY + name if greedy else name


def _parse_search(name: str) -> tuple[Any, str] | None:
    """The class and the size in a name such as `mcts:100`, or None for any other name."""
    searcher, _, size = name.partition(":")
    found = [search for title, search in SEARCHES.items() if title.startswith(f"{searcher}:")]
    # A run may be called `mcts`.
    return (found[0], size) if found and (":" in name or not Path(name).exists()) else None


def _expert(env: Env) -> Player:
    if isinstance(env, NamesExpert):
        return find_player(env.expert_name).build(env)
    return ExpertPlayer(env)


def _user_player(name: str, source: Any, portable_name: str) -> PlayerSpec:
    if isinstance(source, Agent):
        return spec_of_agent(name, source, portable_name)
    build = functools.partial(UserPlayer, name, source)
    try:
        build()
    except UsageError as error:
        raise UsageError(f"{name} is not a player. {error}") from None
    return PlayerSpec(name, lambda env: build(), portable_name)
