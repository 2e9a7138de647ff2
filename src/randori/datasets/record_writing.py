"""Writes episodes as game records."""

import csv
import io
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from randori.datasets.chunks import winners_by
from randori.datasets.frames import RecordedEpisode
from randori.datasets.replaying import fingerprints, require_replayable
from randori.envs.env import Env


class RecordWriter:
    """Adds rows to the empty file at `path`, in the format that `suffix` names. Close it.

    An opponent's moves are needed to replay a game, so they are there with a weight of 0.
    """

    def __init__(self, path: Path, suffix: str, env: Env, opposed: bool, opened: bool) -> None:
        require_replayable(env)
        self._path, self._layout, self._opposed = path, env.layout, opposed
        self._opened = opened  # Whether games begin with random steps.
        self._mark, self._whole = {".csv": ",", ".tsv": "\t"}.get(suffix), 0

    def write(self, takes: Sequence[RecordedEpisode]) -> None:
        """Add these episodes."""
        rows, text = list(map(self._row, takes)), io.StringIO()
        if self._mark is None:
            text.writelines(json.dumps(row) + "\n" for row in rows)
        else:
            table = csv.DictWriter(text, rows[0], delimiter=self._mark, lineterminator="\n")
            if not self._whole:
                table.writeheader()
            table.writerows({name: _cell(value) for name, value in row.items()} for row in rows)
        with self._path.open("ab") as file:
            file.write(text.getvalue().encode())
        self._whole = self._path.stat().st_size

    def close(self) -> None:
        """Keep only the episodes that were written whole."""
        with self._path.open("ab") as file:
            file.truncate(self._whole)

    def _row(self, take: RecordedEpisode) -> dict[str, Any]:
        decisions = (each[each["span"] > 0][["step", "seat", "action"]] for each in take.frames)
        made = sorted(row for each in decisions for row in each.tolist())
        row: dict[str, Any] = {"moves": [action for *_, action in made]}
        if not self._layout.is_one_team:
            won = np.flatnonzero(winners_by(take.returns[None], self._layout)[0]).tolist()
            row["winner"] = [*won, "draw"][0] if take.over else None
        if self._opposed:
            row |= {f"weight_{seat}": int(own) for seat, own in enumerate(take.own)}
        if self._opened:
            row["random_steps"] = take.random_steps
        (check,) = fingerprints(take.frames, self._layout, [take.number])
        # As text, since a spreadsheet would round so long a number.
        return row | {"seed": hex(take.seed), "check": hex(check)}


def _cell(value: Any) -> Any:
    return " ".join(map(str, value)) if isinstance(value, list) else value
