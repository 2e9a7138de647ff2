"""The cost of each unit of work, at one size and at ten times that size."""

import statistics
import time

from harness.common import pin, resident
from harness.tables import Figures, column, median, spread, table

from subjects.throughput import SAME, SMALL, USUAL

SECONDS = 1.5  # Of timed work, at the least.
ROOM = 2048  # Megabytes for a replay, so that only its games limit it.
WARM = 2  # Iterations that are left out.


def iterations(trainer):
    """The results of some iterations, and the one before them."""
    done = [trainer.train() for _ in range(WARM)][-1:]
    while len(done) < 3 or done[-1]["seconds"] - done[0]["seconds"] < SECONDS:
        done.append(trainer.train())
    return done


def step_cost(done):
    first, *_, last = done
    return 1e6 * (last["seconds"] - first["seconds"]) / (last["steps"] - first["steps"])


def checkpoint_seconds(trainer, repeats):
    spent = []
    for _ in range(repeats):
        trainer.train()
        began = time.perf_counter()
        trainer.save()
        spent.append(time.perf_counter() - began)
    return statistics.median(spent)


def copies(seed, algorithm, env, settings, least):
    import randori

    found = []
    for count in (least, 10 * least):
        config = settings | {"envs": count}
        with randori.Trainer(algorithm, env, config, seed=seed, out=f"run-{count}") as trainer:
            found.append({"µs a step": step_cost(iterations(trainer))})
    return found


def simulations(seed, rule, least):
    pin()
    from subjects.search_model import Model, timing

    rates = (timing(Model(seed, True, count), rule)["rate"] for count in (least, 10 * least))
    return [{"µs a simulation": 1e6 / rate} for rate in rates]


def replay(seed, algorithm, env, settings, opponent, least):
    """The replay is filled with hardly any learning, and then learned from as usual."""
    import randori

    found = []
    for games in (least, 10 * least):

        def learn_once_full(control, games=games):
            if control.result["replay_games"] >= games:
                control.set(updates_per_step=settings["updates_per_step"])

        config = settings | {"replay_games": games, "replay_megabytes": ROOM}
        config |= {"updates_per_step": 1e-9, "eval_opponent": None}
        options = {"seed": seed, "opponent": opponent, "callback": learn_once_full}
        with randori.Trainer(algorithm, env, config, out=f"run-{games}", **options) as trainer:
            while (result := trainer.train())["replay_games"] < games:
                assert result["replay_megabytes"] < 0.9 * ROOM, "The replay has no room."
            first, *done = iterations(trainer)
            updates, held = done[-1]["updates"] - first["updates"], done[-1]["replay_steps"]
            found.append(
                {
                    "ms an update": 1e3 * sum(column(done, "learn_seconds")) / updates,
                    "bytes a stored step": 2**20 * done[-1]["replay_megabytes"] / held,
                    "MB in the process": resident(),
                    "checkpoint, µs a stored step": 1e6 * checkpoint_seconds(trainer, 3) / held,
                }
            )
    return found


def length(seed, least):
    """One run, measured over the `least` / 2 steps before each of the two totals."""
    import randori

    found = []
    with randori.Trainer("ppo", "cartpole", SAME | USUAL, seed=seed, out="run") as trainer:
        for steps in (least, 10 * least):
            trainer.fit(steps - least // 2)
            done = []
            trainer.fit(steps, progress=done.append)
            saving = 1e3 * checkpoint_seconds(trainer, 9)
            costs = {"µs a step": step_cost(done), "MB in the process": resident()}
            found.append(costs | {"checkpoint, ms": saving})
    return found


MUZERO = {"envs": 256, "simulations": 2, "updates_per_step": 0.03}
QMIX = {"envs": 64, "rollout": 16, "updates_per_step": 0.01}
JOBS = {  # The last argument is the smaller size.
    "Copies: `ppo`, `cartpole`": (copies, "ppo", "cartpole", SAME | SMALL, 256),
    "Copies: `ppo`, CartPole-v1": (copies, "ppo", "CartPole-v1", SAME | USUAL, 16),
    "Games in replay: `muzero`": (replay, "muzero", "tictactoe", MUZERO, None, 5000),
    "Games in replay: `qmix`": (replay, "qmix", "skirmish", QMIX, "expert", 500),
    "Simulations: PUCT": (simulations, "puct", 50),
    "Simulations: Gumbel": (simulations, "gumbel", 50),
    "Steps in a run: `ppo`": (length, 150_000),
}


@table("proportion", 5, compares_times=True)
def proportion(measurements):
    rows = []
    for name, runs in measurements.turns(JOBS).items():
        for number, unit in enumerate(runs[0][0]):
            small, large = (column(sizes, unit) for sizes in zip(*runs, strict=True))
            form = ",.0f" if median(small) >= 100 else ".2f"
            ratios = [after / before for before, after in zip(small, large, strict=True)]
            title = ["", ""] if number else [name, f"{JOBS[name][-1]:,}"]
            costs = (f"{median(each):{form}}" for each in (small, large))
            rows.append([*title, unit, *costs, spread(ratios, ".2f")])
    return Figures(["", "1x is", "Cost", "At 1x", "At 10x", "Ratio"], rows)
