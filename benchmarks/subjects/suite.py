"""The defaults on twenty tasks and games, against those of the first release at equal steps.

The defaults may be tuned on the first half alone. Each task is made by a factory, so that the first
release cannot give it a preset.
"""

from pathlib import Path
from typing import NamedTuple

from harness.common import FRESH, HERE, ROOT, cli, first_release, train
from harness.tables import Figures, median, spread, table

GAMES = HERE / "subjects/python_games.py"
FACTORY = """
def make():
    import {0}
    return {0}.{1}({2!r})
"""


class Case(NamedTuple):
    env: str
    steps: int
    algorithm: str = "ppo"
    opponent: str | None = None


TUNED_ON = [
    Case("CartPole-v1", 100_000),
    Case("LunarLander-v3", 300_000),
    Case("Acrobot-v1", 300_000),
    Case("Pendulum-v1", 200_000),
    Case("Hopper-v5", 1_000_000),
    Case("MountainCarContinuous-v0", 100_000),
    Case("openspiel:tic_tac_toe", 20_000, "alphazero", "mcts:100"),
    Case("openspiel:connect_four", 100_000, "alphazero", "mcts:100"),
    Case(f"{GAMES}:ConnectFour", 100_000, "alphazero", "mcts:100"),
    Case(f"{GAMES}:Hex", 100_000, "alphazero", "mcts:100"),
]
HELD_OUT = [
    Case("Blackjack-v1", 50_000),
    Case("Taxi-v4", 100_000),
    Case("FrozenLake-v1", 50_000),
    Case("FrozenLake8x8-v1", 100_000),
    Case("LunarLanderContinuous-v3", 100_000),
    Case("InvertedDoublePendulum-v5", 100_000),
    Case("Reacher-v5", 100_000),
    Case("HalfCheetah-v5", 100_000),
    Case("openspiel:breakthrough(rows=5,columns=4)", 30_000, "alphazero", "mcts:100"),
    Case("openspiel:mnk(m=5,n=5,k=4)", 30_000, "alphazero", "mcts:100"),
]


def score(seed, env, steps, algorithm, opponent, is_old):
    """The mean return of the agent, as the version that trained it plays it."""
    if not env.endswith(("ConnectFour", "Hex")):
        package, _, name = env.rpartition(":")
        maker = ("pyspiel", "load_game") if package else ("gymnasium", "make")
        Path("task.py").write_text(FACTORY.format(*maker, name))
        env = "task.py:make"
    source = {"PYTHONPATH": str((first_release() if is_old else ROOT) / "src")}
    train(algorithm, env, "--steps", steps, "--seed", seed, out="run", **source)
    episodes = 2000 if steps <= 50_000 and not opponent else 30
    arguments = (
        "--episodes",
        episodes,
        "--seed",
        FRESH,
        *(["--opponent", opponent] * bool(opponent)),
    )
    (result,) = cli("eval", env, "run", "--json", *arguments, **source).json["results"]
    return result["return_mean"]


def compare(measurements, cases):
    jobs = {(case, old): (score, *case, old) for case in cases for old in (False, True)}
    found = measurements.together(jobs, range(FRESH, FRESH + 3))
    rows = []
    for case in cases:
        now, then = found[case, False], found[case, True]
        form = ",.0f" if abs(median(now)) >= 20 else ".2f"
        verdict = (
            "Better" if median(now) > median(then) else "Worse" if max(now) < min(then) else ""
        )
        name = case.env.replace(f"{GAMES}:", "Python ")
        cells = f"`{case.algorithm}`", f"{case.steps:,}", spread(now, form), spread(then, form)
        rows.append([name, *cells, verdict])
    return Figures(["Task", "", "Steps", "Return", "At 069c03f", "Verdict"], rows)


table("suite-held-out", 12, HELD_OUT)(compare)
table("suite-tuned-on", 45, TUNED_ON)(compare)
