"""What a league's run holds besides its main agent: members, lineages and standings."""

import logging
from pathlib import Path
from typing import NamedTuple

import numpy as np

from randori.agents import mixture
from randori.base.errors import UsageError, unknown
from randori.base.types import Array, State
from randori.league import final_ratings
from randori.league.lineage_config import BEST, NASH
from randori.league.payoffs import COLUMNS, FEW_GAMES
from randori.league.pool import ABOUT, AGENT, OPTIMISER
from randori.league.population import saved_ladder
from randori.league.standings import LeagueStandings
from randori.storage import checkpoints
from randori.storage.run import MEMBERS, checkpoints_of, is_run, peek_record

log = logging.getLogger(__name__)


class Member(NamedTuple):
    """An agent's state, or else the name of a script."""

    agent: State | None
    script: str | None = None
    greedy: bool = False


def read(run: Path, name: str) -> Member:
    """What `RUN#name` stands for."""
    if (folder := _folder(run, name)) is not None:
        about = checkpoints.read(folder, [ABOUT]).parts[ABOUT]
        if not checkpoints.holds(folder, AGENT):
            record = peek_record(run)  # It has the script's latest place.
            named = record.settings.get("outsiders", {}) if record else {}
            return Member(None, named.get(name, about["parent"]))
        return Member(checkpoints.read(folder, [AGENT]).parts[AGENT], None, about["greedy"])
    population = _population(run, f"the member {name!r}")
    ladder, _ = saved_ladder(population)
    if name in population["lineages"]:
        return Member(population["lineages"][name]["progress"]["weights"])
    if name == NASH:
        return Member(_nash_mixture(run, ladder))
    if name in ladder.names:
        raise UsageError(f"The folder {run / MEMBERS / name} has gone. Restore it from a backup.")
    advice = f"See `randori standings`, or the folders in {run / MEMBERS}."
    raise unknown("member", name, [*ladder.names.tolist(), BEST, NASH], advice)


def optimiser(run: Path, name: str | None) -> State:
    """A member's optimiser, if that was kept."""
    folder = _folder(run, name) if name else run
    kept = folder is not None and checkpoints.holds(folder, OPTIMISER)
    return checkpoints.read(folder, [OPTIMISER]).parts[OPTIMISER] if folder and kept else {}


def standings(run: Path) -> State:
    """As of the run's latest checkpoint: the rated players, and the whole table of payoffs."""
    population = _population(run, "standings")
    ladder, lead = saved_ladder(population, run)
    payoffs = []
    for pair, sums in zip(ladder.names[ladder.payoffs.pairs], ladder.payoffs.sums, strict=True):
        means = sums[3:5] / sums[:3].sum()
        outcomes = dict(zip(COLUMNS[:3], sums[:3].tolist(), strict=True))
        payoffs.append({"sides": pair.tolist(), **outcomes, "return_means": means.tolist()})
    rated = ladder.standings(lead, ladder.ratings())
    return {"members": int(ladder.frozen.sum()), "standings": rated, "payoffs": payoffs}


def _folder(run: Path, name: str) -> Path | None:
    folder = run / MEMBERS / name
    plain = name.replace("-", "_").isidentifier()
    return folder if plain and checkpoints.is_checkpoint(folder) else None


def _population(run: Path, wanted: str) -> State:
    record = peek_record(run) if is_run(run) else None
    if not (record.league if record else (run / MEMBERS).is_dir()):
        raise UsageError(f"{run} is not the run of a league, so it lacks {wanted}.")
    if (found := checkpoints_of(run).read(["trainer"])) is None:
        raise UsageError(f"The run {run} has no checkpoint yet. Let it train for longer.")
    population: State = found.parts["trainer"]["learner"]["population"]
    return population


def _warn_of_unrated(run: Path, ladder: LeagueStandings, members: Array, shares: Array) -> None:
    games = ladder.payoffs.record(members[shares[members] == 0], np.flatnonzero(shares)).games
    if unrated := int((games < FEW_GAMES).any(axis=1).sum()):
        log.warning(
            "The Nash mixture leaves out %d members that have yet to play it. They will when the "
            "run ends, or now with `randori resume %s --steps 1`.",
            *(unrated, run),
        )


def _nash_mixture(run: Path, ladder: LeagueStandings) -> State:
    """An agent can hold only agents, so where a script has a share it is solved without them."""
    field, shares = ladder.field(), ladder.nash
    agents = np.array([checkpoints.holds(run / MEMBERS / n, AGENT) for n in ladder.names[field]])
    if not agents.any():
        raise UsageError(
            f"The league in {run} has yet to freeze an agent. Let it train for longer."
        )
    final = final_ratings.read(run, ladder)
    if final is not None and final.agents_nash.any():
        shares = final.agents_nash
    else:
        if shares[field[agents]].sum() < 1 - 1e-9:
            shares = ladder.equilibrium(field[agents])
        _warn_of_unrated(run, ladder, field[agents], shares)
    members = [read(run, name) for name in ladder.names[shares > 0]]
    return {
        "kind": mixture.KIND,
        "members": [each.agent for each in members],
        "shares": shares[shares > 0].tolist(),
        "greedy": [each.greedy for each in members],
    }
