"""Teams: QMIX, VDN and MAPPO, with default settings."""

from harness.common import ROOT, evaluated, flags, timed, train, untuned
from harness.tables import Figures, column, highest_peak, medians, spreads, table

FORAGING = "lbforaging:Foraging-2s-8x8-2p-2f-coop-v3"
SPREAD = "pettingzoo:mpe2:mpe/simple_spread-v4"
COSTS = "Steps", "Seconds", "Peak MB"


def costs(runs):
    return *medians(runs, steps=",.0f"), *spreads(runs, seconds=",.0f"), highest_peak(runs)


def greedy_return(seed, mixer):
    settings = "--config", ROOT / "examples/two_step.toml", *flags({"mixer": mixer})
    cost = timed("qmix", "two-step", "--seed", seed, *settings, out="run").cost
    return cost | {"return": evaluated("two-step", "run", "--greedy")["return_mean"]}


@table("teams-two-step", 4)
def two_step(measurements):
    jobs = {f"`mixer={mixer}`": (greedy_return, mixer) for mixer in ("qmix", "vdn")}
    rows = [
        [name, ", ".join(f"{n:g}" for n in column(runs, "return")), *spreads(runs, seconds=".0f")]
        for name, runs in measurements.turns(jobs, range(5)).items()
    ]
    return Figures(["two-step", "Greedy return, by seed", "Seconds"], rows)


def team_return(_, env, player):
    return evaluated(env, player, "--episodes", 500)["return_mean"]


def cooperated(seed, algorithm, env, steps):
    cost = train(algorithm, env, "--steps", steps, "--seed", seed, out="run").cost
    return cost | {player: team_return(seed, env, player) for player in ("run", "random")}


@table("teams-others", 12)
def cooperation(measurements):
    cases = {("qmix", FORAGING, 1_200_000): ".3f", ("mappo", SPREAD, 300_000): ".1f"}
    found = measurements.together({case: (cooperated, *case) for case in cases}, untuned(1))
    rows = []
    for (algorithm, env, _), runs, form in zip(found, found.values(), cases.values(), strict=True):
        name = f"{env.rpartition(':')[2]}, `{algorithm}`"
        rows.append([name, *spreads(runs, run=form), *medians(runs, random=form), *costs(runs)])
    return Figures(["", "Return", "`random`", *COSTS], rows)


def wins(_, player):
    found = evaluated("skirmish", player, "--opponent", "expert", "--episodes", 2000)
    return found["wins"] / found["episodes"]


def skirmished(seed, algorithm, steps):
    limits = "--opponent", "expert", "--steps", steps, "--seed", seed
    return train(algorithm, "skirmish", *limits, out="run").cost | {"wins": wins(seed, "run")}


@table("teams-skirmish", 4)
def skirmish(measurements):
    budgets = {"qmix": 500_000, "mappo": 2_000_000}
    jobs = {f"`{name}`": (skirmished, name, steps) for name, steps in budgets.items()}
    found = measurements.together(jobs, untuned(3))
    rows = [[name, *spreads(runs, wins=".1%"), *costs(runs)] for name, runs in found.items()]
    for script in ("expert", "random"):
        rows.append([f"`{script}`", f"{measurements.measure((wins, script)):.1%}", "", "", ""])
    return Figures(["skirmish", "Wins against `expert`", *COSTS], rows)
