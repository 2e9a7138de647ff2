"""The ratings at the end of a run, with the games that they still lacked, and its best player.

They are kept beside the checkpoints, and training never reads them. So where a run is split makes
no difference to it.
"""

import contextlib
import hashlib
import logging
import shutil
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import NamedTuple, TypeAlias

import numpy as np

from randori.base.types import Array
from randori.league.payoffs import FEW_GAMES
from randori.league.robust_player import (
    MAIN_AGENT,
    Exploitability,
    RobustPlayer,
    best_in_worst_case,
    least_exploitable,
)
from randori.league.standings import LeagueStandings
from randori.maths.equilibria import nash_mixture
from randori.storage import checkpoints

Play: TypeAlias = Callable[[Array], Iterable[Array]]  # From pairs [pair, 2] to their outcomes.
_FOLDER = _PART = "ratings"
_ANY_NAME = "[0-9a-f]" * 16

log = logging.getLogger(__name__)


class FinalRatings(NamedTuple):
    """A league's standings with those games in it."""

    standings: LeagueStandings
    agents_nash: Array  # [player] the mixture among the members that are not scripts
    robust: RobustPlayer | None  # What the run loads as. Early runs chose none.


def rate(
    standings: LeagueStandings,
    lead: int,
    members: list[int],
    agents: list[int],
    play: Play,
    exploitability: Exploitability | None,
) -> FinalRatings:
    """Solve the mixtures of `members` and of the `agents` among them, on a copy of `standings`.

    The main agent, `lead`, plays every member afresh. Without `exploitability` it is the best.
    """
    standings = LeagueStandings.from_state(standings.state())
    standings.nash = agents_nash = _double_oracle(standings, members, play)
    if not set(np.flatnonzero(standings.nash).tolist()) <= set(agents):
        agents_nash = _double_oracle(standings, agents, play)
    standings.payoffs.erase(lead, among=np.array(members, int))
    _play_missing(standings, np.array(members, int), np.array([lead]), play)
    own = sorted(each for each in agents if standings.is_of(lead)[each])
    robust = RobustPlayer.main(standings, lead)
    if exploitability is not None and own:
        robust = least_exploitable(standings, lead, own, agents_nash, exploitability) or robust
    if exploitability is not None and own and not robust.exploitabilities:
        past_selves = _double_oracle(standings, own, play)
        _play_missing(standings, np.array(members), np.flatnonzero(past_selves), play)
        robust = best_in_worst_case(standings, lead, past_selves, np.array(members))
    return FinalRatings(standings, agents_nash, robust)


def _play_missing(standings: LeagueStandings, some: Array, others: Array, play: Play) -> None:
    """Play the pairs of `some` and `others` that have too few games."""
    rows, columns = np.nonzero(standings.payoffs.record(some, others).games < FEW_GAMES)
    pairs = np.unique(np.sort(np.column_stack([some[rows], others[columns]])), axis=0)
    for games in play(pairs[pairs[:, 0] != pairs[:, 1]]):
        standings.payoffs.add(games)


def _double_oracle(standings: LeagueStandings, members: list[int], play: Play) -> Array:
    """A mixture [player] that none of `members` beats (McMahan et al., 2003).

    It is solved among a few candidates, whom the best response then joins. So only the pairs with
    a candidate in them need games.
    """
    shares, everyone = np.zeros(len(standings.names)), np.array(members)
    if not members:
        return shares
    chosen = np.flatnonzero(standings.nash[everyone]).tolist() or [0]  # Indices into `everyone`.
    while True:
        candidates = everyone[chosen]
        _play_missing(standings, everyone, candidates, play)
        margins = standings.payoffs.record(everyone, candidates).margins
        shares[candidates] = nash_mixture(margins[chosen]) if len(chosen) > 1 else 1
        gains = margins @ shares[candidates]
        gains[chosen] = 0
        if gains.max() <= 0:
            return shares
        chosen.append(int(gains.argmax()))


def read(run: Path, standings: LeagueStandings) -> FinalRatings | None:
    """The final ratings that `run` has for the league's own `standings`, if it ended with them."""
    if not (folder := _folder(run, standings)).exists():
        return None
    try:
        state = checkpoints.read(folder, [_PART]).parts[_PART]
    except checkpoints.DamagedError as error:
        log.warning("%s Skipping it.", error)
        return None
    robust = RobustPlayer(**state["robust"]) if "robust" in state else None
    return FinalRatings(LeagueStandings.from_state(state["ladder"]), state["agents_nash"], robust)


def may_choose_mixture(run: Path) -> bool:
    """Whether `run` has final ratings that chose a mixture, though they may be out of date."""
    for folder in (run / _FOLDER).glob(_ANY_NAME):
        with contextlib.suppress(checkpoints.DamagedError):
            robust = checkpoints.read(folder, [_PART]).parts[_PART].get("robust")
            if robust and robust["kind"] != MAIN_AGENT:
                return True
    return False


def write(run: Path, standings: LeagueStandings, ratings: FinalRatings) -> None:
    """Keep `ratings` for the league's own `standings`, in place of any earlier ones."""
    for earlier in (run / _FOLDER).glob(_ANY_NAME):
        shutil.rmtree(earlier, ignore_errors=True)
    state = {"ladder": ratings.standings.state(), "agents_nash": ratings.agents_nash}
    if ratings.robust is not None:
        state["robust"] = ratings.robust._asdict()
    checkpoints.write(_folder(run, standings), {_PART: state})


def _folder(run: Path, standings: LeagueStandings) -> Path:
    """The ratings' folder. It is named for the standings, so no other checkpoint can claim it."""
    digest = hashlib.sha256(
        f"{standings.names.tolist()} {standings.rated} {standings.by_returns}".encode()
    )
    for array in (standings.payoffs.pairs, standings.payoffs.sums, standings.nash):
        digest.update(array.tobytes())
    return run / _FOLDER / digest.hexdigest()[:16]
