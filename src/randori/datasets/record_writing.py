"""The writing of episodes as game records: a row of moves for each game."""

import csv
import io
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from randori.base.types import Array
from randori.datasets.chunks import winners_by
from randori.datasets.frames import RecordedEpisode
from randori.datasets.replaying import fingerprints, require_replayable
from randori.envs.env import Env, EnvSpec


class RecordWriter:
    """A writer of rows to the empty file at `path`, in the format of `suffix`. Close it.

    An opponent's moves are needed to replay a game, so they are there with a weight of 0.
    """

    def __init__(
        self, path: Path, suffix: str, env: Env, has_opponent: bool, has_opening: bool
    ) -> None:
        require_replayable(env)
        self._path = path
        self._env_spec = env.layout
        self._has_opponent = has_opponent
        self._has_opening = has_opening  # Whether games begin with random steps.
        self._suffix = suffix
        self._complete_bytes = 0

    def write(self, episodes: Sequence[RecordedEpisode]) -> None:
        """Add these episodes."""
        rows = list(map(self._row, episodes))
        with self._path.open("ab") as file:
            file.write(format_rows(rows, self._suffix, with_header=not self._complete_bytes))
        self._complete_bytes = self._path.stat().st_size

    def close(self) -> None:
        """Keep only the episodes that were written whole."""
        with self._path.open("ab") as file:
            file.truncate(self._complete_bytes)

    def _row(self, episode: RecordedEpisode) -> dict[str, Any]:
        decisions = (each[each["span"] > 0][["step", "seat", "action"]] for each in episode.frames)
        in_order = sorted(row for each in decisions for row in each.tolist())
        row: dict[str, Any] = {"moves": [action for *_, action in in_order]}
        if not self._env_spec.is_one_team:
            row["winner"] = winner_of(episode.returns, self._env_spec) if episode.over else None
        if self._has_opponent:
            row |= {f"weight_{seat}": int(own) for seat, own in enumerate(episode.own)}
        if self._has_opening:
            row["random_steps"] = episode.random_steps
        (check,) = fingerprints(episode.frames, self._env_spec, [episode.number])
        # As text, since a spreadsheet would round so long a number.
        return row | {"seed": hex(episode.seed), "check": hex(check)}


def winner_of(returns: Array, env_spec: EnvSpec) -> int | str:
    """A record's `winner` for a finished game with these `returns` [seat]."""
    won: list[int] = np.flatnonzero(winners_by(returns[None], env_spec)[0]).tolist()
    return won[0] if won else "draw"


def format_rows(rows: Sequence[dict[str, Any]], suffix: str, with_header: bool) -> bytes:
    """Rows of games, as a file with that `suffix` holds them."""
    text = io.StringIO()
    delimiter = {".csv": ",", ".tsv": "\t"}.get(suffix)
    if delimiter is None:
        text.writelines(json.dumps(row) + "\n" for row in rows)
    else:
        table = csv.DictWriter(text, rows[0], delimiter=delimiter, lineterminator="\n")
        if with_header:
            table.writeheader()
        table.writerows({name: _cell(value) for name, value in row.items()} for row in rows)
    return text.getvalue().encode()


def _cell(value: Any) -> Any:
    return " ".join(map(str, value)) if isinstance(value, list) else value
