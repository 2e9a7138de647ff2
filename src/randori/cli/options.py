"""The arguments and flags that several commands share."""

import contextlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from randori.base.errors import UsageError
from randori.cli.parsing import count, pairs, seat_numbers


def whole(text: str) -> Any:
    """A flag that takes a whole number."""
    return Option(parser=count, metavar="N", help=text)


_ENV_HELP = "A built-in name, a Gymnasium id, pettingzoo:ID, openspiel:GAME or file.py:name."

Env = Annotated[str, Argument(metavar="ENV", help=_ENV_HELP)]
EnvArgs = Annotated[
    list[str] | None,
    Option("--env-arg", metavar="KEY=VALUE", help="An argument for the environment; repeatable."),
]
Out = Annotated[
    Path | None, Option(metavar="RUN", help="A new folder for the run; by default under runs.")
]
Init = Annotated[
    str | None, Option(metavar="PLAYER", help="A run or checkpoint whose agent to start from.")
]
DATA_HELP = "A Minari dataset, a CSV, TSV or JSON Lines file of games, or a folder of those."
Data = Annotated[Path | None, Option(metavar="PATH", help=f"For bc. {DATA_HELP}")]
Strict = Annotated[bool, Option("--strict", help="Stop at the first bad replay in the data.")]
Config = Annotated[Path | None, Option(metavar="FILE.toml", help="A file of settings.")]
Sets = Annotated[
    list[str] | None,
    Option("--set", metavar="KEY=VALUE", help="A setting; repeatable. See `randori list ALGO`."),
]
Seed = Annotated[int, whole("The same seed gives the same result.")]
Steps = Annotated[int | None, whole("Stop at this total of environment steps.")]
Updates = Annotated[int | None, whole("Stop at this total of gradient steps.")]
Iterations = Annotated[int | None, whole("Stop at this total of iterations.")]
Seconds = Annotated[float | None, Option(metavar="S", help="Stop after this much more training.")]
StopReturn = Annotated[
    float | None, Option(metavar="R", help="Stop once the mean return has settled at this.")
]
Workers = Annotated[int, whole("Other processes to play in, on Ray.")]
Address = Annotated[
    str | None,
    Option(metavar="HOST:PORT", help="Your Ray cluster, or auto; by default a private one."),
]
Cluster = Annotated[
    list[str] | None,
    Option(metavar="KEY=VALUE", help="An option for the workers; repeatable. See `randori list`."),
]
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
Track = Annotated[
    list[str] | None,
    Option(metavar="NAME", help="wandb:PROJECT, mlflow:EXPERIMENT or file.py:name; repeatable."),
]
TrustCode = Annotated[
    bool, Option("--trust-code", help="Run the Python file that an agent names as its network.")
]
Overwrite = Annotated[
    bool, Option("--overwrite", help="Replace what is already at the path to write.")
]
Json = Annotated[bool, Option("--json", help="Print only JSON on standard output.")]
Player = Annotated[
    str,
    Argument(metavar="PLAYER", help="A run, random, expert, minimax:D, mcts:N or file.py:name."),
]
Opponent = Annotated[
    str | None, Option(metavar="PLAYER", help="In a game, who fills the other seats.")
]
Seats = Annotated[
    str | None,
    Option(metavar="N,N", help="The player's seats; by default each team or seat in turn."),
]
Greedy = Annotated[bool, Option("--greedy", help="Take the best action, not a sample.")]
Simulations = Annotated[int | None, whole("For an agent that searches; 0 is its bare policy.")]
MaxSteps = Annotated[int | None, whole("Cut each episode at this length.")]
Opening = Annotated[
    int | None, whole("Random first steps; by default only if one game would repeat itself.")
]
Render = Annotated[bool, Option("--render", help="Show each episode in the terminal.")]


@contextlib.contextmanager
def as_arguments(flags: Mapping[str, Any]) -> Iterator[dict[str, Any]]:
    """A command's `flags`, as the arguments of the same names that its function in `api` takes.

    --set joins `config`, and --json is left out.
    """
    arguments = {name: value for name, value in flags.items() if name != "as_json"}
    with contextlib.ExitStack() as held:
        if "workers" in flags:
            where = (flags[name] for name in ("workers", "address", "cluster"))
            arguments |= held.enter_context(placed(*where))
        if "sets" in flags:
            arguments["config"] = settings(flags["config"], arguments.pop("sets"))
        if "seats" in flags:
            arguments["seats"] = seat_numbers(flags["seats"])
        yield arguments | {"env_args": pairs(flags["env_args"], "--env-arg")}


@contextlib.contextmanager
def placed(workers: int | None, address: str | None, cluster: list[str] | None) -> Iterator[Any]:
    """These flags as arguments. A private Ray starts meanwhile, alongside the slow imports."""
    options = pairs(cluster, "--cluster")
    with contextlib.ExitStack() as held:
        if workers:
            from randori.distributed.cluster import expecting
            from randori.distributed.placement import Placement

            # A mistake is found again later, when a resumed run's own options are known.
            with contextlib.suppress(UsageError):
                held.enter_context(expecting(Placement.parse(workers, address, options)))
        yield {"workers": workers, "address": address, "cluster": options}


def settings(config: Path | None, sets: list[str] | None) -> dict[str, Any]:
    """The settings of --config, under those of --set."""
    from randori.registry.configs import read_config

    return read_config(config) | pairs(sets, "--set")
