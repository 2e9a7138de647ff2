"""Whole processes that reach a goal: PPO against its peers, and MuZero at tic-tac-toe."""

import math

from common import peer, timed
from planning import games_lost
from tables import (
    Bound,
    Figures,
    Score,
    Target,
    column,
    lead,
    median,
    spread,
    spreads,
    table,
    times,
)

LADDER = [1000 * n for n in (5, 10, 15, 20, 25, 30, 40, 50, 60, 80, 100, 125, 150, 200, 250, 300)]
HELD = 2  # The rungs after it at which an unbeaten agent must still be so.


def ours(seed, env, goal):
    done = timed("ppo", env, "--seed", seed, "--stop-return", goal, "--steps", 10**6)
    return done.cost | {"solved": done.json["return_mean"] >= goal}


def theirs(seed, library, cores, env, goal, cap):
    done = peer(library, "solve", seed, cores, env, goal, cap)
    solved = done.json["solved"] and done.seconds <= cap
    return {"seconds": min(done.seconds, cap), "steps": done.json["steps"], "solved": solved}


def race(book, env, goal):
    cap = float(book.options.cap)
    # With networks this small, SB3 is faster on one thread than on two.
    jobs = {
        "Randori": (ours, env, goal),
        "SB3": (theirs, "sb3", 1, env, goal, cap),
        "SBX": (theirs, "sbx", 2, env, goal, cap),
    }
    if env == "CartPole-v1":
        jobs["Randori, on its own `cartpole`"] = ours, "cartpole", goal
        jobs["Rejax, on gymnax's"] = theirs, "rejax", 2, env, goal, cap

    def goes_on(name, found):
        return name.startswith("Randori") or sum(column(found[name], "seconds")) < cap

    found = book.turns(jobs, goes_on=goes_on)
    seconds = {name: median(runs, "seconds") for name, runs in found.items()}
    # Whether the median is only the least that it could be.
    short = {
        name: median([run["seconds"] if run["solved"] else math.inf for run in runs])
        > seconds[name]
        for name, runs in found.items()
    }

    def sooner(name, than):
        if short[name]:
            return "" if short[than] else f"at most {seconds[than] / seconds[name]:.1f}x"
        return lead(seconds[than] / seconds[name], short[than])

    rows = [
        [
            name,
            *spreads(runs, seconds=".1f", steps=",.0f"),
            f"{sum(column(runs, 'solved'))} of {len(runs)}",
            "" if name == "SB3" else sooner(name, "SB3"),
            "" if name.startswith("Randori") else sooner("Randori", name),
        ]
        for name, runs in found.items()
    ]
    jax = min((name for name in found if name.startswith(("SBX", "Rejax"))), key=seconds.get)
    ratio = None if short["Randori"] else seconds["SB3"] / seconds["Randori"]
    header = "Seconds", "Steps", "Solved", "Sooner than SB3", "Randori against it"
    score = Score(ratio, sooner("Randori", "SB3"), sooner("Randori", jax))
    seeds = f"{len(found['Randori'])} seeds at most, and a cap of {cap:g} s for a peer"
    return Figures([f"{env} to {goal:,}", *header], rows, [score], seeds)


for name, minutes, env, goal, floor in [
    ("cartpole", 4, "CartPole-v1", 475, 4),
    ("lander", 22, "LunarLander-v3", 200, 6),
    ("hopper", 24, "Hopper-v5", 2000, 5),
]:
    target = times(f"Time to {goal:,} on {env}, against SB3", floor, 10)
    table(f"solve-{name}", minutes, env, goal, targets=[target])(race)


def climb(seed):
    """The games lost at each rung, until enough in a row have lost none. It is not timed."""
    import randori

    lost = []
    with randori.Trainer("muzero", "tictactoe", seed=seed, out="run") as trainer:
        while len(lost) < len(LADDER) and lost[-1 - HELD :] != [0] * (1 + HELD):
            trainer.fit(LADDER[len(lost)])
            lost.append(games_lost("run"))
    return lost


def whole_run(seed, *limits):
    done = timed("muzero", "tictactoe", "--seed", seed, *limits, out="run")
    return done.cost | {"lost": games_lost("run")}


@table(
    "solve-tictactoe",
    8,
    targets=[
        Target(
            "Time for `muzero` to be unbeatable at `tictactoe`",
            *(Bound("at most", seconds, "{} s") for seconds in (30, 10)),
        )
    ],
)
def tictactoe(book):
    rows, seconds = [], []
    for seed, lost in enumerate(book.together({"": (climb,)})[""]):
        first = lost.index(0) if 0 in lost else None
        holds = lost[-1 - HELD :] == [0] * (1 + HELD)
        rung = len(lost) - 1 - HELD if holds else first
        cells, counts = ["Never", ""], False
        if rung is not None:
            run = book.measure((whole_run, "--steps", LADDER[rung]), seed)
            note = "" if holds else ", fragile"
            note += f", but lost {run['lost']}" * bool(run["lost"])
            cells, counts = [f"{LADDER[rung]:,}{note}", f"{run['seconds']:.1f}"], not note
        seconds.append(run["seconds"] if counts else math.inf)
        plain = book.measure((whole_run,), seed)
        fragile = "" if first == rung else f"{LADDER[first]:,}"
        whole = f"{plain['steps']:,}", f"{plain['seconds']:.1f}", plain["lost"]
        rows.append([seed, *cells, fragile, *whole])
    header = "Seed", "Unbeaten from step", "Seconds", "Earlier, but fragile"
    header += "The preset's budget", "Seconds", "Games lost"
    text = f"{spread(seconds, '.1f')} s".replace("inf", "∞")
    return Figures(header, rows, [Score(median(seconds), text)])
