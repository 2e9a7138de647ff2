"""The learning floors, each with one seed and only the runs that it needs."""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

from harness.common import FRESH
from harness.tables import Bound

from subjects import (
    cluster,
    few_steps,
    games,
    imitation,
    leagues,
    learning,
    planning,
    serving,
    teams,
)

LOOKS = 10  # Into how many parts `reach` cuts a limit.


class Check(NamedTuple):
    minutes: float
    alone: bool  # It is bounded by the clock, or needs both cores.
    title: str
    find: Callable  # From `measure` and the command's options to a dict of results.
    floors: dict  # By the keys of that dict.

    def take(self, name, measurements):
        found = self.find(
            functools.partial(measurements.measure, beside=not self.alone), measurements.options
        )
        floors = self.floors.items()
        met = all(floor.holds(found[key]) for key, floor in floors)
        measured = "; ".join(floor.form.format(found[key]) for key, floor in floors)
        wanted = "; ".join(f"{floor.relation} {floor}" for _, floor in floors)
        after = [f"{found['steps']:,.0f} steps"] if "steps" in found else []
        after += [f"{found['training']:,.0f} s"] if self.alone and "training" in found else []
        row = (
            f"`{name}`",
            self.title,
            measured,
            wanted,
            "Yes" if met else "No",
            ", ".join(after),
        )
        return {"row": row, "met": met}


def job(*parts):
    return lambda measure, _: measure(parts)


def least(value, form="{:,.0f}"):
    return Bound("at least", value, form)


def most(value, form="{:,.0f}"):
    return Bound("at most", value, form)


def over(value, form="{:,.0f}"):
    return Bound("over", value, form)


SHARE = "{:.1%}"


def played(env, seed, episodes, figure="return_mean", opponent=None):
    import randori

    found = randori.evaluate(env, "run", episodes=episodes, seed=seed, opponent=opponent)
    if figure == "return_mean":
        return found.return_mean
    draw = {"wins": 0, "score": 0.5, "unbeaten": 1}[figure]
    return (found.wins + draw * found.draws) / episodes


def judged(env, seed, part, kind, *arguments):
    """The figure of the agent in "run". A `part` below 1 asks for a quicker, rougher one."""
    if kind == "played":
        episodes, *more = arguments
        return played(env, seed, max(20, int(part * episodes)), *more)
    if kind == "lost":
        return planning.games_lost("run")
    (positions,) = arguments
    return planning.mistakes("run", positions, 600, every=round(1 / part))


def reach(seed, algorithm, env, options, limits, judge, floor):
    """Train within `limits`, and stop early if the floor is met.

    Rough looks choose the moment, and never give the figure. After the first that passes comes one
    more part of training, and a full evaluation on other episodes. If that fails, the next and
    last is at the limit.
    """
    import randori

    floor = Bound(*floor)
    if "seconds" in limits:  # Fill the kernel cache.
        with randori.Trainer(algorithm, env, out="warm", **options) as trainer:
            trainer.fit(updates=1)
    with randori.Trainer(algorithm, env, seed=seed, out="run", limits=limits, **options) as trainer:
        steps = limits.get("steps") and learning.whole_iterations(trainer, limits["steps"])
        seconds, passed = limits.get("seconds"), False

        def go_to(part):
            left = seconds and part * seconds - trainer.result["seconds"]
            if left is None or left > 0:
                trainer.fit(steps and math.ceil(part * steps), seconds=left)

        def outcome():
            figure, last = judged(env, FRESH, 1, *judge), trainer.result
            return {"figure": figure, "steps": last["steps"], "training": last["seconds"]}

        for look in range(1, LOOKS):
            go_to(look / LOOKS)
            if passed:
                if floor.holds((found := outcome())["figure"]):
                    return found
                break
            passed = floor.holds(judged(env, look, 1 / 5, *judge))
        go_to(1)
        return outcome()


def within(minutes, title, algorithm, env, judge, floor, steps=None, seconds=None, **options):
    """A floor that is to be reached within some steps or seconds."""
    limits = {name: limit for name, limit in [("steps", steps), ("seconds", seconds)] if limit}

    def find(measure, given):
        own = [*judge, planning.positions_in(given)] if judge == ["mistakes"] else judge
        return measure((reach, algorithm, env, options, limits, own, floor))

    return Check(minutes, bool(seconds), title, find, {"figure": floor})


def ppo_return(minutes, env, floor, steps, **options):
    form = "{:.3f}" if 0 < floor < 1 else "{:,.0f}"
    title = f"Return within {steps:,} steps"
    return within(minutes, title, "ppo", env, ["played", 100], least(floor, form), steps, **options)


def defaults(measure, _):
    pairs = (measure((learning.both_defaults, name)) for name in learning.KINDS)
    return {"ahead": sum(ours["return"] > theirs["return"] for ours, theirs in pairs)}


def self_play(env, opponents):
    def find(measure, _):
        found = measure((games.self_played, env, opponents))
        return found | {(name, key): found[name][key] for name in opponents for key in found[name]}

    return find


def league_exploitability(minutes, env, seconds, floor):
    find = job(leagues.exploitability, env, seconds, {})
    return Check(
        minutes, True, f"Exploitability after {seconds} s", find, {"run": most(floor, "{:.3f}")}
    )


def few_real_steps(minutes, env, target, steps, **more):
    def find(measure, _):
        own = measure((few_steps.climb, "mbmpo", env, {}, target))
        ppo = measure((few_steps.climb, "ppo", env, few_steps.FRUGAL_PPO[env], target))
        return own | {"share": own["steps"] / ppo["steps"]}

    floors = {"score": least(target), "steps": most(steps), "share": most(1 / 3, "{:.0%}"), **more}
    title = "Return; real steps; their share of PPO's" + "; seconds" * bool(more)
    return Check(minutes, bool(more), title, find, floors)


_CHECKS = {
    "ppo-acrobot": ppo_return(0.3, "Acrobot-v1", -90, 300_000),
    "ppo-pendulum": ppo_return(0.4, "Pendulum-v1", -200, 200_000),
    "ppo-lander": ppo_return(1, "LunarLander-v3", 220, 300_000),
    "ppo-hopper": ppo_return(3, "Hopper-v5", 2500, 1_000_000),
    **{
        f"ppo-{task}-{memory}": ppo_return(1.5, env, 0.9, 1_000_000, config={"memory": memory})
        for task, env in zip(("recall", "position"), learning.POPGYM, strict=True)
        for memory in ("lstm", "gru")
    },
    "ppo-traffic": Check(
        1,
        False,
        "Less waiting than `expert`",
        job(learning.waiting, None),
        {"saved": over(0, SHARE)},
    ),
    "ppo-defaults": Check(5, True, "Tasks ahead of SB3, of 5", defaults, {"ahead": least(4)}),
    "ppo-connect4": Check(
        2.3,
        True,
        "Wins against `random`; against `mcts:100`",
        self_play("connect4", ["random", "mcts:100"]),
        {("random", "wins"): least(0.97, SHARE), ("mcts:100", "wins"): over(0.5, SHARE)},
    ),
    "ppo-tictactoe": within(
        1.5,
        "Games not lost to `random`, within 120 s",
        "ppo",
        games.ZOO_TICTACTOE,
        ["played", 2000, "unbeaten", "random"],
        least(0.98, SHARE),
        seconds=120,
    ),
    "ppo-served": Check(
        0.8,
        True,
        "Return over HTTP, within 180 s",
        job(serving.learned, "ppo", serving.POLE),
        {"fresh": least(450)},
    ),
    "impala": Check(
        0.5,
        True,
        "Return with 2 workers, within 1,000,000 steps",
        job(cluster.lagging, {}),
        {"last": least(475)},
    ),
    "muzero-tictactoe": within(
        1, "Games lost, within 60 s", "muzero", "tictactoe", ["lost"], most(0), seconds=60
    ),
    "muzero-cartpole": Check(
        2,
        True,
        "Return within 100,000 steps",
        job(planning.balanced),
        {"last": least(475)},
    ),
    "muzero-traffic": Check(
        4, False, "Return above `expert`'s", job(planning.traffic_returns), {"gain": over(0)}
    ),
    "muzero-connect4": within(
        14,
        "Score against `mcts:1000`, within 1,200 s",
        "muzero",
        "connect4",
        ["played", 400, "score", "mcts:1000"],
        least(0.75, SHARE),
        seconds=1200,
    ),
    "alphazero-connect4": within(
        17,
        "Mistakes, within 1,200 s",
        "alphazero",
        "connect4",
        ["mistakes"],
        most(0.04, "{:.2%}"),
        seconds=1200,
    ),
    **{
        f"{algorithm}-dots": Check(
            3.5,
            True,
            "Wins against `random`, within 180 s",
            job(planning.dots_won, algorithm),
            {"wins": least(0.9, SHARE)},
        )
        for algorithm in ("muzero", "alphazero")
    },
    "league-rps": league_exploitability(2.2, "rps", 120, 0.05),
    "league-kuhn": league_exploitability(1.3, "openspiel:kuhn_poker", 60, 0.02),
    "league-leduc": league_exploitability(10.5, leagues.LEDUC, 600, 0.08),
    "league-skirmish": within(
        5,
        "Score against `expert`, within 600 s",
        "mappo",
        "skirmish",
        ["played", 2000, "score", "expert"],
        over(0.5, SHARE),
        seconds=600,
        league=True,
    ),
    **{
        f"{mixer}-two-step": Check(
            0.3,
            False,
            "Greedy return",
            job(teams.greedy_return, mixer),
            {"return": Bound("exactly", value)},
        )
        for mixer, value in [("qmix", 8), ("vdn", 7)]
    },
    "qmix-foraging": within(
        7,
        "Return within 2,000,000 steps and 900 s",
        "qmix",
        teams.FORAGING,
        ["played", 1000],
        least(0.9, "{:.3f}"),
        2_000_000,
        900,
    ),
    "mappo-spread": within(
        3.5,
        "Return within 600 s",
        "mappo",
        teams.SPREAD,
        ["played", 1000],
        least(-50, "{:.1f}"),
        seconds=600,
    ),
    **{
        f"{algorithm}-skirmish": within(
            1.5,
            "Wins against `expert`, within 300 s",
            algorithm,
            "skirmish",
            ["played", 2000, "wins", "expert"],
            least(0.9, SHARE),
            seconds=300,
            opponent="expert",
        )
        for algorithm in ("qmix", "mappo")
    },
    "bc-lander": Check(
        2,
        False,
        "Share of the agent's return",
        job(imitation.cloned_lander),
        {"share": least(0.9, SHARE)},
    ),
    "bc-memory": Check(
        2.5,
        False,
        "Share of the agent's return",
        job(imitation.cloned_memory, ["lstm"]),
        {"share": least(0.9, SHARE)},
    ),
    "bc-improving": Check(
        4,
        False,
        "Least share of the clone's gain; share of the steps",
        job(imitation.improved),
        {"least": least(0.8, SHARE), "ratio": most(0.5, SHARE)},
    ),
    "bc-connect4": Check(
        9,
        True,
        "The clone against `mcts:50`; its league against one from nothing",
        job(imitation.leagues_from_a_clone),
        {"clone": least(0.5, SHARE), "duel": over(0.5, SHARE)},
    ),
    "mbmpo-pendulum": few_real_steps(1.5, "Pendulum-v1", -250, 20_000, training=most(600)),
    "mbmpo-cartpole": few_real_steps(1.5, "CartPole-v1", 450, 15_000),
    "mbmpo-cheetah": Check(
        5,
        False,
        "Return after 100,000 steps",
        job(few_steps.run_cheetah, {}),
        {"score": least(500)},
    ),
}
CHECKS = dict(sorted(_CHECKS.items(), key=lambda item: item[1].minutes))
