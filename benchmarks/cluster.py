"""Workers on a private Ray. cluster.py [PART...] runs only those parts.

The part `rllib` needs `make .venv-rllib/installed`.
"""

import contextlib
import json
import os
import pickle
import random
import shutil
import signal
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path

import psutil
from common import SEEDS, show, spread, train
from sleepy import Sleepy

import randori
from randori.api.configs import preset_for
from randori.runtime import keeper

HERE = Path(__file__).parent
RLLIB = HERE.parent / ".venv-rllib/bin/python"
KILLS = 20
PLAIN = {"clip": None, "epochs": 1}  # IMPALA with the paper's loss.


@contextlib.contextmanager
def trainer(*arguments, **options):
    with tempfile.TemporaryDirectory() as run, randori.Trainer(*arguments, out=run, **options) as t:
        yield t


def scaling():
    def rate(algorithm, workers, seed):
        config = {"envs": 1, "rollout": 200}
        with trainer(algorithm, Sleepy, config, seed=seed, workers=workers) as made:
            first, began = made.fit(400 * workers)["steps"], time.perf_counter()
            return (made.fit(2400 * workers)["steps"] - first) / (time.perf_counter() - began)

    rows = []
    for algorithm in ("ppo", "impala"):
        one, eight = ([rate(algorithm, workers, seed) for seed in SEEDS] for workers in (1, 8))
        ratio = statistics.median(eight) / statistics.median(one)
        rows.append([f"`{algorithm}`", spread(one, ",.0f"), spread(eight, ",.0f"), f"{ratio:.1f}x"])
    show(["Steps/s at 5 ms a step", "1 worker", "8 workers", "Ratio"], rows)


def watched(command, variables):
    """A command's JSON, its seconds, and the peak memory of all its processes together."""
    began, peak = time.perf_counter(), 0
    with tempfile.TemporaryFile("w+") as output:
        options = {"stdout": output, "stderr": subprocess.DEVNULL, "env": os.environ | variables}
        process = subprocess.Popen(list(map(str, command)), **options)
        while True:
            with contextlib.suppress(subprocess.TimeoutExpired):
                assert process.wait(timeout=1) == 0, command
                break
            with contextlib.suppress(psutil.Error):  # Shared pages count once.
                family = [root := psutil.Process(process.pid), *root.children(recursive=True)]
                peak = max(peak, sum(each.memory_full_info().pss for each in family))
        seconds = time.perf_counter() - began
        output.seek(0)
        return json.loads(output.read().splitlines()[-1]) | {"whole": seconds, "peak": peak / 1e9}


def peer(seed, setup):
    folder = keeper.short_folder()
    try:
        command = [RLLIB, HERE / "rllib_peer.py", seed, 450, setup]
        return watched(command, keeper.confinement(folder) | {"OMP_NUM_THREADS": "1"})
    finally:
        shutil.rmtree(folder)


def rllib():
    def ours(seed):
        with tempfile.TemporaryDirectory() as run:
            command = f"-m randori train ppo CartPole-v1 --workers 2 --seed {seed} --json"
            limits = "--stop-return", 450, "--steps", 500_000, "--out", run
            return watched([sys.executable, *command.split(), *limits], {})

    runs = {"Randori": [], "RLlib, its example": [], "RLlib, tuned": []}
    for seed in SEEDS:
        found = ours(seed), peer(seed, "example"), peer(seed, "tuned")
        for each, result in zip(runs.values(), found, strict=True):
            each.append(result)
    own = statistics.median(result["whole"] for result in runs["Randori"])
    columns = {"whole": ".1f", "seconds": ".1f", "steps": ",.0f", "peak": ".2f"}
    rows = [
        [
            name,
            *(spread([result[key] for result in each], form) for key, form in columns.items()),
            f"{sum(result['return_mean'] >= 450 for result in each)} of {len(each)}",
            f"{statistics.median(result['whole'] for result in each) / own:.1f}x",
        ]
        for name, each in runs.items()
    ]
    show(
        ["CartPole-v1 to 450", "Seconds", "Of those, training", "Steps", "GB", "Solved", "Time"],
        rows,
    )


def impala():
    rows = []
    setups = {"Preset": {}, "`upgo=1`": {"upgo": 1}, "`clip=none`, `epochs=1`": PLAIN}
    for name, config in setups.items():
        steps, scores, lags = [], [], []
        for seed in SEEDS:
            with trainer("impala", "CartPole-v1", config, seed=seed, workers=2) as made:
                seen = []
                steps.append(made.fit(10**6, stop_return=475, progress=seen.append)["steps"])
                scores.append(randori.evaluate("CartPole-v1", made.agent).return_mean)
                lags.append(statistics.mean(result["policy_lag"] for result in seen))
        rows.append([name, spread(steps, ",.0f"), spread(scores, ".0f"), spread(lags, ".1f")])
    show(["`impala`, 2 workers", "Steps to 475", "Then, on fresh episodes", "Policy lag"], rows)


@contextlib.contextmanager
def killing(folder, seed):
    """Kills workers that have played, at random moments. Gives the list of their ids."""
    killed, over, generator = [], threading.Event(), random.Random(seed)

    def kill():
        while len(killed) < KILLS and not over.wait(generator.uniform(0.2, 1.5)):
            if playing := sorted({int(path.name) for path in Path(folder).iterdir()} - {*killed}):
                killed.append(generator.choice(playing))
                os.kill(killed[-1], signal.SIGKILL)

    killer = threading.Thread(target=kill)
    killer.start()
    try:
        yield killed
    finally:
        over.set()
        killer.join()


def kills():
    def learn(algorithm, seed):
        config = preset_for(algorithm, "CartPole-v1") | {"schedule_steps": 300_000}
        with tempfile.TemporaryDirectory() as folder:
            options = {"seed": seed, "workers": 2, "env_args": {"seconds": 0, "folder": folder}}
            with trainer(algorithm, Sleepy, config, **options) as made, killing(folder, seed):
                while made.result["worker_restarts"] < KILLS or made.result["steps"] < 300_000:
                    made.train()
                return randori.evaluate("CartPole-v1", made.agent).return_mean

    def lost(seed):
        options = {"episodes": 1000, "seed": seed}
        expected = randori.evaluate(Sleepy, "random", env_args={"seconds": 0}, **options).returns
        with tempfile.TemporaryDirectory() as folder, killing(folder, seed) as killed:
            options |= {"workers": 2, "env_args": {"seconds": 0.002, "folder": folder}}
            found = randori.evaluate(Sleepy, "random", **options).returns
        assert len(killed) == KILLS, "The evaluation ended before all its kills."
        return sum(a != b for a, b in zip(found, expected, strict=True))

    with contextlib.redirect_stdout(sys.stderr):  # Ray prints a paragraph for each death.
        found = {"`eval`: episodes lost or changed, of 1,000": [*map(lost, SEEDS)]}
        for name in ("ppo", "impala"):
            found[f"`{name}`: return on fresh episodes"] = [learn(name, seed) for seed in SEEDS]
    rows = [[name, spread(values, ".0f")] for name, values in found.items()]
    show([f"{KILLS} kills in a run with 2 workers", ""], rows)


def limits():
    """What the arithmetic in docs/cluster.md starts from."""
    rows = []
    for env in ("CartPole-v1", "connect4", "ale_py:ALE/Pong-v5"):
        with trainer("ppo", env, {"eval_opponent": None}) as made:
            results = [made.train() for _ in range(6)][2:]
            rig = made._loop.rig
            (fragment,) = rig.source.collect(weights := rig.learner.weights(), 1)
        plays, learns = (
            fragment.report.steps / statistics.median(result[key] for result in results)
            for key in ("sample_seconds", "learn_seconds")
        )
        sizes = (f"{len(pickle.dumps(each)) / 1e3:,.0f}" for each in (fragment, weights))
        rows.append([env, f"{fragment.report.steps:,}", *sizes, f"{plays:,.0f}", f"{learns:,.0f}"])
    header = "Steps in a fragment", "Its kB", "Weights, kB", "Worker, steps/s", "Learner, steps/s"
    show(["`ppo`'s preset for", *header], rows)

    def cost(config, **cluster):
        config |= {"envs": 1, "rollout": 1}
        with trainer("ppo", "cartpole", config, workers=2, cluster=cluster) as made:
            rig = made._loop.rig
            weights, spent = rig.learner.weights(), []
            for _ in range(6):
                began = time.perf_counter()
                count = sum(len(rig.source.collect(weights, config["batch"])) for _ in range(100))
                spent.append(1000 * (time.perf_counter() - began) / count)
        return spread(spent[1:], ".2f")

    rows = [
        ["Lockstep", cost({"batch": 2})],
        ["Through the queue", cost({"batch": 2, "queue": 8})],
        ["Through the inference service", cost({"batch": 20}, inference="cpu")],
    ]
    show(["One-step fragments from 2 workers", "Milliseconds each"], rows)


def queue():
    queues = {"Randori": randori.Queue()}  # First, so that Ray starts on loopback.
    import ray
    import ray.util.queue

    queues["Ray"] = ray.util.queue.Queue()

    def singly(q, items):
        for item in items:
            q.put(item)
        return [q.get() for _ in items]

    def across(q, items):
        ray.remote(lambda: [q.put(item) for item in items]).remote()
        return [q.get() for _ in items]

    def batched(q, items):
        for first in range(0, len(items), 100):
            q.put_nowait_batch(items[first : first + 100])
        return [item for _ in range(0, len(items), 100) for item in q.get_nowait_batch(100)]

    rows = []
    for name, work, count in [
        ("Single", singly, 100),
        ("Single, from a task", across, 200),
        ("Batches of 100", batched, 8_000),
    ]:
        for kind, make in [
            ("integers", int),
            ("small dicts", lambda n: {"job": n, "at": (n, 0.5)}),
        ]:
            items, rates = [*map(make, range(count))], {owner: [] for owner in queues}
            for _ in range(32):  # Short turns, since a round trip's time drifts.
                for owner, q in queues.items():
                    began = time.perf_counter()
                    assert work(q, items) == items
                    rates[owner].append(count / (time.perf_counter() - began))
            ours, theirs = (each[1:] for each in rates.values())
            ratio = f"{statistics.median(ours) / statistics.median(theirs):.2f}x"
            rows.append([f"{name}; {kind}", spread(ours, ",.0f"), spread(theirs, ",.0f"), ratio])
    show(["Items put and got in a second", "Randori", "Ray", "Ratio"], rows)


if __name__ == "__main__":
    for warming in ("CartPole-v1", "connect4"):
        train(warming, "--iterations", 5)  # Fill the kernel cache.
    # `queue` is last, since its Ray lasts as long as this process.
    parts = {part.__name__: part for part in (scaling, rllib, impala, kills, limits, queue)}
    for name in sys.argv[1:] or parts:
        parts[name]()
