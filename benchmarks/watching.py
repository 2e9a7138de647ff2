"""The size and cost of large reports, and what trackers take from training."""

import json
import random
import tempfile
from pathlib import Path

from common import SEEDS, randori, show, spread, train

STALLED = (
    "import time\n\nclass Stalled:\n    def log(self, metrics, steps):\n        time.sleep(1e6)\n"
)


def stretched(model, folder, lines, seed, **changes):
    """A run like `model` with so many lines. Its own are reused, with noise in every fraction."""
    folder.mkdir(parents=True)
    (folder / "checkpoints").symlink_to(model / "checkpoints")
    record = json.loads((model / "run.json").read_text()) | {"seed": seed}
    record["settings"] |= changes
    (folder / "run.json").write_text(json.dumps(record))
    own = list(map(json.loads, (model / "metrics.jsonl").read_text().splitlines()))
    noise = random.Random(str(folder))
    with (folder / "metrics.jsonl").open("w") as file:
        for number in range(lines):
            line = own[number * len(own) // lines]
            line = {
                k: v * noise.uniform(0.5, 1) if type(v) is float else v for k, v in line.items()
            }
            counts = {"iteration": number + 1, "steps": 2048 * (number + 1), "seconds": number / 20}
            print(json.dumps(line | counts), file=file)


def report_row(model, groups, seeds, lines):
    with tempfile.TemporaryDirectory() as scratch:
        for group in range(groups):
            for seed in range(seeds):
                stretched(
                    model, Path(scratch, f"{group}-{seed}"), lines, seed, lr=(group + 1) / 1e5
                )
        size = sum(path.stat().st_size for path in Path(scratch).glob("*/metrics.jsonl"))
        done = randori("report", scratch, "--out", Path(scratch, "report.html"), "--json")
    runs = f"{groups * seeds:,} in {groups:,} group{'s' * (groups > 1)}"
    figures = done.json["bytes"] / 1e6, done.seconds, done.peak_megabytes
    return [
        runs,
        f"{size / 1e9:.1f}",
        *(f"{v:.{n}f}" for v, n in zip(figures, (2, 0, 0), strict=True)),
    ]


def tracker_rows(scratch):
    (scratch / "stalled.py").write_text(STALLED)
    trackers = {"None": "none", "MLflow, in SQLite": "mlflow", "W&B, offline": "wandb"}
    trackers["One that has stalled"] = f"{scratch / 'stalled.py'}:Stalled"
    variables = {"MLFLOW_TRACKING_URI": f"sqlite:///{scratch}/mlflow.db", "WANDB_MODE": "offline"}
    speeds = {name: [] for name in trackers}
    for seed in SEEDS:
        for name, tracker in trackers.items():
            flags = "--seconds", 20, "--seed", seed, "--track", tracker, "--set", "track_seconds=5"
            result = train("cartpole", *flags, **variables).json
            speeds[name].append(result["steps"] / result["seconds"])
    return [[name, spread(values, ",.0f")] for name, values in speeds.items()]


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        model = Path(scratch, "model")
        randori(
            "train", "ppo", "cartpole", "--steps", 2e5, "--set", "eval_steps=2e4", "--out", model
        )
        randori("report", model, "--out", Path(scratch, "warm.html"))  # Fill the kernel cache.
        shapes = (1, 1, 1_000_000), (10, 5, 20_000), (250, 4, 1000)
        rows = [report_row(model, *shape) for shape in shapes]
        show(["Runs", "Metrics, GB", "Report, MB", "Seconds", "Peak memory, MB"], rows)
        show(["Tracker", "Steps/s"], tracker_rows(Path(scratch)))
