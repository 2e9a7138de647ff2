"""From an engineer's logs and models to a controller that is proved better."""

import sys
import time

from harness.common import FRESH, ROOT, cli, execute, untuned
from harness.tables import Figures, spreads, table

BATTERY = "home_battery:HomeBattery"


def example(seed):
    code = f"import battery; r = battery.main(seed={seed})[1]; "
    code += "print([r.difference, *r.difference_ci95])"
    done = execute(sys.executable, "-c", code, PYTHONPATH=f"{ROOT / 'examples'}:{ROOT / 'src'}")
    difference, low, _ = map(float, done.output.splitlines()[-1].strip("[]").split(","))
    return {"seconds": done.seconds, "difference": difference, "low": low}


@table("journey-example", 1)
def journey(measurements):
    (runs,) = measurements.together({"": (example,)}, untuned(3)).values()
    cells = spreads(runs, seconds=".0f", difference=".2f", low=".2f")
    return Figures(
        ["", "Seconds", "Saving on the rule", "Its interval's lower end"],
        [["`examples/battery.py`", *cells]],
    )


def imported(seed, algorithm, env):
    import numpy as np
    import stable_baselines3 as sb3
    from stable_baselines3.common.env_util import make_vec_env
    from stable_baselines3.common.vec_env import VecNormalize

    import randori

    vector = VecNormalize(make_vec_env(env, 1, seed))
    model = getattr(sb3, algorithm)("MlpPolicy", vector, seed=seed)
    model.learn(400 if algorithm in ("SAC", "TD3") else 4000).save("model.zip")
    vector.save("normaliser.pkl")
    agent = randori.import_sb3("model.zip", env, normaliser="normaliser.pkl")
    vector.training = False
    seen, differences = vector.reset(), []
    for _ in range(1000):
        theirs, _ = model.predict(seen, deterministic=True)
        differences.append(
            np.abs(agent.act_batch(vector.get_original_obs(), greedy=True)[0] - theirs)
        )
        seen, *_ = vector.step(theirs)
    return float(np.max(differences))


@table("journey-import", 1)
def imports(measurements):
    envs = {"PPO": "Hopper-v5", "A2C": "CartPole-v1", "DQN": "Acrobot-v1"}
    envs |= {"SAC": "Pendulum-v1", "TD3": "Pendulum-v1"}
    found = measurements.together({name: (imported, name, env) for name, env in envs.items()}, [0])
    rows = [[name, envs[name], f"{difference:.1e}"] for name, (difference,) in found.items()]
    return Figures(["", "Environment", "Largest difference"], rows)


def tuned(seed, env, steps):
    """The study's seconds, and returns with and without its result on seeds that it never used."""
    import statistics

    import randori

    sys.path.append(str(ROOT / "examples"))
    began = time.perf_counter()
    best = randori.tune("ppo", env, steps=steps, trials=30, seed=seed, out="study").best
    found = {"seconds": time.perf_counter() - began}
    for name, config in ("defaults", {}), ("tuned", best):
        returns = []
        for fresh in untuned(5):
            with randori.Trainer("ppo", env, config, seed=fresh) as trainer:
                trainer.fit(steps)
            returns.append(randori.evaluate(env, trainer.run, episodes=50, seed=FRESH).return_mean)
        found[name] = statistics.mean(returns)
    return found


@table("journey-tune", 3)
def tuning(measurements):
    tasks = {"pendulum": 20_000, "cartpole": 5000, BATTERY: 30_000}
    found = measurements.together({env: (tuned, env, n) for env, n in tasks.items()}, untuned(1))
    rows = [
        [f"`{env}`", f"{tasks[env]:,}", *spreads(runs, defaults=".4g", tuned=".4g", seconds=".0f")]
        for env, runs in found.items()
    ]
    return Figures(["`ppo`, 30 trials", "Steps", "Defaults", "Tuned", "Seconds"], rows)


def coverage(seed, kind, cases):
    import numpy as np

    from randori.maths.intervals import difference_interval

    generator = np.random.default_rng(seed)
    draw, mean = {
        "Normal": (generator.standard_normal, 0),
        "Skewed": (generator.standard_exponential, 1),
        "Heavy tails": (lambda n: generator.standard_t(3, n), 0),
        "Wins and losses": (lambda n: generator.choice([-1.0, 0, 1], n, p=[0.1, 0.6, 0.3]), 0.2),
    }[kind]
    intervals = [difference_interval(draw(cases)) for _ in range(1000)]
    return np.mean([low <= mean <= high for low, high in filter(None, intervals)])


@table("journey-coverage", 2)
def intervals(measurements):
    kinds, counts = ("Normal", "Skewed", "Heavy tails", "Wins and losses"), (20, 100)
    jobs = {(kind, count): (coverage, kind, count) for kind in kinds for count in counts}
    found = measurements.together(jobs, untuned(1))
    rows = [[kind, *(f"{found[kind, count][0]:.1%}" for count in counts)] for kind in kinds]
    return Figures(["Differences", *(f"{count} cases" for count in counts)], rows, "1,000 trials")


def logged(seed, rows):
    """The cost of cloning a Parquet log. Another process writes it, to keep this one small."""
    code = (
        "import numpy as np, pyarrow as pa, pyarrow.parquet as pq\n"
        f"x = np.random.default_rng({seed}).normal(size=(4, {rows})).astype('f4')\n"
        "columns = {f'observation_{i}': each for i, each in enumerate(x)}\n"
        f"columns |= dict(action=x[2] > 0, reward=x[0], episode=np.arange({rows}) // 200)\n"
        "pq.write_table(pa.table(columns), 'log.parquet')"
    )
    execute(sys.executable, "-c", code)
    return cli(
        "train", "bc", "cartpole", "--data", "log.parquet", "--steps", 500_000, "--json"
    ).cost


@table("journey-log", 1)
def memory(measurements):
    found = measurements.together({rows: (logged, rows) for rows in (10**6, 10**7)}, [0])
    rows = [[f"{n:,}", *spreads(runs, seconds=".0f", peak=",.0f")] for n, runs in found.items()]
    return Figures(["Rows", "Seconds", "Peak MB"], rows)
