"""The commands and their flags."""

import dataclasses
import gc
import json
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

from randori.base.version import __version__
from randori.cli import reports
from randori.cli.output import table, working
from randori.cli.values import count, pairs

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)


def _count(text: str) -> Any:
    return Option(parser=count, metavar="N", help=text)


_ENV_HELP = "A built-in name, a Gymnasium id, or path/to/file.py:name."

Env = Annotated[str, Argument(metavar="ENV", help=_ENV_HELP)]
EnvArgs = Annotated[
    list[str] | None,
    Option("--env-arg", metavar="KEY=VALUE", help="An argument for the environment; repeatable."),
]
Config = Annotated[Path | None, Option(metavar="FILE.toml", help="A file of settings.")]
Sets = Annotated[
    list[str] | None,
    Option("--set", metavar="KEY=VALUE", help="A setting; repeatable. See `randori list ALGO`."),
]
Seed = Annotated[int, _count("The same seed gives the same result.")]
Steps = Annotated[int | None, _count("Stop at this total of environment steps.")]
Updates = Annotated[int | None, _count("Stop at this total of gradient steps.")]
Iterations = Annotated[int | None, _count("Stop at this total of iterations.")]
Seconds = Annotated[float | None, Option(metavar="S", help="Stop after this much more training.")]
StopReturn = Annotated[
    float | None, Option(metavar="R", help="Stop once the mean return has settled at this.")
]
Workers = Annotated[int, _count("Other processes to play in. Only 0 is supported.")]
Device = Annotated[str | None, Option(metavar="D", help="Where to learn: cpu, cuda, cuda:1, mps.")]
Metrics = Annotated[
    str | None,
    Option(metavar="FILE.py:NAME", help="Your function from a step to numbers to track."),
]
Callback = Annotated[
    str | None, Option(metavar="FILE.py:NAME", help="Your function to call between iterations.")
]
Evaluator = Annotated[
    str | None, Option(metavar="FILE.py:NAME", help="Your function to evaluate during training.")
]
TrustCode = Annotated[
    bool, Option("--trust-code", help="Run the Python file that an agent names as its network.")
]
Json = Annotated[bool, Option("--json", help="Print only JSON on standard output.")]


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
    algorithm: Annotated[str, Argument(metavar="ALGO", help="ppo, pg, or path/to/file.py:name.")],
    env: Env,
    out: Annotated[
        Path | None, Option(metavar="RUN", help="A new folder for the run; by default under runs.")
    ] = None,
    seed: Seed = 0,
    init: Annotated[
        str | None, Option(metavar="PLAYER", help="A run or checkpoint whose agent to start from.")
    ] = None,
    trust_code: TrustCode = False,
    config: Config = None,
    sets: Sets = None,
    env_args: EnvArgs = None,
    steps: Steps = None,
    updates: Updates = None,
    iterations: Iterations = None,
    seconds: Seconds = None,
    stop_return: StopReturn = None,
    metrics: Metrics = None,
    callback: Callback = None,
    evaluator: Evaluator = None,
    workers: Workers = 0,
    device: Device = None,
    as_json: Json = False,
) -> None:
    """Train an agent in a new run.

    It stops at the first limit that it meets, or with none given, at the `budget` setting.
    """
    with working():
        from randori.api.trainer import Trainer
        from randori.cli import training
        from randori.training.limits import Limits

        limits = Limits(steps, updates, iterations, seconds, stop_return)
        trainer = Trainer(
            algorithm,
            env,
            _settings(config, sets),
            seed=seed,
            workers=workers,
            out=out,
            env_args=pairs(env_args, "--env-arg"),
            device=device or "cpu",
            metrics=metrics,
            callback=callback,
            evaluator=evaluator,
            init=init,
            trust_code=trust_code,
        )
        result = training.fit(trainer, limits)
    print(json.dumps(result) if as_json else training.closing_line(result))


@app.command()
def resume(
    run: Annotated[Path, Argument(metavar="RUN", help="The run's folder.")],
    config: Config = None,
    sets: Sets = None,
    env: Annotated[
        str | None, Option("--env", metavar="ENV", help="The environment, if it has moved.")
    ] = None,
    algorithm: Annotated[
        str | None, Option("--algo", metavar="ALGO", help="Your algorithm's file, if it has moved.")
    ] = None,
    env_args: EnvArgs = None,
    steps: Steps = None,
    updates: Updates = None,
    iterations: Iterations = None,
    seconds: Seconds = None,
    stop_return: StopReturn = None,
    metrics: Metrics = None,
    callback: Callback = None,
    evaluator: Evaluator = None,
    workers: Workers = 0,
    device: Device = None,
    as_json: Json = False,
) -> None:
    """Continue a run from its last whole checkpoint.

    With no limit given, it goes on to the limits that it had before.
    """
    with working():
        from randori.api.trainer import Trainer
        from randori.cli import training
        from randori.training.limits import Limits

        limits = Limits(steps, updates, iterations, seconds, stop_return)
        trainer = Trainer.resume(
            run,
            _settings(config, sets),
            workers=workers,
            env=env,
            env_args=pairs(env_args, "--env-arg"),
            device=device,
            metrics=metrics,
            callback=callback,
            evaluator=evaluator,
            algorithm=algorithm,
        )
        result = training.fit(trainer, limits)
    print(json.dumps(result) if as_json else training.closing_line(result))


@app.command("eval")
def evaluate(
    env: Env,
    players: Annotated[
        list[str],
        Argument(metavar="PLAYER...", help="A run, RUN#best, a checkpoint, random or expert."),
    ],
    episodes: Annotated[int, _count("Episodes for each player.")] = 100,
    seed: Seed = 0,
    greedy: Annotated[bool, Option("--greedy", help="Take the best action, not a sample.")] = False,
    env_args: EnvArgs = None,
    max_steps: Annotated[int | None, _count("Cut each episode at this length.")] = None,
    video: Annotated[
        Path | None, Option(metavar="FILE", help="Film each player's first episode: .gif or .mp4.")
    ] = None,
    metrics: Metrics = None,
    trust_code: TrustCode = False,
    workers: Workers = 0,
    as_json: Json = False,
) -> None:
    """Measure players on the same fresh episodes."""
    with working():
        from randori.api.evaluation import Plan, evaluate_each
        from randori.runtime.source import require_no_workers

        require_no_workers(workers)
        plan = Plan(episodes, seed, greedy, max_steps, metrics, video, trust_code)
        results = evaluate_each(env, players, plan, pairs(env_args, "--env-arg"))
    if as_json:
        shown = [{k: v for k, v in vars(each).items() if k != "records"} for each in results]
        print(json.dumps({"results": shown}))
    else:
        print(reports.evaluations(results))


@app.command()
def check(
    env: Env,
    env_args: EnvArgs = None,
    steps: Annotated[int, _count("Most steps of random play.")] = 10_000,
    seed: Seed = 0,
    as_json: Json = False,
) -> None:
    """Describe an environment, and look for the usual mistakes.

    The exit status is 1 if it finds any.
    """
    with working():
        from randori.api.checking import check_environment

        found = check_environment(env, pairs(env_args, "--env-arg"), steps, seed)
    print(json.dumps(dataclasses.asdict(found)) if as_json else reports.checkup(found))
    if found.problems:
        raise typer.Exit(1)


@app.command("list")
def list_names(
    algorithm: Annotated[
        str | None, Argument(metavar="[ALGO]", help="List this algorithm's settings instead.")
    ] = None,
    as_json: Json = False,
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


def _settings(config: Path | None, sets: list[str] | None) -> dict[str, Any]:
    from randori.api.configs import read_config

    return read_config(config) | pairs(sets, "--set")


def main() -> None:
    """Run the command line."""
    # Importing PyTorch makes very many lasting objects. Searching them for cycles, again and again
    # and then at exit, would be a fifth of a short run.
    gc.set_threshold(100_000)
    try:
        app(prog_name="randori")
    finally:
        gc.freeze()
