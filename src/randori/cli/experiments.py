"""The commands `tune` and `import`."""

import dataclasses
import json
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from randori.base.text import format_number, listed, printable
from randori.cli import options as flag
from randori.cli.output import say, table, working


def tune(
    algorithm: Annotated[str, Argument(metavar="ALGO", help="The algorithm, as for `train`.")],
    env: flag.Env,
    steps: Annotated[int, flag.whole("Environment timesteps for each trial.")],
    out: Annotated[
        Path, Option(metavar="FOLDER", help="The study's folder. One that is there goes on.")
    ],
    trials: Annotated[int, flag.whole("Trials in all.")] = 30,
    space: Annotated[
        Path | None, Option(metavar="FILE.toml", help="The settings to vary, with their ranges.")
    ] = None,
    jobs: Annotated[int | None, flag.whole("Trials at once; by default one on each core.")] = None,
    seed: Annotated[int, flag.whole("The study's random seed.")] = 0,
    init: flag.Init = None,
    opponent: flag.Opponent = None,
    data: flag.Data = None,
    trust_code: flag.TrustCode = False,
    config: flag.Config = None,
    sets: flag.Sets = None,
    env_args: flag.EnvArgs = None,
    as_json: flag.Json = False,
) -> None:
    """Search for hyperparameters, and write them to FOLDER/best.toml for --config.

    The best trials then meet the defaults on new seeds. What you --set is not varied.
    """
    with working(), flag.as_arguments(locals()) as arguments:
        from randori.tuning import results, study

        found = study.tune(**arguments, progress=lambda line: say(printable(line)))
    rows = [["trial", "return", "standard error", "settings"]]
    for each in found.finalists:
        figures = map(format_number, (each.mean, each.standard_error))
        rows.append([str(each.trial or "defaults"), *figures, listed(each.settings)])
    shares = ", ".join(f"{name} {share:.0%}" for name, share in list(found.importances.items())[:3])
    lines = [results.verdict(found), *([f"What mattered most: {shares}."] if shares else [])]
    lines.append(f"Wrote {out / results.BEST} and {out / results.REPORT}.")
    text = f"{table(rows)}\n\n" + "\n".join(map(printable, lines))
    print(json.dumps(dataclasses.asdict(found)) if as_json else text)


def import_model(
    file: Annotated[Path, Argument(metavar="FILE.zip", help="What model.save() wrote.")],
    env: Annotated[str, Option("--env", metavar="ENV", help="The environment that it trained on.")],
    out: Annotated[Path, Option(metavar="RUN", help="A new folder for the run.")],
    normaliser: Annotated[
        str | None, Option(metavar="FILE.pkl", help="Its saved VecNormalize, or none.")
    ] = None,
    env_args: flag.EnvArgs = None,
    overwrite: flag.Overwrite = False,
    as_json: flag.Json = False,
) -> None:
    """Make a player of a Stable-Baselines3 PPO, A2C, DQN, SAC or TD3 model.

    No code in the files is run.
    """
    with working(), flag.as_arguments(locals()) as arguments:
        from randori.importing.sb3 import import_sb3
        from randori.storage.run import peek_record

        import_sb3(**arguments)
        record = peek_record(out)
    algorithm = record and record.algorithm
    line = f"Saved {out}. To train it further, give it to `{algorithm}` as --init."
    print(json.dumps({"run": str(out), "algorithm": algorithm}) if as_json else printable(line))
