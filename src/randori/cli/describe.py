"""The commands that describe things: `check`, `list` and `report`."""

import dataclasses
import json
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from randori.base.paths import user_path
from randori.base.text import printable, shown
from randori.cli import options as flag
from randori.cli import summaries
from randori.cli.output import draw_off_screen, say, table, working
from randori.cli.parsing import pairs


def check(
    env: flag.Env,
    env_args: flag.EnvArgs = None,
    steps: Annotated[int, flag.whole("The maximum number of random steps to take.")] = 10_000,
    seed: flag.Seed = 0,
    as_json: flag.Json = False,
) -> None:
    """Describe an environment, and look for the usual mistakes.

    The exit status is 1 if it finds any.
    """
    with working():
        from randori.api import check as checking

        found = checking.check(env, steps=steps, seed=seed, env_args=pairs(env_args, "--env-arg"))
    print(json.dumps(dataclasses.asdict(found)) if as_json else summaries.checkup(found))
    if found.problems:
        raise typer.Exit(1)


def list_names(
    algorithm: Annotated[
        str | None,
        Argument(metavar="[ALGO]", help="An algorithm, or `league`, whose settings to list."),
    ] = None,
    as_json: flag.Json = False,
) -> None:
    """List algorithms, environments and players, or settings."""
    with working():
        from randori.cli import catalogue

        sections = catalogue.names() if algorithm is None else catalogue.settings(algorithm)
    if as_json:
        print(json.dumps(sections))
        return
    for title, entries in sections.items():
        rows = [["", *map(shown, entry.values())] for entry in entries]
        print(f"{title.capitalize()}\n{table(rows)}\n")


def report(
    runs: Annotated[
        list[str], Argument(metavar="RUN...", help="A run, or a folder or glob of runs.")
    ],
    out: Annotated[
        Path, Option(metavar="FILE.html", help="The file to write. An earlier report is replaced.")
    ] = Path("report.html"),
    episodes: Annotated[
        int, flag.whole("Evaluation episodes for each run; 0 skips evaluation.")
    ] = 20,
    seed: Annotated[int, flag.whole("The evaluation episodes' random seed.")] = 0,
    greedy: flag.Greedy = False,
    cases: flag.Cases = None,
    baseline: Annotated[
        list[str] | None,
        Option(
            metavar="PLAYER", help="A player to compare with, on the same episodes; repeatable."
        ),
    ] = None,
    opponent: flag.Opponent = None,
    env: Annotated[
        str | None,
        Option(
            "--env",
            metavar="ENV",
            help="The environment to evaluate in; by default each run's own.",
        ),
    ] = None,
    env_args: flag.EnvArgs = None,
    trust_code: Annotated[
        bool, Option("--trust-code", help="Run the Python files and modules that the runs name.")
    ] = False,
    overwrite: flag.Overwrite = False,
    as_json: flag.Json = False,
) -> None:
    """Write an HTML report of learning curves and evaluations.

    The page works offline, and the runs may still be training. Runs that differ only in their seed
    are drawn as one curve with a band.
    """
    draw_off_screen()
    with working(), flag.as_arguments(locals()) as arguments:
        from randori.reporting import report as reporting

        path = reporting.report(**arguments, progress=lambda run: say(f"Reading {printable(run)}."))
        size = user_path(path).stat().st_size
    written = {"path": str(path), "bytes": size}
    print(json.dumps(written) if as_json else printable(f"Wrote {path} ({size / 1000:,.0f} kB)."))
