"""Your own simulator, with a curriculum. Run it as: python examples/curriculum.py

A boat must come to rest at a mooring, and is paid for nothing else. From far out, random steering
seldom gets there, so the agent begins close by and is moved out as it succeeds.
"""

import gymnasium
import numpy as np

import randori

ENV = f"{__file__}:Mooring"  # The class would do, but later commands can find a name.


class Mooring(gymnasium.Env):
    observation_space = gymnasium.spaces.Box(-np.inf, np.inf, (4,))  # Place and velocity.
    action_space = gymnasium.spaces.Box(-1, 1, (2,))  # Thrust.

    def __init__(self, distance=16.0):
        self.distance = distance

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        bearing = self.np_random.uniform(0, 2 * np.pi)
        self.place = self.distance * np.array([np.cos(bearing), np.sin(bearing)])
        self.velocity, self.time = np.zeros(2), 0
        return self.observe(), {}

    def step(self, action):
        self.velocity = 0.9 * self.velocity + 0.1 * action
        self.place = self.place + self.velocity
        self.time += 1
        moored = bool(np.hypot(*self.place) < 0.5 and np.hypot(*self.velocity) < 0.2)
        return self.observe(), float(moored), moored, self.time == 60, {}

    def observe(self):
        return np.float32([*self.place, *self.velocity])


def main(steps=300_000):
    stages = [{"env_args": {"distance": each}, "until_return": 0.8} for each in (1, 2, 4, 8)]
    stages.append({"env_args": {"distance": 16}})
    runs, scores = [], {}
    for name, config in (("With a curriculum", {"stages": stages}), ("Without", {})):
        with randori.Trainer("ppo", ENV, config) as trainer:
            taken = trainer.fit(steps, stop_return=0.95)["steps"]
        scores[name] = randori.evaluate(ENV, trainer.agent).return_mean
        print(f"{name}, it moors {scores[name]:.0%} of the time after {taken:,} steps.")
        runs.append(trainer.run)
    print(f"See {randori.report(runs, 'runs/curriculum.html', env=ENV)}")
    return scores


if __name__ == "__main__":
    main()
