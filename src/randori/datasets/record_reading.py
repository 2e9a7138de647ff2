"""Game records: lots of rows to extract, and the frames that come of them."""

import functools
import itertools
import logging
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np

from randori.base.errors import UsageError
from randori.base.types import Array
from randori.datasets import tables
from randori.datasets.cells import DRAW, CellReader, Converter, Habits, Replay, team_of
from randori.datasets.harvest import (
    LOT_BYTES,
    BadReplayError,
    Harvest,
    Problem,
    is_held_out,
    winners_by,
)
from randori.datasets.replaying import fingerprints, has_chance, replay, require_replayable
from randori.envs.shape import Env, Layout
from randori.experience.data_settings import Extraction
from randori.experience.frames import frame_type, joined

_DIFFERENT = (
    "its replay fails its `check`. Use the environment and arguments that recorded it. If its luck "
    "does not all come from its seed, record a Minari dataset"
)
_MOST_ROWS = 1000  # In a lot.

log = logging.getLogger(__name__)


class RecordLot(NamedTuple):
    """Rows of one file. The first is episode number `first` of all the data."""

    file: str
    first: int
    rows: list[tables.Row]
    zero_is_draw: bool

    @property
    def episodes(self) -> int:
        """How many it holds."""
        return len(self.rows)


def lots_of(path: Path, first: int, layout: Layout, options: Extraction) -> Iterator[RecordLot]:
    """The rows of the file at `path`, cut where a lot would have about `LOT_BYTES` of frames."""
    rows = functools.partial(tables.rows_of, path, tables.Headings(options.columns))
    habits = Habits.of(row.cells for row in itertools.islice(rows(), tables.GLANCE))
    _heed(habits, path, layout.seats, options)
    most = LOT_BYTES / max(frame_type(group).itemsize for group in layout.groups)
    lot: list[tables.Row] = []
    frames = 0
    for row in rows():
        if frames >= most or len(lot) == _MOST_ROWS:
            yield RecordLot(str(path), first, lot, habits.zero_is_draw)
            first, lot, frames = first + len(lot), [], 0
        lot.append(row)
        frames += len(str(row.cells.get("moves"))) // 2
    if lot:
        yield RecordLot(str(path), first, lot, habits.zero_is_draw)


def _heed(habits: Habits, path: Path, seats: int, options: Extraction) -> None:
    for role in habits.roles:
        if (seat := role.partition("_")[2]).isdecimal() and int(seat) >= seats:
            raise UsageError(
                f"{path} has a column for `{role}`, but the seats are 0 to {seats - 1}. Give every "
                "seat its column, or count them from 0."
            )
    if seats > 1 and str(seats) in habits.winners and "0" not in habits.winners:
        raise UsageError(f"{path} counts its winners from 1. Count seats from 0, or give results.")
    if habits.rounded and not options.converters:
        raise UsageError(
            f"In {path}, every long game has only zeros after move 15, so a spreadsheet has "
            "rounded them. Load the original again, with that column as text."
        )
    if habits.unzeroed and not (options.moves_from or options.converters):
        log.warning(
            "No game in %s begins with 0. Set `moves_from` if moves are numbered from 1, and check "
            "that no spreadsheet has dropped leading zeros.",
            path,
        )
    needed = {"rating": options.rating_weights, "version": options.converters.keys() - {"*"}}
    stems = {role.partition("_")[0] for role in habits.roles}
    for role in (role for role in needed if needed[role] and role not in stems):
        log.warning(
            "No row in %s has a %s. Name its column in `columns`, if it has one.", path, role
        )


class Replayer:
    """Turns lots into frames, by playing them through `env`. Its `layout` may have teams."""

    def __init__(
        self, env: Env, layout: Layout, options: Extraction, converters: Mapping[str, Converter]
    ) -> None:
        require_replayable(env)
        self._env, self._options, self._needs_seeds = env, options, has_chance(env)
        self._layout, self._reader = layout, CellReader(layout, options, converters)
        self._teams = [team_of(layout, seat) for seat in range(layout.seats)]

    def __call__(self, lot: RecordLot) -> Harvest:
        """The frames of its good rows, and a problem for each of the others."""
        games: dict[int, Replay] = {}
        faults: dict[int, str] = {}
        for place, row in enumerate(lot.rows):
            try:
                games[place] = self._read(row, lot.zero_is_draw)
            except BadReplayError as error:
                garbled = "\N{REPLACEMENT CHARACTER}" in str(error)
                faults[place] = f"{error}. {tables.NOT_UTF8}" if garbled else str(error)
        places, size = list(games), self._env.copies
        parts = [
            self._play({place: games[place] for place in places[at : at + size]}, lot, faults)
            for at in range(0, len(places), size)
        ]
        numbers = lot.first + np.arange(len(lot.rows))
        held_out = is_held_out(numbers, self._options.validation_share)
        for place, game in games.items():
            held_out[place] = held_out[place] if game.validation is None else game.validation
        problems = [Problem(lot.file, f"row {lot.rows[p].line}", faults[p]) for p in sorted(faults)]
        frames = list(map(joined, zip(*parts, strict=True)))
        return Harvest(frames, numbers[held_out], problems)

    def _read(self, row: tables.Row, zero_is_draw: bool) -> Replay:
        if row.fault is not None:
            raise BadReplayError(row.fault)
        game = self._reader.read(row.cells, zero_is_draw)
        if game.seed is None and self._needs_seeds:
            raise BadReplayError(
                "this game has chance, so its moves need a `seed` like 0x1f, from `randori record`"
            )
        return game

    def _play(
        self, games: dict[int, Replay], lot: RecordLot, faults: dict[int, str]
    ) -> list[Array]:
        layout, places = self._layout, np.array(list(games))
        tracer, returns, over, found = replay(self._env, list(games.values()))
        winners = winners_by(returns, layout) & over[:, None]
        for copy, game in enumerate(games.values()):
            if game.winner is None or copy in found:
                continue
            said = [] if game.winner == DRAW else self._teams[game.winner]
            if not over[copy]:  # Someone resigned, or they agreed on a draw.
                winners[copy, said] = True
                tracer.conclude(np.array([copy]), np.where(winners[copy], 1, -1) * bool(said))
            elif not (winners[copy, said[0]] if said else not winners[copy].any()):
                real = next(iter(np.flatnonzero(winners[copy]).tolist()), DRAW)
                found[copy] = (
                    f"it claims {_outcome(game.winner)}, but its moves give {_outcome(real)}"
                )
        every = tracer.finish()
        checks = {c: game.check for c, game in enumerate(games.values()) if game.check is not None}
        for copy, real in zip(checks, fingerprints(every, layout, list(checks)), strict=True):
            if checks[copy] != real:
                found.setdefault(copy, _DIFFERENT)
        faults.update({int(places[copy]): why for copy, why in found.items()})
        weights = np.array([game.weights for game in games.values()])  # [replay, seat]
        weights[list(found)] = 0
        if self._options.keep_seats == "winner":
            weights *= winners
        random_steps = [(c, s) for c, game in enumerate(games.values()) for s in game.random_steps]
        kept = []
        for frames in every:
            own_weights = weights[frames["episode"], frames["seat"]]
            frames["weight"] *= own_weights
            if random_steps:
                at_random = np.array(random_steps, [("episode", "i8"), ("step", "i4")])
                own_steps = frames[["episode", "step"]].astype(at_random.dtype)
                frames["weight"][np.isin(own_steps, at_random)] = 0
            frames["episode"] = lot.first + places[frames["episode"]]
            kept.append(frames.take(np.flatnonzero(own_weights)))
        return kept


def _outcome(winner: int) -> str:
    return "a draw" if winner == DRAW else f"a win for seat {winner}"
