"""The contents of a league's run besides its main agent: members, lineages and standings."""

import logging
import os
from pathlib import Path
from typing import NamedTuple

import numpy as np

from randori.agents.mixture import Mixture
from randori.base.errors import UsageError, unknown
from randori.base.paths import user_path
from randori.base.types import Array, State
from randori.league import final_ratings
from randori.league.ledger import Ledger
from randori.league.lineage_config import BEST, NASH
from randori.league.payoffs import COLUMNS, FEW_GAMES
from randori.league.pool import ABOUT, AGENT, OPTIMISER
from randori.league.population import saved_standings
from randori.league.robust_player import MAIN_AGENT, RobustPlayer
from randori.league.standings import LeagueStandings
from randori.storage import checkpoints
from randori.storage.run import MEMBERS, checkpoints_of, is_run, peek_record

_ATTRIBUTES = (  # Of a member. An outsider lacks some.
    *("name", "lineage", "role", "side", "parent", "begun_at", "frozen_at", "steps"),
    *("league_steps", "win_rate", "greedy", "settings"),
)

log = logging.getLogger(__name__)


class Member(NamedTuple):
    """A league's member: an agent's saved state, or else the name of a script."""

    agent: State | None
    script: str | None = None
    greedy: bool = False


def read(run: Path, name: str) -> Member:
    """The member that `RUN#name` stands for."""
    if (folder := _folder(run, name)) is not None:
        metadata = checkpoints.read(folder, [ABOUT]).parts[ABOUT]
        if not checkpoints.holds(folder, AGENT):
            record = peek_record(run)  # It has the script's latest path.
            named = record.settings.get("outsiders", {}) if record else {}
            return Member(None, named.get(name, metadata["parent"]))
        return Member(checkpoints.read(folder, [AGENT]).parts[AGENT], None, metadata["greedy"])
    population = _population(run, f"the member {name!r}")
    league, _ = saved_standings(population)
    if name in population["lineages"]:
        return Member(population["lineages"][name]["progress"]["weights"])
    if name == NASH:
        return Member(_nash_mixture(run, league))
    if name in league.names:
        raise UsageError(f"The folder {run / MEMBERS / name} has gone. Restore it from a backup.")
    advice = f"See `randori standings`, or the folders in {run / MEMBERS}."
    raise unknown("member", name, [*league.names.tolist(), BEST, NASH], advice)


def robust_mixture(run: Path) -> State | None:
    """The saved mixture that `run` loads as, if it is a league that ended by choosing one."""
    if not final_ratings.may_choose_mixture(run):  # The standings can be slow to read.
        return None
    league, _ = saved_standings(_population(run, "ratings"))
    final = final_ratings.read(run, league)
    if final is None or final.robust is None or final.robust.kind == MAIN_AGENT:
        return None
    return _mixture(run, league, final.robust.shares)


def optimiser(run: Path, name: str | None) -> State:
    """A member's optimiser, if that was kept."""
    folder = _folder(run, name) if name else run
    if folder is None or not checkpoints.holds(folder, OPTIMISER):
        return {}
    return checkpoints.read(folder, [OPTIMISER]).parts[OPTIMISER]


def standings(run: Path) -> State:
    """The rated players and all payoffs, as of the run's latest checkpoint."""
    population = _population(run, "standings")
    league, main_lineage = saved_standings(population, run)
    payoffs = []
    for pair, sums in zip(league.names[league.payoffs.pairs], league.payoffs.sums, strict=True):
        means = sums[3:5] / sums[:3].sum()
        outcomes = dict(zip(COLUMNS[:3], sums[:3].tolist(), strict=True))
        payoffs.append({"sides": pair.tolist(), **outcomes, "return_means": means.tolist()})
    rated = league.standings(main_lineage, league.ratings())
    final = final_ratings.read(run, saved_standings(population)[0])
    robust = (final and final.robust) or RobustPlayer.main(league, main_lineage)
    shares = zip(league.names.tolist(), robust.shares.tolist(), strict=True)
    return {
        "members": int(league.frozen.sum()),
        "standings": rated,
        "payoffs": payoffs,
        "worst_win_rate": league.worst_against_past_selves(main_lineage),
        "loads_as": {"kind": robust.kind, "shares": {name: p for name, p in shares if p}},
        "exploitability": robust.exploitabilities,
    }


def pool(run: str | os.PathLike[str]) -> list[State]:
    """Every member of a league's pool, the oldest first, as of the run's latest checkpoint.

    Each has what its `member.json` records, and its `elo`, `nash` share and `main_win_rate`.
    """
    folder = user_path(run)
    league, lead = saved_standings(_population(folder, "a pool"), folder)
    rows = league.standings(lead, league.ratings(), np.flatnonzero(league.frozen))
    by_name = {row.pop("player"): row for row in rows}
    members = []
    for name in league.names[league.frozen].tolist():
        try:
            about = checkpoints.read(folder / MEMBERS / name, [ABOUT]).parts[ABOUT]
        except checkpoints.DamagedError as error:
            log.warning("%s Only its standing is listed.", error)
            about = {}
        members.append(dict.fromkeys(_ATTRIBUTES) | {"name": name} | about | by_name[name])
    return members


def matches(run: str | os.PathLike[str]) -> list[State]:
    """A league's most recent matches, the oldest first, as of the run's latest checkpoint."""
    population = _population(user_path(run), "matches")
    if "matches" not in population:  # It was saved before leagues had a ledger.
        return []
    return Ledger.from_state(population["matches"]).entries(saved_standings(population)[0].names)


def _folder(run: Path, name: str) -> Path | None:
    folder = run / MEMBERS / name
    is_plain_name = name.replace("-", "_").isidentifier()
    return folder if is_plain_name and checkpoints.is_checkpoint(folder) else None


def _population(run: Path, wanted: str) -> State:
    record = peek_record(run) if is_run(run) else None
    if not (record.league if record else (run / MEMBERS).is_dir()):
        raise UsageError(f"{run} is not the run of a league, so it lacks {wanted}.")
    if (found := checkpoints_of(run).read(["trainer"])) is None:
        raise UsageError(f"The run {run} has no checkpoint yet. Let it train for longer.")
    population: State = found.parts["trainer"]["learner"]["population"]
    return population


def _warn_of_unrated(run: Path, league: LeagueStandings, members: Array, shares: Array) -> None:
    games = league.payoffs.record(members[shares[members] == 0], np.flatnonzero(shares)).games
    if unrated := int((games < FEW_GAMES).any(axis=1).sum()):
        log.warning(
            "The Nash mixture leaves out %d members that have yet to play it. They will when the "
            "run ends, or now with `randori resume %s --steps 1`.",
            unrated,
            run,
        )


def _nash_mixture(run: Path, league: LeagueStandings) -> State:
    """The saved state of the Nash mixture.

    A mixture can hold only agents, so where a script has a share it is solved without scripts.
    """
    rated_members = league.field()
    shares = league.nash
    is_agent = np.array(
        [checkpoints.holds(run / MEMBERS / n, AGENT) for n in league.names[rated_members]]
    )
    if not is_agent.any():
        raise UsageError(f"The league in {run} has no snapshots yet. Let it train for longer.")
    final = final_ratings.read(run, league)
    if final is not None and final.agents_nash.any():
        shares = final.agents_nash
    else:
        if shares[rated_members[is_agent]].sum() < 1 - 1e-9:
            shares = league.equilibrium(rated_members[is_agent])
        _warn_of_unrated(run, league, rated_members[is_agent], shares)
    return _mixture(run, league, shares)


def _mixture(run: Path, league: LeagueStandings, shares: Array) -> State:
    members = [read(run, name) for name in league.names[shares > 0]]
    return {
        "kind": Mixture.kind,
        "members": [each.agent for each in members],
        "shares": shares[shares > 0].tolist(),
        "greedy": [each.greedy for each in members],
    }
