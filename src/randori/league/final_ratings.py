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
    """A league's ladder with those games in it."""

    ladder: LeagueStandings
    agents_nash: Array  # [player] the mixture among the members that are not scripts


def rate(
    ladder: LeagueStandings, members: list[int], agents: list[int], play: Play
) -> FinalRatings:
    """Solve the mixtures of `members` and of the `agents` among them, on a copy of `ladder`."""
    ladder = LeagueStandings.from_state(ladder.state())
    ladder.nash = _double_oracle(ladder, members, play)
    if set(np.flatnonzero(ladder.nash).tolist()) <= set(agents):
        return FinalRatings(ladder, ladder.nash)
    return FinalRatings(ladder, _double_oracle(ladder, agents, play))


def _double_oracle(ladder: LeagueStandings, members: list[int], play: Play) -> Array:
    """A mixture [player] that none of `members` beats (McMahan et al., 2003).

    It is solved among a few candidates, whom the best response then joins. So only the pairs with
    a candidate in them need games.
    """
    shares, everyone = np.zeros(len(ladder.names)), np.array(members)
    if not members:
        return shares
    chosen = np.flatnonzero(ladder.nash[everyone]).tolist() or [0]  # Indices into `everyone`.
    while True:
        candidates = everyone[chosen]
        rows, columns = np.nonzero(ladder.payoffs.record(everyone, candidates).games < FEW_GAMES)
        pairs = np.unique(np.sort(np.column_stack([everyone[rows], candidates[columns]])), axis=0)
        for games in play(pairs[pairs[:, 0] != pairs[:, 1]]):
            ladder.payoffs.add(games)
        margins = ladder.payoffs.record(everyone, candidates).margins
        shares[candidates] = nash_mixture(margins[chosen]) if len(chosen) > 1 else 1
        gains = margins @ shares[candidates]
        gains[chosen] = 0
        if gains.max() <= 0:
            return shares
        chosen.append(int(gains.argmax()))


def read(run: Path, ladder: LeagueStandings) -> FinalRatings | None:
    """Those that `run` has for the league's own `ladder`, if it ended with that one."""
    if not (folder := _folder(run, ladder)).exists():
        return None
    try:
        state = checkpoints.read(folder, [_PART]).parts[_PART]
    except checkpoints.DamagedError as error:
        log.warning("%s Passing over it.", error)
        return None
    return FinalRatings(LeagueStandings.from_state(state["ladder"]), state["agents_nash"])


def write(run: Path, ladder: LeagueStandings, ratings: FinalRatings) -> None:
    """Keep `ratings` for the league's own `ladder`, in place of any earlier ones."""
    for earlier in (run / _FOLDER).glob("[0-9a-f]" * 16):
        shutil.rmtree(earlier, ignore_errors=True)
    state = {"ladder": ratings.ladder.state(), "agents_nash": ratings.agents_nash}
    checkpoints.write(_folder(run, ladder), {_PART: state})


def _folder(run: Path, ladder: LeagueStandings) -> Path:
    """It is named for the ladder's content, so that no other checkpoint can take it for its own."""
    digest = hashlib.sha256(f"{ladder.names.tolist()} {ladder.rated} {ladder.by_returns}".encode())
    for array in (ladder.payoffs.pairs, ladder.payoffs.sums, ladder.nash):
        digest.update(array.tobytes())
    return run / _FOLDER / digest.hexdigest()[:16]
