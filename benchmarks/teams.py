"""Teams: QMIX, VDN and MAPPO, each with its preset.

Name some of two-step, foraging, spread, skirmish and league to run only those.
"""

import sys
import tempfile

from common import SEEDS, flags, randori, show, spread

FORAGING = "lbforaging:Foraging-2s-8x8-2p-2f-coop-v3"
SPREAD = "pettingzoo:mpe2:mpe/simple_spread-v4"
COSTS = ["Steps", "Seconds", "Peak MB"]


def evaluated(env, player, *arguments):
    (result,) = randori("eval", env, player, "--json", *arguments).json["results"]
    return result


def trials(env, seeds, training, evaluation):
    """For each seed, the evaluation of a new run, and what the run cost."""
    for seed in seeds:
        with tempfile.TemporaryDirectory() as run:
            done = randori(*training, "--seed", seed, "--out", run, "--json")
            costs = done.json["steps"], done.seconds, done.peak_megabytes
            yield evaluated(env, run, *evaluation), costs


def row(name, found, score, form):
    results, costs = zip(*found, strict=True)
    columns = (spread(column, ",.0f") for column in zip(*costs, strict=True))
    return [name, spread([score(each) for each in results], form), *columns]


def two_step():
    rows = []
    for mixer in ("qmix", "vdn"):
        training = "train", "qmix", "two-step", *flags({"mixer": mixer, "epsilon": 1})
        found = list(trials("two-step", range(5), training, ["--greedy"]))
        returns = ", ".join(f"{result['return_mean']:g}" for result, _ in found)
        rows.append([f"`mixer={mixer}`", returns, spread([costs[1] for _, costs in found], ".0f")])
    show(["two-step", "Greedy return, by seed", "Seconds"], rows)


def cooperation(algorithm, env, most_steps, most_seconds, form):
    episodes = "--episodes", 1000
    training = "train", algorithm, env, "--steps", most_steps, "--seconds", most_seconds
    found = trials(env, SEEDS, training, episodes)
    rows = [row(f"`{algorithm}`", found, lambda result: result["return_mean"], form)]
    rows.append(
        ["`random`", f"{evaluated(env, 'random', *episodes)['return_mean']:{form}}", *"   "]
    )
    show([env.rpartition(":")[2], "Return", *COSTS], rows)


def wins(result):
    return result["wins"] / result["episodes"]


def skirmish():
    games, rows = ("--opponent", "expert", "--episodes", 2000), []
    for algorithm, steps in (("qmix", 500_000), ("mappo", 2_000_000)):
        limits = "--steps", steps, "--seconds", 300
        training = "train", algorithm, "skirmish", "--opponent", "expert", *limits
        rows.append(row(f"`{algorithm}`", trials("skirmish", SEEDS, training, games), wins, ".1%"))
    for script in ("expert", "random"):
        rows.append([f"`{script}`", f"{wins(evaluated('skirmish', script, *games)):.1%}", *"   "])
    show(["skirmish", "Wins against `expert`", *COSTS], rows)


def league():
    with tempfile.TemporaryDirectory() as run:
        limits = "--seconds", 600, "--out", run, "--json"
        done = randori("league", "skirmish", "--algo", "mappo", *limits)
        (pair,) = randori("arena", "skirmish", run, "expert", "--games", 2000, "--json").json[
            "pairs"
        ]
    record = f"{pair['wins']:,}, {pair['draws']:,}, {pair['losses']:,}"
    costs = done.json["steps"], done.seconds, done.peak_megabytes
    show(
        ["skirmish", "Wins, draws and losses against `expert`", "Members", *COSTS],
        [
            [
                "The main of a `mappo` league",
                record,
                done.json["members"],
                *(f"{c:,.0f}" for c in costs),
            ]
        ],
    )


PARTS = {
    "two-step": two_step,
    "foraging": lambda: cooperation("qmix", FORAGING, 1_200_000, 900, ".3f"),
    "spread": lambda: cooperation("mappo", SPREAD, 300_000, 600, ".1f"),
    "skirmish": skirmish,
    "league": league,
}

if __name__ == "__main__":
    for name in sys.argv[1:] or PARTS:
        PARTS[name]()
