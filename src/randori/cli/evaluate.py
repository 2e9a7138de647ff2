"""The commands that play and measure: `eval`, `arena`, `analyse` and `exploit`."""

import dataclasses
import json
import math
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

from randori.cli import options as flag
from randori.cli import summaries
from randori.cli.output import draw_off_screen, say, working
from randori.cli.parsing import pairs, seat_numbers

_MANY = "A player, or a folder or glob of runs; RUN#all is every checkpoint."


def evaluate(
    env: flag.Env,
    players: Annotated[list[str], Argument(metavar="PLAYER...", help=f"{_MANY} Or JOB.toml.")],
    episodes: Annotated[int | None, flag.whole("Episodes for each player; by default 100.")] = None,
    seed: Annotated[int | None, flag.whole("The episodes' random seed; by default 0.")] = None,
    cases: flag.Cases = None,
    baseline: flag.Baseline = None,
    *,
    playing: flag.EpisodeFlags,
    out: Annotated[
        Path | None, Option(metavar="FILE", help="Write the results to a .json or .csv file.")
    ] = None,
    video: Annotated[
        Path | None,
        Option(metavar="FILE", help="Save a video of each player's first episode: .gif or .mp4."),
    ] = None,
    overwrite: flag.Overwrite = False,
    render: flag.Render = False,
    metrics: flag.Metrics = None,
    trust_code: flag.TrustCode = False,
    placement: flag.WorkerFlags,
    as_json: flag.Json = False,
) -> None:
    """Evaluate agents or other players on the same new episodes.

    If one of several players fails, the rest are still evaluated, and the exit status is 1.
    """
    if video is not None:
        draw_off_screen()
    with working(), placement.as_arguments() as worker_arguments:
        from randori.api.evaluate import EvalConfig
        from randori.api.evaluate_many import evaluate_many
        from randori.distributed.placement import Placement
        from randori.registry.player_sets import select
        from randori.storage.results import ResultsFile

        placed = Placement.parse(**worker_arguments)
        selection = select(players)
        flags = vars(playing) | {
            "episodes": episodes,
            "seed": seed,
            "greedy": playing.greedy or None,
            "seats": seat_numbers(playing.seats),
            "env_args": None,
        }
        # A flag that is given overrides a job file's option.
        given = {name: value for name, value in flags.items() if value is not None}
        chosen: dict[str, Any] = {"opening": None} | selection.options | given
        env_args = chosen.pop("env_args", {}) | pairs(playing.env_args, "--env-arg")
        config = EvalConfig(
            **chosen,
            cases=cases,
            baseline=baseline,
            metrics=metrics,
            video=video,
            trust_code=trust_code,
            render=render,
            placement=placed,
            overwrite=overwrite,
        )
        file = None if out is None else ResultsFile(out, overwrite)
        show = summaries.counter(len(selection.players))
        found = evaluate_many(env, selection, config, env_args, show)
        results = found.plain()
    print(json.dumps(results) if as_json else summaries.evaluations(found))
    with working():
        if file is not None:
            file.write(results)
    for line in summaries.evaluation_notes(found):
        say(line)
    if found.failures:
        raise typer.Exit(1 if found.results else 2)


def arena(
    env: flag.Env,
    players: Annotated[list[str], Argument(metavar="PLAYER PLAYER...", help=_MANY)],
    games: Annotated[int, flag.whole("Games for each pair, or each table of three or more.")] = 100,
    seed: flag.Seed = 0,
    greedy: flag.Greedy = False,
    simulations: flag.Simulations = None,
    seats: Annotated[
        str | None,
        Option(metavar="N,N", help="The seats of one side; by default each team or seat."),
    ] = None,
    opening: flag.Opening = None,
    env_args: flag.EnvArgs = None,
    max_steps: flag.MaxSteps = None,
    render: flag.Render = False,
    trust_code: flag.TrustCode = False,
    *,
    placement: flag.WorkerFlags,
    as_json: flag.Json = False,
) -> None:
    """Play a round robin, with seats rotated, and give Elo ratings."""
    with working(), flag.as_arguments(locals()) as arguments:
        from randori.api import arena as round_robin

        standings = round_robin.arena(**arguments, progress=lambda p: say(summaries.pair_line(p)))
    plain = dataclasses.asdict(standings)
    for each in plain["ratings"]:  # JSON has no infinity.
        each["elo_ci95"] = [end if math.isfinite(end) else None for end in each["elo_ci95"]]
    print(json.dumps(plain) if as_json else summaries.standings(standings))


def analyse(
    env: flag.Env,
    player: flag.Player,
    positions: Annotated[
        Path,
        Option(
            metavar="FILE",
            help="One position per line: the actions from the start, or - for the start itself.",
        ),
    ],
    seed: flag.Seed = 0,
    simulations: flag.Simulations = None,
    env_args: flag.EnvArgs = None,
    trust_code: flag.TrustCode = False,
    as_json: flag.Json = False,
) -> None:
    """Show a player's action, policy and value in given positions."""
    with working(), flag.as_arguments(locals()) as arguments:
        from randori.api import analyse as analysing

        analyses = list(analysing.analyse(**arguments))
    lines = (json.dumps(dataclasses.asdict(each)) for each in analyses)
    print("\n".join(lines) if as_json else summaries.analyses(analyses))


def exploit(
    env: flag.Env,
    player: flag.Player,
    seed: flag.Seed = 0,
    simulations: flag.Simulations = None,
    steps: Annotated[int | None, flag.whole("Train a best response for this many steps.")] = None,
    seconds: Annotated[
        float | None, Option(metavar="S", help="Train a best response for S seconds.")
    ] = None,
    games: Annotated[int, flag.whole("Games to evaluate the trained best response on.")] = 1000,
    config: flag.Config = None,
    sets: flag.Sets = None,
    env_args: flag.EnvArgs = None,
    trust_code: flag.TrustCode = False,
    as_json: flag.Json = False,
) -> None:
    """Measure a player's exploitability.

    That is what a best response gains against it. The result is exact if the whole game tree can
    be traversed. Otherwise PPO trains a best response, by default for 2,000,000 steps or 60
    seconds, and the result is a lower bound.
    """
    with working(), flag.as_arguments(locals()) as arguments:
        from randori.cli.progress import progress
        from randori.training import best_response

        with progress(lambda result: None) as show:
            found = best_response.exploit(**arguments, progress=show)
    print(json.dumps(dataclasses.asdict(found)) if as_json else summaries.exploitability(found))
