"""The side of RLtools, whose SAC is compiled C++. Prints its steps a second on Pendulum-v1."""

import json
import sys
import time

import gymnasium
from rltools import SAC

seed, warm, timed = json.loads(sys.argv[1])


def pendulum():
    env = gymnasium.wrappers.RescaleAction(gymnasium.make("Pendulum-v1"), -1, 1)
    env.reset(seed=seed)
    return env


# Its defaults are 64 x 64 networks, minibatches of 100 and one update a step.
state = SAC(pendulum, enable_evaluation=False, STEP_LIMIT=warm + timed).State(seed)
for _ in range(warm):
    state.step()
began = time.perf_counter()
for _ in range(timed):
    state.step()
print(f"\n{timed / (time.perf_counter() - began)}")
