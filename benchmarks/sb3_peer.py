"""Stable-Baselines3's side of each comparison: sb3_peer.py TASK SEED THREADS [ARGUMENT...].

Prints JSON.
"""

import json
import sys
import time

import gymnasium
import numpy as np
import torch
from stable_baselines3 import PPO
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.env_util import make_atari_env, make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv, VecEnv, VecFrameStack

VECTORS = {"dummy": DummyVecEnv, "subprocess": SubprocVecEnv}

# The RL Zoo's settings: copies, steps, and the arguments of PPO.
ZOO = {
    "CartPole-v1": (
        8,
        100_000,
        {
            "n_steps": 32,
            "batch_size": 256,
            "gae_lambda": 0.8,
            "gamma": 0.98,
            "n_epochs": 20,
            "learning_rate": lambda left: 1e-3 * max(left, 0),
            "clip_range": lambda left: 0.2 * max(left, 0),
        },
    ),
    "LunarLander-v3": (
        16,
        1_000_000,
        {"n_steps": 1024, "gae_lambda": 0.98, "gamma": 0.999, "n_epochs": 4, "ent_coef": 0.01},
    ),
}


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


class Until(BaseCallback):
    """Stops at a mean return over the last 100 episodes, or after some seconds."""

    def __init__(self, goal=np.inf, seconds=np.inf):
        super().__init__()
        self.goal, self.deadline, self.met = goal, time.perf_counter() + seconds, False

    def _on_step(self):
        return not self.met and time.perf_counter() < self.deadline

    def _on_rollout_end(self):
        returns = [episode["r"] for episode in self.model.ep_info_buffer]
        if len(returns) == 100 and np.mean(returns) >= self.goal:
            self.met = True
            self.model.train = lambda: None  # It need not pay for one more update.


def speed(model, warm, timed):
    """Steps a second over `timed` iterations, after `warm` others."""
    size = model.n_envs * model.n_steps
    model.learn(warm * size)
    began = time.perf_counter()
    model.learn(timed * size, reset_num_timesteps=False)
    return {"steps_per_second": timed * size / (time.perf_counter() - began)}


def throughput(seed, vector):
    env = NumpyCartPoles(256) if vector == "numpy" else make_vec_env("CartPole-v1", 256, seed=seed)
    model = PPO("MlpPolicy", env, n_steps=32, batch_size=2048, n_epochs=4, seed=seed, device="cpu")
    return speed(model, 2, 20)


def recurrent(seed, name, size):
    from sb3_contrib import RecurrentPPO

    env, network = make_vec_env(name, 16, seed=seed), {"lstm_hidden_size": int(size)}
    settings = {"n_steps": 128, "batch_size": 256, "n_epochs": 8, "policy_kwargs": network}
    return speed(RecurrentPPO("MlpLstmPolicy", env, **settings, seed=seed, device="cpu"), 1, 2)


def pong(seed, vector):
    # Its wrapper skips frames, so the game must not.
    game = {"env_kwargs": {"frameskip": 1}, "vec_env_cls": VECTORS[vector]}
    env = VecFrameStack(make_atari_env("ale_py:ALE/Pong-v5", 8, seed=seed, **game), 4)
    model = PPO("CnnPolicy", env, n_steps=128, batch_size=256, n_epochs=4, seed=seed, device="cpu")
    return speed(model, 1, 3)


def solve(seed, name, goal):
    copies, steps, settings = ZOO[name]
    env = make_vec_env(name, copies, seed=seed)
    model, watch = PPO("MlpPolicy", env, **settings, seed=seed, device="cpu"), Until(float(goal))
    model.learn(steps, callback=watch)
    return {"steps": model.num_timesteps, "solved": watch.met}


def defaults(seed, name, seconds, episodes):
    model = PPO("MlpPolicy", name, seed=seed, device="cpu")
    model.learn(10**9, callback=Until(seconds=float(seconds)))
    fresh = make_vec_env(name, 10, seed=10_000 + 100 * seed)
    mean, _ = evaluate_policy(model, fresh, int(episodes), deterministic=False)
    return {"steps": model.num_timesteps, "return_mean": float(mean)}


TASKS = {task.__name__: task for task in (throughput, recurrent, pong, solve, defaults)}

if __name__ == "__main__":
    task, seed, threads, *arguments = sys.argv[1:]
    torch.set_num_threads(int(threads))
    print(json.dumps(TASKS[task](int(seed), *arguments)))
