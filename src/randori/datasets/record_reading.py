"""The reading of game records: chunks of rows, and the frames that replaying them gives."""

import functools
import logging
import re
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np

from randori.base.errors import UsageError, error_context
from randori.base.types import Array
from randori.datasets import tables
from randori.datasets.cells import DRAW, CellReader, Converter, GameRecord, normalised, team_of
from randori.datasets.chunks import (
    CHUNK_BYTES,
    BadReplayError,
    ExtractedChunk,
    Problem,
    is_held_out,
    winners_by,
)
from randori.datasets.frames import concat_frames, frame_type
from randori.datasets.replaying import (
    fingerprints,
    has_chance,
    has_names,
    replay,
    require_replayable,
)
from randori.datasets.settings import ExtractionSettings
from randori.envs.env import Env, EnvSpec

_CHECK_FAILED = (
    "its replay fails its `check`. Use the environment and arguments that recorded it. "
    "If the seed does not control all of its randomness, record a Minari dataset"
)
_MAX_ROWS = 1000  # In a chunk.
_SEVERAL_NUMBERS = re.compile(r"[0-9][\s,;|'-]+[0-9]")

log = logging.getLogger(__name__)


class RecordChunk(NamedTuple):
    """Rows of one file. The first is episode number `first` of all the data."""

    file: str
    first: int
    rows: list[tables.Row]
    draw: str  # The score of a draw in that file, if it is needed and the file shows it.

    @property
    def episodes(self) -> int:
        """The number of games in the chunk."""
        return len(self.rows)


def chunks_of(
    path: Path, first: int, env_spec: EnvSpec, settings: ExtractionSettings
) -> Iterator[RecordChunk]:
    """The rows of the file at `path`, in chunks that give about `CHUNK_BYTES` of frames."""
    rows = functools.partial(
        tables.rows_of, path, tables.Headings(settings.columns, env_spec.seats)
    )
    if not settings.converters:
        _check_plain_numbers(rows(), path, settings)
    max_frames = CHUNK_BYTES / max(frame_type(group).itemsize for group in env_spec.groups)
    chunk: list[tables.Row] = []
    frames = 0  # Estimated.
    draw = None
    roles: set[str] = set()
    for row in rows():
        if frames >= max_frames or len(chunk) == _MAX_ROWS:
            yield RecordChunk(str(path), first, chunk, draw or "")
            first += len(chunk)
            chunk = []
            frames = 0
        if draw is None and normalised(row.cells.get("result")) == "0":
            # A result of 0 is a draw beside -1, and a loss beside 0.5.
            scores = {normalised(each.cells.get("result")) for each in rows()} & {"-1", "0.5"}
            draw = "0" if scores == {"-1"} else "0.5" if scores == {"0.5"} else ""
        chunk.append(row)
        roles.update(row.cells)
        frames += len(str(row.cells.get("moves"))) // 2
    needed = {"rating": settings.rating_weights, "version": settings.converters.keys() - {"*"}}
    for role in {role for role in needed if needed[role]} - {r.partition("_")[0] for r in roles}:
        log.warning("No row in %s has a %s. Name its column in `columns`.", path, role)
    if chunk:
        yield RecordChunk(str(path), first, chunk, draw or "")


def _check_plain_numbers(
    rows: Iterable[tables.Row], path: Path, settings: ExtractionSettings
) -> None:
    """Refuse a column of moves that has only plain numbers, if they may be anything else."""
    starts: list[str] = []  # Each game's first digit.
    rounded: list[bool] = []  # Whether each long game ends in zeros, as a float would.
    longest = 0
    for row in rows:
        moves = str(row.cells.get("moves", ""))
        if "check" in row.cells or _SEVERAL_NUMBERS.search(moves):
            return
        if moves.isdecimal():
            starts.append(moves[0])
            longest = max(longest, len(moves))
            if len(moves) > 17:
                rounded.append(not moves[15:].strip("0"))
    if 0 < longest <= 3 and "moves" not in settings.columns:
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
    if len(starts) > 50 and "0" not in starts and not settings.moves_from:
        log.warning(
            "No game in %s begins with 0. Set `moves_from` if moves are numbered from 1, and check "
            "that no spreadsheet has dropped leading zeros.",
            path,
        )


class Replayer:
    """A converter of chunks into frames, which plays them in `env`. `env_spec` may add teams."""

    def __init__(
        self,
        env: Env,
        env_spec: EnvSpec,
        settings: ExtractionSettings,
        converters: Mapping[str, Converter],
    ) -> None:
        require_replayable(env)
        self._env = env
        self._env_spec = env_spec
        self._settings = settings
        self._needs_seeds = has_chance(env)
        self._reader = CellReader(env_spec, settings, converters, has_names(env))

    def __call__(self, chunk: RecordChunk) -> ExtractedChunk:
        """The frames of its good rows, and a problem for each of the others."""
        games: dict[int, GameRecord] = {}
        faults: dict[int, str] = {}
        for index, row in enumerate(chunk.rows):
            try:
                games[index] = self._read(row)
            except BadReplayError as error:
                faults[index] = str(error)
        indices = list(games)
        size = self._env.copies
        parts = [
            self._play({index: games[index] for index in indices[at : at + size]}, chunk, faults)
            for at in range(0, len(indices), size)
        ]
        numbers = chunk.first + np.arange(len(chunk.rows))
        held_out = is_held_out(numbers, self._settings.validation_share)
        for index, game in games.items():
            if game.validation is not None:
                held_out[index] = game.validation
        problems = [
            Problem(chunk.file, f"row {chunk.rows[p].line}", faults[p]) for p in sorted(faults)
        ]
        frames = list(map(concat_frames, zip(*parts, strict=True)))
        return ExtractedChunk(frames, numbers[held_out], problems)

    def checked(self, chunk: RecordChunk) -> GameRecord | str:
        """The game in a chunk of one row, or what is wrong with it."""
        faults: dict[int, str] = {}
        try:
            game = self._read(chunk.rows[0])
        except BadReplayError as error:
            return str(error)
        self._play({0: game}, chunk, faults)
        return faults.get(0, game)

    def _read(self, row: tables.Row) -> GameRecord:
        if row.fault is not None:
            raise BadReplayError(row.fault)
        game = self._reader.read(row.cells)
        if game.seed is None and self._needs_seeds:
            raise BadReplayError(
                "this environment is stochastic, so its moves need a `seed` like 0x1f, from "
                "`randori record`"
            )
        return game

    def _play(
        self, games: dict[int, GameRecord], chunk: RecordChunk, faults: dict[int, str]
    ) -> list[Array]:
        """Each group's frames of `games`, which go by their rows. Bad rows join `faults`."""
        env_spec = self._env_spec
        indices = np.array(list(games))
        recorder, returns, over, first_seats, replay_faults = replay(
            self._env, list(games.values())
        )

        # Hold each claimed result to the moves, or take it if the game was left unfinished.
        winners = winners_by(returns, env_spec) & over[:, None]
        for copy, game in enumerate(games.values()):
            if not (game.winner or game.result) or copy in replay_faults:
                continue
            try:
                with error_context(f"{chunk.file}, row {chunk.rows[indices[copy]].line}"):
                    claimed = self._reader.winners(
                        game, int(first_seats[copy]), chunk.draw, over[copy]
                    )
            except BadReplayError as error:
                replay_faults[copy] = str(error)
                continue
            won = np.flatnonzero(winners[copy]).tolist() or [DRAW]
            side = max(claimed)
            if over[copy] and claimed.isdisjoint(won):
                replay_faults[copy] = (
                    f"it claims {_outcome(side)}, but its moves give {_outcome(won[0])}"
                )
            elif not over[copy]:  # Someone resigned, or they agreed on a draw.
                team = [] if side == DRAW else team_of(env_spec, side)
                winners[copy, team] = True
                rewards = np.where(winners[copy], 1, -1) if team else np.zeros(env_spec.seats)
                recorder.conclude(np.array([copy]), rewards)
        group_frames = recorder.finish()

        # A game that `record` wrote must show the same observations again.
        checks = {c: game.check for c, game in enumerate(games.values()) if game.check is not None}
        for copy, actual in zip(
            checks, fingerprints(group_frames, env_spec, list(checks)), strict=True
        ):
            if checks[copy] != actual:
                replay_faults.setdefault(copy, _CHECK_FAILED)
        faults.update({int(indices[copy]): reason for copy, reason in replay_faults.items()})

        # Weigh each seat's frames, and drop the seats that have no weight.
        weights = np.array([game.weights for game in games.values()])  # [replay, seat]
        in_order_of_play = np.array([game.seed is None for game in games.values()])
        for copy in np.flatnonzero(in_order_of_play & (first_seats > 0)).tolist():
            weights[copy] = np.roll(weights[copy], first_seats[copy])
        weights[list(replay_faults)] = 0
        if self._settings.keep_seats == "winner":
            weights *= winners
        random_steps = [(c, s) for c, game in enumerate(games.values()) for s in game.random_steps]
        kept = []
        for frames in group_frames:
            own_weights = weights[frames["episode"], frames["seat"]]
            frames["weight"] *= own_weights
            if random_steps:
                at_random = np.array(random_steps, [("episode", "i8"), ("step", "i4")])
                own_steps = frames[["episode", "step"]].astype(at_random.dtype)
                frames["weight"][np.isin(own_steps, at_random)] = 0
            frames["episode"] = chunk.first + indices[frames["episode"]]
            kept.append(frames.take(np.flatnonzero(own_weights)))
        return kept


def _outcome(winner: int) -> str:
    return "a draw" if winner == DRAW else f"a win for seat {winner}"
