"""The commands that describe environments, and list names and settings."""

import dataclasses
import json
from typing import Annotated

import typer
from typer import Argument

from randori.base.text import shown
from randori.cli import options as flag
from randori.cli import summaries
from randori.cli.output import table, working
from randori.cli.parsing import pairs


def check(
    env: flag.Env,
    env_args: flag.EnvArgs = None,
    steps: Annotated[int, flag.whole("Most steps of random play.")] = 10_000,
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
        str | None, Argument(metavar="[ALGO]", help="List its settings instead; or `league`.")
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
