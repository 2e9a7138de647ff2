"""RLlib's PPO with two workers on CartPole-v1: rllib_peer.py SEED GOAL SETUP

`cluster.py` runs this in RLlib's own environment, with Ray kept on loopback.
"""

import json
import os
import sys
import tempfile
import time
from pathlib import Path

import gymnasium
import ray
from ray.rllib.algorithms.ppo import PPOConfig

SETUPS = {
    # Copies for each worker, the model, and the rest.
    "example": (
        1,
        {"fcnet_hiddens": [32], "fcnet_activation": "linear", "vf_share_layers": True},
        {"lr": 3e-4, "num_epochs": 6, "vf_loss_coeff": 0.01},
    ),
    "tuned": (  # The quickest of four that were tried.
        16,
        {"fcnet_hiddens": [64, 64]},
        {"lr": 2e-3, "num_epochs": 6, "minibatch_size": 512, "train_batch_size_per_learner": 4096}
        | {"lambda_": 0.95, "vf_loss_coeff": 0.5, "vf_clip_param": 1e4},
    ),
}


class Noted(gymnasium.Wrapper):
    """Adds each return to a file. RLlib's own mean is over fewer episodes than Randori's 100."""

    def __init__(self, config):
        super().__init__(gymnasium.make("CartPole-v1", disable_env_checker=True))
        self.file, self.paid = Path(config["file"]), 0

    def step(self, action):
        outcome = self.env.step(action)
        self.paid += 1
        if outcome[2] or outcome[3]:
            with self.file.open("a") as file:
                file.write(f"{self.paid}\n")
            self.paid = 0
        return outcome


def solve(seed, goal, copies, model, training, file):
    ray.init(address="local", num_cpus=3, include_dashboard=False, log_to_driver=False)
    config = PPOConfig().environment(Noted, env_config={"file": file}).debugging(seed=seed)
    config = config.env_runners(num_env_runners=2, num_envs_per_env_runner=copies)
    algorithm = config.training(**training).rl_module(model_config=model).build_algo()
    began, score, steps = time.perf_counter(), 0, 0
    while score < goal and steps < 500_000:
        steps = algorithm.train()["env_runners"]["num_env_steps_sampled_lifetime"]
        score = sum(map(int, Path(file).read_text().split()[-100:])) / 100
    return {"steps": int(steps), "return_mean": score, "seconds": time.perf_counter() - began}


if __name__ == "__main__":
    assert os.environ["RAY_USAGE_STATS_ENABLED"] == "0", "Run this through cluster.py."
    setup = SETUPS[sys.argv[3]]
    with tempfile.NamedTemporaryFile() as returns:
        print(json.dumps(solve(int(sys.argv[1]), float(sys.argv[2]), *setup, returns.name)))
