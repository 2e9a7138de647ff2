"""A league's standings, payoff matrix and family tree, as of a checkpoint."""

import contextlib
from pathlib import Path
from typing import NamedTuple

import numpy as np

from randori.base.text import shown
from randori.base.types import State
from randori.league.matchmaking import EXPLOITERS
from randori.league.payoffs import FEW_GAMES
from randori.league.pool import ABOUT
from randori.league.population import saved_standings
from randori.league.roles import WEAKNESS
from randori.league.standings import LeagueStandings
from randori.reporting.charts import COLOURS, WIDTH, Axis
from randori.storage import checkpoints
from randori.storage.run import MEMBERS

_MAX_RATED, MAX_MEMBERS = 40, 400  # Players in the standings, and in the family tree.
LANE_HEIGHT = 44  # Of each lineage's row in the family tree.
_LABEL_WIDTH = 22


class Payoff(NamedTuple):
    """One player's results against another."""

    win_rate: float
    games: float


class Node(NamedTuple):
    """A member in the family tree."""

    x: int
    y: int
    colour: int
    is_fresh: bool  # Whether it began anew, and not as its lineage's last member.
    lines: list[str]
    edge: str  # An SVG path from its parent.
    label: str  # Its number, if there is room.


class Finding(NamedTuple):
    """What an exploiter had found when it was frozen, and whether that still works."""

    member: str
    league_steps: int
    win_rate: float  # Against its targets, then.
    win_rate_now: float | None  # Against the main agent.
    is_weakness: bool


class League(NamedTuple):
    """The parts of a league that the page shows."""

    members: int
    standings: list[State]
    players: list[str]  # The strongest first.
    payoffs: list[list[Payoff | None]]  # [row][column]
    lineages: list[str]
    nodes: list[Node]
    ticks: list[tuple[int, str]]
    worst_win_rate: float | None  # The main agent's, against its past selves.
    findings: list[Finding]  # The newest first.


def read_league(run: Path, population: State) -> League:
    """The league whose `population` is in a checkpoint of `run`."""
    league_standings, lead = saved_standings(population, run)
    standings = league_standings.standings(lead, league_standings.ratings())[:_MAX_RATED]
    players, payoffs = _payoffs(league_standings, [row["player"] for row in standings])
    lineages = list(population["lineages"])
    pool = league_standings.names[league_standings.frozen].tolist()
    members = [
        each for each in _read_members(run, pool[-MAX_MEMBERS:]) if each["lineage"] in lineages
    ]
    axis = Axis(0, population["steps"], WIDTH)
    nodes = _family_tree(members, lineages, axis, {row["player"]: row["elo"] for row in standings})
    worst = league_standings.worst_against_past_selves(lead)
    findings = _findings(members, standings)
    return League(
        len(pool), standings, players, payoffs, lineages, nodes, axis.ticks(), worst, findings
    )


def _findings(members: list[State], standings: list[State]) -> list[Finding]:
    now = {row["player"]: row["main_win_rate"] for row in standings}
    return [
        Finding(
            member=each["name"],
            league_steps=each["league_steps"],
            win_rate=each["win_rate"],
            win_rate_now=None if now.get(each["name"]) is None else 1 - now[each["name"]],
            is_weakness=each["win_rate"] >= WEAKNESS,
        )
        for each in reversed(members)
        if each["role"] in EXPLOITERS and each.get("win_rate") is not None
    ][:_MAX_RATED]


def _payoffs(
    league_standings: LeagueStandings, rated: list[str]
) -> tuple[list[str], list[list[Payoff | None]]]:
    """Those of `rated` that have met any of the others, and their table."""
    indices = np.array([league_standings.names.tolist().index(name) for name in rated])
    record = league_standings.payoffs.record(indices, indices)
    rates = record.win_rates(league_standings.by_returns)
    met = (record.games >= FEW_GAMES) & ~np.eye(len(rated), dtype=bool)
    kept = np.flatnonzero(met.any(axis=1)).tolist()
    table = [
        [Payoff(rates[a, b].item(), record.games[a, b].item()) if met[a, b] else None for b in kept]
        for a in kept
    ]
    return [rated[each] for each in kept], table


def _read_members(run: Path, names: list[str]) -> list[State]:
    found = []
    for name in names:
        with contextlib.suppress(checkpoints.DamagedError):  # The league goes on without it too.
            found.append(checkpoints.read(run / MEMBERS / name, [ABOUT]).parts[ABOUT])
    return found


def _family_tree(members: list[State], lineages: list[str], axis: Axis, elos: State) -> list[Node]:
    positions: dict[str, tuple[int, int]] = {}
    settings: dict[str, State] = {}  # Of each lineage's last member.
    last_label_x = dict.fromkeys(lineages, -WIDTH)
    nodes = []
    for member in members:
        name, lineage, parent = member["name"], member["lineage"], member["parent"]
        lane = lineages.index(lineage)
        x, y = int(axis(member["league_steps"])), LANE_HEIGHT * lane + LANE_HEIGHT // 2
        lines = [name, f"from {parent or 'fresh weights'}", f"after {member['steps']:,} own steps"]
        lines += [f"Elo {elos[name]:.0f}"] if elos.get(name) is not None else []
        member_settings: State = member["settings"]
        before = settings.get(lineage, member_settings)
        settings[lineage] = member_settings
        changed = (item for item in member_settings.items() if before.get(item[0]) != item[1])
        lines += [f"{key} = {shown(value)}" for key, value in changed][:8]
        # A reset to the main agent is from it as it then was, which its last member stands for.
        edge = "M{} {}L{} {}".format(*positions[parent], x, y) if parent in positions else ""
        positions[name] = positions[lineage] = x, y
        label = ""
        if x - last_label_x[lineage] >= _LABEL_WIDTH:
            last_label_x[lineage] = x
            label = name.rpartition("-")[2]
        is_fresh = parent is None or not parent.startswith(f"{lineage}-")
        nodes.append(Node(x, y, lane % COLOURS, is_fresh, lines, edge, label))
    return nodes
