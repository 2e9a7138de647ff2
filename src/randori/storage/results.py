"""A file of evaluation results, as JSON or CSV."""

import csv
import io
import json
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from randori.base.errors import UsageError
from randori.base.paths import user_path
from randori.base.plain import leaves
from randori.base.types import State
from randori.storage.outputs import Output, head
from randori.storage.run import RECORD

_COLUMNS = "player", "episodes", "return_mean", "return_low", "return_high", "length_mean"
_OTHER_COLUMNS = (
    "opponent|wins|draws|losses|opening|env_args|seat_[0-9]+|(metrics|info)/.*|error|success_rate|"
    "baseline(_mean)?|difference(_low|_high)?"
)
_KEYS = {"results", "across_runs", "failures"}


class ResultsFile:
    """A results file, whose `path` is checked at once so that no work is lost to a mistake."""

    def __init__(self, path: str | os.PathLike[str], overwrite: bool = False) -> None:
        file = user_path(path)
        if file.suffix.lower() not in (".json", ".csv"):
            raise UsageError(f"The results file {path} must end in .json or .csv.")
        if file.is_dir() or file.name == RECORD:
            raise UsageError(f"{path} is a folder or part of a run. Write the results elsewhere.")
        self._is_json = file.suffix.lower() == ".json"
        self._output = Output(file, overwrite, _is_own_json if self._is_json else _is_own_csv)

    def write(self, results: State) -> None:
        """Replace the file in one step."""
        if self._is_json:
            text = json.dumps(results) + "\n"
        else:
            rows = list(_rows(results))
            columns = dict.fromkeys([*_COLUMNS, *(name for row in rows for name in row), "error"])
            table = io.StringIO()
            writer = csv.writer(table)
            writer.writerow(map(_as_text, columns))
            writer.writerows([_as_text(row.get(name)) for name in columns] for row in rows)
            text = table.getvalue()
        self._output.write(text.encode(errors="backslashreplace"))


def _is_own_json(path: Path) -> bool:
    if not head(path).startswith(b'{"results": ['):
        return False
    return set(json.loads(path.read_bytes())) - {"groups"} == _KEYS


def _is_own_csv(path: Path) -> bool:
    """A column that someone has added makes the file theirs."""
    header = next(csv.reader(io.StringIO(head(path).decode(errors="replace"), newline="")))
    first, others = tuple(header[: len(_COLUMNS)]), header[len(_COLUMNS) :]
    known = all(re.fullmatch(_OTHER_COLUMNS, name, re.DOTALL) for name in others)
    return first == _COLUMNS and "error" in others and known


def _rows(results: State) -> Iterator[State]:
    for each in results["results"]:
        row = {name: each.get(name) for name in _COLUMNS}
        row["return_low"], row["return_high"] = each["return_ci95"] or (None, None)
        if each["opponent"] is not None:
            row |= {name: each[name] for name in ("opponent", "wins", "draws", "losses")}
        if each["baseline"] is not None:
            row |= {name: each[name] for name in ("baseline", "baseline_mean", "difference")}
            row["difference_low"], row["difference_high"] = each["difference_ci95"] or (None, None)
        if each["success_rate"] is not None:
            row["success_rate"] = each["success_rate"]
        row |= dict(leaves(each["info"], "info/"))
        if each["env_args"]:
            row["env_args"] = json.dumps(each["env_args"], ensure_ascii=False)
        if each["opening"]:
            row["opening"] = each["opening"]
        if len(seats := each["seat_returns"]) > 1:
            row |= {f"seat_{seat}": mean for seat, mean in enumerate(seats)}
        yield row | {f"metrics/{name}": value for name, value in each["metrics"].items()}
    for across in results["groups"]:
        low, high = across["iqm_ci95"] or (None, None)
        which = "" if results["across_runs"] else f" like {across['players'][0]}"
        title = f"(interquartile mean of {across['runs']} runs{which})"
        yield {
            "player": title,
            "return_mean": across["iqm"],
            "return_low": low,
            "return_high": high,
        }
    yield from results["failures"]


def _as_text(cell: Any) -> Any:
    """A spreadsheet would run text that begins like a formula."""
    risky = isinstance(cell, str) and (
        cell.lstrip()[:1] in tuple("=+-@") or cell[:1] in ("\t", "\r")
    )
    return f"'{cell}" if risky else cell
