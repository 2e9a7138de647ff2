"""The defaults on 24 tasks and games, against those of the first release at equal steps.

The defaults may be tuned on the first half alone. Each task is made by a factory, since the first
release had tuned settings for some names.
"""

import functools
import importlib
import json
import sys
from typing import NamedTuple

from harness.common import FIRST_RELEASE, FRESH, ROOT, execute, first_release, untuned
from harness.tables import Figures, median, spread, table

EXACT = "exact"  # In place of an opponent: the figure is minus the exploitability.


class Case(NamedTuple):
    env: str
    steps: int
    algorithm: str = "ppo"
    opponent: str | None = None
    episodes: int = 20


TUNED_ON = [
    Case("CartPole-v1", 50_000),
    Case("LunarLander-v3", 150_000),
    Case("Acrobot-v1", 50_000),
    Case("Pendulum-v1", 60_000),
    Case("Hopper-v5", 100_000, episodes=10),
    Case("MountainCarContinuous-v0", 100_000),
    Case("FrozenLake8x8-v1", 100_000, episodes=500),
    Case("Taxi-v4", 60_000, episodes=200),
    Case("Reacher-v5", 60_000),
    Case("InvertedDoublePendulum-v5", 60_000),
    Case("openspiel:leduc_poker", 1_000_000, opponent=EXACT),
    Case("openspiel:connect_four", 500_000, opponent="mcts:20", episodes=200),
]
HELD_OUT = [
    Case("CliffWalkingSlippery-v1", 50_000),
    Case("InvertedPendulum-v5", 30_000),
    Case("HalfCheetah-v5", 100_000, episodes=5),
    Case("Walker2d-v5", 100_000, episodes=10),
    Case("Swimmer-v5", 100_000, episodes=5),
    Case("Pusher-v5", 60_000),
    Case("popgym:popgym-HigherLowerEasy-v0", 50_000, episodes=200),
    Case("openspiel:catch", 20_000, episodes=500),
    Case("openspiel:liars_dice(dice_sides=4)", 500_000, opponent=EXACT),
    Case("openspiel:goofspiel(num_cards=4,imp_info=true)", 300_000, opponent=EXACT),
    Case("openspiel:y(board_size=6)", 300_000, opponent="mcts:20", episodes=200),
    Case("openspiel:mnk(m=5,n=5,k=4)", 20_000, "alphazero", "mcts:100", 30),
]


def make(name):
    package, _, game = name.partition(":")
    if package == "openspiel":
        return importlib.import_module("pyspiel").load_game(game)
    env = importlib.import_module("gymnasium").make(name)
    is_endless = "Cliff" in name  # It is registered with no time limit.
    return importlib.import_module("gymnasium.wrappers").TimeLimit(env, 200) if is_endless else env


def figure(seed, name, steps, algorithm, opponent, episodes):
    """The agent's mean return, as the version that trained it plays it."""
    import randori

    env, quiet = functools.partial(make, name), {"eval_opponent": None} if opponent else {}
    with randori.Trainer(algorithm, env, quiet, seed=seed, out=f"run-{seed}") as trainer:
        trainer.fit(steps)
    if opponent == EXACT:
        return -randori.exploit(env, trainer.agent).exploitability
    options = {"episodes": episodes, "seed": FRESH, "opponent": opponent}
    return randori.evaluate(env, trainer.agent, **options).return_mean


def figures(_, case, is_old):
    """One for each seed, from a process that imports that version."""
    paths = f"{(first_release() if is_old else ROOT) / 'src'}:{ROOT / 'benchmarks'}"
    return execute(sys.executable, "-m", __name__, json.dumps(case), PYTHONPATH=paths).json


def verdict(now, then):
    if max(now) < min(then):
        return "Worse"
    if min(now) > max(then):
        return "Better in every seed"
    return "Better" if median(now) > median(then) else "No better"


@table("suite-tuned-on", 8, TUNED_ON)
@table("suite-held-out", 8, HELD_OUT)
def compare(measurements, cases):
    jobs = {(case, old): (figures, case, old) for case in cases for old in (False, True)}
    found, rows = measurements.together(jobs, [0]), []
    for case in cases:
        (now,), (then,) = found[case, False], found[case, True]
        form = ",.0f" if abs(median(now)) >= 20 else ".2f"
        cells = f"`{case.algorithm}`", f"{case.steps:,}", spread(now, form), spread(then, form)
        rows.append([f"`{case.env}`", *cells, verdict(now, then)])
    header = "Task", "", "Steps", "Return", f"At {FIRST_RELEASE}", "Verdict"
    return Figures(header, rows, "3 seeds")


if __name__ == "__main__":
    print(json.dumps([figure(seed, *json.loads(sys.argv[1])) for seed in untuned(3)]))
