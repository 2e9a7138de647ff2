"""A league as of a checkpoint: who beats whom, and who came from whom."""

import contextlib
from pathlib import Path
from typing import NamedTuple

import numpy as np

from randori.base.text import shown
from randori.base.types import State
from randori.league.payoffs import FEW_GAMES
from randori.league.pool import ABOUT
from randori.league.population import saved_ladder
from randori.league.standings import LeagueStandings
from randori.reporting.charts import COLOURS, WIDTH, Axis
from randori.storage import checkpoints
from randori.storage.run import MEMBERS

_MAX_RATED, MAX_MEMBERS = 40, 400  # Players in the standings, and in the family tree.
LANE = 44


class Payoff(NamedTuple):
    """How one player has done against another."""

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


class League(NamedTuple):
    """What the page shows of one."""

    members: int
    standings: list[State]
    players: list[str]  # The strongest first.
    payoffs: list[list[Payoff | None]]  # [row][column]
    lanes: list[str]
    nodes: list[Node]
    ticks: list[tuple[int, str]]


def read_league(run: Path, population: State) -> League:
    """From the `population` in a checkpoint of `run`."""
    ladder, lead = saved_ladder(population, run)
    standings = ladder.standings(lead, ladder.ratings())[:_MAX_RATED]
    players, payoffs = _payoffs(ladder, [row["player"] for row in standings])
    lanes, pool = list(population["lineages"]), ladder.names[ladder.frozen].tolist()
    abouts = [each for each in _abouts(run, pool[-MAX_MEMBERS:]) if each["lineage"] in lanes]
    axis = Axis(0, population["steps"], WIDTH)
    nodes = _family(abouts, lanes, axis, {row["player"]: row["elo"] for row in standings})
    return League(len(pool), standings, players, payoffs, lanes, nodes, axis.ticks())


def _payoffs(
    ladder: LeagueStandings, rated: list[str]
) -> tuple[list[str], list[list[Payoff | None]]]:
    """Those of `rated` that have met any of the others, and their table."""
    numbers = np.array([ladder.names.tolist().index(name) for name in rated])
    record = ladder.payoffs.record(numbers, numbers)
    rates = record.win_rates(ladder.by_returns)
    met = (record.games >= FEW_GAMES) & ~np.eye(len(rated), dtype=bool)
    kept = np.flatnonzero(met.any(axis=1)).tolist()
    table = [
        [Payoff(rates[a, b].item(), record.games[a, b].item()) if met[a, b] else None for b in kept]
        for a in kept
    ]
    return [rated[each] for each in kept], table


def _abouts(run: Path, names: list[str]) -> list[State]:
    found = []
    for name in names:
        with contextlib.suppress(checkpoints.DamagedError):  # The league goes on without it too.
            found.append(checkpoints.read(run / MEMBERS / name, [ABOUT]).parts[ABOUT])
    return found


def _family(abouts: list[State], lanes: list[str], axis: Axis, elos: State) -> list[Node]:
    places: dict[str, tuple[int, int]] = {}
    settings: dict[str, State] = {}  # Of each lineage's last member.
    labelled = dict.fromkeys(lanes, -WIDTH)
    nodes = []
    for about in abouts:
        name, lineage, parent = about["name"], about["lineage"], about["parent"]
        lane = lanes.index(lineage)
        x, y = int(axis(about["league_steps"])), LANE * lane + LANE // 2
        lines = [name, f"from {parent or 'fresh weights'}", f"after {about['steps']:,} own steps"]
        lines += [f"Elo {elos[name]:.0f}"] if elos.get(name) is not None else []
        own: State = about["settings"]
        before, settings[lineage] = settings.get(lineage, own), own
        changed = (item for item in own.items() if before.get(item[0]) != item[1])
        lines += [f"{key} = {shown(value)}" for key, value in changed][:8]
        # A reset to the main agent is from it as it then was, which its last member stands for.
        edge = "M{} {}L{} {}".format(*places[parent], x, y) if parent in places else ""
        places[name] = places[lineage] = x, y
        has_room = x - labelled[lineage] >= 22
        labelled[lineage] = x if has_room else labelled[lineage]
        label = name.rpartition("-")[2] * has_room
        is_fresh = parent is None or not parent.startswith(f"{lineage}-")
        nodes.append(Node(x, y, lane % COLOURS, is_fresh, lines, edge, label))
    return nodes
