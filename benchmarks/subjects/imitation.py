"""Imitation: clones, what comes after them, and the speed and memory of their data."""

import sys
from pathlib import Path

from harness.common import (
    FIXTURES,
    RECALL,
    ROOT,
    cli,
    execute,
    flags,
    match,
    mean_return,
    results,
    timed,
    train,
)
from harness.jobs import kept
from harness.tables import Figures, column, median, medians, spread, spreads, table

LANDER = "LunarLander-v3"


def record(env, player, episodes, out, seed):
    cli("record", env, player, "--episodes", episodes, "--out", out, "--seed", seed)


def games_of(player):
    name = f"{player.replace(':', '-')}.csv"
    return kept(name, lambda path: record("connect4", player, 20_000, path, 0))


def share(clone, agent):
    """The clone of an agent that has not learned meets no floor."""
    return clone / agent if agent > 0 else 0


def cloned_lander(seed):
    train("ppo", LANDER, "--seed", seed, out="agent")
    record(LANDER, "agent", 50, "data", seed)
    train("bc", LANDER, "--data", "data", "--seed", seed, out="clone")
    found = {run: mean_return(LANDER, run, "--episodes", 200) for run in ("agent", "clone")}
    return found | {"share": share(found["clone"], found["agent"])}


def cloned_memory(seed, kinds):
    train("ppo", RECALL, "--seed", seed, "--steps", 500_000, "--set", "memory=lstm", out="agent")
    record(RECALL, "agent", 200, "data", seed)
    for kind in kinds:
        train("bc", RECALL, "--data", "data", "--seed", seed, "--set", f"memory={kind}", out=kind)
    found = {run: mean_return(RECALL, run) for run in ("agent", *kinds)}
    return found | {"share": share(found["lstm"], found["agent"])}


@table("imitation-clones", 10)
def clones(measurements):
    jobs = {LANDER: (cloned_lander,), RECALL: (cloned_memory, ["lstm", "none"])}
    lander, recall = measurements.together(jobs).values()
    rows = [
        [LANDER, 50, *spreads(lander, agent=".0f", clone=".0f")],
        ["RepeatPreviousEasy, `memory=lstm`", 200, *spreads(recall, agent=".3f", lstm=".3f")],
        ["The same, `memory=none`", 200, "", *spreads(recall, none=".3f")],
    ]
    return Figures(["", "Episodes recorded", "The agent", "Its clone"], rows)


def improved(seed):
    """Each run is evaluated on 50 fresh episodes after each 4,096 steps, up to its goal."""

    def curve(run, goal, *arguments):
        watched = flags({"eval_steps": 4096, "eval_episodes": 50})
        train("ppo", LANDER, "--callback", f"{FIXTURES}:{goal}", *watched, *arguments, out=run)
        return [
            (r["steps"], r["evaluation"]["return_mean"]) for r in results(run) if r["evaluation"]
        ]

    curve("source", "middling", "--seed", 100 + seed)
    record(LANDER, "source", 50, "data", seed)
    train("bc", LANDER, "--data", "data", "--seed", seed, out="clone")
    clone, blind = (mean_return(LANDER, player) for player in ("clone", "random"))
    warm = curve("warm", "good", "--seed", seed, "--init", "clone")
    cold = curve("cold", "good", "--seed", seed)
    least = (min(mean for _, mean in warm) - blind) / (clone - blind)
    steps = {"warm": warm[-1][0], "cold": cold[-1][0], "ratio": warm[-1][0] / cold[-1][0]}
    return {"clone": clone, "random": blind, "least": least} | steps


@table("imitation-improving", 20)
def improving(measurements):
    runs = measurements.together({"": (improved,)}, range(9))[""]  # Seeds differ widely.
    cells = spreads(runs, clone=".0f", least=".0%", warm=",.0f", cold=",.0f")
    ratio = median(runs, "warm") / median(runs, "cold")
    header = "The clone", "Least share of its gain", "Steps to 200", "From nothing"
    row = *medians(runs, random=".0f"), *cells, f"{ratio:.2f}"
    return Figures(["`random`", *header, "Ratio of medians"], [row])


def against_search(player):
    return match("connect4", player, "mcts:50", 1000)["score"]


def leagues_from_a_clone(seed):
    data = "--data", games_of("mcts:200"), "--config", ROOT / "examples/clone_a_search.toml"
    train("bc", "connect4", *data, "--seed", seed, out="clone")
    limits = "--seconds", 180, "--seed", seed
    timed("league", "connect4", *limits, "--init", "clone", out="warm")
    timed("league", "connect4", *limits, out="cold")
    return {
        "clone": against_search("clone"),
        "duel": match("connect4", "warm", "cold", 1000)["score"],
    }


def connect4_scores(seed):
    found = leagues_from_a_clone(seed) | {run: against_search(run) for run in ("warm", "cold")}
    cli("resume", "clone", "--set", "temperature=1")
    return found | {"hot": against_search("clone")}


@table("imitation-connect4", 25)
def connect4(measurements):
    runs = measurements.repeat((connect4_scores,))
    names = {
        "clone": "The clone",
        "hot": "The same at `temperature=1`",
        "warm": "A league from the clone",
        "cold": "A league from nothing",
    }
    (duel,) = spreads(runs, duel=".1%")
    rows = [
        [n, spread(column(runs, key), ".1%"), duel * (key == "warm")] for key, n in names.items()
    ]
    return Figures(["", "Against `mcts:50`", "Against the league from nothing"], rows)


# In a process of its own, since a large parent would count in the training's peak memory.
TIMED = """
import sys, time, randori
randori.extract("connect4", sys.argv[1], out="warm")
began = time.perf_counter()
done = randori.extract("connect4", sys.argv[1], out="frames")
print((done.training_frames + done.validation_frames) / (time.perf_counter() - began))
"""


def extracted(seed, player, repeats):
    header, *games = games_of(player).read_text().splitlines(keepends=True)
    Path("games.csv").write_text("".join([header, *games * repeats]))
    speed = execute(sys.executable, "-c", TIMED, "games.csv").json
    done = timed("bc", "connect4", "--data", "games.csv", "--seed", seed, "--set", "epochs=1")
    size = sum(each.stat().st_size for each in Path("frames").iterdir()) / 1e6
    return done.cost | {"speed": speed, "size": size}


@table("imitation-extraction", 12)
def extraction(measurements):
    """Rows cost more than moves do, so the short games of a weak player are the slowest."""
    jobs = {
        "20,000 games of `mcts:200`": (extracted, "mcts:200", 1),
        "Those ten times over": (extracted, "mcts:200", 10),
        "20,000 games of `mcts:10`": (extracted, "mcts:10", 1),
    }
    rows = [
        [name, *medians(runs, steps=",.0f", size=".0f"), *spreads(runs, speed=",.0f", peak=",.0f")]
        for name, runs in measurements.turns(jobs).items()
    ]
    return Figures(["`connect4`", "Training frames", "MB on disk", "Frames/s", "Peak MB"], rows)


def distilled(seed):
    train("muzero", "tictactoe", "--seed", seed, "--steps", 100_000, out="teacher")
    own = flags({"teacher": "teacher", "opening": 4})
    train("bc", "tictactoe", "--seed", seed, *own, out="student")
    players = ["teacher"], ["teacher", "--simulations", 0], ["student"]
    return [cli("exploit", "tictactoe", *each, "--json").json["exploitability"] for each in players]


@table("imitation-distilling", 5)
def distilling(measurements):
    runs = measurements.together({"": (distilled,)})[""]
    cells = (spread(each, ".3f") for each in zip(*runs, strict=True))
    header = "", "`muzero`", "Its bare policy", "Its student"
    return Figures(header, [["Exact exploitability", *cells]])
