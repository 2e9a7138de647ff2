"""Moments of real play, and what an agent makes of them, all as plain data."""

import itertools

import numpy as np
import pytest

import randori


def episodes_of(recipe, count=3, length=4):
    """The first moments of some seats' lives in random play."""
    lives = []

    class Witness:
        def __init__(self):
            lives.append([])
            self.life = lives[-1]

        def act(self, observation, mask, seat, action_space, rng):
            flags = None if mask is None else np.asarray(mask).tolist()
            seen = np.asarray(observation).tolist()
            self.life.append({"observation": seen, "mask": flags, "seat": int(seat)})
            if mask is not None:
                return rng.choice(np.flatnonzero(mask))
            action_space.seed(int(rng.integers(2**31)))
            return action_space.sample()

    randori.evaluate(recipe.env, Witness, episodes=count, max_steps=2 * length)
    return [life[:length] for life in itertools.islice(filter(None, lives), count)]


def bare(agent):
    """The agent without its search, if it has one."""
    return agent.with_simulations(0) if hasattr(agent, "with_simulations") else agent


def answers(agent, episodes):
    """The best action at each moment, the value, and the probabilities of discrete actions."""
    found = []
    for episode in episodes:
        memory = None
        for moment in episode:
            seen, mask, seat = moment["observation"], moment["mask"], moment["seat"]
            action, after = agent.act(seen, memory, mask, seat, greedy=True)
            answer = {"action": np.asarray(action).tolist()}
            answer["value"] = agent.value(seen, memory, seat)
            if isinstance(answer["action"], int):
                answer["probabilities"] = agent.probabilities(seen, memory, mask, seat).tolist()
            found.append(answer)
            memory = after
    return found


def assert_alike(found, expected, keys=("action", "value", "probabilities")):
    """They are equal but for rounding, which may also choose between equally good actions."""
    assert len(found) == len(expected) > 0
    for one, other in zip(found, expected, strict=True):
        probs = other.get("probabilities")
        for key in other.keys() & keys:
            if key == "action" and probs:
                assert probs[one[key]] == pytest.approx(probs[other[key]], abs=1e-4)
            else:
                assert one[key] == pytest.approx(other[key], rel=1e-4, abs=1e-4)
