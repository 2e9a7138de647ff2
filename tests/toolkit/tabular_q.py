"""Tabular Q-learning and a corridor, written as a user would: from the public names alone."""

import numpy as np
from gymnasium.spaces import Discrete

from randori import UsageError
from randori.toolkit import (
    ActOutput,
    Algorithm,
    CompiledEnv,
    CustomAgent,
    Fragment,
    Lesson,
    Report,
    Restorable,
    Settings,
)


class QSettings(Settings):
    acting = (*Settings.acting, "epsilon")

    step_size: float = 0.5
    discount: float = 0.9
    epsilon: float = 0.5


class QTable(CustomAgent):
    def __init__(self, group, q_values=None):
        super().__init__(group)
        shape = group.observation_space.n, group.action_space.n
        self.q_values = np.zeros(shape) if q_values is None else q_values

    def choose(self, turn):
        return ActOutput(self.q_values[turn.observations].argmax(axis=1), turn.memory)

    def value(self, observation, memory=None, seat=0):
        return float(self.q_values[observation].max())

    def to_data(self):
        return {"q_values": self.q_values}

    @classmethod
    def from_data(cls, group, data):
        return cls(group, data["q_values"])


class QLearner:
    threads = 1

    def __init__(self, env_spec, settings, seed, device):
        group = env_spec.groups[0]
        if env_spec.seats > 1 or not isinstance(group.observation_space, Discrete):
            raise UsageError("A table needs one seat and Discrete observations.")
        self.agent = QTable(group)
        self.settings = settings

    def learn(self, experiences, steps):
        q_values, settings = self.agent.q_values, self.settings
        errors = []
        for transitions in experiences:
            for obs, action, reward, next_obs, terminated in transitions:
                future = 0 if terminated else settings.discount * q_values[next_obs].max()
                errors.append(reward + future - q_values[obs, action])
                q_values[obs, action] += settings.step_size * errors[-1]
        return Lesson(len(errors), len(errors), {"td_error": float(np.abs(errors).mean())})

    def retune(self, settings):
        self.settings = settings

    def weights(self):
        return self.agent.state()

    def state(self):
        return {}

    def restore(self, weights, state):
        agent = QTable.from_state(weights)
        agent.check_fit(self.agent.group)
        self.agent = agent

    def summary(self):
        return f"A table of {self.agent.q_values.size} Q-values"


class QActor:
    def __init__(self, env, settings, context):
        self.env = env
        self.settings = settings

    def start(self, seed):
        self.rng = np.random.default_rng(seed)
        self.step = self.env.reset(self.rng.integers(2**63, size=self.env.copies, dtype=np.uint64))
        self.returns = np.zeros(self.env.copies)
        self.lengths = np.zeros(self.env.copies, int)

    def load(self, weights):
        self.q_values = QTable.from_state(weights).q_values

    def collect(self):
        transitions, report = [], Report()
        for _ in range(self.settings.rollout):
            obs = self.step.observations[0][:, 0].copy()  # The environment rewrites its arrays.
            acting = self.step.acting[:, 0].copy()
            explores = self.rng.random(len(obs)) < self.settings.epsilon
            random = self.rng.integers(self.q_values.shape[1], size=len(obs))
            actions = np.where(explores, random, self.q_values[obs].argmax(axis=1))
            self.step = step = self.env.step([actions[:, None]])
            for copy in np.flatnonzero(acting):
                reward, finished = step.rewards[copy, 0], step.finished[copy]
                next_obs = (step.final_observations if finished else step.observations)[0][copy, 0]
                terminated = step.terminated[copy, 0]
                transitions.append((obs[copy], actions[copy], reward, next_obs, terminated))
                self.returns[copy] += reward
                self.lengths[copy] += 1
                if finished:
                    report.returns.append(float(self.returns[copy]))
                    report.lengths.append(int(self.lengths[copy]))
                    self.returns[copy] = self.lengths[copy] = 0
        report.steps = report.agent_steps = len(transitions)
        return Fragment(transitions, report)

    def state(self):
        if not isinstance(self.env, Restorable):
            return None
        return {
            "env": self.env.snapshot(),
            "rng": self.rng.bit_generator.state,
            "returns": self.returns.copy(),
            "lengths": self.lengths.copy(),
        }

    def restore(self, state):
        if len(state["returns"]) != self.env.copies:
            return False
        self.step = self.env.restore(state["env"])
        self.rng = np.random.default_rng()
        self.rng.bit_generator.state = state["rng"]
        self.returns = state["returns"].copy()
        self.lengths = state["lengths"].copy()
        return True


TABULAR_Q = Algorithm("Tabular Q-learning.", QSettings, QLearner, QActor)


class Corridor(CompiledEnv):
    """Three steps to the right end the episode, and pay 1."""

    def __init__(self, copies):
        super().__init__(
            copies,
            observation_space=Discrete(4),
            action_space=Discrete(2),
            state_size=1,
            max_episode_steps=20,
        )

    def start(self, chosen):
        self.states[chosen] = 0

    def advance(self, actions, rewards, terminated):
        self.states[:, 0] = np.maximum(self.states[:, 0] + 2 * actions - 1, 0)
        rewards[:] = terminated[:] = self.states[:, 0] == 3

    def observe(self, chosen, observations):
        observations[chosen] = self.states[chosen, 0]
