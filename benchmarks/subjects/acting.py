"""`agent.act` on one observation against SB3's `predict`, with 64 by 64 tanh networks."""

import statistics
import time

import gymnasium
from harness.tables import Figures, lead, median, spreads, table

TASKS = {"Discrete": "LunarLander-v3", "Continuous": "Hopper-v5"}
MODES = {"sampled": False, "greedy": True}
OBSERVATIONS, TURNS = 200, 15


def observations(env, seed):
    env.action_space.seed(seed)
    seen = [env.reset(seed=seed)[0]]
    while len(seen) < OBSERVATIONS:
        observation, _, terminated, truncated, _ = env.step(env.action_space.sample())
        seen.append(env.reset()[0] if terminated or truncated else observation)
    return seen


def microseconds(seed, name):
    """For each mode, each side's median over short turns, on one thread."""
    import stable_baselines3
    import torch

    import randori

    torch.set_num_threads(1)
    with randori.Trainer("ppo", name, {"hidden": [64, 64]}, seed=seed, out="run") as made:
        made.train()
    agent, seen = randori.load("run"), observations(gymnasium.make(name), seed)
    model = stable_baselines3.PPO("MlpPolicy", name, seed=seed, device="cpu")
    found = {}
    for mode, greedy in MODES.items():
        sides = {
            "ours": (agent.act, {"greedy": greedy}),
            "theirs": (model.predict, {"deterministic": greedy}),
        }
        spent = {side: [] for side in sides}
        for _ in range(1 + TURNS):  # The first warms up.
            for side, (call, options) in sides.items():
                began = time.perf_counter()
                for observation in seen:
                    call(observation, **options)
                spent[side].append(1e6 * (time.perf_counter() - began) / len(seen))
        found[mode] = {side: statistics.median(each[1:]) for side, each in spent.items()}
    return found


@table("act", 1.5, compares_times=True)
def act(measurements):
    rows = []
    for kind, runs in measurements.turns(
        {k: (microseconds, env) for k, env in TASKS.items()}
    ).items():
        for mode in MODES:
            pairs = [run[mode] for run in runs]
            ratio = median([pair["theirs"] / pair["ours"] for pair in pairs])
            cells = spreads(pairs, ours=".1f", theirs=".1f")
            rows.append([f"{kind}, {mode}", *cells, lead(ratio)])
    header = "Microseconds a call", "Randori", "SB3", "Randori against it"
    return Figures(header, rows)
