"""The commands that make data to learn from: `record` and `extract`."""

import dataclasses
import json
import time
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from randori.base.errors import RandoriError
from randori.base.text import format_number, printable
from randori.cli import options as flag
from randori.cli.output import say, working

_LINE_SECONDS = 5


def record(
    env: flag.Env,
    player: flag.Player,
    episodes: Annotated[int, flag.whole("Episodes to record.")],
    out: Annotated[
        Path, Option(metavar="PATH", help="A new Minari dataset, or a .csv, .tsv or .jsonl file.")
    ],
    seed: flag.Seed = 0,
    *,
    playing: flag.EpisodeFlags,
    overwrite: flag.Overwrite = False,
    trust_code: flag.TrustCode = False,
    as_json: flag.Json = False,
) -> None:
    """Record a player's episodes as a dataset, for `train bc --data`."""
    flags = dict(locals())
    kept = 0
    due = time.monotonic() + _LINE_SECONDS

    def show(so_far: Any) -> None:
        nonlocal kept, due
        kept = so_far.episodes
        if time.monotonic() >= due:
            say(f"episodes {kept:,} of {episodes:,}  return {format_number(so_far.return_mean)}")
            due = time.monotonic() + _LINE_SECONDS

    diverted = as_json or "human" not in (player, playing.opponent)
    with working(diverted), flag.as_arguments(flags) as arguments:
        from randori.api import record as recording

        try:
            done = recording.record(**arguments, progress=show)
        except BaseException as error:
            saved = f"The first {kept:,} episodes are in {out}."
            if kept and isinstance(error, RandoriError):
                error.args = (f"{error} {saved}",)
            elif kept:
                say(printable(saved))
            raise
    line = (
        f"Saved {done.path}: {done.episodes:,} episodes and {done.frames:,} frames, with a mean "
        f"return of {format_number(done.return_mean)}."
    )
    if done.opening:
        line += (
            f" Each game opened with {done.opening} random step(s), which `bc` does not imitate."
        )
    print(json.dumps(dataclasses.asdict(done)) if as_json else printable(line))


def extract(
    env: flag.Env,
    data: Annotated[Path, Argument(metavar="DATA", help=flag.DATA_HELP)],
    out: Annotated[Path, Option(metavar="PATH", help="A new folder for the extracted samples.")],
    config: flag.Config = None,
    sets: flag.Sets = None,
    strict: flag.Strict = False,
    overwrite: flag.Overwrite = False,
    env_args: flag.EnvArgs = None,
    trust_code: flag.TrustCode = False,
    *,
    placement: flag.WorkerFlags,
    as_json: flag.Json = False,
) -> None:
    """Preprocess recorded play once, for `train bc --data`.

    The output holds frames: training samples of an observation and an action. --set takes the
    settings of `bc` that are about extraction.
    """
    with working(), flag.as_arguments(locals()) as arguments:
        from randori.api import extract as extracting

        done = extracting.extract(**arguments)
    line = printable(f"Saved {done.path}: {done}")
    print(json.dumps(dataclasses.asdict(done)) if as_json else line)
