"""The commands that take an agent out of Python: `serve` and `export`."""

import contextlib
import json
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from randori.base.errors import UsageError, needs_extra
from randori.base.text import printable
from randori.cli import options as flag
from randori.cli.output import say, table, working
from randori.cli.parsing import pairs

_LEARNING_FLAGS = (
    *("out", "init", "config", "sets", "steps", "seconds", "stop_return"),
    *("callback", "track", "device"),
)
_PLAYER_FLAGS = "env", "follow", "greedy", "simulations"


def serve(
    player: Annotated[
        str | None, Argument(metavar="[PLAYER]", help="A run, random or file.py:name.")
    ] = None,
    host: Annotated[
        str,
        Option(
            metavar="H",
            help="The address to listen on. Any but loopback needs RANDORI_TOKEN to be set.",
        ),
    ] = "127.0.0.1",
    port: Annotated[int, flag.whole("The port to listen on; 0 picks a free one.")] = 8000,
    spaces: Annotated[
        str | None,
        Option(
            metavar="ENV|FILE",
            help="The observation and action spaces: an environment, or a TOML or JSON file.",
        ),
    ] = None,
    env: Annotated[
        str | None,
        Option("--env", metavar="ENV", help="The game, so that /v1/move can search its rules."),
    ] = None,
    env_args: flag.EnvArgs = None,
    limit: Annotated[
        list[str] | None, Option(metavar="KEY=VALUE", help="A limit of the server; repeatable.")
    ] = None,
    seed: Annotated[
        int, flag.whole("The seed for sampling actions, and for a new run's weights.")
    ] = 0,
    trust_code: flag.TrustCode = False,
    follow: Annotated[
        bool, Option("--follow", help="Load the run's new checkpoints as they appear.")
    ] = False,
    greedy: flag.Greedy = False,
    simulations: flag.Simulations = None,
    learn: Annotated[
        str | None, Option(metavar="ALGO", help="Train on the clients' steps, with ppo or impala.")
    ] = None,
    out: Annotated[
        Path | None,
        Option(metavar="RUN", help="The run's folder, for --learn. An existing run is resumed."),
    ] = None,
    init: flag.Init = None,
    config: flag.Config = None,
    sets: flag.Sets = None,
    steps: Annotated[int | None, flag.whole("Stop training at N timesteps in total.")] = None,
    seconds: Annotated[
        float | None, Option(metavar="S", help="Stop training after S seconds.")
    ] = None,
    stop_return: flag.StopReturn = None,
    callback: flag.Callback = None,
    track: flag.Track = None,
    device: flag.Device = None,
) -> None:
    """Serve a policy over HTTP, or train one on external simulators.

    \b
    Try:  randori serve runs/first
          randori serve runs/c4 --env connect4
          randori serve --learn ppo --spaces CartPole-v1 --out runs/served
    """
    flags = dict(locals())
    with working(), contextlib.ExitStack() as stack:
        _require_one_mode(flags)
        with needs_extra("serve", "Serving"):
            from randori.serving.server import Server
        from randori.cli.progress import progress
        from randori.serving import start
        from randori.serving.agent_loader import AgentLoader
        from randori.serving.limits import ServerLimits
        from randori.serving.online_training import ServedTrainer
        from randori.training.limits import Limits

        limits = ServerLimits.parse(pairs(limit, "--limit"))
        arguments = pairs(env_args, "--env-arg")
        until = Limits(steps=steps, seconds=seconds, stop_return=stop_return)
        server = stack.enter_context(contextlib.closing(Server(host, port, limits.connections)))
        if player is not None:
            if limits.queued_steps is not None:
                raise UsageError("The limit `queued_steps` is for --learn. Leave it out.")
            player_options = {name: flags[name] for name in (*_PLAYER_FLAGS, "trust_code")}
            loader = AgentLoader(player, spaces, arguments, **player_options)
            stack.callback(loader.close)
            return start.serve_player(server, loader, limits, seed, follow)

        assert learn is not None and spaces is not None and out is not None  # noqa: PT018
        options = {"env_args": arguments, "callback": callback, "trust_code": trust_code}
        options |= {name: flags[name] for name in ("track", "device") if flags[name]}
        new_run_options = {"seed": seed, "init": init}
        settings = flag.settings(config, sets)
        trainer = ServedTrainer.opened(learn, spaces, out, settings, new_run_options, **options)
        first = trainer.result["steps"]
        say(f"Resuming {out} from step {first:,}." if first else f"Training in {out}.")
        try:
            with trainer, progress(until.share_done) as show:
                start.serve_learner(server, trainer, limits, until, show)
        except KeyboardInterrupt:
            say(f"Saved {out}: {trainer.result['steps']:,} steps. The same command resumes it.")
            raise


def _require_one_mode(flags: dict[str, Any]) -> None:
    if (flags["player"] is None) == (flags["learn"] is None):
        raise UsageError("Give a PLAYER to serve, or --learn ALGO. To learn from one, use --init.")
    learning = flags["learn"] is not None
    for name in _PLAYER_FLAGS if learning else _LEARNING_FLAGS:
        if flags[name] is not None and flags[name] is not False:
            shown = "--set" if name == "sets" else f"--{name.replace('_', '-')}"
            purpose = "not for --learn" if learning else "for --learn"
            raise UsageError(f"{shown} is {purpose}. Leave it out.")
    if learning and None in (flags["spaces"], flags["out"]):
        raise UsageError("--learn needs --spaces ENV or FILE, and --out RUN.")


def export(
    player: Annotated[str, Argument(metavar="PLAYER", help="A run, or one of its checkpoints.")],
    file: Annotated[Path, Argument(metavar="FILE.onnx", help="The file to write.")],
    seat: Annotated[
        int | None, flag.whole("The seat whose policy to export, if there are several.")
    ] = None,
    js: Annotated[
        bool, Option("--js", help="Also write randori-search.mjs, a search in JavaScript.")
    ] = False,
    trust_code: flag.TrustCode = False,
    overwrite: flag.Overwrite = False,
    as_json: flag.Json = False,
) -> None:
    """Export an agent as one ONNX file, which runs without Randori."""
    with working():
        from randori.exporting import onnx_file

        description = onnx_file.export(
            player, file, seat=seat, js=js, trust_code=trust_code, overwrite=overwrite
        )
    if as_json:
        print(json.dumps(description))
        return
    rows = [
        [role[:-1], each["name"], each["type"], each["shape"], each["description"]]
        for role in ("inputs", "outputs")
        for each in description[role]
    ]
    saved = ", ".join(printable(str(file.with_name(name))) for name in description["files"])
    print(f"Saved {saved}. {description['description']}\n\n{table(rows)}")
