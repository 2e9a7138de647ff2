"""The entry point of the command line, and its list of commands."""

import gc
import io
import sys
from collections.abc import Callable
from typing import Annotated

import typer
from typer import Option

from randori.base.version import __version__
from randori.cli import data, describe, evaluate, experiments, leagues, playtest, serving, train
from randori.cli.options import expand_groups

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"randori {__version__}")
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[
        bool, Option("--version", callback=_print_version, help="Show the version and exit.")
    ] = False,
) -> None:
    """Train, spar and rate reinforcement-learning agents.

    \b
    Try:  randori train ppo CartPole-v1 --out runs/first
          randori eval CartPole-v1 runs/first
    """


_COMMANDS: dict[str, Callable[..., None]] = {
    "train": train.train,
    "league": train.league,
    "resume": train.resume,
    "tune": experiments.tune,
    "standings": leagues.standings,
    "pool": leagues.pool,
    "matches": leagues.matches,
    "eval": evaluate.evaluate,
    "arena": evaluate.arena,
    "analyse": evaluate.analyse,
    "exploit": evaluate.exploit,
    "play": playtest.play,
    "view": playtest.view,
    "balance": playtest.balance,
    "report": describe.report,
    "record": data.record,
    "extract": data.extract,
    "serve": serving.serve,
    "export": serving.export,
    "import": experiments.import_model,
    "check": describe.check,
    "list": describe.list_names,
}
for _name, _command in _COMMANDS.items():
    app.command(_name)(expand_groups(_command))


def main() -> None:
    """Run the command line."""
    # Importing PyTorch makes very many lasting objects. Searching them for cycles, again and again
    # and then at exit, would be a fifth of a short run.
    gc.set_threshold(100_000)
    if isinstance(sys.stdout, io.TextIOWrapper):  # On Windows, a pipe's encoding is narrow.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        app(prog_name="randori", windows_expand_args=False)  # The commands expand their own.
    finally:
        gc.freeze()
