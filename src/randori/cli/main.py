"""The commands and their flags."""

import dataclasses
import gc
import io
import json
import sys
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

from randori.base.version import __version__
from randori.cli import data as datasets
from randori.cli import measuring, reporting, serving, summaries
from randori.cli import options as flag
from randori.cli.output import table, working
from randori.cli.values import pairs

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


@app.command()
def train(
    algorithm: Annotated[
        str,
        Argument(
            metavar="ALGO",
            help="ppo, impala, pg, muzero, alphazero, qmix, mappo, bc, mbmpo or file.py:name.",
        ),
    ],
    env: flag.Env,
    out: flag.Out = None,
    seed: flag.Seed = 0,
    init: flag.Init = None,
    opponent: flag.Opponent = None,
    data: flag.Data = None,
    strict: flag.Strict = False,
    trust_code: flag.TrustCode = False,
    config: flag.Config = None,
    sets: flag.Sets = None,
    env_args: flag.EnvArgs = None,
    steps: flag.Steps = None,
    updates: flag.Updates = None,
    iterations: flag.Iterations = None,
    seconds: flag.Seconds = None,
    stop_return: flag.StopReturn = None,
    metrics: flag.Metrics = None,
    callback: flag.Callback = None,
    evaluator: flag.Evaluator = None,
    track: flag.Track = None,
    workers: flag.Workers = 0,
    address: flag.Address = None,
    cluster: flag.Cluster = None,
    device: flag.Device = None,
    as_json: flag.Json = False,
) -> None:
    """Train an agent in a new run.

    It stops at the first limit that it meets, or with none given, at the `budget` setting. In a
    game it plays itself, unless there is an --opponent.
    """
    _begin(league=False, **locals())


@app.command()
def league(
    env: flag.Env,
    algorithm: Annotated[
        str, Option("--algo", metavar="ALGO", help="What each lineage learns with.")
    ] = "ppo",
    out: flag.Out = None,
    seed: flag.Seed = 0,
    init: flag.Init = None,
    opponent: Annotated[
        str | None, Option(metavar="PLAYER", help="A player to put in the pool.")
    ] = None,
    data: Annotated[Path | None, Option(hidden=True)] = None,  # To say what to do instead.
    trust_code: flag.TrustCode = False,
    config: flag.Config = None,
    sets: flag.Sets = None,
    env_args: flag.EnvArgs = None,
    steps: flag.Steps = None,
    updates: flag.Updates = None,
    iterations: flag.Iterations = None,
    seconds: flag.Seconds = None,
    stop_return: flag.StopReturn = None,
    metrics: flag.Metrics = None,
    callback: flag.Callback = None,
    evaluator: flag.Evaluator = None,
    track: flag.Track = None,
    workers: flag.Workers = 0,
    address: flag.Address = None,
    cluster: flag.Cluster = None,
    device: flag.Device = None,
    as_json: flag.Json = False,
) -> None:
    """Train a league in a new run: agents that play their past selves and those who exploit them.

    The game needs two opposed sides. The run is its main agent, and RUN#main-3 is one of its
    members. `randori list league` shows the settings that a league adds.
    """
    _begin(league=True, **locals())


def _begin(algorithm: str, env: str, **flags: Any) -> None:
    """Begin a run with the flags of `train`. Those that need no reading are `Trainer`'s own."""
    where, as_json = map(flags.pop, ("workers", "address", "cluster")), flags.pop("as_json")
    with working(), flag.placed(*where) as place:
        from randori.api.trainer import Trainer
        from randori.cli import training
        from randori.training.limits import Limits

        limits = Limits(*(flags.pop(each.name) for each in dataclasses.fields(Limits)))
        config = flag.settings(flags.pop("config"), flags.pop("sets"))
        flags["env_args"] = pairs(flags["env_args"], "--env-arg")
        flags["device"] = flags["device"] or "cpu"
        result = training.fit(Trainer(algorithm, env, config, **place, **flags), limits)
    print(json.dumps(result) if as_json else training.closing_line(result))


@app.command()
def resume(
    run: Annotated[Path, Argument(metavar="RUN", help="The run's folder.")],
    config: flag.Config = None,
    sets: flag.Sets = None,
    env: Annotated[
        str | None, Option("--env", metavar="ENV", help="The environment, if it has moved.")
    ] = None,
    algorithm: Annotated[
        str | None, Option("--algo", metavar="ALGO", help="Your algorithm's file, if it has moved.")
    ] = None,
    opponent: Annotated[
        str | None, Option(metavar="PLAYER", help="A new opponent, or none; in a league, one more.")
    ] = None,
    trust_code: flag.TrustCode = False,
    env_args: flag.EnvArgs = None,
    steps: flag.Steps = None,
    updates: flag.Updates = None,
    iterations: flag.Iterations = None,
    seconds: flag.Seconds = None,
    stop_return: flag.StopReturn = None,
    metrics: flag.Metrics = None,
    callback: flag.Callback = None,
    evaluator: flag.Evaluator = None,
    track: flag.Track = None,
    workers: Annotated[
        int | None, flag.whole("Processes to play in; by default as before.")
    ] = None,
    address: flag.Address = None,
    cluster: flag.Cluster = None,
    device: flag.Device = None,
    as_json: flag.Json = False,
) -> None:
    """Continue a run from its last whole checkpoint.

    With no limit given, it goes on to the limits that it had before.
    """
    with working(), flag.placed(workers, address, cluster) as place:
        from randori.api.trainer import Trainer
        from randori.cli import training
        from randori.training.limits import Limits

        limits = Limits(steps, updates, iterations, seconds, stop_return)
        trainer = Trainer.resume(
            run,
            flag.settings(config, sets),
            **place,
            env=env,
            env_args=pairs(env_args, "--env-arg"),
            device=device,
            metrics=metrics,
            callback=callback,
            evaluator=evaluator,
            track=track,
            algorithm=algorithm,
            opponent=opponent,
            trust_code=trust_code,
        )
        result = training.fit(trainer, limits)
    print(json.dumps(result) if as_json else training.closing_line(result))


@app.command()
def standings(
    run: Annotated[Path, Argument(metavar="RUN", help="A league's folder.")],
    as_json: flag.Json = False,
) -> None:
    """Show a league's ratings and Nash mixture, and with --json its payoffs."""
    with working():
        from randori.api import members
        from randori.base.paths import user_path

        found = members.standings(user_path(run))
    print(json.dumps(found) if as_json else summaries.league_table(found))


app.command("eval")(measuring.evaluate)
for _command in (measuring.arena, measuring.analyse, measuring.exploit, measuring.play):
    app.command()(_command)
app.command()(reporting.report)
for _maker in (datasets.record, datasets.extract, serving.serve, serving.export):
    app.command()(_maker)


@app.command()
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
        from randori.api.checking import check_environment

        found = check_environment(env, pairs(env_args, "--env-arg"), steps, seed)
    print(json.dumps(dataclasses.asdict(found)) if as_json else summaries.checkup(found))
    if found.problems:
        raise typer.Exit(1)


@app.command("list")
def list_names(
    algorithm: Annotated[
        str | None, Argument(metavar="[ALGO]", help="List its settings instead; or `league`.")
    ] = None,
    as_json: flag.Json = False,
) -> None:
    """List algorithms, environments and players, or settings."""
    with working():
        from randori.api import catalogue

        sections = catalogue.names() if algorithm is None else catalogue.settings(algorithm)
    if as_json:
        print(json.dumps(sections))
        return
    for title, entries in sections.items():
        rows = [["", *(_cell(value) for value in entry.values())] for entry in entries]
        print(f"{title.capitalize()}\n{table(rows)}\n")


def _cell(value: object) -> str:
    return value if isinstance(value, str) else json.dumps(value).replace("null", "none")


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
