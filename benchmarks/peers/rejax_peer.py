"""The side of Rejax, whose PPO is compiled whole with gymnax's cart-pole. See `sb3_peer.py`."""

import json
import sys
import time

import jax
import numpy as np
from harness.common import pin
from rejax import PPO

# SB3's defaults, as in the other comparisons of speed.
SAME = {"env": "CartPole-v1", "agent_kwargs": {"activation": "tanh"}, "ent_coef": 0.0}
SAME |= {"learning_rate": 3e-4, "max_grad_norm": 0.5}
# Of three that were tried, these took the fewest steps. The RL Zoo's took three times as many.
TUNED = {"num_envs": 8, "num_steps": 128, "num_epochs": 8, "num_minibatches": 4}
TUNED |= {"learning_rate": 1e-3, "normalize_observations": True, "normalize_rewards": True}


def speed(seed, sizes, timed):
    """Steps a second over `timed` iterations, which are one call of a compiled function."""
    size = sizes["envs"] * sizes["rollout"]
    algorithm = PPO.create(
        **SAME,
        num_envs=sizes["envs"],
        num_steps=sizes["rollout"],
        num_epochs=sizes["epochs"],
        num_minibatches=size // sizes["minibatch"],
    )

    def train(state):
        return jax.lax.fori_loop(0, timed, lambda _, old: algorithm.train_iteration(old), state)

    state = jax.block_until_ready(algorithm.init_state(jax.random.PRNGKey(seed)))
    compiled = jax.jit(train).lower(state).compile()
    began = time.perf_counter()
    state = jax.block_until_ready(compiled(state))
    return int(state.global_step) / (time.perf_counter() - began)


def solve(seed, name, goal, seconds):
    """Train until the last 100 episodes reach `goal`. An episode's return is its length."""
    deadline, endings = time.perf_counter() + seconds, []

    class Watched(PPO):
        def collect_trajectories(self, state):
            state, trajectories = super().collect_trajectories(state)
            endings.append(trajectories.done)
            return state, trajectories

    algorithm = Watched.create(**SAME | TUNED | {"env": name})
    iterate = jax.jit(lambda state: (algorithm.train_iteration(state), endings.pop()))
    # One compiled function starts sooner than many. Strong types save compiling `iterate` twice.
    state = jax.jit(algorithm.init_state)(jax.random.PRNGKey(seed))
    state = jax.tree.map(np.asarray, state)
    state = state.replace(rew_rms_state=jax.tree.map(np.float32, state.rew_rms_state))
    lengths, returns, steps, solved = np.zeros(algorithm.num_envs), [], 0, False
    while not solved and steps < 10**6 and time.perf_counter() < deadline:
        state, done = iterate(state)
        for ended in np.asarray(done):
            lengths += 1
            returns += lengths[ended].tolist()
            lengths[ended] = 0
        steps, solved = steps + done.size, sum(returns[-100:]) >= 100 * goal
    return {"steps": steps, "solved": solved}


if __name__ == "__main__":
    _, task, seed, cores, *arguments = json.loads(sys.argv[1])
    pin(cores)
    print(json.dumps({"speed": speed, "solve": solve}[task](seed, *arguments)))
