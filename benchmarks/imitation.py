"""Imitation: clones, what comes after them, and the speed and memory of their data.

Name some of lander, memory, improving, connect4, distilling and data to run only those.
"""

import functools
import json
import shutil
import statistics
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from common import SEEDS, flags, python, randori, show, spread

LANDER, RECALL = "LunarLander-v3", "popgym:popgym-RepeatPreviousEasy-v0"
FRESH = "--seed", 1000  # No recording has this seed.
KEPT = tempfile.TemporaryDirectory()  # For what several parts use.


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


@functools.cache
def games_of(player):
    return record("connect4", player, 20_000, Path(KEPT.name, f"{player[5:]}.csv"), 0)


def lander(folder):
    rows = []
    for seed in SEEDS:
        source, clone = folder / f"source-{seed}", folder / f"clone-{seed}"
        train("ppo", LANDER, source, "--seed", seed)
        data = record(LANDER, source, 50, folder / f"data-{seed}", seed)
        train("bc", LANDER, clone, "--data", data, "--seed", seed)
        theirs, ours = (mean_return(LANDER, run, "--episodes", 200) for run in (source, clone))
        rows.append((theirs, ours, ours / theirs))
    forms = ".0f", ".0f", ".0%"
    show(
        [LANDER, "The agent", "Its clone", "Share"],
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


UNTIL = """
def reach(goal):
    def callback(control):
        if (control.result["evaluation"] or {}).get("return_mean", 0) >= goal:
            control.stop()
    return callback

middling, good = reach(100), reach(200)
"""


def improving(folder):
    """Each run is evaluated on 50 fresh episodes after each 4,096 steps, up to its goal."""
    (folder / "until.py").write_text(UNTIL)
    floor = mean_return(LANDER, "random")

    def curve(run, goal, *arguments):
        watched = flags({"eval_steps": 4096, "eval_episodes": 50})
        train("ppo", LANDER, run, "--callback", f"{folder}/until.py:{goal}", *watched, *arguments)
        results = map(json.loads, (run / "metrics.jsonl").read_text().splitlines())
        return [(r["steps"], r["evaluation"]["return_mean"]) for r in results if r["evaluation"]]

    def row(seed):
        source, clone = folder / f"source-{seed}", folder / f"clone-{seed}"
        curve(source, "middling", "--seed", 100 + seed)
        data = record(LANDER, source, 50, folder / f"data-{seed}", seed)
        train("bc", LANDER, clone, "--data", data, "--seed", seed)
        cloned = mean_return(LANDER, clone)
        warm = curve(folder / f"warm-{seed}", "good", "--seed", seed, "--init", clone)
        cold = curve(folder / f"cold-{seed}", "good", "--seed", seed)
        kept = (min(mean for _, mean in warm) - floor) / (cloned - floor)
        print(cloned, kept, warm[-1], cold[-1], file=sys.stderr)
        return cloned, kept, warm[-1][0], cold[-1][0]

    with ThreadPoolExecutor(2) as both:  # Nothing is timed, and seeds differ widely.
        columns = list(zip(*both.map(row, range(9)), strict=True))
    ratio = statistics.median(columns[2]) / statistics.median(columns[3])
    header = "The clone", "Least share of its gain", "Steps to 200", "From nothing", "Ratio"
    cells = map(spread, columns, (".0f", ".0%", ",.0f", ",.0f"))
    show([LANDER, *header], [[f"`random` gets {floor:.0f}", *cells, f"{ratio:.2f}"]])


def connect4(folder):
    data, rows = games_of("mcts:200"), []
    for seed in SEEDS:
        clone, warm, cold = (folder / f"{name}-{seed}" for name in ("clone", "warm", "cold"))
        train("bc", "connect4", clone, "--data", data, "--seed", seed)
        league = "league", "connect4", "--seconds", 180, "--seed", seed
        randori(*league, "--init", clone, "--out", warm)
        randori(*league, "--out", cold)
        scores = [score("connect4", player, "mcts:50", 1000) for player in (clone, warm, cold)]
        duel = score("connect4", warm, cold, 1000)
        randori("resume", clone, "--set", "temperature=1")
        rows.append((duel, score("connect4", clone, "mcts:50", 1000), *scores))
        print(rows[-1], file=sys.stderr)
    duel, *scores = zip(*rows, strict=True)
    names = "The clone, at `temperature=1`", "The clone", "A league from it", "One from nothing"
    duels = "", "", spread(duel, ".1%"), ""
    show(
        ["connect4", "Score against `mcts:50`", "Against the league from nothing"],
        zip(names, (spread(each, ".1%") for each in scores), duels, strict=True),
    )


def distilling(folder):
    rows = []
    for seed in SEEDS:
        teacher, student = folder / f"teacher-{seed}", folder / f"student-{seed}"
        train("muzero", "tictactoe", teacher, "--seed", seed, "--steps", 100_000)
        own = flags({"teacher": teacher, "opening": 4})
        train("bc", "tictactoe", student, "--seed", seed, *own)
        players = [teacher], [teacher, "--simulations", 0], [student]
        found = (randori("exploit", "tictactoe", *player, "--json").json for player in players)
        rows.append([each["exploitability"] for each in found])
    cells = (spread(column, ".3f") for column in zip(*rows, strict=True))
    header = "`muzero`", "Its bare policy", "Its student"
    show(["tictactoe", *header], [["Exact exploitability", *cells]])


TIMED = """
import sys, time, randori
randori.extract("connect4", sys.argv[1], out=sys.argv[2] + "-warm")
began = time.perf_counter()
done = randori.extract("connect4", sys.argv[1], out=sys.argv[2])
print((done.training_frames + done.validation_frames) / (time.perf_counter() - began))
"""


def data(folder):
    """Rows cost more than moves do, so the short games of a weak player are the slowest."""
    header, *games = games_of("mcts:200").read_text().splitlines(keepends=True)
    (tenfold := folder / "tenfold.csv").write_text("".join([header, *games * 10]))
    files = {
        "20,000 games of `mcts:200`": games_of("mcts:200"),
        "Those ten times over": tenfold,
        "20,000 games of `mcts:10`": games_of("mcts:10"),
    }
    rows, once = [], flags({"epochs": 1})
    for name, file in files.items():
        found = []
        for seed in SEEDS:
            (scratch := folder / "scratch").mkdir()
            speed = python("-c", TIMED, file, scratch / "frames").json
            done = train("bc", "connect4", scratch / "run", "--data", file, "--seed", seed, *once)
            size = sum(each.stat().st_size for each in (scratch / "frames").iterdir()) / 1e6
            found.append((speed, done.peak_megabytes))
            shutil.rmtree(scratch)
        cells = (spread(column, ",.0f") for column in zip(*found, strict=True))
        rows.append([name, f"{done.json['steps']:,}", f"{size:.0f}", *cells])
    show(["connect4", "Training frames", "MB on disk", "Frames/s", "Peak MB"], rows)


PARTS = lander, memory, improving, connect4, distilling, data

if __name__ == "__main__":
    parts = {part.__name__: part for part in PARTS}
    for name in sys.argv[1:] or parts:
        with tempfile.TemporaryDirectory() as scratch:
            parts[name](Path(scratch))
