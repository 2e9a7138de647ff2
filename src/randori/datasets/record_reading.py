"""Game records: lots of rows to extract, and the frames that come of them."""

import functools
import logging
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np

from randori.base.errors import UsageError, error_context
from randori.base.types import Array
from randori.datasets import tables
from randori.datasets.cells import DRAW, CellReader, Converter, GameRecord, team_of, word_of
from randori.datasets.chunks import (
    LOT_BYTES,
    BadReplayError,
    ExtractedChunk,
    Problem,
    is_held_out,
    winners_by,
)
from randori.datasets.frames import frame_type, joined
from randori.datasets.replaying import fingerprints, has_chance, replay, require_replayable
from randori.datasets.settings import ExtractionSettings
from randori.envs.env import Env, EnvSpec

_DIFFERENT = (
    "its replay fails its `check`. Use the environment and arguments that recorded it. If its luck "
    "does not all come from its seed, record a Minari dataset"
)
_MAX_ROWS = 1000  # In a lot.

log = logging.getLogger(__name__)


class RecordChunk(NamedTuple):
    """Rows of one file. The first is episode number `first` of all the data."""

    file: str
    first: int
    rows: list[tables.Row]
    draw: str  # The score of a draw in that file, if it is needed and the file shows it.

    @property
    def episodes(self) -> int:
        """How many it holds."""
        return len(self.rows)


def chunks_of(
    path: Path, first: int, layout: EnvSpec, options: ExtractionSettings
) -> Iterator[RecordChunk]:
    """The rows of the file at `path`, cut where a lot would have about `LOT_BYTES` of frames."""
    rows = functools.partial(tables.rows_of, path, tables.Headings(options.columns, layout.seats))
    if not options.converters:
        _check_plain_numbers(rows(), path, options)
    most = LOT_BYTES / max(frame_type(group).itemsize for group in layout.groups)
    lot: list[tables.Row] = []
    frames, draw, roles = 0, None, set[str]()
    for row in rows():
        if frames >= most or len(lot) == _MAX_ROWS:
            yield RecordChunk(str(path), first, lot, draw or "")
            first, lot, frames = first + len(lot), [], 0
        if draw is None and word_of(row.cells.get("result")) == "0":
            scores = {word_of(each.cells.get("result")) for each in rows()} & {"-1", "0.5"}
            draw = "0" if scores == {"-1"} else "0.5" if scores == {"0.5"} else ""
        lot.append(row)
        roles.update(row.cells)
        frames += len(str(row.cells.get("moves"))) // 2
    needed = {"rating": options.rating_weights, "version": options.converters.keys() - {"*"}}
    for role in {role for role in needed if needed[role]} - {r.partition("_")[0] for r in roles}:
        log.warning("No row in %s has a %s. Name its column in `columns`.", path, role)
    if lot:
        yield RecordChunk(str(path), first, lot, draw or "")


def _check_plain_numbers(
    rows: Iterable[tables.Row], path: Path, options: ExtractionSettings
) -> None:
    """Refuse a column of moves that has only plain numbers, if they may be anything else."""
    starts, longest, rounded = list[str](), 0, list[bool]()
    for row in rows:
        moves = str(row.cells.get("moves", ""))
        if "check" in row.cells or any(mark in moves for mark in " ,;-["):
            return
        if moves.isdecimal():
            starts.append(moves[0])
            longest = max(longest, len(moves))
            if len(moves) > 17:
                rounded.append(not moves[15:].strip("0"))
    if 0 < longest <= 3 and "moves" not in options.columns:
        raise UsageError(
            f"In {path}, the moves of every game are one small number, which may be their count or "
            "only the first. Put each game's moves in one cell, and name that column with --set "
            "columns.moves=HEADING, even if it is this one."
        )
    if len(rounded) > 2 and all(rounded):
        raise UsageError(
            f"In {path}, every long game has only zeros after move 15, so a spreadsheet has "
            "rounded them. Load the original again, with that column as text."
        )
    if len(starts) > 50 and "0" not in starts and not options.moves_from:
        log.warning(
            "No game in %s begins with 0. Set `moves_from` if moves are numbered from 1, and check "
            "that no spreadsheet has dropped leading zeros.",
            path,
        )


class Replayer:
    """Turns lots into frames, by playing them through `env`. Its `layout` may have teams."""

    def __init__(
        self,
        env: Env,
        layout: EnvSpec,
        options: ExtractionSettings,
        converters: Mapping[str, Converter],
    ) -> None:
        require_replayable(env)
        self._env, self._options, self._needs_seeds = env, options, has_chance(env)
        self._layout, self._reader = layout, CellReader(layout, options, converters)

    def __call__(self, lot: RecordChunk) -> ExtractedChunk:
        """The frames of its good rows, and a problem for each of the others."""
        games: dict[int, GameRecord] = {}
        faults: dict[int, str] = {}
        for place, row in enumerate(lot.rows):
            try:
                games[place] = self._read(row)
            except BadReplayError as error:
                faults[place] = str(error)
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
        return ExtractedChunk(frames, numbers[held_out], problems)

    def _read(self, row: tables.Row) -> GameRecord:
        if row.fault is not None:
            raise BadReplayError(row.fault)
        game = self._reader.read(row.cells)
        if game.seed is None and self._needs_seeds:
            raise BadReplayError(
                "this game has chance, so its moves need a `seed` like 0x1f, from `randori record`"
            )
        return game

    def _play(
        self, games: dict[int, GameRecord], lot: RecordChunk, faults: dict[int, str]
    ) -> list[Array]:
        layout, places = self._layout, np.array(list(games))
        tracer, returns, over, first, found = replay(self._env, list(games.values()))
        winners = winners_by(returns, layout) & over[:, None]
        for copy, game in enumerate(games.values()):
            if not (game.winner or game.result) or copy in found:
                continue
            try:
                with error_context(f"{lot.file}, row {lot.rows[places[copy]].line}"):
                    said = self._reader.winners(game, int(first[copy]), lot.draw, over[copy])
            except BadReplayError as error:
                found[copy] = str(error)
                continue
            won, side = np.flatnonzero(winners[copy]).tolist() or [DRAW], max(said)
            if over[copy] and said.isdisjoint(won):
                found[copy] = f"it claims {_outcome(side)}, but its moves give {_outcome(won[0])}"
            elif not over[copy]:  # Someone resigned, or they agreed on a draw.
                team = [] if side == DRAW else team_of(layout, side)
                winners[copy, team] = True
                tracer.conclude(np.array([copy]), np.where(winners[copy], 1, -1) * bool(team))
        every = tracer.finish()
        checks = {c: game.check for c, game in enumerate(games.values()) if game.check is not None}
        for copy, real in zip(checks, fingerprints(every, layout, list(checks)), strict=True):
            if checks[copy] != real:
                found.setdefault(copy, _DIFFERENT)
        faults.update({int(places[copy]): why for copy, why in found.items()})
        weights = np.array([game.weights for game in games.values()])  # [replay, seat]
        in_order_of_play = [game.seed is None for game in games.values()]
        for copy in np.flatnonzero(first * in_order_of_play).tolist():
            weights[copy] = np.roll(weights[copy], first[copy])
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
