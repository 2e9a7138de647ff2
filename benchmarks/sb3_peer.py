"""Stable-Baselines3's side of each comparison: sb3_peer.py TASK SEED THREADS. Prints JSON."""

import json
import sys
import time

import gymnasium
import numpy as np
import torch
from stable_baselines3 import PPO
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecEnv


class NumpyCartPoles(VecEnv):
    """Gymnasium's vectorised CartPole, the fastest one that a user of SB3 has to hand.

    Its reset steps count as steps, and no episode is tracked. Both favour SB3.
    """

    def __init__(self, copies):
        self.env = gymnasium.make_vec("CartPole-v1", copies, "vector_entry_point")
        super().__init__(copies, self.env.single_observation_space, self.env.single_action_space)

    def reset(self):
        return self.env.reset(seed=self._seeds[0])[0]

    def step_async(self, actions):
        self.actions = actions

    def step_wait(self):
        observations, rewards, terminated, truncated, _ = self.env.step(self.actions)
        return observations, rewards, terminated | truncated, [{}] * self.num_envs

    def get_attr(self, name, indices=None):
        return [getattr(self.env, name)] * self.num_envs

    def close(self):
        self.env.close()

    set_attr = env_method = env_is_wrapped = None  # Abstract, and never called by PPO.


def throughput(env, seed):
    model = PPO("MlpPolicy", env, n_steps=32, batch_size=2048, n_epochs=4, seed=seed, device="cpu")
    model.learn(2 * 8192)
    began, steps = time.perf_counter(), 20 * 8192
    model.learn(steps)
    return {"steps_per_second": steps / (time.perf_counter() - began)}


class UntilSolved(BaseCallback):
    solved = False

    def _on_step(self):
        return not self.solved

    def _on_rollout_end(self):
        returns = [episode["r"] for episode in self.model.ep_info_buffer]
        if len(returns) == 100 and np.mean(returns) >= 475:
            self.solved = True
            self.model.train = lambda: None  # It need not pay for one more update.


def solve(seed):
    """With the RL Zoo's settings for CartPole-v1."""
    model = PPO(
        "MlpPolicy",
        make_vec_env("CartPole-v1", 8, seed=seed),
        n_steps=32,
        batch_size=256,
        gae_lambda=0.8,
        gamma=0.98,
        n_epochs=20,
        learning_rate=lambda left: 1e-3 * max(left, 0),
        clip_range=lambda left: 0.2 * max(left, 0),
        seed=seed,
        device="cpu",
    )
    watch = UntilSolved()
    model.learn(100_000, callback=watch)
    return {"steps": model.num_timesteps, "solved": watch.solved}


TASKS = {
    "dummy": lambda seed: throughput(make_vec_env("CartPole-v1", 256, seed=seed), seed),
    "numpy": lambda seed: throughput(NumpyCartPoles(256), seed),
    "solve": solve,
}

if __name__ == "__main__":
    task, seed, threads = sys.argv[1:]
    torch.set_num_threads(int(threads))
    print(json.dumps(TASKS[task](int(seed))))
