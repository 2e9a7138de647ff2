"""Teams: QMIX, VDN and MAPPO, each with its preset."""

from harness.common import evaluated, flags, match, timed
from harness.tables import Figures, column, highest_peak, medians, spreads, table

FORAGING = "lbforaging:Foraging-2s-8x8-2p-2f-coop-v3"
SPREAD = "pettingzoo:mpe2:mpe/simple_spread-v4"
COSTS = "Steps", "Seconds", "Peak MB"


def costs(runs):
    return *medians(runs, steps=",.0f"), *spreads(runs, seconds=",.0f"), highest_peak(runs)


def greedy_return(seed, mixer):
    settings = flags({"mixer": mixer, "epsilon": 1})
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
    return evaluated(env, player, "--episodes", 1000)["return_mean"]


def cooperated(seed, algorithm, env, steps, seconds):
    limits = "--steps", steps, "--seconds", seconds, "--seed", seed
    return timed(algorithm, env, *limits, out="run").cost | {"run": team_return(seed, env, "run")}


@table("teams-others", 45)
def cooperation(measurements):
    rows = []
    for algorithm, env, *limits, form in [
        ("qmix", FORAGING, 1_200_000, 900, ".3f"),
        ("mappo", SPREAD, 300_000, 600, ".1f"),
    ]:
        runs = measurements.repeat((cooperated, algorithm, env, *limits))
        blind = measurements.measure((team_return, env, "random"))
        name = f"{env.rpartition(':')[2]}, `{algorithm}`"
        rows.append([name, *spreads(runs, run=form), f"{blind:{form}}", *costs(runs)])
    return Figures(["", "Return", "`random`", *COSTS], rows)


def wins(_, player):
    found = evaluated("skirmish", player, "--opponent", "expert", "--episodes", 2000)
    return found["wins"] / found["episodes"]


def skirmished(seed, algorithm, steps):
    limits = "--opponent", "expert", "--steps", steps, "--seconds", 300, "--seed", seed
    return timed(algorithm, "skirmish", *limits, out="run").cost | {"wins": wins(seed, "run")}


def league(seed):
    limits = "--algo", "mappo", "--seconds", 600, "--seed", seed
    done = timed("league", "skirmish", *limits, out="run")
    won = match("skirmish", "run", "expert", 2000)["wins"] / 2000
    return done.cost | {"wins": won, "members": done.json["members"]}


@table("teams-skirmish", 22)
def skirmish(measurements):
    budgets = {"qmix": 500_000, "mappo": 2_000_000}
    found = measurements.turns(
        {f"`{name}`": (skirmished, name, steps) for name, steps in budgets.items()}
    )
    main = measurements.measure((league,))
    found[f"The main of a `mappo` league of {main['members']} members"] = [main]
    rows = [[name, *spreads(runs, wins=".1%"), *costs(runs)] for name, runs in found.items()]
    for script in ("expert", "random"):
        rows.append([f"`{script}`", f"{measurements.measure((wins, script)):.1%}", "", "", ""])
    return Figures(["skirmish", "Wins against `expert`", *COSTS], rows)
