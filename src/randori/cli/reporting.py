"""The command that writes a report."""

import json
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from randori.base.paths import user_path
from randori.base.text import printable
from randori.cli import options as flag
from randori.cli.output import draw_off_screen, say, working


def report(
    runs: Annotated[
        list[str], Argument(metavar="RUN...", help="A run, or a folder or glob of runs.")
    ],
    out: Annotated[
        Path, Option(metavar="FILE.html", help="The page. An earlier report is replaced.")
    ] = Path("report.html"),
    episodes: Annotated[int, flag.whole("Fresh episodes for each run; 0 plays none.")] = 20,
    seed: Annotated[int, flag.whole("Picks those episodes.")] = 0,
    opponent: flag.Opponent = None,
    env: Annotated[
        str | None, Option("--env", metavar="ENV", help="Where to play; by default each run's own.")
    ] = None,
    env_args: flag.EnvArgs = None,
    trust_code: Annotated[
        bool, Option("--trust-code", help="Run the Python files and modules that the runs name.")
    ] = False,
    overwrite: flag.Overwrite = False,
    as_json: flag.Json = False,
) -> None:
    """Write one page that shows how runs went. It works offline, and on runs in progress.

    Runs that differ only in their seed are drawn as one band.
    """
    draw_off_screen()
    with working(), flag.as_arguments(locals()) as arguments:
        from randori.reporting import report as reporting

        path = reporting.report(**arguments, progress=lambda run: say(f"Reading {printable(run)}."))
        size = user_path(path).stat().st_size
    written = {"path": str(path), "bytes": size}
    print(json.dumps(written) if as_json else printable(f"Wrote {path} ({size / 1000:,.0f} kB)."))
