"""The size and cost of large reports, and what trackers take from training."""

import json
import random
from pathlib import Path

from harness.common import FIXTURES, cli, results, train
from harness.tables import Figures, medians, spread, table


def stretched(model, folder, lines, seed, **changes):
    """A run like `model` with so many lines. Its own are reused, with noise in every fraction."""
    folder.mkdir(parents=True)
    (folder / "checkpoints").symlink_to(model / "checkpoints")
    record = json.loads((model / "run.json").read_text()) | {"seed": seed}
    record["settings"] |= changes
    (folder / "run.json").write_text(json.dumps(record))
    own = results(model)
    noise = random.Random(str(folder))
    with (folder / "metrics.jsonl").open("w") as file:
        for number in range(lines):
            line = own[number * len(own) // lines]
            line = {
                k: v * noise.uniform(0.5, 1) if type(v) is float else v for k, v in line.items()
            }
            counts = {"iteration": number + 1, "steps": 2048 * (number + 1), "seconds": number / 20}
            print(json.dumps(line | counts), file=file)


def reported(_, groups, seeds, lines):
    model = Path("model").resolve()
    train("ppo", "cartpole", "--steps", 2e5, "--set", "eval_steps=2e4", out=model)
    cli("report", model, "--out", "warm.html")  # Fill the kernel cache.
    for group in range(groups):
        for seed in range(seeds):
            stretched(model, Path("runs", f"{group}-{seed}"), lines, seed, lr=(group + 1) / 1e5)
    size = sum(path.stat().st_size for path in Path("runs").glob("*/metrics.jsonl"))
    done = cli("report", "runs", "--out", "report.html", "--json")
    sizes = {"metrics": size / 1e9, "page": done.json["bytes"] / 1e6}
    return sizes | {"seconds": done.seconds, "peak": done.peak_megabytes}


@table("reports", 10)
def reports(measurements):
    rows = []
    for groups, seeds, lines in (1, 1, 1_000_000), (10, 5, 20_000), (250, 4, 1000):
        found = [measurements.measure((reported, groups, seeds, lines))]
        runs = f"{groups * seeds:,} in {groups:,} group{'s' * (groups > 1)}"
        rows.append([runs, *medians(found, metrics=".1f", page=".2f", seconds=".0f", peak=".0f")])
    return Figures(["Runs", "Metrics, GB", "Report, MB", "Seconds", "Peak memory, MB"], rows)


def tracked(seed, tracker):
    train("ppo", "cartpole", "--updates", 1)  # Fill the kernel cache.
    own = "--seconds", 20, "--seed", seed, "--track", tracker
    own += () if tracker == "none" else ("--set", "track_seconds=5")
    store = f"sqlite:///{Path('mlflow.db').resolve()}"
    result = train("ppo", "cartpole", *own, MLFLOW_TRACKING_URI=store).json
    return result["steps"] / result["seconds"]


@table("trackers", 7, compares_times=True)
def trackers(measurements):
    named = {"None": "none", "MLflow, in SQLite": "mlflow", "W&B, offline": "wandb"}
    named["One that has stalled"] = f"{FIXTURES}:Stalled"
    speeds = measurements.turns({name: (tracked, tracker) for name, tracker in named.items()})
    return Figures(["Tracker", "Steps/s"], [[n, spread(s, ",.0f")] for n, s in speeds.items()])
