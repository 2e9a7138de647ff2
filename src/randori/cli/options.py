"""The arguments and flags that several commands share, each declared once.

A single flag is an annotated type. Flags that go together are a dataclass, which a command takes as
one parameter.
"""

import contextlib
import dataclasses
import functools
import inspect
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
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
StopReturn = Annotated[
    float | None, Option(metavar="R", help="Stop once the mean return has settled at this.")
]
Device = Annotated[str | None, Option(metavar="D", help="Where to learn: cpu, cuda, cuda:1, mps.")]
Metrics = Annotated[
    str | None,
    Option(metavar="FILE.py:NAME", help="Your function from a step to numbers to track."),
]
Callback = Annotated[
    str | None, Option(metavar="FILE.py:NAME", help="Your function to call between iterations.")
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
Greedy = Annotated[bool, Option("--greedy", help="Take the best action, not a sample.")]
Simulations = Annotated[int | None, whole("For an agent that searches; 0 is its bare policy.")]
MaxSteps = Annotated[int | None, whole("Cut each episode at this length.")]
Opening = Annotated[
    int | None, whole("Random first steps; by default only if one game would repeat itself.")
]
Render = Annotated[bool, Option("--render", help="Show each episode in the terminal.")]


@dataclass(frozen=True)
class TrainingFlags:
    """The limits and hooks that `train`, `league` and `resume` take."""

    steps: Annotated[int | None, whole("Stop at this total of environment steps.")] = None
    updates: Annotated[int | None, whole("Stop at this total of gradient steps.")] = None
    iterations: Annotated[int | None, whole("Stop at this total of iterations.")] = None
    seconds: Annotated[
        float | None, Option(metavar="S", help="Stop after this much more training.")
    ] = None
    stop_return: StopReturn = None
    metrics: Metrics = None
    callback: Callback = None
    evaluator: Annotated[
        str | None,
        Option(metavar="FILE.py:NAME", help="Your function to evaluate during training."),
    ] = None
    track: Track = None


@dataclass(frozen=True)
class EpisodeFlags:
    """The flags that say how `eval` and `record` play a player's episodes."""

    greedy: Greedy = False
    simulations: Simulations = None
    opponent: Opponent = None
    seats: Annotated[
        str | None,
        Option(metavar="N,N", help="The player's seats; by default each team or seat in turn."),
    ] = None
    opening: Opening = None
    env_args: EnvArgs = None
    max_steps: MaxSteps = None


@dataclass(frozen=True)
class WorkerFlags:
    """The flags that place a command's work on Ray."""

    workers: Annotated[int | None, whole("Other processes to play in, on Ray.")] = 0
    address: Annotated[
        str | None,
        Option(metavar="HOST:PORT", help="Your Ray cluster, or auto; by default a private one."),
    ] = None
    cluster: Annotated[
        list[str] | None,
        Option(
            metavar="KEY=VALUE", help="An option for the workers; repeatable. See `randori list`."
        ),
    ] = None

    @contextlib.contextmanager
    def as_arguments(self) -> Iterator[dict[str, Any]]:
        """These flags as arguments. A private Ray starts meanwhile, alongside the slow imports."""
        options = pairs(self.cluster, "--cluster")
        with contextlib.ExitStack() as stack:
            if self.workers:
                from randori.distributed.cluster import starting_early
                from randori.distributed.placement import Placement

                # A mistake is found again later, when a resumed run's own options are known.
                with contextlib.suppress(UsageError):
                    placement = Placement.parse(self.workers, self.address, options)
                    stack.enter_context(starting_early(placement))
            yield {"workers": self.workers, "address": self.address, "cluster": options}


@dataclass(frozen=True)
class ResumedWorkerFlags(WorkerFlags):
    """The worker flags of `resume`, where the default is the run's own."""

    workers: Annotated[int | None, whole("Processes to play in; by default as before.")] = None


def expand_groups(command: Callable[..., None]) -> Callable[..., None]:
    """`command` as Typer needs it, with a flag for each field of its dataclass parameters."""
    groups: dict[str, Any] = {}
    parameters: list[inspect.Parameter] = []
    for parameter in inspect.signature(command).parameters.values():
        cls: Any = parameter.annotation
        if isinstance(cls, type) and dataclasses.is_dataclass(cls):
            groups[parameter.name] = cls
            fields = inspect.signature(cls).parameters.values()
            parameters += [each.replace(kind=parameter.kind) for each in fields]
        else:
            parameters.append(parameter)

    @functools.wraps(command)
    def expanded(**flags: Any) -> None:
        for name, cls in groups.items():
            flags[name] = cls(*(flags.pop(each.name) for each in dataclasses.fields(cls)))
        command(**flags)

    expanded.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    expanded.__annotations__ = {each.name: each.annotation for each in parameters}
    return expanded


@contextlib.contextmanager
def as_arguments(flags: Mapping[str, Any]) -> Iterator[dict[str, Any]]:
    """A command's `flags`, as the arguments of the same names that its verb takes.

    Groups are flattened, --set joins `config`, and --json is left out.
    """
    arguments: dict[str, Any] = {}
    with contextlib.ExitStack() as stack:
        for name, value in flags.items():
            if isinstance(value, WorkerFlags):
                arguments |= stack.enter_context(value.as_arguments())
            elif dataclasses.is_dataclass(value):
                arguments |= vars(value)
            elif name != "as_json":
                arguments[name] = value
        if "sets" in arguments:
            arguments["config"] = settings(arguments["config"], arguments.pop("sets"))
        if "seats" in arguments:
            arguments["seats"] = seat_numbers(arguments["seats"])
        arguments["env_args"] = pairs(arguments["env_args"], "--env-arg")
        yield arguments


def settings(config: Path | None, sets: list[str] | None) -> dict[str, Any]:
    """The settings of --config, overridden by those of --set."""
    from randori.registry.configs import read_config

    return read_config(config) | pairs(sets, "--set")
