"""Imitation: clones, what comes after them, and the speed and memory of their data.

Name some of lander, memory, improving, connect4, distilling and data to run only those.
"""

import json
import shutil
import statistics
import sys
import tempfile
from pathlib import Path

from common import SEEDS, flags, python, randori, show, spread

LANDER, RECALL = "LunarLander-v3", "popgym:popgym-RepeatPreviousEasy-v0"
FRESH = "--seed", 1000  # No recording has this seed.


def train(algorithm, env, out, *arguments):
    return randori("train", algorithm, env, "--out", out, "--json", *arguments)


def mean_return(env, player, *arguments):
    (result,) = randori("eval", env, player, *FRESH, "--json", *arguments).json["results"]
    return result["return_mean"]


def score(env, player, opponent, games):
    (pair,) = randori("arena", env, player, opponent, "--games", games, "--json").json["pairs"]
    return (pair["wins"] + pair["draws"] / 2) / games


def record(env, player, episodes, out, seed):
    randori("record", env, player, "--episodes", episodes, "--out", out, "--seed", seed)
    return out


def lander(folder):
    rows = []
    for seed in SEEDS:
        source, clone = folder / f"source-{seed}", folder / f"clone-{seed}"
        train("ppo", LANDER, source, "--seed", seed)
        data = record(LANDER, source, 50, folder / f"data-{seed}", seed)
        seconds = train("bc", LANDER, clone, "--data", data, "--seed", seed).seconds
        theirs, ours = (mean_return(LANDER, run, "--episodes", 200) for run in (source, clone))
        rows.append((theirs, ours, ours / theirs, seconds))
    forms = ".0f", ".0f", ".0%", ".0f"
    show(
        [LANDER, "The agent", "Its clone", "Share", "Seconds"],
        [["50 episodes", *map(spread, zip(*rows, strict=True), forms)]],
    )


def memory(folder):
    found = {"lstm": [], "none": []}
    for seed in SEEDS:
        source = folder / f"source-{seed}"
        train("ppo", RECALL, source, "--seed", seed, "--steps", 500_000, "--set", "memory=lstm")
        data = record(RECALL, source, 200, folder / f"data-{seed}", seed)
        theirs = mean_return(RECALL, source)
        for kind, rows in found.items():
            clone, own = folder / f"{kind}-{seed}", flags({"memory": kind})
            done = train("bc", RECALL, clone, "--data", data, "--seed", seed, *own)
            rows.append((theirs, mean_return(RECALL, clone), done.json["best_validation_accuracy"]))
    forms = ".3f", ".3f", ".1%"
    show(
        ["RepeatPreviousEasy", "The agent", "Its clone", "Validation accuracy"],
        [[f"`memory={k}`", *map(spread, zip(*v, strict=True), forms)] for k, v in found.items()],
    )


def improving(folder):
    """Each run is evaluated on 100 fresh episodes after each 2,048 steps, until it gets 200."""
    (folder / "until.py").write_text(
        "def good(control):\n"
        "    if (control.result['evaluation'] or {}).get('return_mean', 0) >= 200:\n"
        "        control.stop()\n"
    )
    watched = "--callback", f"{folder}/until.py:good", *flags({"eval_steps": 2048})
    floor, rows = mean_return(LANDER, "random"), []

    def curve(run, *arguments):
        train("ppo", LANDER, run, *watched, "--set", "eval_episodes=100", *arguments)
        results = map(json.loads, (run / "metrics.jsonl").read_text().splitlines())
        return [(r["steps"], r["evaluation"]["return_mean"]) for r in results if r["evaluation"]]

    for seed in SEEDS:
        source, clone = folder / f"source-{seed}", folder / f"clone-{seed}"
        train("ppo", LANDER, source, "--seed", 100 + seed, "--stop-return", 50)
        data = record(LANDER, source, 50, folder / f"data-{seed}", seed)
        train("bc", LANDER, clone, "--data", data, "--seed", seed)
        cloned = mean_return(LANDER, clone)
        warm = curve(folder / f"warm-{seed}", "--seed", seed, "--init", clone)
        cold = curve(folder / f"cold-{seed}", "--seed", seed)
        kept = (min(mean for _, mean in warm) - floor) / (cloned - floor)
        rows.append((cloned, kept, warm[-1][0], cold[-1][0]))
        print(rows[-1], warm[-1], cold[-1], file=sys.stderr)
    columns = list(zip(*rows, strict=True))
    ratio = statistics.median(columns[2]) / statistics.median(columns[3])
    header = "The clone", "Least share of its gain", "Steps to 200", "From nothing", "Ratio"
    cells = map(spread, columns, (".0f", ".0%", ",.0f", ",.0f"))
    show([LANDER, *header], [[f"`random` gets {floor:.0f}", *cells, f"{ratio:.2f}"]])


def connect4(folder):
    rows = []
    for seed in SEEDS:
        clone, warm, cold = (folder / f"{name}-{seed}" for name in ("clone", "warm", "cold"))
        data = record("connect4", "mcts:200", 20_000, folder / f"games-{seed}.csv", seed)
        seconds = train("bc", "connect4", clone, "--data", data, "--seed", seed).seconds
        league = "league", "connect4", "--seconds", 180, "--seed", seed
        randori(*league, "--init", clone, "--out", warm)
        randori(*league, "--out", cold)
        players = clone, f"greedy:{clone}", warm, cold
        scores = [score("connect4", player, "mcts:50", 1000) for player in players]
        rows.append((seconds, score("connect4", warm, cold, 1000), *scores))
    seconds, duel, *scores = zip(*rows, strict=True)
    names = [
        f"The clone, trained in {statistics.median(seconds):.0f} s",
        "The same, greedy",
        "A league from the clone",
        "A league from nothing",
    ]
    duels = "", "", spread(duel, ".1%"), ""
    show(
        ["connect4", "Score against `mcts:50`", "Against the league from nothing"],
        zip(names, (spread(each, ".1%") for each in scores), duels, strict=True),
    )


def distilling(folder):
    rows = []
    for seed in SEEDS:
        teacher, student = folder / f"teacher-{seed}", folder / f"student-{seed}"
        train("muzero", "tictactoe", teacher, "--seed", seed, "--seconds", 60)
        own = flags({"teacher": teacher, "opening": 4})
        seconds = train("bc", "tictactoe", student, "--seed", seed, *own).seconds
        losses = [
            randori(
                "eval",
                "tictactoe",
                *player,
                "--opponent",
                "random",
                "--episodes",
                5000,
                "--greedy",
                "--json",
            )
            for player in ([teacher], [teacher, "--simulations", 0], [student])
        ]
        rows.append([*(each.json["results"][0]["losses"] / 5000 for each in losses), seconds])
    cells = map(spread, zip(*rows, strict=True), (".2%", ".2%", ".2%", ".0f"))
    header = "`muzero`", "Its bare policy", "Its student", "Seconds"
    show(["tictactoe", *header], [["Losses to `random`", *cells]])


TIMED = """
import sys, time, randori
randori.extract("connect4", sys.argv[1], out=sys.argv[2] + "-warm")
began = time.perf_counter()
done = randori.extract("connect4", sys.argv[1], out=sys.argv[2])
print((done.training_frames + done.validation_frames) / (time.perf_counter() - began))
"""


def data(folder):
    rows = []
    for games in (20_000, 200_000):
        file, found = record("connect4", "mcts:10", games, folder / f"{games}.csv", 0), []
        for seed in SEEDS:
            (scratch := folder / "scratch").mkdir()
            speed = python("-c", TIMED, file, scratch / "frames").json
            done = train(
                "bc",
                "connect4",
                scratch / "run",
                "--data",
                file,
                "--seed",
                seed,
                "--set",
                "epochs=1",
            )
            size = sum(each.stat().st_size for each in (scratch / "frames").iterdir()) / 1e6
            found.append((speed, done.peak_megabytes))
            shutil.rmtree(scratch)
        cells = (spread(column, ",.0f") for column in zip(*found, strict=True))
        rows.append([f"{games:,} games", f"{done.json['steps']:,}", f"{size:.0f}", *cells])
    show(["connect4", "Training frames", "MB on disk", "Frames/s", "Peak MB"], rows)


PARTS = lander, memory, improving, connect4, distilling, data

if __name__ == "__main__":
    parts = {part.__name__: part for part in PARTS}
    for name in sys.argv[1:] or parts:
        with tempfile.TemporaryDirectory() as scratch:
            parts[name](Path(scratch))
