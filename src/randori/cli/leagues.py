"""The commands that describe a league: `standings`, `pool` and `matches`."""

import json
from pathlib import Path
from typing import Annotated, Any

from typer import Argument

from randori.base.errors import whole_number
from randori.base.paths import user_path
from randori.cli import options as flag
from randori.cli.output import table, working

_Run = Annotated[Path, Argument(metavar="RUN", help="A league's folder.")]
_RATINGS = {"elo": ".0f", "nash": ".1%", "main_win_rate": ".1%"}
_RATING_TITLES = "Elo", "Nash", "main's win rate"
_KINDS = {
    "main": "its main agent",
    "average": "an even mixture of its main agent's latest snapshots",
    "nash": "the Nash mixture",
    "past selves": "the Nash mixture of its main agent's snapshots",
}


def standings(run: _Run, as_json: flag.Json = False) -> None:
    """Show a league's ratings and Nash mixture.

    With --json, the result also has its payoff matrix.
    """
    with working():
        from randori.registry import league_members

        found = league_members.standings(user_path(run))
    print(json.dumps(found) if as_json else standings_table(found))


def pool(run: _Run, as_json: flag.Json = False) -> None:
    """List every member of a league's pool.

    With --json, each also has its settings and the times at which it began and was frozen.
    """
    with working():
        from randori.registry import league_members

        members = league_members.pool(run)
    formats = {"name": "", "role": "", "parent": "", "league_steps": ",", "win_rate": ".1%"}
    rows = [["member", "role", "parent", "frozen at step", "its win rate then", *_RATING_TITLES]]
    rows += [_cells(member, formats | _RATINGS) for member in members]
    print(json.dumps({"members": members}) if as_json else table(rows))


def matches(
    run: _Run,
    last: Annotated[
        int | None, flag.whole("How many to list; by default 20, or with --json all.")
    ] = None,
    as_json: flag.Json = False,
) -> None:
    """List a league's most recent matches, with those that were dropped."""
    with working():
        from randori.registry import league_members

        found = league_members.matches(run)
        if last is not None or not as_json:
            found = found[-whole_number("last", 20 if last is None else last) :]
    rows = [["start", "end", "purpose", "players by side", "returns"]]
    for match in found:
        returns = " ".join(f"{each:zg}" for each in match["returns"] or ())
        cells = _cells(match, {"start": ",", "end": ",", "purpose": ""})
        rows.append([*cells, " ".join(match["players"]), returns or f"dropped: {match['dropped']}"])
    print(json.dumps({"matches": found}) if as_json else table(rows))


def standings_table(result: dict[str, Any]) -> str:
    """A league's standings, and what its run loads as."""
    rows = [["player", "role", *_RATING_TITLES]]
    rows += [_cells(row, {"player": "", "role": ""} | _RATINGS) for row in result["standings"]]
    kind = result["loads_as"]["kind"]
    text = f"The run loads as {_KINDS[kind]}"
    if kind in result["exploitability"]:
        text += f", whose exact exploitability is {result['exploitability'][kind]:.3g}"
    return f"{table(rows)}\n\n{text}."


def _cells(row: dict[str, Any], formats: dict[str, str]) -> list[str]:
    shown = {**row, "nash": row.get("nash") or None}
    return ["-" if shown[key] is None else format(shown[key], f) for key, f in formats.items()]
