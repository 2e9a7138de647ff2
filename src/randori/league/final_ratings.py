"""The ratings at the end of a run, with the games that the Nash mixture still lacked.

They are kept beside the checkpoints, and training never reads them. So where a run is split makes
no difference to it.
"""

import hashlib
import logging
import shutil
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import NamedTuple, TypeAlias

import numpy as np

from randori.base.types import Array
from randori.league.payoffs import FEW_GAMES
from randori.league.standings import LeagueStandings
from randori.maths.equilibria import nash_mixture
from randori.storage import checkpoints

Play: TypeAlias = Callable[[Array], Iterable[Array]]  # From pairs [pair, 2] to their `OUTCOME`s.
_FOLDER = _PART = "ratings"

log = logging.getLogger(__name__)


class FinalRatings(NamedTuple):
    """A league's standings with those games in it."""

    standings: LeagueStandings
    agents_nash: Array  # [player] the mixture among the members that are not scripts


def rate(
    standings: LeagueStandings, members: list[int], agents: list[int], play: Play
) -> FinalRatings:
    """Solve the mixtures of `members` and of the `agents` among them, on a copy of `standings`."""
    standings = LeagueStandings.from_state(standings.state())
    standings.nash = _double_oracle(standings, members, play)
    if set(np.flatnonzero(standings.nash).tolist()) <= set(agents):
        return FinalRatings(standings, standings.nash)
    return FinalRatings(standings, _double_oracle(standings, agents, play))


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
        rows, columns = np.nonzero(standings.payoffs.record(everyone, candidates).games < FEW_GAMES)
        pairs = np.unique(np.sort(np.column_stack([everyone[rows], candidates[columns]])), axis=0)
        for games in play(pairs[pairs[:, 0] != pairs[:, 1]]):
            standings.payoffs.add(games)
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
    return FinalRatings(LeagueStandings.from_state(state["ladder"]), state["agents_nash"])


def write(run: Path, standings: LeagueStandings, ratings: FinalRatings) -> None:
    """Keep `ratings` for the league's own `standings`, in place of any earlier ones."""
    for earlier in (run / _FOLDER).glob("[0-9a-f]" * 16):
        shutil.rmtree(earlier, ignore_errors=True)
    state = {"ladder": ratings.standings.state(), "agents_nash": ratings.agents_nash}
    checkpoints.write(_folder(run, standings), {_PART: state})


def _folder(run: Path, standings: LeagueStandings) -> Path:
    """The ratings' folder. It is named for the standings, so no other checkpoint can claim it."""
    digest = hashlib.sha256(
        f"{standings.names.tolist()} {standings.rated} {standings.by_returns}".encode()
    )
    for array in (standings.payoffs.pairs, standings.payoffs.sums, standings.nash):
        digest.update(array.tobytes())
    return run / _FOLDER / digest.hexdigest()[:16]
